"""End a stage when a metric stalls or reaches a target."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from composer.core import Callback, State
from composer.loggers import Logger
from composer.models import ComposerModel

from composer_ft.callbacks import FitTracker
from composer_ft.composer_adapter import clock
from composer_ft.curriculum.config.schema import Curriculum, EarlyStop
from composer_ft.curriculum.config.source import Source
from composer_ft.curriculum.config.values import parse_span
from composer_ft.curriculum.edits import describe_early_stop
from composer_ft.curriculum.evaluation import is_higher_better, metrics_of
from composer_ft.utils.logging import log_info
from composer_ft.utils.parsing import unknown


@dataclass(frozen=True)
class Rule:
    """A stage's ``early_stop``, with what the file leaves out filled in."""

    settings: EarlyStop
    dataset: str
    sign: int
    """What turns the metric into a score that should rise."""
    description: str
    """If this changes, the best score so far says nothing."""


def rule_of(source: Source, curriculum: Curriculum, index: int, model: ComposerModel) -> Rule | None:
    stage = curriculum.stages[index]
    at = ("stages", index, "early_stop")
    if (settings := stage.early_stop) is None:
        return None
    metrics = metrics_of(curriculum, model, curriculum.early_stop_dataset(stage), stage)
    if settings.monitor not in metrics:
        raise source.error((*at, "monitor"), unknown("metric", settings.monitor, metrics))
    rises = is_higher_better(settings.monitor, metrics[settings.monitor])
    if settings.mode is not None:
        rises = settings.mode == "max"
    if rises is None:
        raise source.error(at, f"needs mode: min or max, to say which way {settings.monitor} improves")
    description = str(describe_early_stop(curriculum, stage))
    return Rule(settings, curriculum.early_stop_dataset(stage), 1 if rises else -1, description)


class StageStopper(Callback):
    """Applies the running stage's rule after each evaluation."""

    def __init__(self, rule_of: Callable[[int], Rule | None], tracker: FitTracker) -> None:
        """``rule_of`` takes the number of fits before a stage."""
        self._rule_of = rule_of
        self._tracker = tracker
        self._best: dict[str, Any] = {}
        """The stage, the rule, its best score there, and the stage's clock at that time."""

    def state_dict(self) -> dict[str, Any]:
        return self._best

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best = state

    def eval_end(self, state: State, logger: Logger) -> None:
        index = self._tracker.fit_count
        rule = self._rule_of(index)
        if rule is None or state.dataloader_label != rule.dataset:
            return
        if state.max_duration is None or state.timestamp >= state.max_duration:  # Before the first stage, or at an end.
            return
        settings = rule.settings
        now = clock.to_stamp(self._tracker.elapsed)
        value = float(state.eval_metrics[rule.dataset][settings.monitor].compute())
        score = -math.inf if math.isnan(value) else rule.sign * value
        watched = [index, rule.description]
        if self._best.get("watched") != watched or score > self._best["score"] + settings.min_delta:
            counters = {unit: now.count(unit) for unit in ("ep", "ba", "sp", "tok")}
            self._best = {"watched": watched, "score": score, "at": counters}
        patience = settings.patience and parse_span(settings.patience)
        if settings.target is not None and score >= rule.sign * settings.target:
            why = f"has reached {value:.4g}"
        elif patience and now.count(patience.unit) - self._best["at"][patience.unit] >= patience.value:
            why = f"has not improved on {rule.sign * self._best['score']:.4g} for {patience}"
        else:
            return
        log_info(f"The stage ends early, as {settings.monitor} on {rule.dataset} {why}.")
        state.stop_training()
