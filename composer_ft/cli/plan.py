"""``composer-ft plan``."""

import tempfile
from pathlib import Path

import click

from composer_ft.cli import common


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@common.overrides
def plan(file: Path, overrides: tuple[str, ...]) -> None:
    """Check the curriculum in FILE, and show what a start would train. It trains and writes nothing."""
    with common.plain_messages(), tempfile.TemporaryDirectory() as scratch:
        source, curriculum = common.read(file, overrides)
        from composer_ft.curriculum import edits

        edits.check(source, curriculum, ledger := edits.saved_ledger(curriculum))  # Before the slow imports.
        from composer_ft.curriculum import report
        from composer_ft.curriculum.plan import Plan
        from composer_ft.curriculum.rehearsal import rehearse

        report.show(rehearse(Plan(source, curriculum, ledger, Path(scratch))))
