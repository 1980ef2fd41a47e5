"""Bring back a checkpoint's model as its run evaluated it: with its layers, its algorithms' states and its clock."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from composer.algorithms import EMA
from composer.core import Algorithm, Event, State
from composer.models import ComposerModel

from composer_ft.checkpoint.snapshot import Snapshot
from composer_ft.checkpoint.state import hooks, model_state
from composer_ft.composer_adapter import clock
from composer_ft.composer_adapter.builtins import averages
from composer_ft.composer_adapter.state import hook_state, model_weights, payload
from composer_ft.composer_adapter.state.trainer_objects import TrainerObjects
from composer_ft.curriculum.algorithms import build_algorithm
from composer_ft.curriculum.config.schema import Component, Curriculum, Loss, Stage
from composer_ft.curriculum.config.source import Keys, Source
from composer_ft.curriculum.dpo import DPO
from composer_ft.curriculum.optimizers import build_optimizer
from composer_ft.curriculum.plan import precision_of
from composer_ft.curriculum.trained_with import has_only_weights
from composer_ft.errors import SetupChangedError
from composer_ft.ledger.records import Ledger
from composer_ft.torch_utils.internals.caches import forget_models
from composer_ft.trainer import Trainer
from composer_ft.utils import patching
from composer_ft.utils.logging import first_few, warn

_TRAINER_KEYS = {"run_name", "seed", "deterministic_mode", "rank_invariant", "compile_config"}


def stage_of(curriculum: Curriculum, ledger: Ledger) -> Stage:
    """The stage that a checkpoint is in, with the loss that it was trained on. For a trunk's, a stand-in."""
    own = ledger.own_records
    stage = curriculum.stages[len(own) - 1] if own else curriculum.stages[0].model_copy(update={"algorithms": []})
    loss = None if has_only_weights(ledger) else ledger.records[-1].setup.get("algorithms", {}).get("loss")
    return stage.model_copy(update={"loss": loss and Loss.model_validate_json(loss)})


@contextlib.contextmanager
def restored(
    source: Source, curriculum: Curriculum, model: ComposerModel, ledger: Ledger, snapshot: Snapshot, title: str
) -> Iterator[Trainer]:
    """Give a trainer that holds the checkpoint. It has no folder, no loggers and none of the file's callbacks.

    ``model`` must be newly built, as algorithms change its layers for good.
    """
    stage = stage_of(curriculum, ledger)
    of_the_run = build_algorithms(source, (), curriculum.algorithms, model)
    if curriculum.compile_config is not None:
        torch.compiler.reset()  # After a few models it would silently stop compiling.
    try:
        trainer = Trainer(
            model=model,
            optimizers=build_optimizer(source, ("optimizer",), curriculum.optimizer, model, []),
            algorithms=of_the_run,
            precision=precision_of(source, curriculum, model),
            device_train_microbatch_size=curriculum.microbatch_size_of(stage) if curriculum.rank_invariant else None,
            progress_bar=False,
            **curriculum.model_dump(include=_TRAINER_KEYS),
        )
    except ValueError as error:
        raise source.error(("precision",) if "precision" in str(error).lower() else (), str(error)) from None
    try:
        state = trainer.state
        objects = TrainerObjects(state)
        if ledger.inherited or (ledger.branch is not None and ledger.branch.weights_only):
            objects.see_trunk(state, ledger.inherited)
            objects.end_fit(lambda encoder: None)
        # A checkpoint names each object by the first fit that had it, so all stages so far are gone through.
        for index in range(len(ledger.own_records)):
            own = build_algorithms(source, ("stages", index), curriculum.stages[index].algorithms, model)
            state.algorithms = [*of_the_run, *own]
            for event in (Event.INIT, Event.BEFORE_LOAD, Event.AFTER_LOAD):
                for algorithm in own:
                    if algorithm.match(event, state):
                        algorithm.apply(event, state, trainer.logger)
            objects.see_hooks(state.algorithms, objects.see_fit(state, ledger.inherited + index))
            objects.end_fit(lambda encoder: None)
        _restore_model(trainer, objects, snapshot, title, has_only_weights(ledger))
        if not has_only_weights(ledger):
            state.algorithms = [*state.algorithms, *_beside_the_files(state, stage, snapshot)]
            _restore_algorithms(state, objects, snapshot)
        with _on_the_clocks(state, ledger):
            yield trainer
    finally:
        trainer.close()
        _empty(trainer.state)
        forget_models()


def _empty(state: State) -> None:
    """Composer holds each trainer's state until the process ends, so the models would pile up."""
    state.model = torch.nn.Module()
    state.optimizers = []
    state.algorithms = []
    state.callbacks = []
    state.batch = None
    state.outputs = []


def build_algorithms(
    source: Source, at: Keys, components: Sequence[Component], model: ComposerModel
) -> list[Algorithm]:
    no_length: dict[str, str | None] = {"stage": None, "run": None}
    return [
        build_algorithm(source, (*at, "algorithms", number), component, model, no_length)
        for number, component in enumerate(components)
    ]


def _beside_the_files(state: State, stage: Stage, snapshot: Snapshot) -> list[Algorithm]:
    """The stage's loss, and any average that the file does not name: a trunk's, or one that was dropped since."""
    saved = sum(name == EMA.__name__ for name, _ in snapshot.saved("algorithms"))
    named = sum(type(algorithm) is EMA for algorithm in state.algorithms)
    losses = [] if stage.loss is None else [DPO(state.model, stage.loss.beta)]
    return [*(EMA() for _ in range(saved - named)), *losses]


def _restore_model(
    trainer: Trainer, objects: TrainerObjects, snapshot: Snapshot, title: str, only_weights: bool
) -> None:
    state = trainer.state
    problems = []
    if not only_weights or model_state.mismatches(model_weights.state_dict(state), snapshot.weights):
        problems = model_weights.restore_structure(state, snapshot, objects, False, undoes_changes=not only_weights)
    try:
        model_state.check_model(model_weights.state_dict(state), snapshot.weights, title, strict=True)
    except SetupChangedError as error:  # A curriculum has no such key.
        raise SetupChangedError(str(error).replace(model_state.LOAD_WHAT_MATCHES, "")) from None
    if problems:
        warn(f"The scores of {title} may differ from the run's, as this cannot be restored: {first_few(problems)}.")
    model_weights.restore(state, trainer.logger, snapshot, objects)
    payload.restore_frozen(state, snapshot, ())  # torch picks some kernels by it.


def _restore_algorithms(state: State, objects: TrainerObjects, snapshot: Snapshot) -> None:
    pairs = averages.prepare(state, hooks.pair(state.algorithms, snapshot.saved("algorithms")))
    notes = {id(hook): of_hook for hook, of_hook in hooks.pair(state.algorithms, snapshot.part("hook_notes") or [])}
    objects.hooks.restore(pairs, hook_state.restore, notes, payload.copier(state, snapshot), {})


@contextlib.contextmanager
def _on_the_clocks(state: State, ledger: Ledger) -> Iterator[None]:
    """Set the trainer's clock, which seeds the data. Without an open fit, an algorithm's own must be shown to it."""
    record = ledger.records[-1]
    state.timestamp = clock.to_timestamp(record.now)
    state.max_duration = clock.to_time(record.stop_at)
    readings = {"fit": clock.fit_reading(record, record.now)}
    if record.horizon is not None:
        readings["run"] = clock.run_reading(record, record.now, record.horizon, ledger.records[0].epoch_length)

    def shown(reading: clock.Reading, method: Callable[..., Any], *arguments: Any) -> Any:
        with clock.shown(state, reading):
            return method(*arguments)

    with contextlib.ExitStack() as stack:
        for algorithm in state.algorithms:
            if (reading := readings.get(str(clock.span_of(algorithm)))) is not None:
                for name in ("match", "apply"):
                    method = functools.partial(shown, reading, getattr(algorithm, name))
                    stack.enter_context(patching.replaced(algorithm, name, method))
        yield
