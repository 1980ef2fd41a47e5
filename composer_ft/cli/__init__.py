"""The ``composer-ft`` command. Composer is imported only by what trains, so help and mistakes show at once."""

import click

from composer_ft.cli import drill, export, init, plan, report, rewind, run, schema, status, verify


@click.group()
@click.version_option(package_name="composer-ft")
def main() -> None:
    """Train with MosaicML Composer so that the same command, run again, gives the same model."""


for command in (
    init.init,
    run.run,
    plan.plan,
    drill.drill,
    export.export,
    schema.schema,
    status.status,
    verify.verify,
    report.report,
    rewind.rewind,
):
    main.add_command(command)
