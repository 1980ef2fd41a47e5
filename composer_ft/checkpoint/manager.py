"""Save checkpoints into a run's ``save_folder``, restore them from it, and delete the old ones."""

import contextlib
import functools
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from composer_ft.checkpoint import broadcast, loading, safe_load, sharded
from composer_ft.checkpoint.async_writer import AsyncWriter, SaveOrder, SaveResult
from composer_ft.checkpoint.catalog import Catalog
from composer_ft.checkpoint.divergence import DivergenceCheck
from composer_ft.checkpoint.extras import Place
from composer_ft.checkpoint.fit_state import FitState, GuardView
from composer_ft.checkpoint.gather import gather_snapshot, with_ledger
from composer_ft.checkpoint.options import SaveOptions
from composer_ft.checkpoint.snapshot import Snapshot
from composer_ft.checkpoint.state.parameters import parameters_of
from composer_ft.errors import CheckpointError
from composer_ft.ledger.branching import as_the_script_begins
from composer_ft.ledger.records import TRUNKS_CHECKPOINT, Ledger
from composer_ft.ledger.time import Span
from composer_ft.storage import branching
from composer_ft.storage.background import SaveFuture
from composer_ft.storage.commit import Overtaken
from composer_ft.storage.manifest import Damaged, Manifest
from composer_ft.storage.pruning import Pruner
from composer_ft.storage.registry import backend_for
from composer_ft.storage.shared_folder import warn_unless_all_ranks_see
from composer_ft.storage.store import Store
from composer_ft.storage.verified_read import Keep
from composer_ft.torch_utils.distributed import TorchCoordinator
from composer_ft.utils import host_memory, tree
from composer_ft.utils.coordinator import PatientCoordinator
from composer_ft.utils.logging import warn

LOADING = "Loading the checkpoint"
_MANY_FIT_ENDS = 20


class CheckpointManager:
    """Owns a run's store, its writer and its retention.

    All ranks call ``open``, ``save``, ``wait_until_finished`` and each ``restore`` together.
    """

    def __init__(self, options: SaveOptions, coordinator: TorchCoordinator) -> None:
        self.options = options
        self.name = options.folder
        self.backend = backend_for(self.name)
        self.store = Store(self.backend, coordinator)
        self.writer = AsyncWriter(self.store, coordinator, options.trusted)
        self.catalog = Catalog(self.store, options, coordinator)
        self.divergence = DivergenceCheck(options.allow_nonfinite, coordinator)
        self._coordinator = coordinator
        self._patient = PatientCoordinator(coordinator)
        self._is_folder_shared = False
        self._before_save: list[Callable[[], None]] = []
        self._rules = {**vars(options.retention), "fit_ends": options.keep_fit_ends}
        self._pruner = Pruner(self.store, options.retention, options.keep_fit_ends)

    def latest(self) -> Manifest | None:
        """The checkpoint that this run resumes from, or has saved last."""
        return self.store.latest

    def ledger(self) -> Ledger | None:
        """A copy of the latest checkpoint's ledger."""
        latest = self.latest()
        return None if latest is None else as_the_script_begins(self.store.ledger(latest), self.options.resumes_trunk)

    def newest_in_words(self) -> str:
        """A sentence on what a restart would resume from."""
        if (ledger := self.ledger()) is None or not ledger.records:
            return "There is no checkpoint."
        return f"The newest checkpoint is of batch {ledger.records[-1].now.batch:,}."

    @property
    def replaces_a_run(self) -> bool:
        """Whether the checkpoints in the folder are another run's, which the first commit abandons."""
        return self.latest() is None and self.store.next_number > 1 and not self.store.keeps_earlier

    @property
    def stands_on_the_trunk(self) -> bool:
        """Whether the latest checkpoint is a branch's copy of its trunk's."""
        latest = self.latest()
        return latest is not None and latest.number == TRUNKS_CHECKPOINT and latest.ledger.get("branch") is not None

    def branch(self, start: branching.StartFrom, total_duration: Span | None) -> None:
        """Begin a branch in a folder that has at most another copy of a trunk, and open it like any run."""
        if (replaced := self.latest()) is not None:
            self.store.forget(replaced)
        copy = functools.partial(branching.copy, start, self.backend, total_duration, replaced)
        self._patient.broadcast("Copying the trunk", copy)
        self.open()

    def open(self, replays: bool = False, loads_another_first: bool = False) -> bool:
        """Find the newest good checkpoint, and say whether there is one.

        Its verified content stays in memory if it is the next thing to be loaded. It is not if the script ``replays``
        the ends of finished fits, or ``loads_another_first`` from a ``load_path``.
        """

        def keep(manifest: Manifest) -> Keep:
            earlier = (record["checkpoint"] for record in manifest.ledger["records"][:-1])
            is_past_a_trunk = manifest.ledger.get("branch") and manifest.number > TRUNKS_CHECKPOINT
            fit_ends = manifest.ledger.get("archived") or any(earlier) or is_past_a_trunk
            if not (loads_another_first or (replays and fit_ends and self.options.keep_fit_ends)):
                return Keep.IN_MEMORY
            # A local file that is needed only later stays in the system's cache, and takes no memory from the run.
            return Keep.ON_DISK if self.backend.root is None else Keep.NOTHING

        return self.store.open_newest(keep) is not None

    def restore(self, fit: FitState) -> Snapshot:
        """Read the latest checkpoint, with the shards that this rank holds in ``fit``."""
        latest = self.latest()
        assert latest is not None
        make_room(fit)
        return self._load(latest, fit)

    def restore_from_live_run(self, fit: FitState) -> Snapshot | None:
        """Read the newest checkpoint of a run that may be training, and so may prune it before it is loaded."""
        is_current = self.latest() is not None and not self.has_moved_on(LOADING)
        while is_current or self.open():
            is_current = False
            try:
                return self.restore(fit)
            except CheckpointError:
                if not self.has_moved_on(LOADING):
                    raise
        return None

    def restore_fit_end(self, fit: FitState, number: int, title: str) -> Snapshot:
        """Read checkpoint ``number``, the end of the finished fit that messages call ``title``."""
        make_room(fit)
        try:
            manifest = self.store.agreed_manifest(number)
            self.store.verify(manifest, Keep.IN_MEMORY)
        except Damaged as damage:
            raise CheckpointError(
                f"Cannot replay {title} of {self.name}, as its end, checkpoint {number}, is damaged: {damage}.\n"
                "A later checkpoint is good. Pass keep_fit_ends=False to go straight to it; the code between "
                "finished fits then runs on stale weights."
            ) from None
        return self._load(manifest, fit)

    def go_back_to(self, step: int, fit_start: int) -> None:
        """Have the fit resume from the checkpoint of ``step``, or else from an earlier one, which leads to the same."""
        problem = "it is not there"
        for number in self._patient.broadcast(LOADING, lambda: self.store.between(fit_start, step)):
            try:
                manifest = self.store.agreed_manifest(number)
                self.store.verify(manifest, Keep.IN_MEMORY)
            except Damaged as damage:
                problem = str(damage)
            else:
                self.store.go_back_to(manifest)
                return
        raise CheckpointError(
            f"SpikeGuard cannot go back to the checkpoint of step {step:,} in {self.name}: {problem}.\n"
            "Restore it from a copy. Or replace the guard by SkipBatches for now, and name that in allow_changes."
        )

    def has_moved_on(self, what: str) -> bool:
        """Whether another process has committed since this one last looked. An error begins with ``what``."""
        return self._patient.broadcast(what, self.store.has_moved_on)

    def check_that_all_ranks_see(self, path: str) -> None:
        """Warn if they do not. ``path`` is a file in the folder that rank 0 has just written."""
        self._is_folder_shared = warn_unless_all_ranks_see(self.backend, path, self.name, self._patient)

    def call_before_each_save(self, action: Callable[[], None]) -> None:
        """Register work that a kill must not lose once a checkpoint exists, such as sending logged values."""
        self._before_save.append(action)

    def save(
        self,
        fit: FitState,
        snapshot: Snapshot,
        ledger: Ledger,
        scores: dict[str, float],
        in_background: bool,
        is_irreplaceable: bool,
        is_needed: bool,
        is_urgent: bool,
    ) -> None:
        """Hand this rank's ``snapshot`` to the writer. ``wait_until_finished`` gives the result."""
        snapshot = gather_snapshot(snapshot, self.store.archive.compact(ledger), self._coordinator)
        for action in self._before_save:
            action()
        self.catalog.note_shard_folder(fit)
        order = replace(
            self._order(ledger, scores, fit.guard_view()),
            in_background=in_background,
            is_irreplaceable=is_irreplaceable,
            is_needed=is_needed,
            is_urgent=is_urgent,
            may_copy=self.options.in_background,
            is_folder_shared=self._is_folder_shared,
        )
        self.writer.save(fit, snapshot, order)
        if self.options.keep_fit_ends and ledger.records[-1].finished and len(ledger.fit_ends()) == _MANY_FIT_ENDS:
            warn(
                f"{self.name} holds the end checkpoints of {_MANY_FIT_ENDS} fits, and a restart loads each in turn. "
                "If the code between your fits does not need the weights, pass keep_fit_ends=False."
            )

    def wait_until_finished(self) -> SaveResult:
        """Wait for the running save. If it has failed anywhere, all ranks raise the same error."""
        result = self.writer.wait_until_finished()
        if result.nonfinite:
            self.divergence.refused(dict.fromkeys(result.nonfinite), self.latest(), self.name)
        return result

    def end_running_save(self, waiting: Callable[[], None]) -> int | None:
        """After a rank is lost, learn from the folder what has become of the running save. It takes no collective.

        Return its batch if the run counts on that checkpoint, and it is not there.
        """
        self.writer.end_alone(waiting)
        numbers = self.store.numbers()
        if (running := self.writer.running) is None:
            return None
        if running.number in numbers:
            with contextlib.suppress(Damaged):
                if (manifest := self.store.manifest(running.number)).folder.endswith(running.token):
                    self.store.set_latest(manifest)
                    return None
        return running.batch if running.is_needed else None

    def save_alone(
        self,
        snapshot: Snapshot,
        ledger: Ledger,
        guard: GuardView | None,
        is_intact: Callable[[], bool],
        future: SaveFuture,
    ) -> bool:
        """Save the ``snapshot`` of all ranks on this one, unless the folder has its step. It takes no collective.

        Raises:
            CheckpointError: The step is not saved.
        """
        record = ledger.records[-1]

        def has_the_step(manifest: Manifest | None) -> bool:
            saved = None if manifest is None else manifest.record
            return saved is not None and saved.on_run_clock(saved.now).batch >= record.on_run_clock(record.now).batch

        if has_the_step(self.latest()):
            return True
        for action in self._before_save:
            action()
        snapshot = with_ledger(snapshot, self.store.archive.compact(ledger))
        try:
            result = self.writer.save_alone(snapshot, self._order(ledger, {}, guard), is_intact, future)
        except Overtaken:  # By a survivor that could not be reached, or by a restart.
            if has_the_step(self.store.manifest(max(self.store.numbers()))):
                return True
            raise
        if result.manifest is None:
            raise CheckpointError(f"the weights {'are not finite' if result.nonfinite else 'changed during the save'}")
        return True

    def save_extra(self, place: Place, fit: FitState, snapshot: Snapshot, ledger: Ledger) -> None:
        """Write a checkpoint that no restart loads, and wait for it."""
        self.catalog.note_shard_folder(fit)
        self.catalog.extras.save(place, fit, snapshot, self.catalog.filename(ledger))
        self._patient.broadcast("Saving", lambda: self.catalog.after_extra(place, ledger))

    def check_loadable(self, snapshot: Snapshot, context: str) -> None:
        """Refuse a state that a restart could load only by running code. The error begins with ``context``."""
        if not self.options.trusted:
            owned = tree.mapped(snapshot.by_owner(), lambda path, value: None if sharded.is_sharded(value) else value)
            self._coordinator.all_gather("Checking the state", lambda: safe_load.check_loadable(owned, context))

    def prune(self, fit: FitState, ledger: Ledger) -> None:
        """Link the latest checkpoint and delete the expired ones, as a kill may have cut that short after a commit."""
        self.catalog.note_shard_folder(fit)
        for message in self._patient.broadcast("Deleting old checkpoints", lambda: self._prune(ledger)):
            if not self._coordinator.rank:
                warn(message)

    def payload_paths(self, first: int, last: int | None, reached: Collection[Place]) -> list[str]:
        """The paths for ``load_path`` of checkpoints ``first`` to ``last``, and of the extra ones in ``reached``."""
        self.writer.join()
        folder = self.backend.location if self.backend.root is None else Path(self.name).expanduser()
        return [f"{folder}/{path}" for path in self.catalog.load_paths(first, last, reached)]

    def free_memory(self) -> None:
        """Release the writer's buffers, and any content that was verified but never loaded."""
        self.writer.free_memory()
        if (latest := self.latest()) is not None:
            self.store.forget(latest)

    def _order(self, ledger: Ledger, scores: dict[str, float], guard: GuardView | None) -> SaveOrder:
        rule = self.divergence.begin_save(ledger.records[-1], guard)
        notes: dict[str, Any] = {"scores": scores, "retention": self._rules, "nonfinite": rule.allowed}
        if guard is not None:
            notes |= {"rewind_points": guard.rewind_points, "decisions": guard.decisions}
        prune = functools.partial(self._prune, ledger)
        return SaveOrder(self.catalog.filename(ledger), False, notes, rule, prune, self._make_room)

    def _prune(self, ledger: Ledger) -> list[str]:
        """Only one rank calls it. It may run on the writing thread, so it returns its warnings."""
        if (latest := self.latest()) is None:
            return []
        try:
            self.catalog.link(Place(latest.number))
            # Other rules, or a slip in them, delete nothing until they have made a commit of their own.
            has_same_rules = latest.retention in (None, self._rules)
            self._delete(self._pruner.expired(ledger) if has_same_rules else [])
            if has_same_rules:
                self.catalog.prune_extras(ledger)
        except (OSError, CheckpointError) as error:
            return [f"Cannot delete old checkpoints in {self.name}: {error}"]
        return []

    def _make_room(self, writing: str) -> None:
        """On a full disk no commit can come first, so new rules apply at once. The latest checkpoint stays."""
        self.store.delete_leftovers(writing)
        if (latest := self.latest()) is not None:
            self._delete(self._pruner.expired(self.store.ledger(latest)))

    def _delete(self, numbers: list[int]) -> None:
        self.catalog.unlink(numbers)
        self.store.prune(numbers)

    def _load(self, manifest: Manifest, fit: FitState) -> Snapshot:
        live = fit.live_shards()
        try:
            snapshot = self._patient.run_on_all(
                LOADING, lambda: loading.whole(self.store, manifest, self.options.trusted, live, self._coordinator)
            )
        finally:
            self.store.forget(manifest)
        if manifest.is_sharded:
            return snapshot
        if self._coordinator.size > 1:
            has_gradients = any(parameter.grad is not None for parameter in parameters_of(*fit.optimizers))
            is_trained = bool(fit.optimizers) and fit.is_within_a_fit
            snapshot = broadcast.from_rank_zero(snapshot, self._coordinator, is_trained and not (live or has_gradients))
        return cut_to_fit(snapshot, live)


def make_room(fit: FitState) -> None:
    """Drop the optimizer's state before a load replaces it, as the two need not be in memory together."""
    for optimizer in fit.optimizers:
        if optimizer.state:
            optimizer.state.clear()
            host_memory.give_back_freed()


def cut_to_fit(snapshot: Snapshot, live: dict[str, Any]) -> Snapshot:
    """Cut an unsharded checkpoint down to this rank's ``live`` shards, if there are any."""
    if not live:
        return snapshot
    resume = dict(snapshot.resume)
    if "optimizer" in resume:
        resume["optimizer"] = sharded.cut_to_fit(resume["optimizer"], live)
    return Snapshot(sharded.cut_to_fit(snapshot.payload, live), resume, snapshot.rank_files)
