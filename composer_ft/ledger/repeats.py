"""Tell from the records where a branch's script repeats a fit or samples of its trunk."""

from collections.abc import Iterable, Iterator
from typing import Any

from composer_ft.ledger.config_diff import BITWISE, DATASET_ARGUMENT, FINGERPRINT, SUBSET, Change, Config, compare
from composer_ft.ledger.records import FitRecord, Ledger

_Samples = tuple[int | None, Any]
"""A dataset's length and fingerprint."""
_OF_THE_READING = ("batch_size", "workers", "world_size")


def data_changes(saved: FitRecord, setup: Config) -> list[Change]:
    """What keeps a fit with this ``setup`` from getting the batches that would have followed those of ``saved``.

    Within one script the same object shows that. A branch has only the descriptions, and all that tells two of a
    script's streams apart may be their arguments.
    """
    changes = [change for change in compare(saved.setup, setup) if change.label != SUBSET]
    goes_by_arguments = "workers" in setup and not ("model" in setup and _is_a_stage(saved))
    arguments = [change for change in changes if change.key == BITWISE and change.label.startswith(DATASET_ARGUMENT)]
    return [change for change in changes if change.key in ("data", *_OF_THE_READING)] + arguments * goes_by_arguments


def is_the_same_data(saved: FitRecord, setup: Config) -> bool:
    """Whether only the way of reading it may differ."""
    return all(change.key in _OF_THE_READING for change in data_changes(saved, setup))


def repeats(ledger: Ledger, record: FitRecord, has_a_position: bool) -> Iterator[str]:
    """Give the warnings for a fit that begins. A curriculum knows more of a trunk that is one too.

    ``has_a_position`` says that its loader was put where an earlier fit has left off.
    """
    if not ledger.inherited:
        return
    title = record.title(len(ledger.records))
    if not has_a_position and (cause := _why_begun_anew(ledger, record)):
        yield (
            f"{title[0].upper()}{title[1:]} begins its data at the start, so it may repeat samples that the trunk has "
            f"seen: {cause}."
        )
    trunks = [saved for saved in ledger.records[: ledger.inherited] if not (_is_a_stage(saved) and _is_a_stage(record))]
    if record.name and any(_is_the_same_fit(saved, record) for saved in trunks):
        yield f"The trunk has finished a fit like {title} by then. A branch calls only the fits that follow."
    seen = [samples for saved in ledger.own_records for samples in _samples_of(saved).values()]
    for key, samples in _samples_of(record).items():
        uses = [saved for saved in trunks if _is_among(samples, _samples_of(saved).values())]
        if uses and not _is_among(samples, seen) and not _is_continued(uses[-1], record, key, ledger.records[-1]):
            yield (
                f"{title[0].upper()}{title[1:]} begins a new pass over data that the trunk left within one, so it may "
                "repeat samples. Data continues in the same kind of loader with the same batches, and from one "
                "Mixture to the next under the same name and seed."
            )
            return


def _why_begun_anew(ledger: Ledger, record: FitRecord) -> str | None:
    """Name the cause if the trunk has left this stream within a pass, or if a curriculum's file does not show it."""
    for index, saved in reversed(list(enumerate(ledger.records))):
        changes = data_changes(saved, record.setup)
        are_stages = _is_a_stage(saved) and _is_a_stage(record)
        # A file names its data, which is then the same even if its contents are not.
        others = [change for change in changes if not (are_stages and change.label.endswith(FINGERPRINT))]
        if any(change.key == "data" for change in others):
            continue
        if index >= ledger.inherited or _has_ended_its_pass(saved) or "sources" in record.setup["data"]:
            return None
        described = [f"{change.label} is {change.now}, and was {change.saved}" for change in changes]
        if are_stages:
            return "; ".join(described) if any(change.key != "batch_size" for change in changes) else None
        return None if _samples_of(record) else "; ".join(described) or "the stream has no state_dict"
    return None


def _has_ended_its_pass(record: FitRecord) -> bool:
    return record.now.batch_in_epoch in (0, record.epoch_length)


def _is_a_stage(record: FitRecord) -> bool:
    return "model" in record.setup


def _is_the_same_fit(saved: FitRecord, record: FitRecord) -> bool:
    has_its_length = saved.setup.get("duration", {}).get("duration") == record.setup["duration"]["duration"]
    return saved.name == record.name and has_its_length and saved.now.reached(saved.target)


def _samples_of(record: FitRecord) -> dict[tuple[Any, ...] | None, _Samples]:
    """What tells the map-style datasets of a fit apart, by their name and seed in a mixture, or else under None."""
    data = record.setup.get("data", {})
    if "sources" in data:
        seed = data.get("sampler seed")
        return {(name, seed): (size, data.get(f"{name} {FINGERPRINT}")) for name, size in data["sources"].items()}
    is_map_style = "sampler" in data or "sampler seed" in data
    return {None: (data.get("dataset length"), data.get(FINGERPRINT))} if is_map_style else {}


def _is_among(samples: _Samples, others: Iterable[_Samples]) -> bool:
    def described(length: int | None, fingerprint: Any) -> Config:
        return {"data": {"length": length, FINGERPRINT: fingerprint}}

    return any(not compare(described(*other), described(*samples)) for other in others)


def _is_continued(saved: FitRecord, record: FitRecord, key: tuple[Any, ...] | None, previous: FitRecord) -> bool:
    """Whether ``record`` finds a dataset where ``saved`` has left it. ``previous`` is the fit just before."""
    keys = _samples_of(saved)
    if None not in keys:
        return key in keys
    return _has_ended_its_pass(saved) or (saved is previous and record.start.batch_in_epoch > 0)
