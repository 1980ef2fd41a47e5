"""Choose the backend for a folder or a URL. This is the one place to register a new backend."""

import re
from collections.abc import Callable
from pathlib import Path

from composer_ft.errors import CheckpointError
from composer_ft.storage.backend import Backend
from composer_ft.storage.local import LocalBackend
from composer_ft.storage.object_store.backend import ObjectStoreBackend
from composer_ft.utils.logging import warn

SCHEMES: dict[str, Callable[[str], Backend]] = dict.fromkeys(("s3", "gs", "az"), ObjectStoreBackend)
"""For each URL scheme, what makes a backend from the whole URL. A backend imports its client library on first use."""
_URL = re.compile(r"\s*([A-Za-z][A-Za-z0-9+.-]*):/")
"""One slash is enough: ``dbfs:/`` has no more, and ``pathlib`` drops the second of ``s3://``."""


def backend_for(place: str | Path) -> Backend:
    """Return the backend for a path, or for a URL with one of the ``SCHEMES``."""
    text = str(place)
    if not is_url(text):
        return LocalBackend(Path(text).expanduser())
    if (problem := why_not_served(text)) is None:
        return SCHEMES[text.partition(":")[0]](text)
    if "://" in text or not Path(text, "manifests").is_dir():
        raise CheckpointError(problem)
    # An older release took it for a path, and that run has to resume.
    warn(f"{text} is no URL that is served: this run lies in the local folder {Path(text).absolute()}.")
    return LocalBackend(Path(text))


def is_url(place: str) -> bool:
    return _URL.match(place) is not None


def why_not_served(place: str) -> str | None:
    """Say what is wrong with a URL, or return None for a good one or a path."""
    match = _URL.match(place)
    if match is None or (match[1] in SCHEMES and place.startswith(f"{match[1]}://")):
        return None
    if (scheme := match[1].lower()) in SCHEMES:
        return f"A URL begins with exactly {scheme}://. Pass it as text, as a Path drops the second slash."
    known = ", ".join(f"{name}://" for name in SCHEMES)
    slashes = "//" if place[match.end() :].startswith("/") else "/"
    return f"Cannot keep files at {match[1]}:{slashes}. Use {known} or a folder."
