"""Show a curriculum's progress: a bar for the stage that trains, and a line for each that ends."""

from collections.abc import Sequence

from composer.core import Callback, State
from composer.loggers import Logger
from composer.utils import dist
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from composer_ft.callbacks import FitTracker
from composer_ft.curriculum.plan import PlannedStage


class StageProgress(Callback):
    def __init__(self, stages: Sequence[PlannedStage], tracker: FitTracker, show_bar: bool) -> None:
        self._stages, self._tracker, self._show_bar = stages, tracker, show_bar and dist.get_global_rank() == 0
        self._bar: Progress | None = None
        self._console = Console(
            markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=dist.get_global_rank() > 0
        )

    def fit_start(self, state: State, logger: Logger) -> None:
        index = self._tracker.fit_count
        columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
        loss = TextColumn("{task.fields[loss]}")
        self._bar = Progress(*columns, TimeRemainingColumn(), loss, disable=not self._show_bar)
        done = int(self._tracker.elapsed.batch)
        self._bar.add_task(self._title(index), total=self._stages[index].batches, completed=done, loss="")
        self._bar.start()

    def batch_end(self, state: State, logger: Logger) -> None:
        assert self._bar is not None
        self._bar.update(self._bar.task_ids[0], advance=1, loss=f"loss {state.total_loss_dict['loss/train/total']:.4f}")

    def fit_end(self, state: State, logger: Logger) -> None:
        self.close(state, logger)

    def close(self, state: State, logger: Logger) -> None:
        if self._bar is not None and self._show_bar:
            self._bar.stop()
        self._bar = None

    def report(self, index: int, state: State) -> None:
        """Print how each evaluation set scored at the end of stage ``index``."""
        scores = [
            f"{label} {name} {float(value):.4f}"
            for label, metrics in state.eval_metrics.items()
            for name, metric in metrics.items()
            if getattr(value := metric.compute(), "ndim", None) == 0
        ]
        self._console.print(
            ", ".join([f"{self._title(index)} finished at batch {int(state.timestamp.batch):,}", *scores])
        )

    def _title(self, index: int) -> str:
        return f"Stage {index + 1}/{len(self._stages)} {self._stages[index].name}"
