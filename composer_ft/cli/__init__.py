"""The ``composer-ft`` command.

A command imports Composer and torch only when it comes to need them. They take seconds to import, and neither help,
nor a mistake in a file, nor a look at a run should wait for them.
"""

import click

from composer_ft.cli.batch import batch
from composer_ft.cli.curriculum import plan, run, schema
from composer_ft.cli.drill import drill
from composer_ft.cli.evaluate import evaluate
from composer_ft.cli.export import export
from composer_ft.cli.init import init
from composer_ft.cli.report import report
from composer_ft.cli.run_folder import prune, rewind, status, verify

_COMMANDS = [
    init,
    run,
    plan,
    batch,
    drill,
    evaluate,
    export,
    schema,
    status,
    verify,
    report,
    rewind,
    prune,
]


@click.group(commands=_COMMANDS)
@click.version_option(package_name="composer-ft")
def main() -> None:
    """Train with MosaicML Composer so that the same command, run again, gives the same model."""
