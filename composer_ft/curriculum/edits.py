"""Tell whether the file still says what the stages that have begun were trained with. It needs no torch.

The ledger holds the file's words for each stage, so a finished one is checked without building its data.
"""

import json
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from composer_ft import tree
from composer_ft.changes import Change, Setup, compare
from composer_ft.checkpoint.files import files_at
from composer_ft.checkpoint.store import Store
from composer_ft.curriculum import names
from composer_ft.curriculum.schema import Curriculum, Part, Stage
from composer_ft.curriculum.source import Keys, Source
from composer_ft.decision import Rules, refuse_unless_allowed
from composer_ft.errors import SetupChangedError
from composer_ft.ledger import Ledger
from composer_ft.notices import some
from composer_ft.spelling import training_time

_DATA = "data in the file"
_DATASET = "dataset "
IN_ORDER = "Stages meet the saved ones in order: one that has begun cannot be moved, or have another put before it."


def folder_of(curriculum: Curriculum) -> str:
    return curriculum.save_folder.replace("{run_name}", curriculum.run_name)


def saved_ledger(curriculum: Curriculum) -> Ledger:
    """The ledger of the newest manifest. It reads no checkpoint and writes nothing."""
    manifest = Store(files_at(folder_of(curriculum))).newest_manifest()
    return Ledger() if manifest is None else Ledger.from_json(json.dumps(manifest.ledger))


def holds_the_files_words(ledger: Ledger) -> bool:
    """Not so for a run that the first release began. Such a run is checked by building all its stages."""
    return not ledger.records or _DATA in ledger.records[0].setup.get("data", {})


def model_setup(curriculum: Curriculum) -> Setup:
    return {"model": {"model": json.dumps(curriculum.model.model_dump(), sort_keys=True)}}


def setups(curriculum: Curriculum) -> Iterator[Setup]:
    """What the file says of each stage, by the key of ``allow_changes``."""
    optimizer = curriculum.optimizer
    datasets = {name: _words(part, "dataset") for name, part in curriculum.datasets.items()}
    for stage in curriculum.stages:
        optimizer = stage.optimizer or optimizer
        scheduler = stage.scheduler or curriculum.scheduler
        algorithms = [_words(part, "algorithm") for part in (*curriculum.algorithms, *stage.algorithms)]
        yield model_setup(curriculum) | {
            "name": {"name": stage.name},
            "seed": {"seed": curriculum.seed},
            "duration": {"duration in the file": stage.duration},
            "batch_size": {"global batch size": curriculum.batch_size_of(stage)},
            "data": {
                _DATA: _shares(stage) + f" over {stage.duration} by {curriculum.batch_size_of(stage)}" * stage.ramps,
                "max_seq_len": curriculum.max_seq_len,
                "tokenizer": _text(curriculum.tokenizer),
                **{_DATASET + name: datasets[name] for name in stage.data},
            },
            "optimizer": {
                "optimizer in the file": "new " * bool(stage.optimizer) + _words(optimizer, "optimizer", "lr")
            },
            "lr": {"lr in the file": _text(optimizer.arguments.get("lr") if stage.lr is None else stage.lr)},
            "scheduler": {
                "scheduler in the file": scheduler
                and "the stage's " * bool(stage.scheduler) + _words(scheduler, "scheduler")
            },
            "algorithms": {
                "algorithms in the file": ", ".join(algorithms) or None,
                "freeze": _text(stage.freeze, False),
            },
            "early_stop": {"early_stop": early_stop_words(curriculum, stage)},
        }


def early_stop_words(curriculum: Curriculum, stage: Stage) -> str | None:
    """With the evaluation that it watches, since that decides the stage's length too."""
    if stage.early_stop is None:
        return None
    watched = _words(curriculum.datasets[curriculum.watched_in(stage)], "dataset")
    subset = f", {curriculum.eval_subset_num_batches} batches" if curriculum.eval_subset_num_batches else ""
    rule = _text(stage.early_stop.model_dump(exclude_defaults=True, exclude={"dataset"}))
    return f"{rule} every {stage.eval_interval or curriculum.eval_interval} on {watched}{subset}"


def check(source: Source, curriculum: Curriculum, ledger: Ledger) -> None:
    """Raises a ``SetupChangedError``, with its lines, for a change to a stage that has begun."""
    rules = Rules(curriculum.allow_changes, True, True, curriculum.save_folder, IN_ORDER)
    for index, (record, setup) in enumerate(zip(ledger.records, setups(curriculum), strict=False)):
        changes = compare(record.accepted_setup or record.setup, setup)
        try:
            refuse_unless_allowed(record, index, changes, record.can_go_on(index == len(ledger.records) - 1), rules)
        except SetupChangedError as error:
            blamed = [each for each in changes if each.key == "name"] or changes
            places = dict.fromkeys(source.place(_keys_of(curriculum, index, change)) for change in blamed)
            raise SetupChangedError("\n".join([*(f"{place} has changed." for place in places), str(error)])) from None
    if removed := [str(record.name) for record in ledger.records[len(curriculum.stages) :]]:
        raise SetupChangedError(
            f"{source.place(('stages',))} lacks stages that {curriculum.save_folder} has begun: {some(removed)}. "
            "Put them back, or choose another save_folder."
        )


def _keys_of(curriculum: Curriculum, index: int, change: Change) -> Keys:
    """Where the file says what has changed: in the stage if it has that key, or else at the top."""
    stages = curriculum.stages
    if change.label.startswith(_DATASET):
        return "datasets", change.label.removeprefix(_DATASET)
    if change.key in ("optimizer", "lr") and not (change.key == "lr" and stages[index].lr is not None):
        owner = next((("stages", n) for n in range(index, -1, -1) if stages[n].optimizer), ())
        return (*owner, "optimizer")
    is_key = change.label in ("freeze", "max_seq_len", "tokenizer")
    key = change.label if is_key else "global_train_batch_size" if change.key == "batch_size" else change.key
    is_at_the_top = key in curriculum.model_fields_set and key not in stages[index].model_fields_set
    return (key,) if is_at_the_top or key not in Stage.model_fields else ("stages", index, key)


def _shares(stage: Stage) -> str:
    if not stage.is_mixture:
        return next(iter(stage.data))
    shares = {name: dict.fromkeys(f"{each:.9g}" for each in ends) for name, ends in sorted(stage.shares.items())}
    return ", ".join(f"{name} {' to '.join(share)}" for name, share in shares.items())


def _words(part: Part, kind: str, *left_out: str) -> str:
    name = str(names.import_path(kind, part.name))
    known = next((known for known, path in names.KNOWN[kind].items() if path == name), name)
    return f"{known} {_text({key: value for key, value in part.arguments.items() if key not in left_out})}"


def _text(value: Any, sort_keys: bool = True) -> str:
    """The same for all spellings of a value."""

    def plain(path: tree.Path, each: Any) -> Any:
        if isinstance(each, str):
            # A job's scratch folder can be another at each start.
            return PurePath(each).name if PurePath(each).is_absolute() else training_time(each) or each
        return int(each) if isinstance(each, float) and each.is_integer() else each

    return json.dumps(tree.mapped(value, plain), sort_keys=sort_keys, ensure_ascii=False, default=str)
