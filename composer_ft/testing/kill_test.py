"""Compare killed runs of a script with a run that nobody interrupted."""

import functools
import itertools
import shutil
import signal
import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
from composer.core import Callback

from composer_ft.checkpoint import sharded
from composer_ft.composer_adapter import parallel
from composer_ft.composer_adapter.state import payload
from composer_ft.testing.harness.recorder import Recorder
from composer_ft.testing.harness.runner import Launch, Runner
from composer_ft.testing.probe import Kill, Probe, kill_point
from composer_ft.torch_utils.equality import first_difference
from composer_ft.utils import tree


@dataclass(frozen=True)
class Outcome:
    """How a run ended, and the history that led there. Work that a kill has lost is not part of it.

    Args:
        steps: The number of steps trained.
        samples: A digest of each step's batch.
        rates: Each step's learning rates, with None for one that the optimizer chooses.
        events: Composer's events in order, such as ``"batch_end at batch 3"``.
        weights: The model's final ``state_dict``.
        optimizer: The optimizer's final state.
        returned: What the script returned.

    Example:
        >>> assert KillTest(script, tmp_path).check(Kill("batch_end", 7)).steps == 20
    """

    steps: int
    samples: list[str]
    rates: list[list[float | None]]
    events: list[str]
    weights: dict[str, Any]
    optimizer: dict[str, Any]
    returned: Any


_FIELDS = tuple(field.name for field in fields(Outcome))


class KillTest:
    """Runs a script in forked processes, kills or signals them, and compares the result bit for bit.

    Args:
        script: Trains with ``folder`` as its ``save_folder`` and ``probe`` among its callbacks.
        scratch: Where to put the runs. Those that fail stay there.
        compare: The fields of ``Outcome`` that must match.
        timeout: The seconds that one launch may take.
        ranks: The number of processes in each launch. Every rank is compared. They begin connected through gloo,
            unless a GPU is visible.

    Example:
        >>> def script(folder, probe):
        ...     trainer = Trainer(model=build(), callbacks=[probe], save_folder=folder, autoresume=True, ...)
        ...     trainer.fit(...)
        >>> test = KillTest(script, tmp_path)
        >>> test.sweep()
    """

    def __init__(
        self,
        script: Callable[[Path, Callback], Any],
        scratch: str | Path,
        compare: Collection[str] = ("steps", "samples", "rates", "events", "weights", "optimizer", "returned"),
        timeout: float = 300,
        ranks: int = 1,
    ) -> None:
        if not compare or not set(compare) <= set(_FIELDS):
            raise ValueError(f"compare takes one or more of {_FIELDS}, not {compare!r}.")
        if isinstance(ranks, bool) or not isinstance(ranks, int) or ranks < 1:
            raise ValueError(f"ranks is the number of processes in each launch, 1 or more, not {ranks!r}.")
        if not timeout > 0:
            raise ValueError(f"timeout is the seconds that one launch may take, above 0, not {timeout!r}.")
        self._script = script
        self._compared = [name for name in _FIELDS if name in compare]
        # With a GPU, only the script's trainer knows which backend it needs. This count leaves CUDA alone.
        self._runner = Runner(ranks, timeout, connects_ranks=not torch.cuda.device_count())
        self._scratch = Path(scratch).resolve()
        self._scratch.mkdir(parents=True, exist_ok=True)

    @property
    def reference(self) -> Outcome:
        """Rank 0's outcome without any kill."""
        return self._reference_outcomes[0]

    def points(self) -> list[Kill]:
        """List every moment of the uninterrupted run, in order."""
        return [Kill(at, count) for at, count in self._reference_launch.journals[0]["moment"]]

    def check(self, *kills: Kill) -> Outcome:
        """Kill one launch after another, let a last one finish, and return rank 0's outcome.

        Args:
            *kills: Where to kill the first launch, the second, and so on.

        Raises:
            AssertionError: A restart failed, redid saved work, or ended unlike the reference; or a kill never came.

        Example:
            >>> test.check(Kill("batch_end", 7), Kill("write", 2))
        """
        ranks = self._runner.ranks
        for kill in kills:
            if kill.rank is not None and not 0 <= kill.rank < ranks:
                raise ValueError(f"{kill} names a rank that a launch with ranks={ranks} does not have.")
        references = self._reference_outcomes
        folder = Path(tempfile.mkdtemp(dir=self._scratch, prefix="killed-"))
        try:
            launches = self._run(folder, kills)
            outcomes = [_outcome(launches, rank) for rank in range(ranks)]
            for rank, name in itertools.product(range(ranks), self._compared):
                if where := _difference(getattr(references[rank], name), getattr(outcomes[rank], name)):
                    whose = f" of rank {rank}" if ranks > 1 else ""
                    raise AssertionError(f"The {name}{whose} differ from the reference's{where}.")
        except AssertionError as error:
            raise AssertionError(f"After {', '.join(map(str, kills)) or 'no kill'}, in {folder}: {error}") from None
        shutil.rmtree(folder)
        return outcomes[0]

    def sweep(self, points: Iterable[Kill] | None = None) -> int:
        """Run one ``check`` for each kill point, and return their number.

        Args:
            points: The kills to check, by default all of ``points()``.

        Example:
            >>> test.sweep(point for point in test.points() if point.at == "write")
        """
        kills = self.points() if points is None else list(points)
        failures = []
        for kill in kills:
            try:
                self.check(kill)
            except AssertionError as error:
                failures.append(str(error))
        if failures:
            raise AssertionError("\n".join([f"{len(failures)} of {len(kills)} points failed.", *failures[:5]]))
        return len(kills)

    @functools.cached_property
    def _reference_launch(self) -> Launch:
        (launch,) = self._run(Path(tempfile.mkdtemp(dir=self._scratch, prefix="reference-")), (), is_reference=True)
        if not launch.journals[0]["saved"]:
            raise AssertionError("The script saved no checkpoint. Its first argument must be the save_folder.")
        return launch

    @functools.cached_property
    def _reference_outcomes(self) -> list[Outcome]:
        return [_outcome([self._reference_launch], rank) for rank in range(self._runner.ranks)]

    @functools.cached_property
    def _rewound_steps(self) -> set[int]:
        """Those that a ``SpikeGuard`` trains twice. A stop need not save what is about to be given up."""
        return {step for step, count in Counter(_steps_of(self._reference_launch)).items() if count > 1}

    def _run(self, folder: Path, kills: Iterable[Kill], is_reference: bool = False) -> list[Launch]:
        """Run the launches, and check how each has begun and ended."""
        main = functools.partial(self._in_rank, folder / "run", is_reference)
        launches = []
        saved = 0
        for number, launch in enumerate(self._runner.run(main, folder, map(kill_point, kills)), start=1):
            self._check_exit_codes(launch)
            if launch.kill is not None and not launch.recorded("killed"):
                raise AssertionError(f"Launch {number} ended before it came to {launch.kill.title}.")
            # A run that starts over also ends on the right weights, so look at where it began.
            steps = _steps_of(launch)
            if steps and steps[0] < saved and steps[0] not in self._rewound_steps:
                raise AssertionError(f"Launch {number} began at step {steps[0]}, although {saved} steps were saved.")
            saved = [saved, *launch.journals[0]["saved"]][-1]
            if launch.kill is not None and launch.kill.signal != signal.SIGKILL and steps:
                saved = steps[-1] + 1
            launches.append(launch)
        return launches

    def _in_rank(self, save_folder: Path, is_reference: bool, recorder: Recorder) -> None:
        """Run the script in a forked rank, and save how it ends beside that rank's log."""
        probe = Probe(save_folder, recorder, is_reference)
        returned = self._script(save_folder, probe)
        if (state := probe.state) is None:
            raise AssertionError("The script must pass its second argument to the trainer, among the callbacks.")
        probe.script_has_ended()
        parallel.reshard(state)
        ending = {
            "weights": state.model.state_dict(),
            "optimizer": payload.optimizers_entry(state),
            "returned": returned,
        }
        torch.save(tree.mapped(ending, lambda path, value: sharded.local_part(value)), recorder.path.with_suffix(".pt"))

    def _check_exit_codes(self, launch: Launch) -> None:
        kill = launch.kill
        if None in launch.codes:
            problem = f"did not end within {self._runner.timeout:g} s"
        else:
            # After a SIGKILL of one rank, the others may end in any way.
            codes = [launch.codes[kill.rank or 0]] if kill and kill.signal == signal.SIGKILL else launch.codes
            if not any(launch.codes) or (kill and set(codes) == {kill.exit_code}):
                return
            problem = f"failed with exit code {', '.join(map(str, launch.codes))}"
        output = "\n".join(log.read_text(errors="replace")[-4000:] for log in launch.logs)
        raise AssertionError(f"The script {problem}:\n{output}")


def _steps_of(launch: Launch) -> list[int]:
    return [entry["step"] for entry in launch.journals[0]["history"] if "step" in entry]


def _outcome(launches: Sequence[Launch], rank: int) -> Outcome:
    """Join one rank's journals. Where a restart has repeated work, the later launch counts."""
    entries = {entry["position"]: entry for launch in launches for entry in launch.journals[rank]["history"]}
    history = [entries[position] for position in range(launches[-1].journals[rank]["length"][0])]
    steps = [entry for entry in history if "step" in entry]
    # Our own fork wrote this file, and the script may return any object. CUDA would not survive the next fork.
    ending = torch.load(launches[-1].logs[rank].with_suffix(".pt"), map_location="cpu", weights_only=False)
    return Outcome(
        steps=len(steps),
        samples=[step["samples"] for step in steps],
        rates=[step["rates"] for step in steps],
        events=[entry["event"] for entry in history],
        **ending,
    )


def _difference(expected: Any, found: Any) -> str | None:
    """Say where two values differ, as the end of a sentence."""
    if (path := first_difference(expected, found)) is None:
        return None
    if isinstance(expected, list) and isinstance(found, list):
        for index, (one, other) in enumerate(zip(expected, found, strict=False)):
            if first_difference(one, other) is not None:
                return f", first at index {index}: {other!r:.200} instead of {one!r:.200}"
    return f" at {path.strip()}" if path else f": {found!r:.200} instead of {expected!r:.200}"
