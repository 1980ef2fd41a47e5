"""Remove the shared memory that a killed job's ``StreamingDataset`` has left, which can block the next one."""

import contextlib
import fcntl
import os
import signal
from pathlib import Path

_FOLDER = Path("/dev/shm")
_SEGMENTS = (
    "barrier",
    "next_epoch",
    "cache_usage",
    "shard_states",
    "shard_access_times",
    "resume",
    "epoch_shape",
    "epoch_data",
    "locals",  # Last, as it is what reserves the number.
)


def remove_stale_segments() -> None:
    """Unlike the library's own clean-up, this leaves alone what any process has open, in whatever container."""
    if not hasattr(fcntl, "F_SETLEASE") or os.environ.get("LOCAL_RANK", "0") != "0":
        return
    for reservation in filter(_is_unused, _FOLDER.glob("[0-9]" * 6 + "_locals")):
        segments = (reservation.with_name(reservation.name.replace("locals", name)) for name in _SEGMENTS)
        for segment in filter(_is_unused, segments):
            with contextlib.suppress(OSError):
                segment.unlink()


def _is_unused(path: Path) -> bool:
    """Linux grants a write lease only on a file that nobody else has open."""
    try:
        with path.open("rb") as file:
            # If someone opens it now we get a signal, and the default one would end this process.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            return os.fstat(file.fileno()).st_uid == os.getuid()
    except OSError:
        return False
