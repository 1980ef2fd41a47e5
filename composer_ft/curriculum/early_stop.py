"""End a stage when a metric stalls or reaches a target."""

import math
from dataclasses import dataclass
from typing import Any

from composer.core import Callback, State
from composer.loggers import Logger
from composer.models import ComposerModel

from composer_ft import clock
from composer_ft.callbacks import FitTracker
from composer_ft.curriculum.edits import early_stop_words
from composer_ft.curriculum.schema import Curriculum, EarlyStop
from composer_ft.curriculum.source import Source
from composer_ft.curriculum.values import parse_span
from composer_ft.notices import say
from composer_ft.spelling import unknown

_LOWER_IS_BETTER = ("loss", "entropy", "perplexity", "error")


@dataclass(frozen=True)
class Rule:
    settings: EarlyStop
    dataset: str
    sign: int
    """What turns the metric into a score that should rise."""
    words: str
    """If these change, the best score so far says nothing."""


def rule_of(source: Source, curriculum: Curriculum, index: int, model: ComposerModel) -> Rule | None:
    stage, at = curriculum.stages[index], ("stages", index, "early_stop")
    if (settings := stage.early_stop) is None:
        return None
    metrics = model.get_metrics(is_train=False)
    if settings.monitor not in metrics:
        raise source.error((*at, "monitor"), unknown("metric", settings.monitor, metrics))
    rises = metrics[settings.monitor].higher_is_better
    if settings.mode is not None:
        rises = settings.mode == "max"
    elif rises is None and any(word in settings.monitor.lower() for word in _LOWER_IS_BETTER):
        rises = False
    if rises is None:
        raise source.error(at, f"needs mode: min or max, to say which way {settings.monitor} improves")
    return Rule(settings, curriculum.watched_in(stage), 1 if rises else -1, str(early_stop_words(curriculum, stage)))


class StageStopper(Callback):
    def __init__(self, rules: list[Rule | None], tracker: FitTracker) -> None:
        self._rules, self._tracker = rules, tracker
        self._best: dict[str, Any] = {}
        """The stage, the rule, its best score there, and the stage's clock at that time."""

    def state_dict(self) -> dict[str, Any]:
        return self._best

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best = state

    def eval_end(self, state: State, logger: Logger) -> None:
        index = self._tracker.fit_count
        rule = self._rules[index] if index < len(self._rules) else None
        if rule is None or state.dataloader_label != rule.dataset or state.timestamp >= state.max_duration:
            return
        settings, now = rule.settings, clock.to_stamp(self._tracker.elapsed)
        value = float(state.eval_metrics[rule.dataset][settings.monitor].compute())
        score, watched = (
            -math.inf if math.isnan(value) else rule.sign * value,
            [index, rule.words],
        )
        if self._best.get("watched") != watched or score > self._best["score"] + settings.min_delta:
            self._best = {
                "watched": watched,
                "score": score,
                "at": {unit: now.count(unit) for unit in ("ep", "ba", "sp", "tok")},
            }
        patience = settings.patience and parse_span(settings.patience)
        if settings.target is not None and score >= rule.sign * settings.target:
            why = f"has reached {value:.4g}"
        elif patience and now.count(patience.unit) - self._best["at"][patience.unit] >= patience.value:
            why = f"has not improved on {rule.sign * self._best['score']:.4g} for {patience}"
        else:
            return
        say(f"The stage ends early, as {settings.monitor} on {rule.dataset} {why}.")
        state.stop_training()
