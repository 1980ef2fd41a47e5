"""Fit a curriculum with ``start_from`` to its trunk. It needs no torch."""

from collections.abc import Iterator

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
            if ledger.records:
                branching.check_unchanged(start, ledger.branch, curriculum.save_folder)
            else:
                ledger = branching.find(start).ledger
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


def doubts(curriculum: Curriculum, ledger: Ledger) -> Iterator[str]:
    """Say where a branch that has yet to train may repeat the trunk's data or stages by accident."""
    if not ledger.inherited or ledger.own_records:
        return
    trunks = _datasets_of_the_trunk(ledger)
    trained = {name for stage in curriculum.stages for name in stage.data}
    for name, text in edits.describe_datasets(curriculum).items():
        if name in trained and name not in trunks and text in trunks.values():
            other = next(other for other in trunks if trunks[other] == text)
            yield f"Dataset {name} begins at its start. To continue where the trunk left it, name it {other}."
    for name in trained.intersection(other_datasets(curriculum, ledger)):
        yield f"Dataset {name} has other arguments than in the trunk. If it has the same samples, some may be repeated."
    if curriculum.seed != ledger.seed and trained & trunks.keys():
        yield f"The trunk's seed is {ledger.seed}. Under {curriculum.seed} the data has a new order, and may repeat."
    for record in ledger.records:
        if not record.stopped_early and resumes(curriculum, record):
            yield f"The trunk has finished stage {record.name} by then, so the branch trains it a second time."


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
