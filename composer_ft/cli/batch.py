"""The command ``batch``."""

import contextlib
import json
import os
import re
import sys
from pathlib import Path

import click

from composer_ft.cli import arguments
from composer_ft.cli.messages import plain_messages

_OF_A_RANK = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK")


@click.command()
@arguments.file
@arguments.overrides
@click.option(
    "--step",
    required=True,
    metavar="N",
    callback=lambda context, option, text: _count(text),
    help="The batches on the run's clock when the step begins, as skip_batches counts. The first is 0.",
)
@click.option("--json", "is_json", is_flag=True, help="Print JSON, which also has the input_ids.")
@plain_messages()
def batch(file: Path, overrides: tuple[str, ...], step: int, is_json: bool) -> None:
    """Show the samples that one step of the curriculum in FILE trains on.

    Each has its dataset, its rows in your files, its text, and the tokens that count for the loss. It works before,
    during and after the run. It trains nothing, loads no weights and leaves the save_folder alone. Give the KEY=VALUE
    overrides that the run has.

    Example: composer-ft batch spirals.yaml --step 12
    """
    from composer_ft.curriculum.config.check import load

    source, curriculum = load(file, overrides)
    for name in _OF_A_RANK:  # A shell in the job's container may have them, and a rank reads only its share.
        os.environ.pop(name, None)
    with contextlib.redirect_stdout(sys.stderr):  # What the user's code prints must not break the JSON.
        from composer_ft.curriculum.batches import display
        from composer_ft.curriculum.batches.lookup import look_up

        found = look_up(source, curriculum, step)
    click.echo(json.dumps(display.as_json(found)) if is_json else "\n".join(display.lines(found)))


def _count(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:[,_]\d{3})*) ?(?:ba)?", text.strip())
    if match is None:
        raise click.BadParameter(f"It takes a number of batches from 0 on, such as 1200; not {text!r}.")
    return int(match[1].replace(",", ""))
