"""Write snapshots to the store, one at a time, while training continues."""

import contextlib
import functools
import json
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from composer_ft.checkpoint import barrier, safe_load, sharing
from composer_ft.checkpoint.content import Content, Files
from composer_ft.checkpoint.divergence import Rule
from composer_ft.checkpoint.fit_state import FitState
from composer_ft.checkpoint.layout import Layout
from composer_ft.checkpoint.shard_writing import ShardPlanner
from composer_ft.checkpoint.snapshot import TRACKER, Snapshot
from composer_ft.checkpoint.staging import Arena, Staged
from composer_ft.errors import CheckpointError
from composer_ft.objects.tensors import tensor_bytes
from composer_ft.storage.background import Abandoned, SaveActivity, SaveFuture
from composer_ft.storage.commit import Commit, Part
from composer_ft.storage.manifest import Manifest
from composer_ft.storage.store import Store
from composer_ft.utils.coordinator import Coordinator, PatientCoordinator
from composer_ft.utils.logging import warn

_WORTH_WRITING_IN_PARALLEL = 4 << 20
_POLL_SECONDS = 0.25
_SLOW_SECONDS = 1.0
"""A save that takes longer is not waited for by one that the interval asks for."""


@dataclass(frozen=True)
class SaveOrder:
    """What the writer is to do with a snapshot."""

    filename: str
    """The name of the checkpoint's main file."""
    in_background: bool = False
    """Whether the caller trains on, so that the snapshot has to be copied."""
    notes: dict[str, Any] = field(default_factory=dict)
    """Further fields of the manifest."""
    rule: Rule | None = None
    """Which weights must be finite."""
    after_commit: Callable[[], list[str]] = list
    """Runs on rank 0, on the writing thread, and returns its warnings."""
    make_room: Callable[[str], None] = lambda folder: None
    """As in ``Commit``."""
    is_irreplaceable: bool = False
    """Whether no later step can stand in for this one, so that all is copied at once and nothing can tear it."""
    is_needed: bool = False
    """Whether the run counts on this very checkpoint, so that no later one may be committed in its place."""
    is_urgent: bool = False
    """Whether the machine is about to go, so that the write may take all threads and ranks."""
    may_copy: bool = False
    """Whether an urgent save may take the host memory of a copy."""
    is_folder_shared: bool = False
    """Whether all ranks are known to see the same folder."""


class Running(NamedTuple):
    """A save as all ranks know it."""

    number: int
    token: str
    batch: int
    is_needed: bool


class SaveResult(NamedTuple):
    """How one rank's part of a save has ended. Rank 0's stands for the whole save."""

    manifest: Manifest | None = None
    """None if this rank has committed nothing."""
    seconds: float = 0.0
    """From the save's beginning to its commit."""
    seconds_to_reserve: float = 0.0
    """How much of that it has taken to reserve host memory, which later saves reuse."""
    waited: float = 0.0
    """How long a later step has waited for the copy of the optimizer's state."""
    is_torn: bool = False
    """Whether that state changed while it was being copied. Then nothing is committed."""
    unloadable: str | None = None
    """Why a restart could not load it."""
    nonfinite: tuple[str, ...] = ()
    """The weights that break the order's rule, on any rank. Then nothing is committed."""
    warnings: tuple[str, ...] = ()


class AsyncWriter:
    """Copies a snapshot into host memory, and commits the copy on a thread.

    All ranks call ``save`` and ``wait_until_finished`` together. Unless checkpoints are ``trusted``, each is checked
    for whether a restart can load it without running code.
    """

    thins_saves: ClassVar[bool] = True

    def __init__(self, store: Store, coordinator: Coordinator, trusted: bool) -> None:
        self._store = store
        self._coordinator = coordinator
        self._trusted = trusted
        self._arena = Arena()
        self._planner = ShardPlanner()
        self._future: SaveFuture | None = None
        self._barrier: barrier.OptimizerBarrier | None = None
        self._result = SaveResult()
        """Of the running save, so far. Once the writing thread has started, only that replaces it."""
        self._waited = 0.0
        self._can_stage = True
        self._copies_optimizer_later = True
        self._token: int | None = None
        self.running: Running | None = None
        """The last save that has begun, until all ranks know its result."""
        self._waits = 0
        self._is_slow = False
        self._committed_at = time.monotonic()

    @property
    def is_busy(self) -> bool:
        """Whether a save has begun that has not been waited for. The same on all ranks."""
        return self._future is not None

    @property
    def is_done(self) -> bool:
        """Whether ``wait_until_finished`` has a result, and would not have to wait. Only rank 0 can tell."""
        return self._future is not None and self._coordinator.rank == 0 and self._future.done()

    def activity(self) -> SaveActivity:
        """Any thread may call it."""
        future = self._future
        if future is None or not future.is_running:
            return SaveActivity(None, False, self._waits)
        return SaveActivity((self._token, future.progress), future.blocks, self._waits)

    def has_room(self) -> bool:
        """Whether a save could begin now. It waits for a quick one, so that only slow storage thins the saves."""
        if (future := self._future) is None or not self.thins_saves:
            return True
        patience = 0 if self._is_slow else max(_SLOW_SECONDS - future.seconds, 0)
        return self._coordinator.rank == 0 and future.wait(patience)

    def save(self, fit: FitState, snapshot: Snapshot, order: SaveOrder) -> None:
        """Begin to save the ``snapshot`` that all ranks have captured of the live state, ``fit``."""
        assert self._future is None
        coordinator = self._coordinator
        future = SaveFuture()
        token = self._next_token()
        self._result = SaveResult()
        self._waited = 0.0
        self.running = Running(self._store.next_number, token, fit.batch, order.is_needed)
        live = Content.of(snapshot, coordinator.rank, None if fit.shard_folder is None else self._planner)
        all_ranks_write = live.shards is not None or any(rank.get("has_a_file") for rank in snapshot.ranks)
        is_on_a_gpu = order.is_urgent and not fit.hardware().is_cpu
        # Pinned memory fills many times as fast as torch.save fetches tensors from a GPU.
        wants_a_copy = order.in_background or (is_on_a_gpu and order.may_copy)
        has_content = all_ranks_write or not coordinator.rank
        staged = self._stage(fit, snapshot, live, order) if wants_a_copy and has_content else None
        files = functools.cache(lambda: Files(staged.value() if staged else live, coordinator.rank, order.filename))
        main = None
        if order.is_urgent:
            main = self._laid_out(snapshot, files, order, is_on_the_host=staged is not None or not is_on_a_gpu)
            all_ranks_write |= main is not None and order.is_folder_shared
        # A rank that waited alone would leave the others in the next step's collective, which times out.
        must_wait = order.in_background and coordinator.max(has_content and staged is None)
        self._future = future
        if all_ranks_write or not coordinator.rank:
            ledger = snapshot.state["callbacks"][TRACKER]["ledger"]
            number = self._store.next_number
            has_held = (lambda: True) if self._barrier is None else self._barrier.has_held

            def work() -> None:
                commit = Commit(self._store, number, token, json.loads(ledger), order.notes, future, order.make_room)
                self._write(commit, coordinator if all_ranks_write else Coordinator(), files, main, order, has_held)

            if staged is None:
                self._begin_to_wait(future)
            # With several ranks, the training thread has to keep in touch with the others even while it waits.
            future.start(work, on_a_thread=staged is not None or coordinator.size > 1)
        if must_wait:
            self._wait_together(future)

    def cancel(self) -> None:
        """Give up the running save, unless it is about to commit. ``wait_until_finished`` then returns soon."""
        if self._future is not None and self.thins_saves:
            self._future.cancel()

    def wait_until_finished(self) -> SaveResult:
        """Wait for the running save. If it has failed anywhere, all ranks raise the same error."""
        future = self._future
        assert future is not None
        self._wait_together(future)
        self._future = None
        own = self._result._replace(waited=self._waited)
        number = self._store.next_number if own.manifest is None else own.manifest.number

        def outcome() -> SaveResult:
            if (error := future.take_error()) is not None:
                raise error
            return own

        results = self._coordinator.all_gather(f"Saving checkpoint {number}", outcome)
        self.running = None
        first = results[0]._replace(nonfinite=tuple(name for result in results for name in result.nonfinite))
        if first.manifest is not None:
            self._store.set_latest(first.manifest)
            self._is_slow = first.seconds > _SLOW_SECONDS
            self._committed_at = future.began
        warnings = [message for result in results for message in result.warnings]
        if any(result.is_torn for result in results):
            self._copies_optimizer_later = False
            warnings.append(
                f"Checkpoint {number} is taken again, as something changed the optimizer's state while it was being "
                "copied. From now on, training pauses for the whole copy."
            )
        if self._coordinator.rank == 0:
            for message in dict.fromkeys(warnings):
                warn(message)
        unloadable = next(filter(None, (result.unloadable for result in results)), None)
        if first.manifest is not None and unloadable is not None:
            raise CheckpointError(unloadable)
        return first

    def join(self) -> None:
        """Wait until this rank's part has ended. Unlike ``wait_until_finished``, this is no collective."""
        if (future := self._future) is not None:
            self._begin_to_wait(future)
            while not future.wait(_POLL_SECONDS):
                self._waits += 1

    def finish_after_error(self, cancel: bool) -> Exception | None:
        """After an error in training, let the running save end or ``cancel`` it, and give its own error if any."""
        if (future := self._future) is None:
            return None
        future.limit_wait_for_other_ranks()
        try:
            if not cancel:
                self.join()
        finally:
            future.cancel()  # Also on a Ctrl-C while waiting: nothing may be written once the lock is gone.
            self.join()
        return future.take_error()

    def end_alone(self, waiting: Callable[[], None]) -> None:
        """After a rank is lost, let this one's part of the running save end. Any thread may call it.

        ``waiting`` is called whenever that has made progress.
        """
        if (future := self._future) is None:
            return
        future.limit_wait_for_other_ranks()
        if self.running is None or not self.running.is_needed:
            future.cancel()
        progress = None
        while not future.wait(_POLL_SECONDS):
            if progress != future.progress:
                progress = future.progress
                waiting()

    def save_alone(
        self, snapshot: Snapshot, order: SaveOrder, is_intact: Callable[[], bool], future: SaveFuture
    ) -> SaveResult:
        """Write and commit the ``snapshot`` of all ranks, on this rank and this thread."""
        self._result = SaveResult()
        ledger = json.loads(snapshot.state["callbacks"][TRACKER]["ledger"])
        token = secrets.token_hex(4)  # Another survivor may be writing the same number.
        commit = Commit(self._store, self._store.next_number, token, ledger, order.notes, future, order.make_room)
        files = Files(Content.of(snapshot, 0, None), 0, order.filename)
        future.retries.training_waits(unsaved_seconds=time.monotonic() - self._committed_at)
        with contextlib.suppress(Abandoned):
            self._write(commit, Coordinator(), lambda: files, None, order, is_intact)
        return self._result

    def remove_barrier(self) -> None:
        """Finish the copy of the optimizer's state, and leave the optimizer as it was before the save."""
        if self._barrier is not None:
            self._barrier.remove()
            self._barrier = None

    def free_memory(self) -> None:
        """Release the host buffers."""
        self.join()
        self._arena.release()

    def _laid_out(
        self, snapshot: Snapshot, files: Callable[[], Files], order: SaveOrder, is_on_the_host: bool
    ) -> Part | None:
        """This rank's part of its main file, to be written in parallel. None if that is written as usual."""

        def lay_out() -> Layout | None:
            is_large = is_on_the_host and tensor_bytes(files().content) >= _WORTH_WRITING_IN_PARALLEL
            return files().layout() if is_large and self._store.backend.can_write_ranges else None

        # Copying a large state can outlast a collective's timeout, as writing it can.
        layout = PatientCoordinator(self._coordinator).run_on_all("Saving", lay_out)
        if files().content.shards is not None or self._coordinator.size == 1 or not order.is_folder_shared:
            return None if layout is None else layout.part()
        own = None if layout is None else (layout, files().content.payload)
        return sharing.share_out(snapshot, own, order.filename, self._coordinator)

    def _write(
        self,
        commit: Commit,
        writers: Coordinator,
        files: Callable[[], Files],
        main: Part | None,
        order: SaveOrder,
        has_held: Callable[[], bool],
    ) -> None:
        """The work of the writing thread."""

        def parts() -> list[Part]:
            if order.rule is not None:
                self._note(nonfinite=tuple(order.rule.offenders(files().weights())))
            return [] if self._result.nonfinite else files().parts(main or files().main())

        def is_intact() -> bool:
            self._note(is_torn=not has_held())
            return not (self._result.is_torn or self._result.nonfinite)

        manifest = commit.run(writers, parts, is_intact, lambda written: files().index(written))
        content = files().content
        if manifest is None:
            self._check_loadable({f"rank {self._coordinator.rank}": content.rank_files}, commit.number)
            return
        self._note(manifest=manifest, seconds=commit.future.seconds)
        self._note(warnings=(*self._result.warnings, *order.after_commit()))
        self._check_loadable(Snapshot(content.payload, content.resume).by_owner(), commit.number)

    def _wait_together(self, future: SaveFuture) -> None:
        self._begin_to_wait(future)
        # In short turns, as one long collective would time out, and would not notice a rank that has died.
        while not all(self._coordinator.all_gather("Saving", lambda: future.wait(_POLL_SECONDS))):
            self._waits += 1

    def _note(self, **values: Any) -> None:
        self._result = self._result._replace(**values)

    def _next_token(self) -> str:
        """A name for a save's files that is the same on all ranks, and that no other process uses."""
        if self._token is None:
            self._token = self._coordinator.broadcast("Starting", lambda: secrets.randbits(32))
        self._token = (self._token + 1) % 2**32
        return f"{self._token:08x}"

    def _begin_to_wait(self, future: SaveFuture) -> None:
        future.retries.training_waits(unsaved_seconds=time.monotonic() - self._committed_at)
        self.remove_barrier()

    def _stage(self, fit: FitState, snapshot: Snapshot, live: Content, order: SaveOrder) -> Staged | None:
        """Copy the weights now. The optimizer's state follows on the thread, before the next step changes it."""
        if not self._can_stage:
            return None
        optimizer = fit.optimizers[0]
        may_follow = self._copies_optimizer_later and order.in_background and not order.is_irreplaceable
        sharers = 1 if live.shards is None else self._coordinator.local_size
        try:
            later = barrier.movable_later(optimizer, snapshot.state["model"]) if may_follow else {}
            staged = Staged(live, self._arena, later, sharers)
        except Exception as error:  # If the fault is the state's, the write shows it to all ranks.
            self._can_stage = False
            self._note(warnings=(f"Training waits for each save from now on, as the state cannot be copied: {error}",))
            return None

        self._note(seconds_to_reserve=staged.seconds_to_reserve)

        def catch_up() -> None:
            began = time.monotonic()
            staged.catch_up()
            self._waited = time.monotonic() - began

        if later:
            self._barrier = barrier.OptimizerBarrier(optimizer, list(later.values()), catch_up)
        return staged

    def _check_loadable(self, by_owner: dict[str, Any], number: int) -> None:
        try:
            if not self._trusted:
                safe_load.check_loadable(by_owner, f"Checkpoint {number} is saved, but")
        except CheckpointError as error:
            self._note(unloadable=str(error))
