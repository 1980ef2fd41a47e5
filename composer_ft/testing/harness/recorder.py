"""The harness inside a launch: write the journal, and send the signal at the kill point."""

import enum
import json
import os
import resource
import signal
import sys
import threading
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from composer_ft.errors import Preempted
from composer_ft.testing.harness import core_hooks

Journal = defaultdict[str, list[Any]]
"""What one rank has recorded in one launch, by topic and in order."""
_TORN_AT_BYTE = 200
_SECONDS_FOR_THE_WRITE = 2.0


class Timing(enum.Enum):
    """When the signal is sent, once the launch has reached its kill point."""

    AT_ONCE = enum.auto()
    AFTER_PENDING_SAVES = enum.auto()  # Otherwise chance would decide where the restart begins.
    IN_THIS_WRITE = enum.auto()
    BEFORE_NEXT_COMMIT = enum.auto()  # The checkpoint's files are written by then, and its manifest is not.


@dataclass(frozen=True)
class KillPoint:
    """Where and how one launch is killed."""

    title: str
    moments: frozenset[Hashable]
    """The signal is due at the first of these that is passed to ``Recorder.reach``."""
    timing: Timing = Timing.AFTER_PENDING_SAVES
    signal: int = signal.SIGKILL
    rank: int | None = None
    """The one rank that gets the signal. With None, rank 0 sends it to every process of the launch."""

    @property
    def exit_code(self) -> int:
        """How a rank should end after the signal: any but SIGKILL lets it save and stop."""
        return -signal.SIGKILL if self.signal == signal.SIGKILL else Preempted.EXIT_CODE


class Recorder:
    """Writes one rank's journal, without a buffer that a kill could lose, and carries out that rank's kill."""

    def __init__(self, path: Path, kill: KillPoint | None) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self._kill = kill
        self._pid = os.getpid()
        self._tearing_thread: threading.Thread | None = None
        core_hooks.keep_every_save()
        if kill is not None and kill.timing is Timing.IN_THIS_WRITE:
            signal.signal(signal.SIGXFSZ, kill_launch)
            core_hooks.watch(self._kill_if_tearing)

    def write(self, topic: str, value: Any) -> None:
        """Add a JSON value to the journal."""
        if self._tearing_thread is not None:  # The limit on file sizes would refuse the journal too.
            self._kill_once_torn()
        os.write(self._descriptor, json.dumps([topic, value]).encode() + b"\n")

    def reach(self, moment: Hashable, in_upload: bool = False) -> None:
        """Report how far the launch has got. If the kill is due, record it as ``"killed"`` and carry it out."""
        kill = self._kill
        if kill is None or moment not in kill.moments:
            return
        self._kill = None
        if kill.timing in (Timing.AFTER_PENDING_SAVES, Timing.BEFORE_NEXT_COMMIT):
            core_hooks.wait_for_all()
        self.write("killed", moment)
        if kill.timing is Timing.BEFORE_NEXT_COMMIT:
            sys.addaudithook(_kill_at_manifest)
        elif kill.timing is Timing.IN_THIS_WRITE and not in_upload:
            # The kernel cuts a file's write short at this size and sends SIGXFSZ. An upload has no such limit.
            self._tearing_thread = threading.current_thread()
            sys.dont_write_bytecode = True  # A late import must not take the kill.
            resource.setrlimit(resource.RLIMIT_FSIZE, (_TORN_AT_BYTE, _TORN_AT_BYTE))
        else:
            os.kill(0 if kill.rank is None else self._pid, kill.signal)

    def _kill_if_tearing(self, event: str, arguments: tuple[Any, ...]) -> None:
        # SIGXFSZ's handler runs on the main thread only, which may be waiting for this one.
        if self._tearing_thread is not None and os.getpid() == self._pid and core_hooks.changed_paths(event, arguments):
            self._kill_once_torn()

    def _kill_once_torn(self) -> None:
        # Other threads leave the kill to the writing one, or the file could still be empty.
        if self._tearing_thread is not None and self._tearing_thread is not threading.current_thread():
            self._tearing_thread.join(_SECONDS_FOR_THE_WRITE)
        kill_launch()


def read_journal(path: Path) -> Journal:
    """Read what a ``Recorder`` has written, except a last line that a kill has cut short."""
    journal: Journal = defaultdict(list)
    text = path.read_text() if path.exists() else ""
    for topic, value in map(json.loads, text.split("\n")[:-1]):
        journal[topic].append(value)
    return journal


def kill_launch(*_: object) -> None:
    """Kill every rank and the loaders' workers, as a lost machine would. Each launch is one process group."""
    os.killpg(0, signal.SIGKILL)


def _kill_at_manifest(event: str, arguments: tuple[Any, ...]) -> None:
    if core_hooks.creates_manifest(event, arguments):
        kill_launch()
