"""Tell from the records where a branch's script repeats a fit or samples of its trunk."""

from collections.abc import Iterable, Iterator
from typing import Any

from composer_ft.ledger.config_diff import FINGERPRINT, Config, compare
from composer_ft.ledger.records import FitRecord, Ledger

_Samples = tuple[int | None, Any]
"""A dataset's length and fingerprint."""


def repeats(ledger: Ledger, record: FitRecord) -> Iterator[str]:
    """Give the warnings for a fit that begins. A curriculum knows more of a trunk that is one too."""
    trunks = [saved for saved in ledger.records[: ledger.inherited] if not (_is_a_stage(saved) and _is_a_stage(record))]
    if not trunks:
        return
    title = record.title(len(ledger.records))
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
    is_whole = saved.now.batch_in_epoch in (0, saved.epoch_length)
    return is_whole or (saved is previous and record.start.batch_in_epoch > 0)
