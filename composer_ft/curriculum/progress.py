"""Show a curriculum's progress: a bar for the stage that trains, and a line of scores for each that has ended."""

import json
from typing import Any

from composer.core import Callback, State
from composer.loggers import Logger
from composer.utils import dist
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from composer_ft.callbacks import FitTracker
from composer_ft.curriculum.plan import Plan


class StageProgress(Callback):
    """Draws the bar, and keeps the scores in checkpoints, so that a restart shows all stages again."""

    def __init__(self, plan: Plan, tracker: FitTracker) -> None:
        is_first_rank = dist.get_global_rank() == 0
        self._plan = plan
        self._tracker = tracker
        self._show_bar = plan.curriculum.progress_bar and is_first_rank
        self._bar: Progress | None = None
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=not is_first_rank)
        self._scores: dict[int, dict[str, str]] = {}
        """Each stage's latest, by its place in the ledger and then by evaluation set."""
        self._ends: list[int] = []
        self._shown = 0
        self._has_shown_the_first = False
        self._has_begun = False

    def state_dict(self) -> dict[str, Any]:
        return {"scores": json.dumps(self._scores)} if self._scores else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scores = {int(index): scores for index, scores in json.loads(state.get("scores", "{}")).items()}

    def fit_start(self, state: State, logger: Logger) -> None:
        self.close(state, logger)  # After a rewind, the bar is still there.
        self._has_begun = True
        self.report()
        index = self._tracker.fit_count - self._plan.ledger.inherited
        length = self._plan.stages[index].length
        columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
        loss = TextColumn("{task.fields[loss]}")
        self._bar = Progress(*columns, TimeRemainingColumn(), loss, disable=not self._show_bar)
        done = int(self._tracker.elapsed.batch)
        self._bar.add_task(self._title(index), total=length.batches if length else None, completed=done, loss="")
        self._bar.start()

    def batch_end(self, state: State, logger: Logger) -> None:
        assert self._bar is not None
        self._bar.update(self._bar.task_ids[0], advance=1, loss=f"loss {state.total_loss_dict['loss/train/total']:.4f}")

    def eval_end(self, state: State, logger: Logger) -> None:
        label = str(state.dataloader_label)
        values = {name: metric.compute() for name, metric in state.eval_metrics[label].items()}
        scores = (f"{label} {name} {float(v):.4f}" for name, v in values.items() if getattr(v, "ndim", None) == 0)
        place = self._tracker.fit_count if self._has_begun else self._before_training
        self._scores.setdefault(place, {})[label] = ", ".join(scores)

    def fit_end(self, state: State, logger: Logger) -> None:
        self.close(state, logger)

    def close(self, state: State, logger: Logger) -> None:
        if self._bar is not None and self._show_bar:
            self._bar.stop()
        self._bar = None

    def note_end(self, state: State) -> None:
        self._ends.append(int(state.timestamp.batch))

    def report(self) -> None:
        """Print how the evaluation sets scored at the end of each stage that has not been shown yet."""
        if self._before_training in self._scores and not self._has_shown_the_first:
            self._print("Before training", self._before_training)
            self._has_shown_the_first = True
        for index, batch in enumerate(self._ends[self._shown :], start=self._shown):
            self._print(f"{self._title(index)} finished at batch {batch:,}", self._plan.ledger.inherited + index)
        self._shown = len(self._ends)

    @property
    def _before_training(self) -> int:
        """The place of the scores of ``eval_first``. A branch has its trunk's too."""
        return -1 - self._plan.ledger.inherited

    def _print(self, when: str, place: int) -> None:
        scores = self._scores.get(place, {})
        self._console.print(", ".join([when, *(scores[name] for name in self._plan.eval_loaders if scores.get(name))]))

    def _title(self, index: int) -> str:
        return f"Stage {index + 1}/{len(self._plan.stages)} {self._plan.stages[index].stage.name}"
