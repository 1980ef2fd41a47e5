"""The ``composer-ft drill`` command."""

import signal
import sys
from pathlib import Path

import click

from composer_ft.testing.drilling.failure import DrillFailure
from composer_ft.testing.drilling.tasks import task_of


@click.command()
@click.argument("job", nargs=-1, required=True, metavar="FILE [KEY=VALUE]... | -- python SCRIPT [ARG]...")
@click.option("--steps", type=click.IntRange(min=3), default=6, show_default=True, help="The steps of each fit.")
@click.option("--nproc", type=click.IntRange(min=1), default=1, help="The number of ranks to start on this machine.")
@click.option("--ignore", multiple=True, metavar="CLASS[.ATTRIBUTE]", help="State that may be lost at a restart.")
@click.option("--scratch", type=click.Path(file_okay=False, path_type=Path), help="Where to make the scratch folder.")
@click.option("--timeout", type=click.IntRange(min=1), default=600, show_default=True, help="Seconds for one launch.")
def drill(
    job: tuple[str, ...], steps: int, nproc: int, ignore: tuple[str, ...], scratch: Path | None, timeout: int
) -> None:
    """Check that a curriculum or a script resumes exactly.

    It runs for a few steps of each fit in a scratch folder, once without a kill and once with real kills. The
    exit code is 0 for a pass, 1 if it resumes wrongly, 3 if it is not deterministic, and 4 if it cannot be drilled.
    """
    try:
        task = task_of(job)
        from composer_ft.testing.drilling.run import run_drill  # It takes seconds, so refusals come first.

        # So that the launch is ended and the scratch removed.
        before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
        try:
            click.echo(run_drill(task, steps, nproc, ignore, scratch, timeout, lambda line: click.echo(f"  {line}")))
        finally:
            signal.signal(signal.SIGTERM, before)
    except DrillFailure as failure:
        click.echo(str(failure))
        sys.exit(failure.EXIT_CODE)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
