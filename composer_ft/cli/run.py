"""``composer-ft run``."""

import contextlib
import os
import sys
from pathlib import Path

import click

from composer_ft.cli import common, launcher, startup


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@common.overrides
@click.option("--nproc", type=click.IntRange(min=1), default=1, help="The number of ranks to start on this machine.")
def run(file: Path, overrides: tuple[str, ...], nproc: int) -> None:
    """Train the curriculum in FILE, or go on where it stopped.

    KEY=VALUE overrides a value of the file, such as stages.0.duration=2ep.
    Exit code 75 means that the run was asked to stop: run the command again.
    """
    if nproc > 1 and "RANK" in os.environ:
        raise click.UsageError("A launcher has started the ranks already, so leave --nproc out.")
    with contextlib.ExitStack() as messages:
        with startup.nothing_to_lose():
            messages.enter_context(common.plain_messages())
            source, curriculum = common.read(file, overrides)
            if nproc > 1:
                ranks = launcher.Launcher(nproc)
            else:
                launcher.stop_when_orphaned()
                from composer_ft.curriculum.run import run as run_curriculum
        if nproc > 1:
            sys.exit(ranks.run(["-m", "composer_ft", "run", "--", str(file), *overrides]))
        try:
            run_curriculum(source, curriculum)
        except KeyboardInterrupt:
            sys.exit(launcher.INTERRUPTED)
