"""``composer-ft rewind``."""

import click

from composer_ft.cli import common


@click.command()
@click.argument("folder")
@click.argument("new_folder")
@click.option("--checkpoint", type=int, required=True, help="The number of a kept checkpoint, as status lists them.")
def rewind(folder: str, new_folder: str, checkpoint: int) -> None:
    """Begin a new run in NEW_FOLDER at a checkpoint of the run in FOLDER, which stays as it is."""
    with common.plain_messages():
        from composer_ft.history import rewind as rewinding
        from composer_ft.history.wording import printable

        found = rewinding.rewind(common.run_folder(folder), common.run_folder(new_folder), checkpoint)
        click.echo(printable(f"{new_folder} stands at step {found.step:,}, in {found.fit}."))
        click.echo("Run the job with that save_folder.")
