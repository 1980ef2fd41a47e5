"""Run a script once, in a fork of this process, which spares it the seconds that importing Composer takes."""

import gc
import json
import multiprocessing
import os
import random
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from composer.core import Callback
from composer.utils import get_composer_env_dict

from composer_ft.checkpoint import optimizer
from composer_ft.data.shared_memory import remove_stale_segments
from composer_ft.testing.probe import Kill, Probe

Script = Callable[[Path, Callback], Any]


@dataclass(frozen=True)
class Launch:
    journal: list[dict[str, Any]]
    ending: dict[str, Any] | None
    """The weights, the optimizer's state and what the script returned; None if the launch was killed."""

    def values(self, key: str) -> list[Any]:
        return [entry[key] for entry in self.journal if key in entry]


def launch(script: Script, folder: Path, notes: Path, kill: Kill | None, timeout: float) -> Launch:
    """Run ``script`` on ``folder``, with its output and journal in the new folder ``notes``."""
    notes.mkdir(parents=True)
    get_composer_env_dict()  # Slow the first time in a process, so do it before the fork.
    process = multiprocessing.get_context("fork").Process(target=_in_child, args=(script, folder, notes, kill))
    gc.freeze()  # Or the child's first collection would copy every page.
    try:
        process.start()
        process.join(timeout)
    finally:
        gc.unfreeze()
        if (timed_out := process.is_alive()) and process.pid is not None:
            os.killpg(process.pid, signal.SIGKILL)
            process.join()

    was_killed = kill is not None and process.exitcode == -signal.SIGKILL
    if timed_out or (process.exitcode != 0 and not was_killed):
        how = f"did not end within {timeout:g} s" if timed_out else f"failed with exit code {process.exitcode}"
        raise AssertionError(f"The script {how}:\n{(notes / 'output').read_text(errors='replace')[-4000:]}")
    journal = [json.loads(line) for line in (notes / "journal").read_text().splitlines()]
    # The child has just written this file, and the script may return any object.
    return Launch(journal, None if was_killed else torch.load(notes / "ending", weights_only=False))


def _in_child(script: Script, folder: Path, notes: Path, kill: Kill | None) -> None:
    os.setsid()
    sys.stdout = sys.stderr = (notes / "output").open("w", buffering=1)
    for descriptor in (1, 2):
        os.dup2(sys.stdout.fileno(), descriptor)
    # OpenMP's threads do not survive a fork.
    torch.set_num_threads(1)
    # A real restart does not inherit a random state, so a fork must not either.
    random.seed()
    np.random.seed()
    torch.default_generator.seed()

    remove_stale_segments()  # As importing the trainer does in a new process.

    probe = Probe(folder, notes / "journal", kill)
    returned = script(folder, probe)
    if (state := probe.state) is None:
        raise AssertionError("The script must pass its second argument to the trainer, among the callbacks.")
    probe.script_has_ended()
    ending = {"weights": state.model.state_dict(), "optimizer": optimizer.capture(state), "returned": returned}
    torch.save(ending, notes / "ending")
