"""Where a resume steps into Composer's trainer and engine."""

import contextlib
import warnings
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from typing import Any
from unittest import mock

import composer
from composer.callbacks import CheckpointSaver
from composer.core import Event, State, TrainerMode
from composer.loggers import Logger
from composer.trainer import trainer as composer_trainer
from composer.trainer._scaler import ClosureGradScaler
from torch.amp.grad_scaler import GradScaler

generate_run_name = composer_trainer._generate_run_name
_Hook = Callable[[composer.Trainer, Event], None]


class SeamedTrainer(composer.Trainer):
    """Composer's trainer, with hooks at the places where a resume has to step in."""

    def _run_fit(self, train: Callable[[], None]) -> None:
        """Called when ``fit()`` has processed its arguments. ``train`` is Composer's loop."""
        raise NotImplementedError

    def _open_loader(self, training: bool) -> Iterator[Any]:
        """Called in place of ``iter(state.dataloader)``."""
        raise NotImplementedError

    def _loader_ended(self, training: bool) -> None:
        """Called on all ranks once the loader has ended on any."""
        raise NotImplementedError

    def _before_evaluators(self, event: Event, due: list[bool]) -> None:
        """Called after the hooks of ``event``, if any evaluator is ``due``."""
        raise NotImplementedError

    def _train_loop(self) -> None:
        self._run_fit(super()._train_loop)

    def _iter_dataloader(self, trainer_mode: TrainerMode) -> Iterator[Any]:
        batches = self._open_loader(trainer_mode == TrainerMode.TRAIN)
        _StandIn(self.state, batches).step_in()
        yield from super()._iter_dataloader(trainer_mode)
        self._loader_ended(trainer_mode == TrainerMode.TRAIN)

    def _run_evaluators(self, event: Event) -> None:
        due = [bool(evaluator.eval_interval(self.state, event)) for evaluator in self.state.evaluators]
        if any(due):
            self._before_evaluators(event, due)
            run_evaluators(self, event, due)

    def _take_loaded_rng(self) -> list[dict[str, Any]] | None:
        """The RNG from ``load_path``. Composer would restore it mid-epoch only while it spins the loader."""
        loaded, self._rng_state = self._rng_state, None
        return loaded

    def _match_scaler_to_optimizer(self) -> None:
        if self._use_closures() != isinstance(self.state.scaler, ClosureGradScaler):
            self.state.scaler = ClosureGradScaler() if self._use_closures() else GradScaler()

    def _steps_schedulers_every_batch(self) -> bool:
        return self._scheduler_step_frequency == composer.TimeUnit.BATCH


def run_evaluators(trainer: composer.Trainer, event: Event, due: list[bool]) -> None:
    """Run those that are ``due``. Their intervals have a memory, and must not be asked a second time."""

    def answer_once(evaluator: Any, answer: bool) -> None:
        interval = evaluator._eval_interval

        def is_due(state: State, event: Event) -> bool:
            evaluator._eval_interval = interval
            return answer

        evaluator._eval_interval = is_due

    for evaluator, answer in zip(trainer.state.evaluators, due, strict=True):
        answer_once(evaluator, answer)
    composer.Trainer._run_evaluators(trainer, event)


class _StandIn:
    """Takes the loader's place until Composer iterates it, so that no hook ever sees it."""

    def __init__(self, state: Any, batches: Iterator[Any]) -> None:
        self.state, self.loader, self.batches = state, state.dataloader, batches

    def step_in(self) -> None:
        self.state._dataloader = self

    def __iter__(self) -> Iterator[Any]:
        self.state._dataloader = self.loader
        return self.batches


@contextlib.contextmanager
def around_events(trainer: composer.Trainer, before: _Hook, after: _Hook, events: Collection[Event]) -> Iterator[None]:
    """Run ``before`` ahead of all hooks of each event, and ``after`` behind those of ``events``."""
    run_event = trainer.engine.run_event
    followed = set(map(id, events))  # Events compare and hash in Python, which shows in a step of 3 ms.

    def run(event: Event | str) -> Any:
        event = event if type(event) is Event else Event(event)
        before(trainer, event)
        traces = run_event(event)
        if id(event) in followed:
            after(trainer, event)
        return traces

    with mock.patch.object(trainer.engine, "run_event", run):
        yield


@contextlib.contextmanager
def without_idle_work(trainer: composer.Trainer, own_kinds: Collection[type]) -> Iterator[None]:
    """Win back what our hooks add to a step.

    The engine sorts the algorithms at each event though there are none, and calls callbacks that do nothing at it.
    Those of exactly ``own_kinds`` are called only at the events that their class has a method for.
    """
    engine, state = trainer.engine, trainer.state
    run_algorithms, run_callbacks = engine._run_algorithms, engine._run_callbacks
    idle_at = {id(event): {kind for kind in own_kinds if event.value not in vars(kind)} for event in Event}

    def algorithms(event: Event) -> Any:
        return run_algorithms(event) if state.algorithms else OrderedDict()

    def callbacks(event: Event, given: Any = None) -> None:
        idle = idle_at.get(id(event), ())
        if busy := [each for each in (state.callbacks if given is None else given) if type(each) not in idle]:
            run_callbacks(event, busy)

    with mock.patch.multiple(engine, _run_algorithms=algorithms, _run_callbacks=callbacks):
        yield


@contextlib.contextmanager
def weightless_batches(trainer: composer.Trainer, is_weightless: Callable[[], bool]) -> Iterator[None]:
    """Count no samples and no tokens in some batches. Composer weighs a rank's loss by that count."""
    spec = trainer._train_data_spec

    def patched(name: str) -> Any:
        count = getattr(spec, name)
        return mock.patch.object(spec, name, lambda *args, **kwargs: 0 if is_weightless() else count(*args, **kwargs))

    with patched("get_num_samples_in_batch"), patched("get_num_tokens_in_batch"):
        yield


def expect_no_batch(state: State) -> None:
    """A resume at an epoch's last batch rightly trains none in that epoch, and then steps the schedulers."""
    warnings.filterwarnings("ignore", "No batches were trained")
    for optimizer in state.optimizers:
        optimizer._opt_called = True


def mute_loggers(trainer: composer.Trainer, muted: bool) -> None:
    """Keep both data and events from the trainer's loggers, or stop doing so."""
    methods = [(trainer.logger, name) for name in vars(Logger) if name.startswith(("log_", "upload_"))]
    for owner, name in [*methods, (trainer.engine, "_run_loggers")]:
        if muted:
            vars(owner)[name] = lambda *args, **kwargs: None
        else:
            vars(owner).pop(name, None)


def save_with(saver: CheckpointSaver, state: State, logger: Logger) -> None:
    saver._save_checkpoint(state, logger)
