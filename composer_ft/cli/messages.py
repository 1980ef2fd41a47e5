"""Show errors and warnings to the user of a command."""

import contextlib
import io
import sys
import warnings
from collections.abc import Iterator

import click
import rich.text

from composer_ft.errors import CurriculumError, ResumeError
from composer_ft.storage.retry import RestartNeeded, asking_for_a_restart
from composer_ft.utils.logging import escape_controls
from composer_ft.utils.patching import replaced


@contextlib.contextmanager
def plain_messages() -> Iterator[None]:
    """Decorate a command, so that it shows mistakes, refusals and warnings without a traceback or a line of code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A stage's name must not end a job whose locale is ASCII.
    warnings.formatwarning = lambda message, *_, **__: escape_controls(f"Warning: {message}\n")
    warnings.filterwarnings("ignore", "Cannot split tensor")  # Composer's remark on an epoch's short last batch.
    try:
        # All that rich prints passes through this function, which would let the escape character itself through.
        with asking_for_a_restart(), replaced(rich.text, "strip_control_codes", escape_controls):
            yield
    except RestartNeeded:
        raise
    except (CurriculumError, ResumeError) as error:
        raise click.ClickException(escape_controls(_own_words(error))) from None
    except click.ClickException as error:
        error.message = escape_controls(error.message)  # type: ignore[misc]
        raise
    except Exception as error:
        _escape_traceback(error)
        raise


def _own_words(error: Exception) -> str:
    """Take off the traceback that torch puts into the message of an error from a loader's worker."""
    name = type(error).__name__
    message = str(error)
    return message.rpartition(f"{name}: ")[2].rstrip() if message.startswith(f"Caught {name} in ") else message


def _escape_traceback(error: BaseException) -> None:
    """Escape the texts that the traceback of an error in the user's own code will show."""
    with contextlib.suppress(AttributeError):  # It may have no notes, or be frozen.
        error.args = tuple(escape_controls(part) if isinstance(part, str) else part for part in error.args)
        error.__notes__ = [escape_controls(note) for note in error.__notes__]
