"""The arguments that several commands take."""

from pathlib import Path

import click

from composer_ft.storage.backend import Backend
from composer_ft.storage.registry import backend_for

file = click.argument("file", type=click.Path(path_type=Path))
overrides = click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")


def open_folder(folder: str) -> Backend:
    """Open a folder that the user has typed, or raise a usage error."""
    try:
        backend = backend_for(folder)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    if backend.root is not None and backend.root.is_file():
        raise click.UsageError(f"{folder} is a file. Give the run's save_folder.")
    return backend
