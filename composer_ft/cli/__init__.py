"""The ``composer-ft`` command.

A command imports Composer and torch only when it comes to need them. They take seconds to import, and neither help,
nor a mistake in a file, nor a look at a run should wait for them.
"""

import click

from composer_ft.cli.curriculum import export, plan, run, schema
from composer_ft.cli.drill import drill
from composer_ft.cli.init import init
from composer_ft.cli.run_folder import prune, report, rewind, status, verify


@click.group(commands=[init, run, plan, drill, export, schema, status, verify, report, rewind, prune])
@click.version_option(package_name="composer-ft")
def main() -> None:
    """Train with MosaicML Composer so that the same command, run again, gives the same model."""
