"""Launch a function again and again in one folder, as a scheduler restarts a preempted job."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from composer_ft.testing.harness.job import Job
from composer_ft.testing.harness.recorder import Journal, KillPoint, Recorder, read_journal


@dataclass(frozen=True)
class Launch:
    """What one launch has left behind. The lists are by rank."""

    kill: KillPoint | None
    codes: list[int | None]
    """The exit codes, with None for a rank that did not end in time."""
    journals: list[Journal]
    logs: list[Path]
    """The files with the ranks' output. Each rank's journal lies beside its log, as ``.jsonl``."""

    def recorded(self, topic: str) -> list[Any]:
        """What all the ranks have recorded under ``topic``."""
        return [value for journal in self.journals for value in journal[topic]]


@dataclass(frozen=True)
class Runner:
    """How launches are forked and waited for."""

    ranks: int
    timeout: float
    """The seconds that one launch may take."""
    connects_ranks: bool
    """Whether the ranks begin with a process group. If not, they connect by themselves, as under a launcher."""
    grace: float = math.inf
    """The seconds that the other ranks get to end, once one has failed or been killed."""

    def run(self, main: Callable[[Recorder], None], folder: Path, kills: Iterable[KillPoint] = ()) -> Iterator[Launch]:
        """Launch ``main`` on every rank, once for each of ``kills`` and then once with no kill.

        Logs and journals go into ``folder``. Each launch is yielded when it has ended, before the next begins.
        """
        folder.mkdir(parents=True, exist_ok=True)
        for number, kill in enumerate([*kills, None], start=1):
            yield self._launch(main, folder / f"launch-{number}", kill)

    def _launch(self, main: Callable[[Recorder], None], prefix: Path, kill: KillPoint | None) -> Launch:
        logs = [Path(f"{prefix}-rank-{rank}.log" if self.ranks > 1 else f"{prefix}.log") for rank in range(self.ranks)]
        journals = [log.with_suffix(".jsonl") for log in logs]

        def in_rank(rank: int) -> None:
            sends_signal = kill is not None and rank == (kill.rank or 0)
            main(Recorder(journals[rank], kill if sends_signal else None))

        with Job(in_rank, self.ranks, logs, prefix.with_suffix(".rendezvous") if self.connects_ranks else None) as job:
            codes = job.wait(self.timeout, self.grace)
        return Launch(kill, codes, [read_journal(path) for path in journals], logs)
