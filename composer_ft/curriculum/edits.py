"""Refuse edits to the stages that have begun. It needs no torch.

The ledger holds a description of what the file said of each stage, so a finished one is checked without building its
data. The labels and the wording of these descriptions are part of the storage format.
"""

import contextlib
import json
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from composer_ft.curriculum.config import names
from composer_ft.curriculum.config.schema import Component, Curriculum, Stage
from composer_ft.curriculum.config.source import Keys, Source
from composer_ft.errors import SetupChangedError
from composer_ft.ledger.config_diff import Change, Config, compare
from composer_ft.ledger.records import FitRecord, Ledger
from composer_ft.ledger.resume_plan import Rules, refuse_unless_allowed
from composer_ft.storage.manifest import Damaged
from composer_ft.storage.registry import backend_for
from composer_ft.storage.store import Store
from composer_ft.utils import tree
from composer_ft.utils.logging import first_few
from composer_ft.utils.parsing import training_time

_DATA = "data in the file"
_DATASET = "dataset "
_OWN_LENGTH = "the stage's max_seq_len"
_OPTIMIZER = "optimizer in the file"
_NEW = "new "
_LR = "lr in the file"
_OF_THE_TRUNK = "With its name and duration, this is the trunk's stage. To begin a new one here, give it another name."
IN_ORDER = "Stages match the saved ones in order: one that has begun cannot be moved, or have another put before it."


def saved_ledger(curriculum: Curriculum) -> Ledger:
    """Read the ledger of the newest manifest. This reads no checkpoint and writes nothing."""
    store = Store(backend_for(curriculum.run_folder))
    with contextlib.suppress(Damaged):  # The trainer names the damage.
        if (manifest := store.newest_manifest()) is not None:
            return store.ledger(manifest)
    return Ledger()


def describes_file(ledger: Ledger) -> bool:
    """Whether the ledger describes the file. One begun in format 1 does not, and is checked by building all stages."""
    first = first_stage_of(ledger)
    return first is None or _DATA in first.setup.get("data", {})


def first_stage_of(ledger: Ledger) -> FitRecord | None:
    """The record that says how the run began: its trunk's first, unless that was a script's."""
    of_the_trunk = [record for record in ledger.records[: ledger.inherited] if "model" in record.setup]
    return next(iter(of_the_trunk or ledger.own_records), None)


def duration_of(record: FitRecord) -> str | None:
    """What the file gave as the duration of a stage that has begun."""
    return (record.accepted_setup or record.setup).get("duration", {}).get("duration in the file")


def datasets_of(record: FitRecord) -> list[str]:
    """The names of the datasets that a stage has trained on. A script's fit has names only in a mixture."""
    data = record.setup.get("data", {})
    return list(data.get("sources") or ([data[_DATA]] if _DATA in data else []))


def saved_datasets(record: FitRecord) -> dict[str, str]:
    """What ``describe_datasets`` gave for those."""
    described = {name: record.setup["data"].get(_DATASET + name) for name in datasets_of(record)}
    return {name: text for name, text in described.items() if text is not None}


def saved_lengths(record: FitRecord) -> dict[str, int | None]:
    """The number of samples in each of those."""
    data = record.setup.get("data", {})
    return dict(data.get("sources") or dict.fromkeys(datasets_of(record), data.get("dataset length")))


def has_own_optimizer(record: FitRecord) -> bool:
    return str(record.setup.get("optimizer", {}).get(_OPTIMIZER)).startswith(_NEW)


def has_optimizer(record: FitRecord, optimizer: Component) -> bool:
    """Whether a stage has trained with this one, at its learning rate."""
    saved = record.setup["optimizer"][_OPTIMIZER].removeprefix(_NEW), record.setup["lr"][_LR]
    return saved == (_describe(optimizer, "optimizer", "lr"), _text(optimizer.arguments.get("lr")))


def own_length_of(record: FitRecord) -> int | None:
    return record.setup.get("data", {}).get(_OWN_LENGTH)


def changes_since(record: FitRecord, description: Config) -> list[Change]:
    return compare(_with_later_keys(record.accepted_setup or record.setup), description)


def describe_datasets(curriculum: Curriculum) -> dict[str, str]:
    return {name: _describe(component, "dataset") for name, component in curriculum.datasets.items()}


def describe_model(curriculum: Curriculum) -> Config:
    # These save memory, and change nothing in a run that has begun.
    left_out = set() if names.is_import_path(curriculum.model.name) else {"init_device", "activation_checkpointing"}
    return {"model": {"model": json.dumps(curriculum.model.model_dump(exclude=left_out), sort_keys=True)}}


def describe_stages(curriculum: Curriculum) -> Iterator[Config]:
    """Describe what the file says of each stage, under the keys of ``allow_changes``."""
    optimizer = curriculum.optimizer
    datasets = describe_datasets(curriculum)
    for stage in curriculum.stages:
        optimizer = stage.optimizer or optimizer
        scheduler = stage.scheduler or curriculum.scheduler
        algorithms = [_describe(component, "algorithm") for component in (*curriculum.algorithms, *stage.algorithms)]
        batch_size = curriculum.batch_size_of(stage)
        freeze = _text(stage.freeze, sort_keys=False)
        ramp = f" over {stage.duration} by {batch_size}" if stage.ramps else ""
        loss = stage.loss and _text(stage.loss.model_dump())
        new = _NEW if stage.optimizer else ""
        whose = "the stage's " if stage.scheduler else ""
        yield describe_model(curriculum) | {
            "name": {"name": stage.name},
            "seed": {"seed": curriculum.seed},
            "duration": {"duration in the file": stage.duration},
            "batch_size": {"global batch size": batch_size},
            "data": {
                _OWN_LENGTH: stage.max_seq_len,
                _DATA: _shares(stage) + ramp,
                "max_seq_len": curriculum.max_seq_len,
                "tokenizer": _text(curriculum.tokenizer),
                **{_DATASET + name: datasets[name] for name in stage.data},
            },
            "optimizer": {_OPTIMIZER: new + _describe(optimizer, "optimizer", "lr")},
            "lr": {_LR: _text(optimizer.arguments.get("lr") if stage.lr is None else stage.lr)},
            "scheduler": {"scheduler in the file": scheduler and whose + _describe(scheduler, "scheduler")},
            "algorithms": {"algorithms in the file": ", ".join(algorithms) or None, "freeze": freeze, "loss": loss},
            "early_stop": {"early_stop": describe_early_stop(curriculum, stage)},
        }


def describe_early_stop(curriculum: Curriculum, stage: Stage) -> str | None:
    """Describe a stage's ``early_stop`` and the evaluation that it watches, which decides the stage's length too."""
    if stage.early_stop is None:
        return None
    watched = _describe(curriculum.datasets[curriculum.early_stop_dataset(stage)], "dataset")
    subset = f", {curriculum.eval_subset_num_batches} batches" if curriculum.eval_subset_num_batches else ""
    rule = _text(stage.early_stop.model_dump(exclude_defaults=True, exclude={"dataset"}))
    return f"{rule} every {curriculum.eval_interval_of(stage)} on {watched}{subset}"


def check(source: Source, curriculum: Curriculum, ledger: Ledger) -> None:
    """Raise a ``SetupChangedError``, with its lines, for a change to a stage that has begun."""
    rules = Rules(curriculum.allow_changes, True, True, curriculum.save_folder, IN_ORDER)
    for index, (record, config) in enumerate(zip(ledger.own_records, describe_stages(curriculum), strict=False)):
        changes = changes_since(record, config)
        can_resume = record.can_resume(record is ledger.records[-1])
        try:
            refuse_unless_allowed(record, ledger.inherited + index, changes, can_resume, rules)
        except SetupChangedError as error:
            blamed = [change for change in changes if change.key == "name"] or changes
            places = dict.fromkeys(source.place(_keys_of(curriculum, index, change)) for change in blamed)
            lines = [*(f"{place} has changed." for place in places), str(error)]
            if ledger.is_the_trunks(record):
                lines.append(_OF_THE_TRUNK)
            raise SetupChangedError("\n".join(lines)) from None
    if removed := [str(record.name) for record in ledger.own_records[len(curriculum.stages) :]]:
        raise SetupChangedError(
            f"{source.place(('stages',))} lacks stages that {curriculum.save_folder} has begun: {first_few(removed)}. "
            "Put them back, or choose another save_folder."
        )


def _with_later_keys(saved: Config) -> Config:
    """A stage that was begun before the file had a key has not used it."""
    unused: Config = {"data": {_OWN_LENGTH: None}, "algorithms": {"loss": None}}
    return saved | {key: values | saved.get(key, {}) for key, values in unused.items()}


def _keys_of(curriculum: Curriculum, index: int, change: Change) -> Keys:
    """Find where the file says what has changed: in the stage if it has that key, or else at the top."""
    stages = curriculum.stages
    if change.label.startswith(_DATASET):
        return "datasets", change.label.removeprefix(_DATASET)
    if change.label == _OWN_LENGTH:
        return "stages", index, "max_seq_len"
    if change.label == "max_seq_len":
        return ("max_seq_len",)
    if change.key == "optimizer" or (change.key == "lr" and stages[index].lr is None):
        owner = next((("stages", n) for n in range(index, -1, -1) if stages[n].optimizer), ())
        return (*owner, "optimizer")
    key = change.label if change.label in ("freeze", "loss", "tokenizer") else change.key
    key = "global_train_batch_size" if key == "batch_size" else key
    is_at_the_top = key in curriculum.model_fields_set and key not in stages[index].model_fields_set
    return (key,) if is_at_the_top or key not in Stage.model_fields else ("stages", index, key)


def _shares(stage: Stage) -> str:
    if not stage.is_mixture:
        return next(iter(stage.data))
    shares = {name: dict.fromkeys(f"{end:.9g}" for end in ends) for name, ends in sorted(stage.shares.items())}
    return ", ".join(f"{name} {' to '.join(share)}" for name, share in shares.items())


def _describe(component: Component, kind: str, *left_out: str) -> str:
    known = names.known_name(kind, component.name)
    return f"{known} {_text({key: value for key, value in component.arguments.items() if key not in left_out})}"


def _text(value: Any, sort_keys: bool = True) -> str:
    """Write a value as JSON, in the same way for all its spellings."""

    def plain(path: tree.Path, leaf: Any) -> Any:
        if isinstance(leaf, str):
            # A job's scratch folder can be another at each attempt.
            return PurePath(leaf).name if PurePath(leaf).is_absolute() else training_time(leaf) or leaf
        return int(leaf) if isinstance(leaf, float) and leaf.is_integer() else leaf

    return json.dumps(tree.mapped(value, plain), sort_keys=sort_keys, ensure_ascii=False, default=str)
