"""Follow what ``allow_changes`` has done to a stage's data, from the ledger alone. It needs no torch."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import groupby

from composer_ft.ledger.config_diff import Change, Config, compare
from composer_ft.ledger.records import FitRecord

OF_THE_DATA = ("data", "batch_size", "seed", "workers")
"""The keys that decide the samples."""


@dataclass(frozen=True)
class Segment:
    """A stretch of a stage that has one configuration. It lasts until the next one begins."""

    start: int
    """The trainer's clock at its first batch."""
    setup: Config
    changed: frozenset[str] = frozenset()
    """The keys in which it differs from the one before."""


def segments_of(record: FitRecord, keys: Collection[str] = OF_THE_DATA) -> list[Segment]:
    """Cut a stage where a value under one of ``keys`` changed."""
    changes = [change for change in record.accepted_changes if change["key"] in keys]
    if record.finished or record.accepted_setup is not None:  # Those after its end were never trained with.
        changes = [change for change in changes if change["batch"] < record.now.batch]
    setup = record.setup
    segments = []
    for batch, together in groupby(reversed(changes), lambda change: change["batch"]):
        before = {key: dict(values) for key, values in setup.items()}
        changed = set()
        for change in together:
            before.setdefault(change["key"], {})[change["label"]] = change["saved"]
            changed.add(change["key"])
        segments.append(Segment(batch, setup, frozenset(changed)))
        setup = before
    return [Segment(record.start.batch, setup), *reversed(segments)]


def segment_at(segments: list[Segment], batch: int) -> Segment:
    return [segment for segment in segments if segment.start <= batch][-1]


def differences(saved: Config, now: Config, keys: Collection[str] = OF_THE_DATA) -> list[Change]:
    return [change for change in compare(saved, now) if change.key in keys]


def batch_size_in(setup: Config) -> int:
    return int(setup["batch_size"]["global batch size"])
