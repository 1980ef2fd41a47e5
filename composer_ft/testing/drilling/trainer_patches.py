"""Make every trainer of this process train briefly, in the scratch, without loggers and before a witness."""

import functools
import os
from collections.abc import Callable
from typing import Any

import composer
from composer import loggers
from composer.callbacks import CheckpointSaver
from composer.core import Engine, Evaluator, Event, State
from composer.utils import ensure_tuple

from composer_ft import _composer, clock
from composer_ft._composer import steering as seams
from composer_ft.callbacks import FitTracker, Preemption
from composer_ft.drill.journal import RETURNED, Pen
from composer_ft.drill.overlay import Overlay
from composer_ft.drill.witness import Witness
from composer_ft.trainer import Trainer

_EVALUATION_BATCHES = 2
_HARMLESS_LOGGERS = (loggers.InMemoryLogger, loggers.ConsoleLogger)
_CONNECT_WHEN_BUILT = (loggers.MLFlowLogger, loggers.CometMLLogger)
_STOCK_TRAINER = (
    "It trains with composer.Trainer. After a restart, that trains each fit(duration=...) in full again, and "
    "does not restore the data's order.\nCure: write `from composer_ft import Trainer`. The arguments stay."
)
_STARTS_OVER = (
    "Its trainer has no {}, so a restart would not go on from a checkpoint.\n"
    "Cure: give the Trainer a run_name, a save_folder and autoresume=True."
)


class Steering:
    def __init__(self, steps: int, saves_often: bool, overlay: Overlay, witness: Witness, pen: Pen) -> None:
        self._steps, self._saves_often = steps, saves_often
        self._overlay, self._witness, self._pen = overlay, witness, pen
        self._fits = 0
        self._training: State | None = None
        self._folders: dict[str, str] = {}
        self._lacks: dict[int, str | None] = {}

    def take_over(self) -> None:
        """The classes are changed in place, as the job may have imported or subclassed them already."""
        _wrap(Trainer, "__init__", self._construct)
        _wrap(composer.Trainer, "__init__", self._construct_stock)
        _wrap(composer.Trainer, "fit", self._refuse_unless_it_resumes)
        _wrap(Engine, "run_event", self._run_event)
        for kind in _CONNECT_WHEN_BUILT:
            _wrap(kind, "__init__", lambda *args, **kwargs: None)
        seams.around_fits(self._fit)
        seams.limit_evaluations(_EVALUATION_BATCHES)

    def _construct(self, construct: Callable[..., None], trainer: Trainer, **given: Any) -> None:
        self._lacks[id(trainer)] = next((name for name in ("save_folder", "autoresume") if not given.get(name)), None)
        construct(trainer, **self._arguments(given))

    def _construct_stock(self, construct: Callable[..., None], trainer: composer.Trainer, **given: Any) -> None:
        construct(trainer, **(given if isinstance(trainer, Trainer) else self._arguments(given)))

    def _arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        # A Preemption of the job's own could poll the cloud, or stop the drill at its time limit.
        left_out = (loggers.LoggerDestination, Preemption, CheckpointSaver)
        own: dict[str, Any] = {
            "loggers": [each for each in ensure_tuple(given.get("loggers")) if isinstance(each, _HARMLESS_LOGGERS)],
            "callbacks": [each for each in ensure_tuple(given.get("callbacks")) if not isinstance(each, left_out)],
            "profiler": None,
            "progress_bar": False,
        }
        if given.get("save_folder") is not None:
            name = given.get("run_name") or os.getenv("COMPOSER_RUN_NAME") or os.getenv("RUN_NAME") or "{run_name}"
            theirs = str(given["save_folder"]).replace("{run_name}", name).rstrip("/")
            own["save_folder"] = self._folders[theirs] = self._overlay.hide(theirs)
            own |= {"save_interval": lambda state, event: self._saves_often, "save_num_checkpoints_to_keep": 2}
            self._pen.write("folder", theirs)
        for theirs, ours in self._folders.items():
            if (source := str(given.get("load_path"))).startswith(f"{theirs}/"):
                # In its own folder, a job looks for the real run's newest checkpoint.
                own["load_path"] = None if ours == own.get("save_folder") else ours + source.removeprefix(theirs)
        return given | own

    def _refuse_unless_it_resumes(self, fit: Callable[..., None], trainer: composer.Trainer, **given: Any) -> None:
        lacks = self._lacks.get(id(trainer))
        if lacks or not isinstance(trainer, Trainer):
            self._pen.write("refusal", _STARTS_OVER.format(lacks) if isinstance(trainer, Trainer) else _STOCK_TRAINER)
            os._exit(1)  # The script must not be able to catch it.
        fit(trainer, **given)

    def _fit(self, trainer: Trainer, train: Callable[[], None]) -> None:
        state, epoch = trainer.state, self._steps * 2 // 3
        state.dataloader_len = min(epoch, clock.epoch_length(state) or epoch)
        for evaluator in state.evaluators:
            _bring_forward(evaluator, self._steps // 2)
        self._fits, self._training = self._fits + 1, state
        try:
            train()
        finally:
            self._training = None
        if not trainer.replaying:
            self._witness.look(state, self._fits, _steps_of(state), RETURNED)

    def _run_event(self, run_event: Callable[..., Any], engine: Engine, event: Event | str) -> Any:
        state, event = engine.state, Event(event)
        if state is not self._training:
            return run_event(engine, event)
        self._witness.look(state, self._fits, _steps_of(state), event.value)
        traces = run_event(engine, event)
        # Stopped early and not given a shorter duration, so that the schedules keep their horizon.
        if event is Event.BATCH_END and _steps_of(state) >= self._steps and not clock.is_at_last_step(state):
            state.stop_training()
        return traces


def _bring_forward(evaluator: Evaluator, batches: int) -> None:
    own = evaluator.eval_interval
    interval = _composer.interval_of(own)
    if interval is None:
        evaluator.eval_interval = lambda state, event: own(state, event) or event is Event.FIT_END
    elif interval.unit.value != "sec":  # The trainer is to warn of that one.
        evaluator.eval_interval = "1ep" if interval.unit.value == "ep" else f"{batches}ba"


def _steps_of(state: State) -> int:
    return int(next(each for each in state.callbacks if isinstance(each, FitTracker)).elapsed.batch)


def _wrap(kind: type, name: str, wrapper: Callable[..., Any]) -> None:
    method = getattr(kind, name)
    setattr(kind, name, functools.wraps(method)(lambda *args, **kwargs: wrapper(method, *args, **kwargs)))
