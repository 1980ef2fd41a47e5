"""Make every trainer of this process train briefly, save in the scratch, drop its loggers, and record snapshots."""

import functools
import os
from collections.abc import Callable
from typing import Any

import composer
from composer import loggers
from composer.callbacks import CheckpointSaver
from composer.core import Engine, Evaluator, Event, State
from composer.utils import ensure_tuple

from composer_ft.callbacks import FitTracker, Preemption
from composer_ft.composer_adapter import clock
from composer_ft.composer_adapter.compat import savers
from composer_ft.composer_adapter.internals.steering import around_fits, limit_evaluations
from composer_ft.composer_adapter.internals.timing import interval_of
from composer_ft.composer_adapter.internals.trainer import ComposerTrainer
from composer_ft.testing.drilling.attributes import AttributeWatcher
from composer_ft.testing.drilling.overlay import Overlay
from composer_ft.testing.drilling.snapshots import RETURNED, SNAPSHOT_EVENTS, take_snapshot
from composer_ft.testing.harness.recorder import Recorder
from composer_ft.trainer import Trainer

_EVALUATION_BATCHES = 2
_HARMLESS_LOGGERS = (loggers.InMemoryLogger, loggers.ConsoleLogger)
_CONNECT_WHEN_BUILT = (loggers.MLFlowLogger, loggers.CometMLLogger)
_COMPOSERS_TRAINER = (
    "It trains with composer.Trainer. After a restart, that trains each fit(duration=...) in full again, and "
    "does not restore the data's order.\nFix: write `from composer_ft import Trainer`. The arguments stay."
)
_STARTS_OVER = (
    "Its trainer has no {}, so a restart would not resume from a checkpoint.\n"
    "Fix: give the Trainer a run_name, a save_folder and autoresume=True."
)


class TrainerPatches:
    """Stops each fit after ``steps`` steps. With ``saves_often`` it saves after every step, or else at its end only."""

    def __init__(self, steps: int, saves_often: bool, overlay: Overlay, recorder: Recorder) -> None:
        self._steps = steps
        self._saves_often = saves_often
        self._overlay = overlay
        self._recorder = recorder
        self._watcher = AttributeWatcher()
        self._fits = 0
        self._training: State | None = None
        self._scratch_folders: dict[str, str] = {}
        self._missing_argument: dict[int, str | None] = {}

    def install(self) -> None:
        """Patch the classes for good and in place, as the job may have imported or subclassed them already."""
        _wrap(Trainer, "__init__", self._construct)
        _wrap(ComposerTrainer, "__init__", self._construct_composers)
        _wrap(ComposerTrainer, "fit", self._refuse_unless_it_resumes)
        _wrap(Engine, "run_event", self._run_event)
        for kind in _CONNECT_WHEN_BUILT:
            _wrap(kind, "__init__", lambda *args, **kwargs: None)
        around_fits(self._fit)
        limit_evaluations(_EVALUATION_BATCHES)

    def _construct(self, construct: Callable[..., None], trainer: Trainer, **given: Any) -> None:
        given = savers.with_main_saver(given)
        missing = (name for name in ("save_folder", "autoresume") if not given.get(name))
        self._missing_argument[id(trainer)] = next(missing, None)
        construct(trainer, **self._arguments(given))

    def _construct_composers(self, construct: Callable[..., None], trainer: composer.Trainer, **given: Any) -> None:
        construct(trainer, **(given if isinstance(trainer, Trainer) else self._arguments(given)))

    def _arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        """Replace the trainer's arguments that reach outside the scratch."""
        # A Preemption of the job's own could poll the cloud, or stop the drill at its time limit.
        left_out = (loggers.LoggerDestination, Preemption, CheckpointSaver)
        own: dict[str, Any] = {
            "loggers": [item for item in ensure_tuple(given.get("loggers")) if isinstance(item, _HARMLESS_LOGGERS)],
            "callbacks": [item for item in ensure_tuple(given.get("callbacks")) if not isinstance(item, left_out)],
            "profiler": None,
            "progress_bar": False,
        }
        if given.get("save_folder") is not None:
            name = given.get("run_name") or os.getenv("COMPOSER_RUN_NAME") or os.getenv("RUN_NAME") or "{run_name}"
            theirs = str(given["save_folder"]).replace("{run_name}", name).rstrip("/")
            own["save_folder"] = self._overlay.hide(theirs)
            self._scratch_folders[theirs] = own["save_folder"]
            own |= {"save_interval": lambda state, event: self._saves_often, "save_num_checkpoints_to_keep": 2}
            self._recorder.write("folder", theirs)
        for theirs, ours in self._scratch_folders.items():
            if (source := str(given.get("load_path"))).startswith(f"{theirs}/"):
                # In its own folder, a job looks for the real run's newest checkpoint.
                own["load_path"] = None if ours == own.get("save_folder") else ours + source.removeprefix(theirs)
        return given | own

    def _refuse_unless_it_resumes(self, fit: Callable[..., None], trainer: composer.Trainer, **given: Any) -> None:
        missing = self._missing_argument.get(id(trainer))
        is_ours = isinstance(trainer, Trainer)
        if missing or not is_ours:
            self._recorder.write("refusal", _STARTS_OVER.format(missing) if is_ours else _COMPOSERS_TRAINER)
            os._exit(1)  # The script must not be able to catch it.
        fit(trainer, **given)

    def _fit(self, trainer: Trainer, train: Callable[[], None]) -> None:
        state = trainer.state
        epoch = self._steps * 2 // 3
        state.dataloader_len = min(epoch, clock.epoch_length(state) or epoch)
        for evaluator in state.evaluators:
            _bring_forward(evaluator, self._steps // 2)
        self._fits += 1
        self._training = state
        try:
            train()
        finally:
            self._training = None
        if not trainer.replaying:
            self._record(state, RETURNED)

    def _run_event(self, run_event: Callable[..., Any], engine: Engine, event: Event | str) -> Any:
        state = engine.state
        event = Event(event)
        if state is not self._training:
            return run_event(engine, event)
        if event.value in SNAPSHOT_EVENTS:
            self._record(state, event.value)
        traces = run_event(engine, event)
        # Stopped early and not given a shorter duration, so that the schedules keep their horizon.
        if event is Event.BATCH_END and _steps_of(state) >= self._steps and not clock.is_at_last_step(state):
            state.stop_training()
        return traces

    def _record(self, state: State, event: str) -> None:
        snapshot = take_snapshot(state, self._fits, _steps_of(state), event, self._watcher)
        self._recorder.write("snapshot", vars(snapshot))
        self._recorder.reach(snapshot.moment)


def _bring_forward(evaluator: Evaluator, batches: int) -> None:
    """Make an evaluation come within the few steps that are drilled."""
    own = evaluator.eval_interval
    interval = interval_of(own)
    if interval is None:
        evaluator.eval_interval = lambda state, event: own(state, event) or event is Event.FIT_END
    elif interval.unit.value != "sec":  # The trainer is to warn of that one.
        evaluator.eval_interval = "1ep" if interval.unit.value == "ep" else f"{batches}ba"


def _steps_of(state: State) -> int:
    return int(next(callback for callback in state.callbacks if isinstance(callback, FitTracker)).elapsed.batch)


def _wrap(kind: type, name: str, wrapper: Callable[..., Any]) -> None:
    """Route a method's calls through ``wrapper``, which gets the original as its first argument."""
    method = getattr(kind, name)
    setattr(kind, name, functools.wraps(method)(lambda *args, **kwargs: wrapper(method, *args, **kwargs)))
