"""Hold, at every moment, the step that this rank could save for all."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from composer_ft.checkpoint.fit_state import FitState, GuardView
from composer_ft.checkpoint.safe_point import CannotRollBack, Rollback
from composer_ft.checkpoint.snapshot import Snapshot
from composer_ft.survivors import replicas
from composer_ft.survivors.finished_step import FinishedStep, StepKeeper
from composer_ft.survivors.replicas import Message, Replicas
from composer_ft.torch_utils.internals.distributed import collectives_so_far
from composer_ft.utils.coordinator import Coordinator
from composer_ft.utils.logging import first_few, log_info, warn

_FREE_SECONDS = 0.01
_MOST_OF_A_STEP = 0.05
_FIRST_STEPS = 3
_STEPS_TO_JUDGE_BY = 10


class Keeper:
    """Follows the steps of one fit on one rank. The training thread calls all but ``savable``."""

    def __init__(self, fit: FitState, coordinator: Coordinator) -> None:
        self.guard: GuardView | None = None
        """As of the step that is kept."""
        self._fit = fit
        self._rank = coordinator.rank
        self._replicas = Replicas(fit, coordinator.rank, coordinator.size)
        self._kept: list[FinishedStep | Rollback] = []
        """Moments after the same step, oldest first."""
        self._obstacle: str | None = None
        """Why no further step of this fit can be saved. All ranks know it."""
        self._own_obstacle: str | None = None
        self._named: set[str] = set()
        self._count = 0
        self._collectives = 0
        self._began = time.monotonic()
        self._cost = 0.0
        with self._reading():
            self._steps = StepKeeper(fit)
            self._replicas.compare_next(fit.capture_loop(), self._steps.view)

    def message(self) -> Message | None:
        """What to send to all ranks before the update."""
        if self._obstacle is not None:
            return None
        began = time.thread_time()
        message = None
        if self._own_obstacle is None:
            with self._reading():
                message = self._replicas.message()
        self._cost += time.thread_time() - began
        return message or Message({}, None, self._own_obstacle)

    def begin_update(self, messages: list[Any]) -> None:
        """Take all ranks' messages. The step that is kept is about to be overwritten."""
        self._kept = []
        self._collectives = collectives_so_far()
        if self._obstacle is not None:
            return
        self._obstacle = next(filter(None, (message.obstacle for message in messages)), None)
        differing = [] if self._obstacle else self._replicas.receive(messages)
        if self._replicas.is_invariant:
            self._name([part for part in differing if part != replicas.OPTIMIZER])
            differing = [part for part in differing if part in (replicas.WEIGHTS, replicas.OPTIMIZER)]
        if differing:
            self._obstacle = f"the ranks differ in {first_few(differing)}"
        if self._obstacle is not None:
            log_info(f"If a rank is lost, the others cannot save this fit's last step, as {self._obstacle}.")

    def keep(self, pending: dict[str, Any]) -> None:
        """Call it once a step has finished."""
        if self._obstacle is not None or self._own_obstacle is not None:
            return
        began = time.thread_time()
        self._count += 1
        with self._reading():
            step = self._steps.keep(pending)
            self._replicas.compare_next(step.loop, self._steps.view if self._steps.was_scheduled else None)
        if self._own_obstacle is not None:
            return
        self.guard = self._fit.guard_view()
        # An optimizer that talks to the other ranks may share its state out, which shows only in the next digests.
        if self._count > 1 or collectives_so_far() == self._collectives:
            self._kept = [step]
        if not self._steps.was_scheduled and self._count > _FIRST_STEPS:
            self._cost += time.thread_time() - began
        if self._costs_too_much():
            self._own_obstacle = f"reading its state would cost {1000 * self._cost / self._count:.0f} ms a step"

    def keep_too(self, rollback: Rollback) -> None:
        """Take the moment before an evaluation as well. It has its own copy of weights that a hook may swap."""
        if self._kept:
            self._kept.append(rollback)

    def savable(self) -> tuple[FinishedStep | Rollback, Snapshot]:
        """The step that is kept, and its snapshot for all ranks.

        Raises:
            CannotRollBack: There is none, or it would not be exact.
        """
        refusal = CannotRollBack(self._obstacle or self._own_obstacle or "no step was finished and still unchanged")
        for step in list(self._kept):
            try:
                return step, self._replicas.of_all_ranks(step.whole())
            except CannotRollBack as problem:
                refusal = problem
        raise refusal

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        """This bookkeeping must not end a run. If the fault is the state's, the next save shows it."""
        try:
            yield
        except Exception as error:
            self._own_obstacle = f"its state cannot be read at every step ({type(error).__name__}: {error})"

    def _costs_too_much(self) -> bool:
        """Who asks for ``rank_invariant`` wants this at any price. Plain DDP must not get slower unasked."""
        allowed = max(_FREE_SECONDS * self._count, _MOST_OF_A_STEP * (time.monotonic() - self._began))
        return not self._replicas.is_invariant and self._count >= _STEPS_TO_JUDGE_BY and self._cost > allowed

    def _name(self, differing: list[str]) -> None:
        if (new := [part for part in differing if part not in self._named]) and not self._rank:
            warn(
                f"Despite rank_invariant, the ranks differ in {first_few(new)}. If training depends on that, so does "
                "its result on the number of ranks; and after a rank is lost, all ranks get one survivor's."
            )
        self._named.update(differing)
