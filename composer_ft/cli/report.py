"""The ``report`` command."""

import contextlib
import itertools
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import click

from composer_ft.attempts.family import identity
from composer_ft.attempts.history import read_history
from composer_ft.attempts.html import BEGINNING, page
from composer_ft.attempts.text import printable
from composer_ft.cli.arguments import open_folder
from composer_ft.cli.messages import plain_messages
from composer_ft.storage.registry import is_url

_DEFAULT = "report.html"
_SUFFIXES = (".html", ".htm")


@click.command()
@click.argument("folder")
@click.argument("more", nargs=-1, metavar="[FOLDER]... [DESTINATION]")
@click.option("-o", "--output", metavar="DESTINATION", help="The file to write, under any name.")
@plain_messages()
def report(folder: str, more: tuple[str, ...], output: str | None) -> None:
    """Write one run's status, or a comparison of several runs, as one HTML page.

    The page draws the loss, the learning rate, the scores and the restarts. A trunk and its branches share one step
    axis, and tables give their last scores and how their set-ups differ. It has no script and fetches nothing.

    FOLDER is a save_folder, as a path or a URL. DESTINATION is report.html by default. After several folders, it must
    end in .html or be given with --output.

    Example: composer-ft report runs/trunk runs/anneal-* anneals.html
    """
    folders, destination = _split([folder, *more], output)
    if is_url(destination):
        raise click.UsageError(f"The report is written to a local file, and {destination} is a URL.")
    if _is_a_folder(destination):
        raise click.UsageError(f"{destination} is a folder. Give the name of a file to write, such as {_DEFAULT}.")
    backends = {identity(backend.location): backend for backend in map(open_folder, folders)}
    text = page([read_history(backend) for backend in backends.values()])
    path = Path(destination)
    if _holds_something_else(path) and any(path.resolve().is_relative_to(run) for run in backends):
        raise click.UsageError(f"{destination} is one of the run's own files. Choose another destination.")
    _write(path, text)
    click.echo(printable(f"Wrote {destination}."))
    if more == (destination,) and not destination.lower().endswith(_SUFFIXES):
        click.echo(printable(f"It shows {folder} alone: {destination} was no folder, so it is the page."), err=True)


def _split(names: Sequence[str], output: str | None) -> tuple[list[str], str]:
    """Tell the runs from the destination. Among several runs, only a page is that: any other name may be a slip."""
    if output is None and len(names) == 2 and not _is_a_folder(names[1]) and not _is_a_page(names[0]):
        return [names[0]], names[1]
    pages = [name for name in names if _is_a_page(name)]
    folders = [name for name in names if name not in pages] or [names[0]]
    destination = pages.pop() if output is None and pages else output or _DEFAULT
    if output is None and destination in names and _holds_something_else(Path(destination)):
        raise click.UsageError(f"{destination} is neither a run nor a report. To write over it, give it as --output.")
    # A pattern such as runs/* finds earlier reports too.
    if strays := [name for name in pages if not _is_a_report(Path(name))]:
        raise click.UsageError(f"{strays[0]} is no run, and the report goes to {destination}. Give one destination.")
    for name in folders:
        if len(folders) > 1 and not _is_a_folder(name):
            raise click.UsageError(
                f"There is no folder {name}. If it is the file to write, end it in .html or give it as --output."
            )
    return folders, destination


def _is_a_folder(name: str) -> bool:
    if is_url(name):
        return not name.lower().endswith(_SUFFIXES)
    with contextlib.suppress(OSError, RuntimeError):  # RuntimeError: a tilde that names no user.
        return name.endswith("/") or Path(name).expanduser().is_dir()
    return False


def _is_a_page(name: str) -> bool:
    return not _is_a_folder(name) and (name.lower().endswith(_SUFFIXES) or _is_a_report(Path(name)))


def _is_a_report(path: Path) -> bool:
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open(encoding="utf-8", errors="replace") as file:
                return file.read(len(BEGINNING)) == BEGINNING
    return False


def _holds_something_else(path: Path) -> bool:
    with contextlib.suppress(OSError):
        return path.is_file() and path.stat().st_size > 0 and not _is_a_report(path)
    return False


def _write(destination: Path, text: str) -> None:
    """Write the page. A file of that name that is no report is copied first, so that a slip loses nothing."""
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        if _holds_something_else(destination):
            names = (f"{destination}.bak{number or ''}" for number in itertools.count())
            backup = shutil.copy2(destination, next(name for name in names if not os.path.lexists(name)))
            click.echo(printable(f"{destination} was no report. What it held is now in {backup}."), err=True)
        destination.write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise click.ClickException(f"Cannot write {destination}: {error.strerror}.") from None
