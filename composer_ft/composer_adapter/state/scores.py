"""Collect the evaluation scores by which ``best_metric`` ranks checkpoints."""

import math
from typing import Any

import torch
from composer.core import State

from composer_ft.utils.logging import warn
from composer_ft.utils.parsing import unknown


class Scores:
    """The scores of the present batch, by ``evaluator/metric``. ``watched`` is the key of ``best_metric``, if any."""

    def __init__(self, state: State, watched: str | None) -> None:
        self._state = state
        self._watched = watched
        self._batch: int | None = None
        self._values: dict[str, float] = {}

    def begin_fit(self, saved: dict[str, float]) -> bool:
        """Take up the scores ``saved`` by a stop between an evaluation and its save. True if they call for a save."""
        self._check_watched()
        self._batch = int(self._state.timestamp.batch)
        self._values = dict(saved)
        return self._watched in saved

    def note(self) -> bool:
        """Take the scores of the evaluator that has just ended. True if they call for a save."""
        state = self._state
        label = state.dataloader_label
        self._values = self.so_far()
        self._batch = int(state.timestamp.batch)
        names = {f"{label}/{name}": name for name in state.eval_metrics.get(str(label), {})}
        for key, name in names.items():
            value: Any = state.eval_metric_values.get(name)
            is_number = isinstance(value, int | float) or (isinstance(value, torch.Tensor) and value.numel() == 1)
            if is_number and math.isfinite(value):
                self._values[key] = float(value)
            elif key == self._watched and not is_number:
                raise ValueError(f"best_metric {key!r} is not one number, so checkpoints cannot be ranked by it.")
        return self._watched in names

    def so_far(self) -> dict[str, float]:
        return dict(self._values) if self._batch == int(self._state.timestamp.batch) else {}

    def take(self) -> dict[str, float]:
        """Hand out the scores once, so that two checkpoints of one step do not take two places among the best."""
        values = self.so_far()
        self._values = {}
        return values

    def _check_watched(self) -> None:
        """Check that an evaluator of this fit computes the watched score."""
        state = self._state
        labels = [evaluator.label for evaluator in state.evaluators]
        known = [f"{label}/{name}" for label in labels for name in state.eval_metrics.get(label, {})]
        label, _, name = (self._watched or "").rpartition("/")
        # Another fit may have the evaluator that this one lacks, but all have the same model.
        is_for_another_fit = label not in labels and label and name
        if self._watched and self._watched not in known:
            message = unknown("best_metric", self._watched, known)
            if known and not is_for_another_fit:
                raise ValueError(message)
            warn(f"No checkpoint of this fit can be among the best: {message}")
