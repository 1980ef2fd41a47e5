"""Keep weights that are no longer finite out of the checkpoints, so that they never replace good ones.

The writing thread looks at its copy of the weights. A weight that is not finite when a fit begins is so on purpose,
and so is an infinity in a buffer, such as an attention mask or an observer's range.
"""

import fnmatch
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from composer_ft.checkpoint import sharded
from composer_ft.checkpoint.fit_state import FitState, GuardView
from composer_ft.errors import DivergedError
from composer_ft.ledger.records import FitRecord
from composer_ft.storage.manifest import Manifest
from composer_ft.utils.batch_hint import batch_hint
from composer_ft.utils.coordinator import Coordinator
from composer_ft.utils.logging import first_few, log_info

NAN = "nan"
INF = "inf"
Weights = Iterable[tuple[str, Any]]


@dataclass(frozen=True)
class Rule:
    """Which weights of one checkpoint must be finite."""

    allowed: Mapping[str, Collection[str]]
    """For ``NAN`` and ``INF``, the names or patterns of the weights that may hold one."""
    parameters: Collection[str]

    def offenders(self, weights: Weights) -> list[str]:
        faults = ((name, kind) for name, kind in nonfinite(weights) if kind == NAN or name in self.parameters)
        return list(dict.fromkeys(name for name, kind in faults if not _matches(name, self.allowed.get(kind, ()))))


class DivergenceCheck:
    """Follows one trainer's loss, and makes the ``Rule`` for each save. ``patterns`` is its ``allow_nonfinite``."""

    def __init__(self, patterns: Collection[str], coordinator: Coordinator) -> None:
        self._patterns = set(patterns)
        self._coordinator = coordinator
        self._on_purpose: dict[str, set[str]] = {NAN: set(), INF: set()}
        self._parameters: set[str] = set()
        self._bad_losses = 0
        """In a row, up to the last step."""
        self._first_bad_batch: int | None = None
        self._is_guarded = False
        self._offset = 0
        """From the trainer's clock to the run's."""
        self._saving_batch = 0
        self._guard: GuardView | None = None
        """As of the running save, if it has steps left in which to undo what is wrong."""
        self._fit_start = 0
        self._point: int | None = None
        """The step of the running save on the run's clock, if it is a rewind point."""
        self._refused_points: set[int] = set()

    def begin_fit(self, fit: FitState, latest: Manifest | None, has_trained: bool) -> None:
        """Learn what is not finite on purpose. All ranks call it together, once the fit's state is in place."""
        self._parameters = set(fit.parameter_names())
        self._bad_losses = 0
        self._first_bad_batch = None
        self._offset = fit.record().run_start.batch - fit.record().start.batch
        self._is_guarded = fit.guard_view() is not None
        self._refused_points = set()
        saved = None if latest is None else latest.nonfinite
        for kind, names in (saved or {}).items():
            self._on_purpose[kind].update(names)
        if saved is None or not has_trained:
            weights = fit.weights().items()
            for of_rank in self._coordinator.all_gather("Checking the weights", lambda: list(nonfinite(weights))):
                for name, kind in of_rank:
                    self._on_purpose[kind].add(name)

    def wants_a_look(self, batch: int, loss: float) -> bool:
        """Follow the loss of the step that has ended at ``batch``, and say whether to save in order to see the weights.

        A loss that stays bad is their usual sign. One can also be harmless, so the looks get ever rarer.
        """
        if math.isfinite(loss):
            self._bad_losses = 0
            return False
        self._bad_losses += 1
        if self._bad_losses == 1:
            self._first_bad_batch = batch - 1
            if not self._is_guarded:  # A guard names the step itself.
                log_info(f"The loss of step {batch:,} is {loss}.{batch_hint(batch - 1 + self._offset)}")
        return self._bad_losses > 1 and self._bad_losses.bit_count() == 1

    def begin_save(self, record: FitRecord, guard: GuardView | None) -> Rule:
        """Give the rule for a checkpoint of the last step."""
        self._saving_batch = record.now.batch
        self._guard = None if record.finished else guard
        step = record.on_run_clock(record.now).batch
        self._fit_start = record.run_start.batch
        self._point = step if guard is not None and step in guard.rewind_points else None
        allowed = {kind: names | self._patterns for kind, names in self._on_purpose.items()}
        if self._bad_losses:  # Then a NaN that was loaded or copied into a parameter is not harmless.
            allowed[NAN] -= self._parameters - self._patterns
        return Rule({kind: sorted(names) for kind, names in allowed.items()}, self._parameters)

    def refused(self, names: Collection[str], latest: Manifest | None, folder: str) -> None:
        """Note that the save has found ``names`` not finite, and raise ``DivergedError`` unless a guard may mend it."""
        batch = self._saving_batch
        # A guard sees bad weights only by a later loss. It gets until the second rewind point, as the run's course must
        # not depend on when other saves come. Before the first there is nothing to go back to.
        points = [] if self._guard is None else self._guard.rewind_points
        is_the_first = self._point is not None and self._point == self._fit_start + 1
        if self._point is not None:
            self._refused_points.add(self._point)
        is_overdue = self._point is not None and len(points) > 1 and self._refused_points.issuperset(points)
        first = self._first_bad_batch
        if first is not None and (first >= batch or (latest is not None and first < latest.batch)):
            first = None
        suspect = batch - 1 if first is None else first
        hint = batch_hint(suspect + self._offset, f" To see the samples of step {suspect + 1:,}:")
        if self._guard is not None and not is_the_first and (self._guard.is_skipping or not is_overdue):
            log_info(f"Step {batch:,} is not saved, as these weights are not finite: {first_few(names)}.{hint}")
            return
        lines = [f"Training has diverged: after step {batch:,}, these weights are not finite: {first_few(names)}."]
        if first is not None:
            lines.append(f"The loss stopped being finite in step {first + 1:,}, from {first}ba to {first + 1}ba.")
        if latest is None:
            lines.append(f"They were not saved, and {folder} has no earlier checkpoint.")
        elif latest.nonfinite is None:
            lines.append(f"They were not saved. `composer-ft verify --load` shows which of {folder}'s are finite.")
        else:
            lines.append(
                f"They were not saved. The last good checkpoint is checkpoint {latest.number} of {folder}, at step "
                f"{latest.batch:,}, and it is kept."
            )
        lines.append(
            "A restart would diverge again. Lower the learning rate or add SpikeGuard or SkipBatches, and name that in "
            "allow_changes. If these values are meant, list the weights in allow_nonfinite."
        )
        raise DivergedError("\n".join([*lines, hint.lstrip()]).rstrip())


def nonfinite(weights: Weights) -> Iterator[tuple[str, str]]:
    """Yield each weight's name with ``NAN`` and with ``INF``, if it holds such a value on this rank."""
    for name, value in weights:
        for tensor in filter(_can_be_nonfinite, sharded.local_tensors(value)):
            values = (tensor if tensor.layout == torch.strided else tensor.to_dense()).detach()
            values = values.float() if values.dtype.itemsize == 1 else values
            if not values.sum().isfinite():  # One pass and no memory, but finite values can overflow too.
                yield from ((name, kind) for kind, has in ((NAN, values.isnan), (INF, values.isinf)) if has().any())


def refuse_if_diverged(state: Mapping[str, Any], weights: Mapping[str, Any], manifest: Manifest) -> None:
    """Raise ``DivergedError`` if a checkpoint has a NaN among the trained ``weights``, as an older release's can."""
    groups = [group for optimizer in state.get("optimizers", {}).values() for group in optimizer["param_groups"]]
    trained = {name for group in groups for name in group["params"]} & weights.keys() or weights.keys()
    rule = Rule(manifest.nonfinite or {}, parameters=())
    if names := rule.offenders(item for item in weights.items() if item[0] in trained):
        raise DivergedError(
            f"Checkpoint {manifest.number} has diverged: these weights are not finite: {first_few(names)}.\n"
            "`composer-ft verify --load` shows which checkpoints are finite."
        )


def _can_be_nonfinite(tensor: torch.Tensor) -> bool:
    """Subclasses are left out: lazy parameters have no values, and quantized ones no arithmetic."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not (tensor.is_meta or tensor.is_nested)
    return is_plain and (tensor.is_floating_point() or tensor.is_complex())


def _matches(name: str, patterns: Collection[str]) -> bool:
    return name in patterns or any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
