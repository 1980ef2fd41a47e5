"""``composer-ft run``."""

import warnings
from pathlib import Path

import click

from composer_ft.curriculum import schema, source
from composer_ft.errors import ResumeError


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
def run(file: Path, overrides: tuple[str, ...]) -> None:
    """Train the curriculum in FILE, or go on where it stopped.

    KEY=VALUE overrides a value of the file, such as stages.0.duration=2ep.
    """
    try:
        read = source.read(file, overrides)
        curriculum = schema.validate(read)
        from composer_ft.curriculum.run import run as run_curriculum

        warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
        warnings.filterwarnings("ignore", "Cannot split tensor")  # Composer's remark on an epoch's short last batch.
        run_curriculum(read, curriculum)
    except (source.CurriculumError, ResumeError) as error:
        raise click.ClickException(str(error)) from None
