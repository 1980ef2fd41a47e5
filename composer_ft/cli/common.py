"""What the commands have in common."""

import contextlib
import io
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from composer_ft.checkpoint.files import Files, files_at
from composer_ft.errors import CurriculumError, ResumeError

if TYPE_CHECKING:
    from composer_ft.curriculum.schema import Curriculum
    from composer_ft.curriculum.source import Source

overrides = click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")


def read(file: Path, overrides: Sequence[str]) -> "tuple[Source, Curriculum]":
    from composer_ft.curriculum import check, source

    found = source.read(file, overrides)
    return found, check.validate(found)


def run_folder(place: str) -> Files:
    try:
        files = files_at(place)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    if files.root is not None and files.root.is_file():
        raise click.UsageError(f"{place} is a file. Give the run's save_folder.")
    return files


@contextlib.contextmanager
def plain_messages() -> Iterator[None]:
    """Show mistakes, refusals and warnings without any traceback or line of code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A stage's name must not end a job whose locale is ASCII.
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    warnings.filterwarnings("ignore", "Cannot split tensor")  # Composer's remark on an epoch's short last batch.
    try:
        yield
    except (CurriculumError, ResumeError) as error:
        raise click.ClickException(str(error)) from None
