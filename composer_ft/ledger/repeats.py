"""Tell from the records where a branch's script repeats a fit or samples of its trunk."""

from collections.abc import Iterable, Iterator
from typing import Any

from composer_ft.ledger.config_diff import FINGERPRINT, Change, Config, compare
from composer_ft.ledger.records import FitRecord, Ledger
from composer_ft.ledger.same_data import are_stages, data_changes, is_the_same_data

_Samples = tuple[int | None, Any]
"""A dataset's length and fingerprint."""


def repeats(ledger: Ledger, record: FitRecord, goes_on_across_epochs: bool) -> Iterator[str]:
    """Give the warnings for a fit that begins. A curriculum knows more of a trunk that is one too.

    ``goes_on_across_epochs`` says that its loader reads on from an earlier fit's position, even in a new epoch.
    """
    if not ledger.inherited:
        return
    title = record.title(len(ledger.records))
    is_continued = goes_on_across_epochs or record.start.batch_in_epoch > 0
    if not is_continued and (cause := _why_begun_anew(ledger, record)):
        yield (
            f"{title[0].upper()}{title[1:]} begins its data at the start ({cause}). If that is the data which the "
            "trunk left within a pass, it may repeat samples."
        )
    trunks = [saved for saved in ledger.records[: ledger.inherited] if not are_stages(saved.setup, record.setup)]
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


def continued_stream(ledger: Ledger, record: FitRecord) -> str | None:
    """Say so if a script's first fit takes up the trunk's stream, as nothing proves that it is the same."""
    trunks = ledger.trunks_last
    if trunks is None or ledger.own_records or not record.start.batch_in_epoch:
        return None
    if _samples_of(record) or are_stages(trunks.setup, record.setup):
        return None
    return (
        f"The stream has the class, the arguments and the files of the trunk's, so it continues after batch "
        f"{record.start.batch_in_epoch:,} of its epoch. If it is other data, give it a subclass of its own."
    )


def _why_begun_anew(ledger: Ledger, record: FitRecord) -> str | None:
    """For a script's stream, and for what a curriculum cannot see in its file. A mixture has no epochs."""
    saved = _last_use(ledger, record)
    if saved is None or saved in ledger.own_records or saved.has_ended_its_pass or "sources" in record.setup["data"]:
        return None
    changes = data_changes(saved, record.setup)
    cause = "; ".join(f"{change.label}: {change.saved} then, {change.now} now" for change in changes)
    if are_stages(saved.setup, record.setup):
        return cause if any(change.key != "batch_size" for change in changes) else None
    return None if _samples_of(record) else cause or "another fit has come between"


def _last_use(ledger: Ledger, record: FitRecord) -> FitRecord | None:
    """The last fit on the same data, or else on what may be the same."""
    same = [saved for saved in ledger.records if is_the_same_data(saved, record.setup)]
    alike = [
        saved
        for saved in ledger.records[: ledger.inherited]
        if not any(_shows_other_data(change, saved, record) for change in data_changes(saved, record.setup))
    ]
    return next(reversed(same or alike), None)


def _shows_other_data(change: Change, saved: FitRecord, record: FitRecord) -> bool:
    """A curriculum names its data, which is then the same even if some rows were edited."""
    return change.key == "data" and not (change.label.endswith(FINGERPRINT) and are_stages(saved.setup, record.setup))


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
    return saved.has_ended_its_pass or (saved is previous and record.start.batch_in_epoch > 0)
