"""The interface to a place that holds a run's files.

To add a kind of storage, subclass ``Backend`` and list its URL scheme in ``registry.SCHEMES``. ``local`` and
``object_store`` are the two examples. The commit protocol is the same for all, so a backend only moves bytes.
"""

import abc
import contextlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol, TypeVar

PARTIAL = ".partial"
"""The suffix of a file that is about to get its real name."""

Result = TypeVar("Result")


class Sink(Protocol):
    """A file that is being written, from start to end."""

    def write(self, chunk: Any, /) -> int:
        """Write all of ``chunk``, a buffer of bytes that is valid during the call only, and return its length."""


class Range(NamedTuple):
    """Some bytes of a file that several threads or ranks write at once."""

    offset: int
    content: Callable[[], Any]
    """Gives their buffer. It is called only when they are written, as it may have to copy them from a GPU."""


class Backend(abc.ABC):
    """The files of one run's folder. Names are relative to the folder, and use slashes.

    Every failure must be an ``OSError``, and a ``FileNotFoundError`` only if the file is known not to exist: otherwise
    an outage would pass for a damaged checkpoint or an empty folder. Several threads may call the methods at once.
    """

    location: str
    """The absolute path or the URL, without a final slash. ``backend_for`` must accept it, also with a subfolder."""
    root: Path | None = None
    """The folder, if it is in the file system. Without one, a run has no lock and no symlinks."""

    @abc.abstractmethod
    def names(self, folder: str = "") -> list[str]:
        """List the files and folders directly within ``folder``, sorted. A folder that does not exist is empty."""

    @abc.abstractmethod
    def exists(self, name: str) -> bool:
        """Say whether a file exists. Training waits for the answer, so fail soon rather than retry for long."""

    @abc.abstractmethod
    def read(self, name: str) -> BinaryIO:
        """Open a file for reading. It must support ``seek`` and ``readinto``."""

    @abc.abstractmethod
    def create(self, name: str, size: int = 0) -> contextlib.AbstractContextManager[Sink]:
        """Open a new file of about ``size`` bytes, and any folders above it. It must be durable when the block ends."""

    @abc.abstractmethod
    def publish(self, name: str, content: bytes) -> None:
        """Create a small file durably and atomically, or raise ``FileExistsError``. This commits a checkpoint."""

    @abc.abstractmethod
    def overwrite(self, name: str, content: bytes) -> None:
        """Create or replace a small file. No resume depends on it, so it need not be durable, and should be quick."""

    @abc.abstractmethod
    def delete(self, name: str) -> None:
        """Delete a file, or a folder with its files and unfinished uploads. A missing name is not an error."""

    @abc.abstractmethod
    def check_writable(self) -> None:
        """Raise, before any training, the error that the first save would raise."""

    @property
    def can_append(self) -> bool:
        """Optional: whether bytes appended to an open file under ``root`` show at once. In a bucket they do not."""
        return False

    @property
    def publishes_atomically(self) -> bool:
        """Optional: False if two machines can both succeed in publishing one name, as in some mounted buckets."""
        return True

    @property
    def can_write_ranges(self) -> bool:
        """Optional: whether it has ``write_ranges``."""
        return False

    def write_ranges(self, name: str, ranges: Sequence[Range], check: Callable[[], None]) -> None:
        """Optional: write these durably into a file, whose other bytes come from other processes.

        ``check`` is called before each range, and may raise.
        """
        raise NotImplementedError

    def map(self, read: Callable[[Any], Result], names: Iterable[Any]) -> list[Result]:
        """Optional: ``read`` many small files. Do so in parallel where each takes a round trip."""
        return [read(name) for name in names]

    def unfinished(self) -> list[str]:
        """Optional: list the top-level folders that hold unfinished uploads, which ``names`` does not show."""
        return []

    def point(self, name: str, target: str) -> None:
        """Optional: make ``name`` a symlink to ``target``. It must not raise, nor replace a real file."""
        return None


def is_within(one: Backend, other: Backend) -> bool:
    """Whether ``one`` is the folder of ``other``, or lies in it."""
    inner, outer = (backend.location if backend.root is None else backend.root.resolve() for backend in (one, other))
    return f"{inner}/".startswith(f"{outer}/")
