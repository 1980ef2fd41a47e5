"""What a rank and ``composer-ft run`` tell each other, through a folder. Under any other launcher it does nothing."""

import contextlib
import json
import os
import signal
import threading
import time
from pathlib import Path

FOLDER = "COMPOSER_FT_LAUNCHER_FOLDER"
PID = "COMPOSER_FT_LAUNCHER_PID"
ELASTIC_SINCE = "COMPOSER_FT_ELASTIC_SINCE"
"""Environment variables. The last is set by an elastic launcher alone, to the Unix time at which it began."""
ALIVE = "alive"
LEAVE = "leave"
REGROUPING = "regrouping"
PLACES = "places.json"
"""Files in the folder."""


def is_elastic() -> bool:
    return ELASTIC_SINCE in os.environ


def show_life() -> None:
    """Have the launcher wait for this rank, which will end by itself, although it has been told to or others have."""
    _touch(ALIVE)


def ask_to_leave() -> None:
    """Have an elastic launcher end with its ranks, where it would start them again."""
    _touch(LEAVE)


def is_regrouping() -> bool:
    """Whether an elastic launcher has sent the signal itself, to start the ranks again with other machines."""
    return is_elastic() and Path(os.environ[FOLDER], REGROUPING).exists()


def take_a_place() -> None:
    """Wait until an elastic launcher knows this rank's number. It starts a rank earlier, for the imports' sake."""
    if not is_elastic():
        return
    path = Path(os.environ[FOLDER], PLACES)
    while not path.exists():
        time.sleep(0.01)
    os.environ.update(json.loads(path.read_text())[int(os.environ["LOCAL_RANK"])])


def stop_when_orphaned() -> None:
    """Stop this rank if its launcher is killed. Otherwise it would train on, and its lock would block the restart."""
    if (launcher := os.environ.get(PID)) is None:
        return

    def watch() -> None:
        while os.getppid() == int(launcher):
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


def _touch(name: str) -> None:
    if (folder := os.environ.get(FOLDER)) is not None:
        with contextlib.suppress(OSError):
            Path(folder, name).touch()
