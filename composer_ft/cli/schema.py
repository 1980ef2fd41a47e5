"""``composer-ft schema``."""

import json

import click


@click.command()
def schema() -> None:
    """Print the JSON Schema of a curriculum file, for an editor."""
    from composer_ft.curriculum.schema import json_schema

    click.echo(json.dumps(json_schema(), indent=2))
