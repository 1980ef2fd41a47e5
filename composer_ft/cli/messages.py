"""Show errors and warnings to the user of a command."""

import contextlib
import io
import sys
import warnings
from collections.abc import Iterator

import click

from composer_ft.errors import CurriculumError, ResumeError
from composer_ft.storage.retry import RestartNeeded, asking_for_a_restart


@contextlib.contextmanager
def plain_messages() -> Iterator[None]:
    """Decorate a command, so that it shows mistakes, refusals and warnings without a traceback or a line of code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A stage's name must not end a job whose locale is ASCII.
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    warnings.filterwarnings("ignore", "Cannot split tensor")  # Composer's remark on an epoch's short last batch.
    try:
        with asking_for_a_restart():
            yield
    except RestartNeeded:
        raise
    except (CurriculumError, ResumeError) as error:
        raise click.ClickException(str(error)) from None
