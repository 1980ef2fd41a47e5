"""``composer-ft verify``."""

import sys

import click

from composer_ft.cli import common


@click.command()
@click.argument("folder")
@click.option("--load", is_flag=True, help="Load each checkpoint too. That takes the memory of a whole one.")
@click.option("--trust-checkpoints", is_flag=True, help="Load without restriction, which can run code from them.")
def verify(folder: str, load: bool, trust_checkpoints: bool) -> None:
    """Check every checksum of every checkpoint in FOLDER. The exit code is 1 if any is damaged."""
    with common.plain_messages():
        from composer_ft.history import verify as checking
        from composer_ft.history.wording import printable

        are_all_good = True
        for line, is_good in checking.verify(common.run_folder(folder), load, trust_checkpoints):
            click.echo(printable(line))
            are_all_good &= is_good
        sys.exit(0 if are_all_good else 1)
