"""``composer-ft report``."""

from pathlib import Path

import click

from composer_ft.cli import common


@click.command()
@click.argument("folder")
@click.argument("destination", type=click.Path(dir_okay=False, path_type=Path), default="report.html")
def report(folder: str, destination: Path) -> None:
    """Write the run in FOLDER as one HTML page, by default to report.html."""
    with common.plain_messages():
        from composer_ft.history.page import page

        text = page(common.run_folder(folder))
        try:
            destination.parent.mkdir(parents=True, exist_ok=True)
            destination.write_text(text, encoding="utf-8", errors="backslashreplace")
        except OSError as error:
            raise click.ClickException(f"Cannot write {destination}: {error.strerror}.") from None
        click.echo(f"Wrote {destination}.")
