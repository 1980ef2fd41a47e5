"""Tell whether a branch's fit has the data of one of its trunk's. Within one script, the same object shows that."""

from composer_ft.ledger.config_diff import BITWISE, DATASET_ARGUMENT, STREAM, SUBSET, Change, Config, compare
from composer_ft.ledger.records import FitRecord

_OF_THE_READING = ("batch_size", "workers", "world_size")


def data_changes(saved: FitRecord, setup: Config) -> list[Change]:
    """What keeps a fit with this ``setup`` from getting the batches that would have followed those of ``saved``."""
    changes = [change for change in compare(saved.setup, setup) if change.label != SUBSET]
    found = [change for change in changes if change.key in ("data", *_OF_THE_READING)]
    if STREAM not in setup or are_stages(saved.setup, setup):
        return found
    # A stream shows no samples, and only a curriculum gives it a name.
    if "workers" in setup:  # Those of a StreamingDataset that matter are under data.
        found += [change for change in changes if change.key == BITWISE and change.label.startswith(DATASET_ARGUMENT)]
    before = saved.setup.get(STREAM, setup[STREAM])
    return found + [
        Change(STREAM, label, before[label], now) for label, now in setup[STREAM].items() if before[label] != now
    ]


def is_the_same_data(saved: FitRecord, setup: Config) -> bool:
    """Whether only the way of reading it may differ."""
    return all(change.key in _OF_THE_READING for change in data_changes(saved, setup))


def are_stages(*setups: Config) -> bool:
    """Whether these fits are all of curricula."""
    return all("model" in setup for setup in setups)
