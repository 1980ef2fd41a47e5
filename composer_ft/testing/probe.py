"""The harness's side inside a launch: write down what happens, and die at the chosen moment."""

import json
import os
import resource
import signal as signals
import sys
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from composer.callbacks import CheckpointSaver
from composer.core import Callback, Event, State
from composer.loggers import Logger

from composer_ft.checkpoint import flight
from composer_ft.checkpoint.attempts import ATTEMPTS
from composer_ft.checkpoint.commit import COMMIT_EVENT
from composer_ft.checkpoint.lock import LOCK_FILE
from composer_ft.equality import bytes_of

_PLACES = ("file", "write", "exit")
_FILE_OPERATIONS = ("os.mkdir", "os.link", "os.symlink", "os.rename", "os.remove", "os.rmdir")
_EVENTS_OF_EVERY_START = (Event.INIT, Event.BEFORE_LOAD, Event.AFTER_LOAD)
_BESIDE_THE_CHECKPOINTS = ((ATTEMPTS,), (LOCK_FILE,), ())
_TORN_AT_BYTE = 200


@dataclass(frozen=True)
class Kill:
    """A moment at which to send a signal.

    Attributes:
        at: A Composer event such as ``"batch_end"``; ``"file"``, just before an operation that changes the run's
            folder; ``"write"``, part-way through writing a file there; or ``"exit"``, after the script's last line.
        count: Which occurrence within one launch, from 1.
        signal: With any but SIGKILL, the run must save, exit 75, and repeat no step.
        rank: The one rank that gets the signal, at its own moment. By default rank 0's moment counts, and every
            process gets it, loaders' workers too.
    """

    at: str
    count: int = 1
    signal: int = signals.SIGKILL
    rank: int | None = None

    def __post_init__(self) -> None:
        if self.at not in (*_PLACES, *(event.value for event in Event)) or self.count < 1:
            raise ValueError(f"{self} needs a count from 1, and an event's name in lower case or one of {_PLACES}.")
        if self.at == "write" and (self.signal != signals.SIGKILL or self.rank is not None):
            raise ValueError(f"{self} cannot be: a torn write always kills every process.")


class Probe(Callback):
    """Writes a journal outside the run's folder. A checkpoint holds only how far the journal had got."""

    def __init__(self, folder: Path, journal: Path, kill: Kill | None, is_reference: bool) -> None:
        self.state: State | None = None
        self._folder = folder
        self._journal = os.open(journal, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self._kill = kill
        self._pid = os.getpid()
        self._moments: Counter[str] = Counter()
        self._place = self._steps = 0
        self._step: dict[str, Any] = {}
        self._is_captured = self._is_written = self._is_tearing = False
        self._is_reference = is_reference
        self._steps_at: dict[int, int] = {}
        if kill is not None and kill.at == "write":
            signals.signal(signals.SIGXFSZ, _die)
        sys.addaudithook(self._audit)

    def state_dict(self) -> dict[str, Any]:
        if self.state is not None:
            self._is_captured = any(isinstance(each, CheckpointSaver) for each in self.state.callbacks)
            self._steps_at[int(self.state.timestamp.batch)] = self._steps
        return {"place": self._place, "steps": self._steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._place, self._steps = state["place"], state["steps"]

    def run_event(self, event: Event, state: State, logger: Logger) -> None:
        self.state = state
        if self._is_reference:  # So that its moments come in one order.
            flight.wait_for_all()
        self._note_finished_save()
        if event is Event.BATCH_START:
            self._step = {"step": self._steps, "samples": _digest(state.batch)}
        elif event is Event.AFTER_TRAIN_BATCH:
            self._step["rates"] = [float(group["lr"]) for each in state.optimizers for group in each.param_groups]
        if event not in _EVENTS_OF_EVERY_START:
            label = f"{event.value} at batch {int(state.timestamp.batch)}"
            self._write(place=self._place, event=label, **(self._step if event is Event.BATCH_END else {}))
            self._place += 1
            self._steps += event is Event.BATCH_END
        self._reach(event.value)

    def script_has_ended(self) -> None:
        self._note_finished_save()
        self._write(length=self._place)
        self._reach("exit")

    def _note_finished_save(self) -> None:
        """Composer's own saver announces no commit."""
        if self._is_written:
            self._write(saved=self._steps)
        self._is_captured = self._is_written = False

    def _reach(self, moment: str) -> None:
        self._moments[moment] += 1
        self._write(moment=moment, count=self._moments[moment])
        kill = self._kill
        if kill is None or (kill.at, kill.count) != (moment, self._moments[moment]):
            return
        if kill.signal == signals.SIGKILL and moment not in ("file", "write"):
            flight.wait_for_all()  # Or chance would decide where the restart begins.
        self._write(signalled=True)
        if moment != "write":
            os.kill(0 if kill.rank is None else self._pid, kill.signal)
            return
        # The kernel cuts the write short at this size and sends SIGXFSZ.
        self._is_tearing = True
        resource.setrlimit(resource.RLIMIT_FSIZE, (_TORN_AT_BYTE, _TORN_AT_BYTE))

    def _audit(self, name: str, arguments: tuple[Any, ...]) -> None:
        if os.getpid() != self._pid:
            return
        if self._is_tearing and name in ("open", "os.listdir", *_FILE_OPERATIONS):
            _die()  # A handler runs on the main thread only, which may be waiting for this one.
        if name == COMMIT_EVENT:
            self._write(saved=self._steps_at.get(arguments[1], self._steps))
        elif name == "composer_ft.change":
            self._reach("file")
        elif name == "composer_ft.upload":
            self._reach("write")
            if self._is_tearing:
                _die()
        else:
            self._audit_file(name, arguments)

    def _audit_file(self, name: str, arguments: tuple[Any, ...]) -> None:
        writes = name == "open" and bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))
        if not (writes or name in _FILE_OPERATIONS):
            return
        paths = [os.fsdecode(each) for each in arguments[:2] if isinstance(each, str | bytes | os.PathLike)]
        within_rmtree = name == "os.remove" and arguments[1] not in (None, -1)
        inside = [Path(path).relative_to(self._folder) for path in paths if Path(path).is_relative_to(self._folder)]
        # Records are also written by the clock, which would shift the count.
        if within_rmtree or any(path.parts[:1] not in _BESIDE_THE_CHECKPOINTS for path in inside):
            self._reach("file")
            if writes:
                self._is_written = self._is_captured
                self._reach("write")

    def _write(self, **entry: Any) -> None:
        if self._is_tearing:  # The limit on files would refuse the journal too.
            time.sleep(0.05)
            _die()
        os.write(self._journal, json.dumps(entry).encode() + b"\n")


def _die(*_: object) -> None:
    """Take the loader's workers along, as a lost machine would. Each launch leads its own process group."""
    os.killpg(0, signals.SIGKILL)


def _digest(batch: Any) -> str:
    if isinstance(batch, torch.Tensor):
        batch = bytes_of(batch).numpy()
    if isinstance(batch, np.ndarray):
        return xxhash.xxh3_64_hexdigest(batch.tobytes())
    if isinstance(batch, Mapping):
        batch = list(batch.items())
    text = "".join(map(_digest, batch)) if isinstance(batch, list | tuple) else repr(batch)
    return xxhash.xxh3_64_hexdigest(text.encode())
