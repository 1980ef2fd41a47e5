"""Fit a curriculum with ``start_from`` to its trunk. It needs no torch."""

import json
from collections.abc import Iterator, Mapping

from composer_ft.curriculum import edits
from composer_ft.curriculum.config.schema import Curriculum
from composer_ft.curriculum.config.source import Source
from composer_ft.errors import CheckpointError, SetupChangedError
from composer_ft.ledger.branching import as_the_script_begins
from composer_ft.ledger.config_diff import compare
from composer_ft.ledger.records import FitRecord, Ledger
from composer_ft.storage import branching
from composer_ft.storage.retry import TransientError


def starting_point(source: Source, curriculum: Curriculum) -> tuple[Curriculum, Ledger]:
    """The curriculum as it is trained, and the ledger that a start would find. It reads no checkpoint."""
    ledger = starting_ledger(source, curriculum)
    return with_its_seed(curriculum, ledger), ledger


def starting_ledger(source: Source, curriculum: Curriculum) -> Ledger:
    """The saved ledger, or that with which a branch would begin. This reads no checkpoint and writes nothing."""
    ledger = edits.saved_ledger(curriculum)
    if curriculum.start_from is not None:
        start = branching.StartFrom.parse(curriculum.start_from.model_dump())
        try:
            branching.check_apart(start, curriculum.run_folder)
            if not ledger.records or branching.is_replaced(start, ledger):
                ledger = branching.find(start).ledger
            else:
                branching.check_unchanged(start, ledger.branch, curriculum.save_folder)
        except TransientError:
            raise
        except (ValueError, CheckpointError) as error:
            raise source.error(("start_from",), str(error)) from None
        except SetupChangedError as error:
            raise SetupChangedError(f"{source.place(('start_from',))}: {error}") from None
    return as_the_script_begins(ledger, lambda record: resumes(curriculum, record))


def with_its_seed(curriculum: Curriculum, ledger: Ledger) -> Curriculum:
    """A branch that names no seed has its trunk's, on which the order of the data depends."""
    if ledger.branch is None or ledger.branch.weights_only or "seed" in curriculum.model_fields_set:
        return curriculum
    return curriculum.model_copy(update={"seed": ledger.seed})


def resumes(curriculum: Curriculum, record: FitRecord) -> bool:
    """Whether the file's first stage is the trunk's unfinished one: it has that name, and its whole duration."""
    first = curriculum.stages[0]
    return first.name == record.name and first.duration == edits.duration_of(record)


def continues_data(curriculum: Curriculum, ledger: Ledger) -> bool:
    """Whether the first stage has the data and the batch size of the trunk's last."""
    if ledger.trunks_last is None:
        return False
    changes = edits.changes_since(ledger.trunks_last, next(edits.describe_stages(curriculum)))
    return not any(change.key in ("data", "batch_size") for change in changes)


def other_datasets(curriculum: Curriculum, ledger: Ledger) -> list[str]:
    """The names under which the trunk has trained on something else than the file has now."""
    trunks = _datasets_of_the_trunk(ledger)
    return [name for name, text in edits.describe_datasets(curriculum).items() if trunks.get(name, text) != text]


def surprises(
    curriculum: Curriculum, ledger: Ledger, lengths: Mapping[str, int | None], new_passes: Mapping[str, str]
) -> Iterator[str]:
    """Warn a branch that has yet to train of what it does not take over.

    ``lengths`` are those of its datasets, and ``new_passes`` has the stage in which one begins its order anew.
    """
    if ledger.branch is None or ledger.own_records:
        return
    saved = json.loads(ledger.branch.model.get("model", "{}"))
    if saved.get("lora") and saved["lora"] != curriculum.model.arguments.get("lora"):
        yield f"The trunk's adapters were trained under lora: {json.dumps(saved['lora'])}. Other settings rescale them."
    if not ledger.inherited:
        return
    yield from _repeated_data(curriculum, ledger, lengths, new_passes)
    first = curriculum.stages[0]
    switched = [record for record in ledger.records if edits.has_own_optimizer(record)]
    if switched and first.optimizer is None and not edits.has_optimizer(switched[-1], curriculum.optimizer):
        yield (
            f"The trunk has trained with the optimizer of its stage {switched[-1].name}, but the branch has the "
            "settings of its own file. To go on as the trunk would, give that optimizer at the top."
        )
    if any(not record.stopped_early and resumes(curriculum, record) for record in ledger.records):
        yield f"The trunk has finished stage {first.name} by then, so the branch trains it a second time."
    elif first.name in [record.name for record in ledger.records[: -1 if ledger.branch.is_within_a_fit else None]]:
        yield f"The trunk has ended a stage {first.name} by then. The branch's is a new one, which trains after that."


def _repeated_data(
    curriculum: Curriculum, ledger: Ledger, lengths: Mapping[str, int | None], new_passes: Mapping[str, str]
) -> Iterator[str]:
    trunks = _datasets_of_the_trunk(ledger)
    saved_lengths = {name: length for record in ledger.records for name, length in edits.saved_lengths(record).items()}
    described = edits.describe_datasets(curriculum)
    for name, length in lengths.items():
        if name not in trunks and described[name] in trunks.values():
            other = next(other for other in trunks if trunks[other] == described[name])
            yield f"Dataset {name} begins at its start. To continue where the trunk left it, name it {other}."
        elif trunks.get(name, described[name]) != described[name]:
            yield f"Dataset {name} has other arguments than in the trunk, so its samples may be repeated."
        elif name in trunks and length is not None and saved_lengths.get(name) not in (None, length):
            yield (
                f"Dataset {name} has {length:,} samples, and had {saved_lengths[name]:,} in the trunk, as under "
                "another max_seq_len. So it begins in a new order, and may repeat what the trunk has seen."
            )
        elif name in new_passes:
            yield (
                f"Stage {new_passes[name]} begins a new pass over dataset {name}. Unless the trunk's is through by "
                "then, samples repeat. A duration in ep asks for that. Shards continue only from mixture to mixture, "
                "and any stream only into the very next stage, with the same data and batch size."
            )
    if curriculum.seed != ledger.seed and lengths.keys() & trunks.keys():
        yield f"The trunk's seed is {ledger.seed}. Under {curriculum.seed} the data has a new order, and may repeat."


def check_model(source: Source, curriculum: Curriculum, ledger: Ledger, base_digest: str | None) -> None:
    """A checkpoint of LoRA lacks the frozen weights, so nothing else would show that the file has others."""
    if ledger.branch is None or ledger.own_records or ledger.branch.model.get("frozen weights") == base_digest:
        return
    changes = compare({"model": ledger.branch.model}, edits.describe_model(curriculum))
    shown = f" The trunk's is {changes[0].saved}." if changes else ""
    raise source.error(
        ("model",),
        f"has other pretrained weights or adapters than the trunk's.{shown} To change those, write the trunk's "
        "weights with composer-ft export, and give that folder as pretrained",
    )


def _datasets_of_the_trunk(ledger: Ledger) -> dict[str, str]:
    records = ledger.records[: ledger.inherited]
    return {name: text for record in records for name, text in edits.saved_datasets(record).items()}
