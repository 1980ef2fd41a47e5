"""Record each step's fingerprint, and compare those of the steps that a restart redoes."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch

from composer_ft.attempts.recorder import AttemptRecorder
from composer_ft.checkpoint.fit_state import FitState, Hardware
from composer_ft.ledger.config_diff import Config
from composer_ft.ledger.records import FitRecord
from composer_ft.resume_check import comparison, fingerprint, messages
from composer_ft.resume_check.comparison import CONDITIONS, ROUNDING, Comparison, Outcome, Part, Step
from composer_ft.resume_check.record import Origin, Recorded, StepRecord, read_steps
from composer_ft.storage.backend import Backend
from composer_ft.torch_utils.determinism import uses_deterministic_kernels
from composer_ft.utils.coordinator import Coordinator
from composer_ft.utils.logging import first_few, warn

_ROUNDING_IN_FLOAT32 = 1e-5
_ROUNDING_IN_LESS = 5e-2


class ResumeCheck:
    """One attempt's resume check. All ranks call each method together.

    The result goes into the record of ``attempt``. ``allowed`` has the keys of ``allow_changes``.
    """

    def __init__(
        self, backend: Backend, attempt: AttemptRecorder, coordinator: Coordinator, allowed: Collection[str]
    ) -> None:
        self._backend = backend
        self._attempt = attempt
        self._coordinator = coordinator
        self._allowed = allowed
        self._record = StepRecord(backend, attempt.name, coordinator.rank)
        self._saved_by: str | None = None
        self._suspects: Sequence[str] = ()
        self._origin: Origin | None = None
        self._recorded: Recorded = {}
        self._comparison: Comparison | None = None
        """While steps are being compared."""
        self._result: str | None = None
        self._processors: list[str] | None = None
        self._setup: Config = {}
        self._equal_parts: dict[int, Part] = {}
        """By the id of a recorded configuration."""
        self._title = ""
        self._warnings: Sequence[str] = ()
        self._finished: tuple[int, Step] | None = None
        """The step that is still to be compared."""
        self._parts: list[str] = []
        """Of the fingerprint of the step that is running. Empty if it needs none."""

    def restored(self, saved_by: str | None, problems: list[str], suspects: Sequence[str]) -> None:
        """Note the checkpoint that has just been loaded, and warn if some of it could not be put back.

        This much can be checked after a clean stop too, when no step is redone.
        """
        self._saved_by = saved_by or ""
        self._suspects = suspects
        found = self._coordinator.all_gather("Checking the restart", lambda: problems)
        if problems := list(dict.fromkeys(problem for of_rank in found for problem in of_rank)):
            finding = f"The restart could not put back all that was saved: {first_few(problems)}."
            self._differed(finding, f"{finding} Build these objects before the fit, in the same way in every attempt.")

    def begin_fit(self, state: FitState, record: FitRecord, index: int, warnings: Sequence[str], is_new: bool) -> None:
        """Call it after the attempt's own ``begin_fit``. ``is_new`` says that the run replaces an older one."""
        self._title = record.title(index)
        self._warnings = warnings
        self._setup = {**record.setup, CONDITIONS: self._conditions(state, index)}
        self._setup["total_duration"] = {"total_duration": str(record.horizon)}
        self._equal_parts = {}
        step = self._attempt.step_of(state.batch)
        if self._origin is None:
            self._origin = Origin(self._saved_by, step)
            if self._result is None and not is_new:
                self._recorded = read_steps(self._backend, self._origin, self._coordinator.rank, but=self._attempt.name)
                self._comparison = Comparison() if self._coordinator.max(bool(self._recorded)) else None
        self._record.begin_fit(step, self._origin, self._setup)

    def see_batch(self, state: FitState, batch: Any) -> None:
        """Before any hook has seen the batch."""
        self._parts = []
        if self._comparison is not None or self._record.wants(self._attempt.step_of(state.batch)):
            self._parts = [*fingerprint.batch_digests(batch), *fingerprint.rng_digests()]

    def begin_step(self, state: FitState) -> None:
        if self._parts:
            self._parts.append(state.learning_rates_as_text())

    def end_step(self, state: FitState) -> None:
        if not self._parts:
            return
        step = self._attempt.step_of(state.batch - 1)
        now = Step._make([*self._parts, repr(state.loss)])
        if self._record.wants(step):
            self._record.add(step, now)
        self._finished = step, now

    def compare(self) -> None:
        """Compare the step that has ended. It is apart from ``end_step``, as it takes a collective."""
        if self._comparison is not None and self._finished is not None:
            self._compare(*self._finished, self._comparison)
        self._finished = None

    def rewound(self) -> None:
        """The steps that follow are meant to differ from the recorded ones."""
        self._end_comparison()

    def save_began(self, batch: int) -> None:
        self._record.save_began(self._attempt.step_of(batch))

    def saved(self, batch: int) -> None:
        self._record.saved(self._attempt.step_of(batch))

    @contextlib.contextmanager
    def around_a_fit(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._end_comparison()  # Whoever calls fit() again may have changed anything.
            raise
        finally:
            self._record.end_fit()

    def _compare(self, step: int, now: Step, steps: Comparison) -> None:
        outcome = Outcome.NOT_RECORDED
        if step in self._recorded:
            setup, before = self._recorded[step]
            if self._coordinator.rank and comparison.has_other_ranks(setup, self._setup):
                before = before._replace(batch=now.batch, labels=now.labels)  # It has other microbatches now.
            outcome = steps.add(step, before, now, self._must_be_equal(setup), self._setup[CONDITIONS][ROUNDING])
        outcome = Outcome(self._coordinator.max(outcome))
        if outcome is not Outcome.EQUAL:
            self._end_comparison()
        if outcome is Outcome.DIFFERENT:
            self._report(steps)
        elif outcome in (Outcome.EQUAL, Outcome.EQUAL_FOR_THE_LAST_TIME) and self._result is None:
            self._result = "matched"
            self._attempt.update(resume_check=self._result)

    def _must_be_equal(self, recorded: Config) -> Part:
        if id(recorded) not in self._equal_parts:
            parts = comparison.parts_that_must_be_equal(recorded, self._setup)
            # The configuration does not show another order of the data, nor first weights that have no seed.
            if "order" in self._allowed or "data" in self._allowed:
                parts &= Part.LR
            self._equal_parts[id(recorded)] = comparison.NOTHING if self._saved_by is None else parts
        return self._equal_parts[id(recorded)]

    def _report(self, steps: Comparison) -> None:
        found = self._coordinator.all_gather("Checking the restart", lambda: (steps.difference, self._suspects))
        differing = [(one.step, one.part, rank) for rank, (one, _) in enumerate(found) if one is not None]
        rank = min(differing)[2]
        difference, suspects = found[rank]
        assert difference is not None
        place = self._title if self._coordinator.size == 1 else f"{self._title} on rank {rank}"
        finding = messages.what_differed(difference, place)
        self._differed(finding, messages.warning(finding, difference.part, self._warnings, suspects))

    def _differed(self, finding: str, message: str) -> None:
        if self._result != "differed":
            self._result = "differed"
            self._end_comparison()
            self._attempt.update(resume_check=self._result, resume_difference=finding)
            warn(message)

    def _end_comparison(self) -> None:
        self._comparison = None
        self._recorded = {}

    def _conditions(self, state: FitState, index: int) -> dict[str, Any]:
        """What decides the arithmetic beside the fit's configuration."""
        hardware = state.hardware()
        if self._processors is None:
            self._processors = sorted(set(self._coordinator.all_gather("Checking the restart", lambda: hardware.name)))
        is_deterministic = uses_deterministic_kernels()
        cudnn = torch.backends.cudnn
        return {
            "fit": index,
            "processors": self._processors,
            "kernels": [is_deterministic, cudnn.benchmark, cudnn.allow_tf32, torch.get_float32_matmul_precision()],
            ROUNDING: _rounding(hardware, is_deterministic),
        }


def _rounding(hardware: Hardware, is_deterministic: bool) -> float:
    """How far a loss may be from its first pass, relative to its size, when a kernel first adds in another order."""
    if not hardware.is_cpu:
        return 0.0 if is_deterministic and not torch.backends.cudnn.benchmark else _ROUNDING_IN_LESS
    if is_deterministic or torch.get_num_threads() == 1:
        return 0.0
    return _ROUNDING_IN_FLOAT32 if hardware.is_float32 else _ROUNDING_IN_LESS
