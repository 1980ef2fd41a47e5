"""Run a script once, under a probe, and read what it has written down."""

import json
import signal
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from composer.core import Callback

from composer_ft import parallel, tree
from composer_ft.checkpoint import optimizer, sharded
from composer_ft.errors import Preempted
from composer_ft.testing.job import Job
from composer_ft.testing.probe import Kill, Probe

Script = Callable[[Path, Callback], Any]


@dataclass(frozen=True)
class Launch:
    journal: list[dict[str, Any]]
    ending: dict[str, Any] | None
    """The weights, the optimizer's state and what the script returned; None if the launch was killed."""

    def values(self, key: str) -> list[Any]:
        return [entry[key] for entry in self.journal if key in entry]


def launch(
    script: Script, folder: Path, notes: Path, kill: Kill | None, timeout: float, ranks: int, is_reference: bool
) -> list[Launch]:
    """Run ``script`` on ``folder``, with each rank's output and journal under the new folder ``notes``."""
    places = [notes / f"rank-{rank}" if ranks > 1 else notes for rank in range(ranks)]
    for place in places:
        place.mkdir(parents=True)

    def in_rank(rank: int) -> None:
        own_kill = kill if kill is not None and rank == (kill.rank or 0) else None
        _in_child(script, folder, places[rank], Probe(folder, places[rank] / "journal", own_kill, is_reference))

    with Job(in_rank, ranks, [place / "output" for place in places], notes / "rendezvous") as job:
        codes = job.wait(timeout)
    if None in codes or not _are_expected(codes, kill):
        how = f"did not end within {timeout:g} s" if None in codes else f"failed with exit code {_listed(codes)}"
        outputs = "\n".join((place / "output").read_text(errors="replace")[-4000:] for place in places)
        raise AssertionError(f"The script {how}:\n{outputs}")
    return [_read(place, has_ended=not any(codes)) for place in places]


def _are_expected(codes: list[int | None], kill: Kill | None) -> bool:
    if kill is None or not any(codes):
        return not any(codes)
    if kill.signal == signal.SIGKILL:
        return codes[kill.rank or 0] == -signal.SIGKILL
    return set(codes) == {Preempted.EXIT_CODE}


def _listed(codes: list[int | None]) -> str:
    return ", ".join(map(str, codes))


def _read(notes: Path, has_ended: bool) -> Launch:
    lines = (notes / "journal").read_text().splitlines() if (notes / "journal").exists() else []
    # The child has just written this file, and the script may return any object. CUDA would not survive the next fork.
    ending = torch.load(notes / "ending", map_location="cpu", weights_only=False) if has_ended else None
    return Launch(list(map(json.loads, lines)), ending)


def _in_child(script: Script, folder: Path, notes: Path, probe: Probe) -> None:
    returned = script(folder, probe)
    if (state := probe.state) is None:
        raise AssertionError("The script must pass its second argument to the trainer, among the callbacks.")
    probe.script_has_ended()
    parallel.reshard(state)
    ending = {"weights": state.model.state_dict(), "optimizer": optimizer.capture(state), "returned": returned}
    torch.save(tree.mapped(ending, lambda path, value: sharded.local_part(value)), notes / "ending")
