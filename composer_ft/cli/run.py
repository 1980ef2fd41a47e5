"""``composer-ft run``."""

import os
import sys
import warnings
from pathlib import Path

import click

from composer_ft.cli import launcher, startup
from composer_ft.errors import ResumeError


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--nproc", type=click.IntRange(min=1), default=1, help="The number of ranks to start on this machine.")
def run(file: Path, overrides: tuple[str, ...], nproc: int) -> None:
    """Train the curriculum in FILE, or go on where it stopped.

    KEY=VALUE overrides a value of the file, such as stages.0.duration=2ep.
    Exit code 75 means that the run was asked to stop and has saved: run the command again.
    """
    if nproc > 1 and "RANK" in os.environ:
        raise click.UsageError("A launcher has started the ranks already, so leave --nproc out.")
    with startup.nothing_to_lose():
        from composer_ft.curriculum import schema, source

        try:
            read = source.read(file, overrides)
            curriculum = schema.validate(read)
        except source.CurriculumError as error:
            raise click.ClickException(str(error)) from None
        if nproc > 1:
            ranks = launcher.Launcher(nproc)
        else:
            launcher.stop_when_orphaned()
            from composer_ft.curriculum.run import run as run_curriculum
    if nproc > 1:
        sys.exit(ranks.run(["-m", "composer_ft", "run", "--", str(file), *overrides]))

    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    warnings.filterwarnings("ignore", "Cannot split tensor")  # Composer's remark on an epoch's short last batch.
    try:
        run_curriculum(read, curriculum)
    except (source.CurriculumError, ResumeError) as error:
        raise click.ClickException(str(error)) from None
    except KeyboardInterrupt:
        sys.exit(launcher.INTERRUPTED)
