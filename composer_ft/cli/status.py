"""``composer-ft status``."""

import dataclasses
import json

import click

from composer_ft.cli import common

_ROWS = 10


@click.command()
@click.argument("folder")
@click.option("--json", "as_json", is_flag=True, help="Print it as JSON, with every fit and start.")
def status(folder: str, as_json: bool) -> None:
    """Show where the run in FOLDER stands, and what its interruptions have cost. FOLDER is a path or a URL."""
    with common.plain_messages():
        from composer_ft.history import summary, wording

        found = summary.summarize(common.run_folder(folder))
        click.echo(json.dumps(dataclasses.asdict(found), indent=1) if as_json else wording.as_text(found, _ROWS))
