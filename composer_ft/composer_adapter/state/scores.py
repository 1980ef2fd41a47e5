"""The evaluation's scores of the weights that are about to be saved."""

import math
from typing import Any

import torch
from composer.core import State

from composer_ft.notices import warn
from composer_ft.spelling import unknown


class Scores:
    def __init__(self, watched: str | None) -> None:
        self._watched = watched
        self._batch: int | None = None
        self._values: dict[str, float] = {}

    def begin_fit(self, state: State) -> None:
        self._values = {}
        known = [f"{each.label}/{name}" for each in state.evaluators for name in state.eval_metrics.get(each.label, {})]
        label, _, name = (self._watched or "").rpartition("/")
        # Another fit may have the evaluator that this one lacks, but all have the same model.
        is_for_another_fit = label not in [each.label for each in state.evaluators] and label and name
        if self._watched and self._watched not in known:
            message = unknown("best_metric", self._watched, known)
            if known and not is_for_another_fit:
                raise ValueError(message)
            warn(f"No checkpoint of this fit can be among the best: {message}")

    def note(self, state: State) -> bool:
        """Take the scores of the evaluator that has just ended. True if they call for a save."""
        batch, label = int(state.timestamp.batch), state.dataloader_label
        if batch != self._batch:
            self._batch, self._values = batch, {}
        names = {f"{label}/{name}": name for name in state.eval_metrics.get(str(label), {})}
        for key, name in names.items():
            value: Any = state.eval_metric_values.get(name)
            is_number = isinstance(value, int | float) or (isinstance(value, torch.Tensor) and value.numel() == 1)
            if is_number and math.isfinite(value):
                self._values[key] = float(value)
            elif key == self._watched and not is_number:
                raise ValueError(f"best_metric {key!r} is not one number, so checkpoints cannot be ranked by it.")
        return self._watched in names

    def so_far(self, state: State) -> dict[str, float]:
        return dict(self._values) if self._batch == int(state.timestamp.batch) else {}

    def go_on_with(self, state: State, values: dict[str, float]) -> bool:
        """After a stop between an evaluation and its save. True if they call for that save."""
        self._batch, self._values = int(state.timestamp.batch), dict(values)
        return self._watched in values

    def take(self, state: State) -> dict[str, float]:
        """Once only, so that two checkpoints of one step do not take two places among the best."""
        values, self._values = self.so_far(state), {}
        return values
