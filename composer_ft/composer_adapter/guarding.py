"""Measure each step for a ``SpikeGuard``, and carry out what its policy decides.

The fit runner calls this, and not Composer's engine: the gradients have to be measured before any hook clips them, and
dropped after all have done so.
"""

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
from composer.algorithms import SAM
from composer.core import Algorithm, Event, State
from composer.utils import dist, ensure_tuple

from composer_ft.checkpoint.sharded import local_part
from composer_ft.checkpoint.state.parameters import parameters_of
from composer_ft.composer_adapter.skipping import StepUndo
from composer_ft.errors import DivergedError
from composer_ft.ledger.records import FitRecord
from composer_ft.spikes.policy import History, SpikePolicy
from composer_ft.torch_utils.internals.optim import norms_of
from composer_ft.torch_utils.script_hooks import Hook, remove_stale, script_hooks
from composer_ft.utils.batch_hint import batch_hint
from composer_ft.utils.logging import log_info, warn

# By identity, as looking an event up in its enum shows in a step of 3 ms.
_WITHIN_A_STEP = set(
    map(id, (Event.BEFORE_TRAIN_BATCH, Event.AFTER_LOSS, Event.BEFORE_BACKWARD, Event.AFTER_TRAIN_BATCH))
)


class Rewind(Exception):
    """Leaves Composer's loop, so that the fit can resume from the checkpoint of ``step``."""

    def __init__(self, step: int) -> None:
        super().__init__(step)
        self.step = step


class GuardAlgorithm(Algorithm):
    """The base of ``SpikeGuard``, by which the layers below that find its policy."""

    _policy: SpikePolicy


class Guard:
    """Follows the steps of one trainer. Without a ``SpikeGuard`` among its algorithms, ``policy`` is None."""

    def __init__(self, state: State, can_rewind: bool) -> None:
        self.policy: SpikePolicy | None = None
        self._state = state
        self._can_rewind = can_rewind
        self._ranks = dist.get_world_size()
        self._offset = 0
        """From the trainer's clock to the run's."""
        self._undo: StepUndo | None = None
        self._losses: list[torch.Tensor] = []
        self._skips = False
        self._before_rewind: History | None = None
        self._hooks_before_fit: set[int] = set()
        self._hooks_before_rewind: set[int] = set()
        self._hooks_due: tuple[int, int] | None = None
        """The step of the last rewind's decision, and the number of hooks then."""
        self._has_warned = False

    @property
    def is_rewinding(self) -> bool:
        """From a decision to rewind until the fit trains again."""
        return self._before_rewind is not None

    def before_fit(self) -> None:
        """Call it before a fit's events."""
        if not any(isinstance(algorithm, GuardAlgorithm) for algorithm in self._state.algorithms):
            return
        if self.is_rewinding:
            self._hooks_before_rewind = set(self._hooks())
        else:
            self._hooks_before_fit = set(self._hooks())
            self._hooks_due = None

    def begin_fit(self, record: FitRecord, index: int) -> bool:
        """Call it once the fit's state is in place. Return whether that is the state of a rewind."""
        state = self._state
        guards = [algorithm for algorithm in state.algorithms if isinstance(algorithm, GuardAlgorithm)]
        history = self._before_rewind
        self._before_rewind = None
        self.policy = guards[0]._policy if guards else None  # noqa: SLF001
        if self.policy is None:
            return False
        if len(guards) > 1:
            raise ValueError("A trainer takes one SpikeGuard, but this one has several.")
        if any(isinstance(part, SAM | torch.optim.LBFGS) for part in (*state.algorithms, *state.optimizers)):
            raise ValueError("SpikeGuard cannot go with SAM or L-BFGS, which need the gradients of every step.")
        self._offset = record.run_start.batch - record.start.batch
        self.policy.begin_fit(index, is_resumed=bool(record.elapsed.batch))
        if history is not None:
            step = state.timestamp.batch.value + self._offset
            self._rewind_hooks(self.policy.hooks_at(step))
            self.policy.after_rewind(history, step)
        return history is not None

    def before_event(self, event: Event, losses: list[float] | None) -> None:
        """Call it only while there is a ``policy``. ``losses`` has all ranks' microbatches', where they are known."""
        if id(event) not in _WITHIN_A_STEP:
            return
        if event is Event.BEFORE_TRAIN_BATCH:
            self._undo = StepUndo(self._state)
            self._losses = []
        elif self._undo is None:
            return
        elif event is Event.AFTER_LOSS:
            self._undo.hide_nan_monitors()
        elif event is Event.BEFORE_BACKWARD:
            self._undo.show_nan_monitors()
            self._losses.append(total_loss(self._state.loss))
        elif event is Event.AFTER_TRAIN_BATCH:
            self._skips = self._judge(losses)

    def after_train_batch(self) -> None:
        if self._undo is not None and self._skips:
            self._undo.undo()
        self._undo = None

    def after_step(self) -> bool:
        """Say whether the step that has ended has to be saved.

        Raises:
            Rewind: Skipping has not been enough.
        """
        if (policy := self.policy) is None:
            return False
        step = self._state.timestamp.batch.value + self._offset
        self._warn_of_other_hooks(step)
        if (target := policy.rewind_after(step)) is None:
            if is_a_point := policy.is_a_rewind_point(step):
                policy.note_hooks(step, len(self._hooks()))
            return is_a_point
        if not self._can_rewind:
            raise DivergedError(f"Skipping has not been enough at step {step:,}, and a rewind needs a save_folder.")
        decision = policy.history.decisions[-1]
        hint = policy.hint_at_first_bad_step(step)
        skipped = f"steps {decision['first_step']:,} to {step:,}"
        log_info(f"SpikeGuard rewinds: {decision['reason']}, and skips {skipped}.{hint}")
        self._before_rewind = copy.deepcopy(policy.history)
        self._hooks_due = step, len(self._hooks())
        raise Rewind(target)

    def _judge(self, losses: list[float] | None) -> bool:
        assert self.policy is not None
        state = self._state
        step = state.timestamp.batch.value + self._offset + 1
        if self.policy.passes_over(step):
            return True
        loss, norm, ends_an_epoch = self._measure(losses)
        if math.isfinite(loss) and not math.isfinite(norm) and _is_scaled(state):
            return False  # The scaler has tried too high a scale, and skips the step by itself.
        if (reason := self.policy.judge(step, loss, norm, ends_an_epoch)) is not None:
            log_info(f"SpikeGuard skips step {step:,}: {reason}.{batch_hint(step - 1)}")
            if not self._has_warned and self.policy.keeps_skipping(step):
                self._has_warned = True
                warn(
                    "SpikeGuard keeps skipping steps whose values are high but finite. If they come from a rare and "
                    "harder source, the model does not learn it: mix it into each batch, or raise the threshold."
                    + batch_hint(step - 1, " To see the samples of the latest:")
                )
        return reason is not None

    def _hooks(self) -> dict[int, Hook]:
        return script_hooks(self._state.model, self._state.optimizers)

    def _rewind_hooks(self, count: int | None) -> None:
        """``count`` is how many the model had at the step that it is back at, if that is known."""
        now = self._hooks()
        older = self._hooks_before_rewind - self._hooks_before_fit
        remove_stale(now, list(older), list(now.keys() - self._hooks_before_rewind), count)

    def _warn_of_other_hooks(self, step: int) -> None:
        if self._hooks_due is not None and self._hooks_due[0] == step and self._hooks_due[1] != len(self._hooks()):
            warn(
                f"After a rewind, the model has other torch hooks at step {step:,} than it had the first time. Let a "
                "callback decide by state.timestamp alone whether to register one."
            )

    def _measure(self, of_all_ranks: list[float] | None) -> tuple[float, float, bool]:
        """The step's mean loss, its gradient norm and whether it is its epoch's last, the same on all ranks."""
        state = self._state
        gradients = [local_part(p.grad) for p in parameters_of(*state.optimizers) if p.grad is not None]
        dense = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
        numbers = _to_numbers([*self._losses, *norms_of(dense)])
        count = len(self._losses)
        loss = sum(numbers[:count]) / count
        norm = math.hypot(*numbers[count:])
        length = state.dataloader_len
        is_last = length is not None and state.timestamp.batch_in_epoch.value + 1 == length.value
        if of_all_ranks is not None:
            return sum(of_all_ranks) / len(of_all_ranks), norm, is_last
        if (ranks := self._ranks) == 1:
            return loss, norm, is_last
        sums = state.device.tensor_to_device(torch.tensor([loss, norm * norm, is_last], dtype=torch.float64))
        dist.all_reduce(sums)
        losses, squares, lasts = sums.tolist()
        return losses / ranks, math.sqrt(squares / (ranks if state.fsdp_config is None else 1)), lasts > 0


def _to_numbers(values: list[torch.Tensor]) -> list[float]:
    if values[0].is_cpu:
        return [value.item() for value in values]
    return torch.stack([value.to(values[0].device) for value in values]).tolist()  # One wait for the device.


def total_loss(loss: Any) -> torch.Tensor:
    """One number for a loss in any of the forms that Composer takes."""
    if isinstance(loss, torch.Tensor) and not loss.ndim:
        return loss.detach()
    if isinstance(loss, Mapping):
        loss = loss["total"] if "total" in loss else list(loss.values())
    means = [part.detach().mean() for part in ensure_tuple(loss)]
    return sum(means[1:], means[0])


def _is_scaled(state: State) -> bool:
    return state.precision.value == "amp_fp16" and state.scaler is not None and state.scaler.is_enabled()
