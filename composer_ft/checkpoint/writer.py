"""Take snapshots to the store, one at a time. All ranks call ``begin`` and ``settle`` together."""

import functools
import json
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from composer.core import State

from composer_ft import tree
from composer_ft.checkpoint import fence, payload, safe_load, sharded
from composer_ft.checkpoint.commit import Commit, Part
from composer_ft.checkpoint.flight import Flight
from composer_ft.checkpoint.manifest import Manifest
from composer_ft.checkpoint.payload import Snapshot
from composer_ft.checkpoint.staging import Arena, Staged
from composer_ft.checkpoint.store import Store
from composer_ft.errors import CheckpointError
from composer_ft.notices import warn
from composer_ft.team import Team

RESUME_FILE = "resume.state"
_OUTLINE_FILE = "outline.state"
_SECONDS_A_TURN = 1.0


@dataclass
class Landing:
    """How one rank's part of a save has ended."""

    manifest: Manifest | None = None
    is_torn: bool = False
    complaint: str | None = None
    """Why a restart could not load it."""
    warnings: list[str] = field(default_factory=list)
    seconds: float = 0.0
    """From the save's beginning to its commit."""
    waited: float = 0.0
    """How long training has waited for the copy of the optimizer's state."""


class Writer:
    def __init__(self, store: Store, team: Team, trusted: bool) -> None:
        self._store, self._team, self._trusted = store, team, trusted
        self._arena = Arena()
        self._flight: Flight | None = None
        self._fence: fence.Fence | None = None
        self._landing = Landing()
        self._can_stage = self._copies_optimizer_later = True
        self._token: int | None = None

    @property
    def is_busy(self) -> bool:
        """Whether a save has begun that is not settled. The same on all ranks."""
        return self._flight is not None

    @property
    def can_settle(self) -> bool:
        """Whether ``settle`` would not have to wait. Only rank 0 can tell."""
        return self._flight is not None and self._team.rank == 0 and self._flight.has_ended

    def begin(
        self,
        state: State,
        snapshot: Snapshot,
        filename: str,
        notes: dict[str, Any],
        in_background: bool,
        after_commit: Callable[[], list[str]],
    ) -> None:
        """``after_commit`` runs on rank 0, on the writing thread, and gives its warnings."""
        assert self._flight is None
        team, flight, landing, token = self._team, Flight(), Landing(), self._next_token()
        shards = None if state.fsdp_config is None else sharded.Shards(snapshot.payload, snapshot.resume, team)
        self._flight, self._landing = flight, landing
        if shards is None and team.rank:
            return
        ledger, number = snapshot.state["callbacks"][payload.TRACKER]["ledger"], self._store.next_number
        live = (snapshot.payload, snapshot.resume, []) if shards is None else shards.take_content()
        staged = self._stage(state.optimizers[0], snapshot, live) if in_background and self._can_stage else None
        content = functools.cache((lambda: live) if staged is None else staged.value)
        guard = self._fence

        def parts() -> list[Part]:
            whole, resume, items = content()
            first = _part("payload", filename, whole) if shards is None else _part("outline", _OUTLINE_FILE, whole)
            own = [] if team.rank else [first, _part("resume", RESUME_FILE, resume)]
            return own if shards is None else [*own, shards.part(items, _size_of(items))]

        def is_sound() -> bool:
            landing.is_torn = guard is not None and not guard.has_held()
            return not landing.is_torn

        def work() -> None:
            commit = Commit(self._store, number, token, json.loads(ledger), notes, flight.check)
            writers, index = (Team(), None) if shards is None else (team, shards.index)
            landing.manifest = commit.run(writers, parts, is_sound, index)
            if landing.manifest is not None:
                landing.seconds = flight.seconds
                landing.warnings += after_commit()
                landing.complaint = self._complaint(Snapshot(*content()[:2]), number)

        # With several ranks, the training thread has to keep in touch with the others even while it waits.
        flight.start(work, on_a_thread=staged is not None or team.size > 1)
        if staged is None and in_background:
            flight.wait()

    def settle(self) -> Landing:
        """Wait for the save in flight. If it has failed anywhere, all ranks raise the same error."""
        flight, landing = self._flight, self._landing
        assert flight is not None
        self._remove_fence()
        # In short turns, as one long collective would time out, and would not notice a rank that has died.
        while not all(self._team.each("Saving", lambda: flight.wait(_SECONDS_A_TURN))):
            pass
        self._flight = None
        number = self._store.next_number if landing.manifest is None else landing.manifest.number

        def landed() -> Landing:
            if (error := flight.take_error()) is not None:
                raise error
            return landing

        landings = self._team.each(f"Saving checkpoint {number}", landed)
        first = landings[0]
        if first.manifest is not None:
            self._store.go_on_from(first.manifest)
        if any(each.is_torn for each in landings):
            self._copies_optimizer_later = False
            first.warnings.append(
                f"Checkpoint {number} is taken again, as something changed the optimizer's state while it was being "
                "copied. From now on, training pauses for the whole copy."
            )
        for message in dict.fromkeys(one for each in landings for one in each.warnings if self._team.rank == 0):
            warn(message)
        if first.complaint is not None:
            raise CheckpointError(first.complaint)
        return first

    def wait(self) -> None:
        """Until this rank's part has ended. It takes no other rank's training thread."""
        self._remove_fence()
        if self._flight is not None:
            self._flight.wait()

    def wind_up(self, at_once: bool) -> Exception | None:
        """After an error in training, let the save in flight end, and give its own error if it has one."""
        if (flight := self._flight) is None:
            return None
        flight.doubt_the_other_ranks()
        try:
            if not at_once:
                self.wait()
        finally:
            flight.call_off()  # Also on a Ctrl-C while waiting: nothing may be written once the lock is gone.
            self.wait()
        return flight.take_error()

    def free_memory(self) -> None:
        self.wait()
        self._arena.release()

    def _next_token(self) -> str:
        if self._token is None:
            self._token = self._team.first("Starting", lambda: secrets.randbits(32))
        self._token = (self._token + 1) % 2**32
        return f"{self._token:08x}"

    def _remove_fence(self) -> None:
        if self._fence is not None:
            self._fence.remove()
            self._fence = None

    def _stage(self, optimizer: torch.optim.Optimizer, snapshot: Snapshot, live: Any) -> Staged | None:
        landing = self._landing
        try:
            later = fence.movable_later(optimizer, snapshot.state["model"]) if self._copies_optimizer_later else {}
            staged = Staged(live, self._arena, later)
        except Exception as error:  # If the fault is the state's, the write shows it to all ranks.
            self._can_stage = False
            landing.warnings.append(f"Training waits for each save from now on, as the state cannot be copied: {error}")
            return None

        def catch_up() -> None:
            began = time.monotonic()
            staged.catch_up()
            landing.waited = time.monotonic() - began

        if later:
            self._fence = fence.Fence(optimizer, list(later.values()), catch_up)
        return staged

    def _complaint(self, snapshot: Snapshot, number: int) -> str | None:
        try:
            if not self._trusted:
                safe_load.check_loadable(snapshot.by_owner(), f"Checkpoint {number} is saved, but")
        except CheckpointError as error:
            return str(error)
        return None


def _part(role: str, name: str, value: Any) -> Part:
    return Part(role, name, functools.partial(torch.save, value), _size_of(value))


def _size_of(value: Any) -> int:
    return sum(leaf.numel() * leaf.element_size() for leaf in tree.leaves(value) if isinstance(leaf, torch.Tensor))
