"""``save_checkpoint_to_save_folder()`` outside a fit."""

from collections import Counter
from dataclasses import replace

from composer.core import State

from composer_ft.checkpoint.extras import AFTER, BEFORE, Place
from composer_ft.checkpoint.gather import gather_snapshot
from composer_ft.composer_adapter.clock import to_stamp
from composer_ft.composer_adapter.fit_state import ComposerFitState
from composer_ft.composer_adapter.ledger_tracker import LedgerTracker
from composer_ft.composer_adapter.state import payload
from composer_ft.ledger.records import FitRecord
from composer_ft.ledger.time import Span, Stamp
from composer_ft.session import Session
from composer_ft.utils.logging import log_info


class ExtraSaves:
    """Gives each call the same place in every attempt, so that a restart piles up no checkpoints."""

    def __init__(self, session: Session, tracker: LedgerTracker, fit_state: ComposerFitState) -> None:
        self._manager = session.manager
        self._coordinator = session.coordinator
        self._tracker = tracker
        self._fit_state = fit_state
        self._calls: Counter[Place] = Counter()
        self._reached: set[Place] = set()
        """The places of the calls that this process has made."""

    def saved_checkpoints(self) -> list[str]:
        """The paths of all checkpoints that are still kept, up to where the script stands, oldest first."""
        tracker = self._tracker
        passed = [record.checkpoint or 0 for record in tracker.ledger.records[: tracker.position]]
        last = max(passed, default=0) if tracker.replaying else None
        return self._manager.payload_paths(tracker.ledger.first_checkpoint, last, self._reached)

    def save(self, state: State) -> None:
        """Write the present state, unless later work is recorded and the first attempt has done so."""
        tracker = self._tracker
        fit = self._fit_state
        coordinator = self._coordinator
        now = to_stamp(state.timestamp)
        place = self._next_place(now.batch)
        self._reached.add(place)
        if tracker.replaying and not coordinator.broadcast("Reading the folder", lambda: self._is_new(place)):
            log_info("save_checkpoint_to_save_folder() writes nothing here, as the script is replaying.")
            return
        if place.side == AFTER and tracker.ledger.records[tracker.position - 1].now.batch == now.batch:
            records = tracker.ledger.records[: tracker.position]
            position = fit.data.state_dict()
        else:
            records = [_stand_in(now)]
            position = {}
        ledger = replace(tracker.ledger, records=records)
        snapshot = coordinator.run_on_all("Capturing the state", lambda: payload.capture(state, position, fit.objects))
        self._manager.save_extra(place, fit, gather_snapshot(snapshot, ledger, coordinator), ledger)

    def _next_place(self, batch: int) -> Place:
        tracker = self._tracker
        has_left_a_fit = tracker.position > 0 and not tracker.is_open
        fit_end = tracker.ledger.records[tracker.position - 1].checkpoint if has_left_a_fit else None
        if fit_end is not None:
            spot = Place(fit_end, AFTER, batch)
        else:
            number = tracker.ledger.first_checkpoint if tracker.replaying else self._manager.store.next_number
            spot = Place(number, BEFORE, batch)
        self._calls[spot] += 1
        return spot._replace(call=self._calls[spot])

    def _is_new(self, place: Place) -> bool:
        """Whether a replayed call has been added to the script since, and has the right weights to save."""
        is_missing = place not in self._manager.catalog.extras.manifests and self._manager.options.retention.last < 0
        return is_missing and place.side == AFTER and self._tracker.has_weights


def _stand_in(now: Stamp) -> FitRecord:
    """A manifest takes its clock from the last record, and no finished fit has this one."""
    end = Span(now.batch, "ba")
    return FitRecord(None, Stamp(), Stamp(), now, now, end, end, finished=True)
