"""Patch the private parts of Composer's trainer and engine, in its constructor and in its loop."""

import contextlib
import functools
import os
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from typing import Any

import composer
from composer.callbacks import CheckpointSaver
from composer.core import Event, State
from composer.loggers import Logger
from composer.trainer import trainer as composer_trainer

from composer_ft.utils import patching

ComposerTrainer = composer_trainer.Trainer
"""Composer's own class. A script may set ``composer.Trainer`` to ours, so that name is not to be used at run time."""
generate_run_name = composer_trainer._generate_run_name
_Hook = Callable[[Event], None]
_Patch = contextlib.AbstractContextManager[None]


def hparams_corrected(given: dict[str, Any]) -> _Patch:
    """Have ``auto_log_hparams`` log the ``given`` values in place of those that Composer's constructor gets."""
    extract = composer_trainer.extract_hparams

    def corrected(variables: dict[str, Any]) -> dict[str, Any]:
        values = variables | given
        if variables["save_folder"] != values["save_folder"] and "latest_remote_file_name" in values:
            del values["latest_remote_file_name"]  # Composer derived it from another folder.
        return extract(values)

    return patching.replaced(composer_trainer, "extract_hparams", corrected)


def loading_without(*callbacks: str) -> _Patch:
    """Keep Composer from warning that a checkpoint lacks callbacks which have nothing to load from it."""
    return patching.ignoring(f"({'|'.join(callbacks)}) is not in the state_dict")


def run_evaluators(trainer: composer.Trainer, event: Event, due: list[bool]) -> None:
    """Run the evaluators that are ``due``. Their intervals have a memory, and must not be asked a second time."""

    def answer_once(evaluator: Any, interval: Any, answer: bool, state: State, event: Event) -> bool:
        evaluator._eval_interval = interval
        return answer

    for evaluator, answer in zip(trainer.state.evaluators, due, strict=True):
        evaluator._eval_interval = functools.partial(answer_once, evaluator, evaluator._eval_interval, answer)
    ComposerTrainer._run_evaluators(trainer, event)


def around_events(trainer: composer.Trainer, before: _Hook, after: _Hook, events: Collection[Event]) -> _Patch:
    """Run ``before`` ahead of all hooks of each event, and ``after`` behind those of ``events``."""
    run_event = trainer.engine.run_event
    followed = set(map(id, events))  # Events compare and hash in Python, which shows in a step of 3 ms.

    def run(event: Event | str) -> Any:
        event = event if type(event) is Event else Event(event)
        before(event)
        traces = run_event(event)
        if id(event) in followed:
            after(event)
        return traces

    return patching.replaced(trainer.engine, "run_event", run)


@contextlib.contextmanager
def without_idle_work(trainer: composer.Trainer, own_kinds: Collection[type], idle_algorithm: type) -> Iterator[None]:
    """Skip the engine's needless work, to win back the time that our hooks add to a step.

    At each event the engine sorts the algorithms though there are none, formats debug lines that it then drops,
    asserts what ``fit()`` has checked already, and calls callbacks that do nothing at it.
    Callbacks of exactly ``own_kinds`` are called only at the events that their class has a method for. An
    ``idle_algorithm`` matches no event of the loop.
    """
    engine = trainer.engine
    state = trainer.state
    run_algorithms = engine._run_algorithms
    run_callbacks = engine._run_callbacks
    idle_at = {id(event): {kind for kind in own_kinds if event.value not in vars(kind)} for event in Event}

    def algorithms(event: Event) -> Any:
        for algorithm in state.algorithms:
            if not isinstance(algorithm, idle_algorithm):
                return run_algorithms(event)
        return OrderedDict()

    def callbacks(event: Event, given: Any = None) -> None:
        idle = idle_at.get(id(event), ())
        if busy := [hook for hook in (state.callbacks if given is None else given) if type(hook) not in idle]:
            run_callbacks(event, busy)

    debug_log = engine._debug_log if os.environ.get("ENGINE_DEBUG") else _do_nothing
    with (
        patching.replaced(engine, "_run_algorithms", algorithms),
        patching.replaced(engine, "_run_callbacks", callbacks),
        patching.replaced(engine, "_debug_log", debug_log),
        patching.replaced(engine, "_assert_dataloader_and_duration_set", _do_nothing),
    ):
        yield


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


def train_data_spec(trainer: composer.Trainer) -> composer.DataSpec:
    assert trainer._train_data_spec is not None
    return trainer._train_data_spec


def expecting_no_batch(state: State) -> _Patch:
    """Silence the warnings about a resume at an epoch's end, which trains no batch and then steps the schedulers."""
    for optimizer in state.optimizers:
        optimizer._opt_called = True
    return patching.ignoring("No batches were trained")


def note_a_batch_is_trained(trainer: composer.Trainer) -> None:
    """With an ``auto`` microbatch, DDP adds the gradients of a fit's first batch in another order than the others'."""
    trainer.first_train_batch_complete = True


def mute_loggers(trainer: composer.Trainer, muted: bool) -> None:
    """Keep both data and events from the trainer's loggers, or stop doing so."""
    methods = [(trainer.logger, name) for name in vars(Logger) if name.startswith(("log_", "upload_"))]
    for owner, name in [*methods, (trainer.engine, "_run_loggers")]:
        if muted:
            vars(owner)[name] = _do_nothing
        else:
            vars(owner).pop(name, None)


def save_with(saver: CheckpointSaver, state: State, logger: Logger) -> None:
    saver._save_checkpoint(state, logger)
