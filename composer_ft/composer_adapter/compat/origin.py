"""Begin a run's first fit where its ``load_path`` has left off.

Composer's constructor has loaded the weights, the optimizer and the clock, and the script may have changed them
since. This adds what Composer would find by reading the data again, and what the ledger needs.
"""

import re
from dataclasses import dataclass, replace
from typing import Any

from composer.core import State

from composer_ft.checkpoint.snapshot import Snapshot
from composer_ft.composer_adapter import clock, learning_rates
from composer_ft.composer_adapter.data_position import DataPosition
from composer_ft.composer_adapter.internals.timing import scheduler_function
from composer_ft.composer_adapter.ledger_tracker import LedgerTracker
from composer_ft.composer_adapter.state import payload
from composer_ft.data import implicit_state
from composer_ft.ledger.config_diff import Config, compare
from composer_ft.ledger.records import Groups
from composer_ft.ledger.resume_plan import Action, ResumePlan
from composer_ft.ledger.time import Stamp
from composer_ft.objects.encoding import with_other_links
from composer_ft.storage.manifest import Manifest

_OTHER_BATCHES = {"batch_size", "data", "workers", "world_size"}


@dataclass(eq=False, repr=False)
class Origin:
    """What a full ``load_path`` has loaded. It is made right after Composer's constructor."""

    _state: State
    _rng: list[dict[str, Any]] | None
    _checkpoint: tuple[Manifest, dict[str, Any]] | None
    """The manifest and the ``resume.state``, if this package wrote the checkpoint."""
    _script_settings: Groups | None
    """The optimizer's settings before the load, if the run is resumed by hand in its own folder."""

    def __post_init__(self) -> None:
        self._loaded_settings = _settings(self._state)
        self._settings_at_call = self._loaded_settings
        self._settings_to_train_with: Groups | None = None
        self._record = None if self._checkpoint is None else self._checkpoint[0].record
        self._resume = {} if self._checkpoint is None else self._checkpoint[1]
        self._has_duration = False
        self._continues = False
        """Whether the fit trains up to ``max_duration``, like the one that was saved."""
        self._has_same_data = False

    @property
    def pending(self) -> dict[str, Any] | None:
        """The evaluation that a stop has cut short, which draws random numbers before the next step."""
        return self._resume.get("pending") if self._continues else None

    def note_call(self, has_duration: bool) -> None:
        """Before Composer processes the arguments of ``fit()``."""
        self._has_duration = has_duration
        self._settings_at_call = _settings(self._state)

    def plan(self, tracker: LedgerTracker, name: str | None, more_setup: Config) -> ResumePlan:
        """As ``LedgerTracker.plan``, but the call is recorded as a restart of the script will make it."""
        state = self._state
        now = clock.to_stamp(state.timestamp)
        saved = self._record if self._record is not None and _is_same_step(self._record.now, now) else None
        end = clock.to_span(state.max_duration)
        self._continues = not self._has_duration and now.batch > 0 and not now.reached(end)
        is_by_hand = self._script_settings is not None
        is_epoch_open = now.batch_in_epoch == clock.epoch_length(state)
        start = now
        if self._continues and is_by_hand:
            start = Stamp() if saved is None else saved.start

        timestamp = state.timestamp
        settings = _settings(state)
        if self._continues and (is_by_hand or is_epoch_open):
            # The tracker would pass over an epoch that has no batch left, and add another at the end.
            state.timestamp = clock.to_timestamp(start if is_by_hand else now.at_epoch_start())
        if self._script_settings is not None:
            # A restart may come without load_path, and so with the script's own settings.
            edited = learning_rates.with_edits(self._script_settings, self._loaded_settings, settings)
            learning_rates.apply_settings(state.optimizers[0], edited)
        try:
            plan = tracker.plan(state, name, more_setup)
        finally:
            state.timestamp = timestamp
            learning_rates.apply_settings(state.optimizers[0], settings)

        record = plan.record
        changed = set() if saved is None else {change.key for change in compare(saved.setup, record.setup)}
        self._has_same_data = saved is not None and not changed & _OTHER_BATCHES
        if not (self._continues and (is_by_hand or is_epoch_open) and plan.action is Action.START):
            return plan
        record = replace(record, start=start, now=now, last_step=now if saved is None else saved.last_step)
        if is_by_hand:
            record = replace(record, run_start=Stamp() if saved is None else saved.run_start)
            self._settings_to_train_with = self._settings_at_call if _has_clocked_scheduler(state) else settings
        return replace(plan, record=record, saved=record)

    def after_begin(self) -> None:
        """Put back the loaded learning rate. It lags the clock by a step, unlike that of a fit that begins."""
        if self._settings_to_train_with is not None:
            learning_rates.apply_settings(self._state.optimizers[0], self._settings_to_train_with)

    def restore(self, data: DataPosition) -> None:
        """After ``FIT_START``: go to the checkpoint's place in the data, and to its RNG state."""
        position = Snapshot({}, self._resume).of_this_rank.get("data") if self._has_same_data else None
        if position:
            # As under another seed, an epoch that turns out to differ is not refused: Composer would train it.
            data.load_state_dict(_as_of_the_first_fit(position), changed={"seed"})
        else:
            data.take_over(None)
        payload.restore_rng(self._rng)


def _settings(state: State) -> Groups:
    return learning_rates.settings_of(group for optimizer in state.optimizers for group in optimizer.param_groups)


def _is_same_step(one: Stamp, other: Stamp) -> bool:
    return (one.batch, one.epoch, one.batch_in_epoch) == (other.batch, other.epoch, other.batch_in_epoch)


def _has_clocked_scheduler(state: State) -> bool:
    return any(isinstance(scheduler_function(scheduler), clock.Clocked) for scheduler in state.schedulers)


def _as_of_the_first_fit(position: dict[str, Any]) -> dict[str, Any]:
    """The position names things by the number of the fit that had them, and this run counts its fits anew."""

    def renumbered(path: str) -> str:
        return re.sub(r"^\d+/", "0/", path)

    position = with_other_links({**position, "left": {}}, renumbered)
    return {**position, "held": implicit_state.renamed(position["held"], renumbered)}
