"""Turn a trunk's ledger into a branch's. Checkpoint 1 of a branch is a copy of the trunk's, under this ledger."""

from collections.abc import Callable
from dataclasses import replace

from composer_ft.ledger.records import TRUNKS_CHECKPOINT, Branch, FitRecord, Ledger
from composer_ft.ledger.time import Span, Stamp

Resumes = Callable[[FitRecord], bool]
"""Says whether the script's first fit is the trunk's unfinished one, and not a new one."""


def ledger_of_the_copy(trunk: Ledger, branch: Branch, total_duration: Span | None) -> Ledger:
    """It holds nothing that depends on the branch's fits, so a mistake in those can still be corrected."""
    records = [replace(record, checkpoint=None) for record in trunk.records]
    ledger = Ledger(records, total_duration, trunk.seed, trunk.origin, first_checkpoint=TRUNKS_CHECKPOINT)
    if branch.weights_only:
        # A manifest needs a record, and this one says what model the weights are of.
        zero = Stamp()
        last = replace(records[-1], start=zero, run_start=zero, now=zero, last_step=zero, finished=True)
        ledger = replace(ledger, records=[last], seed=None, origin=zero)
    return replace(ledger, branch=branch, inherited=len(ledger.records))


def as_the_script_begins(ledger: Ledger, resumes: Resumes) -> Ledger:
    """Decide what becomes of the trunk's last record. Any ledger but that of the copy is returned as it is."""
    if ledger.branch is None or ledger.own_records:
        return ledger
    if ledger.branch.weights_only:
        return replace(ledger, records=[], inherited=0)
    *earlier, last = ledger.records
    if not last.finished and resumes(last):
        return replace(ledger, inherited=len(earlier))
    if not last.finished:
        last = replace(last, finished=True, stopped_early=True)
    return replace(ledger, records=[*earlier, replace(last, checkpoint=TRUNKS_CHECKPOINT)])
