"""The ``report`` command."""

from pathlib import Path

import click

from composer_ft.attempts.html import page
from composer_ft.cli.arguments import open_folder
from composer_ft.cli.messages import plain_messages


@click.command()
@click.argument("folder")
@click.argument("destination", type=click.Path(dir_okay=False, path_type=Path), default="report.html")
@plain_messages()
def report(folder: str, destination: Path) -> None:
    """Write a run's status as one HTML page.

    The page draws the fits, attempts and saves over the loss and the learning rate. It has no script and fetches
    nothing. FOLDER is a save_folder, as a path or a URL. DESTINATION is report.html by default.

    Example: composer-ft report runs/spirals spirals.html
    """
    text = page(open_folder(folder))
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        destination.write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise click.ClickException(f"Cannot write {destination}: {error.strerror}.") from None
    click.echo(f"Wrote {destination}.")
