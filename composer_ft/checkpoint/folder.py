"""A run's ``save_folder``: snapshots in, snapshots out."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from composer.core import State, Time
from composer.utils import format_name_with_dist, format_name_with_dist_and_time

from composer_ft import parallel, tree
from composer_ft.checkpoint import loading, memory, payload, safe_load, sharded, takeover
from composer_ft.checkpoint.contents import Keep
from composer_ft.checkpoint.files import files_at
from composer_ft.checkpoint.manifest import Damaged, Manifest
from composer_ft.checkpoint.options import SaveOptions
from composer_ft.checkpoint.payload import Snapshot
from composer_ft.checkpoint.store import Store
from composer_ft.checkpoint.writer import Landing, Writer
from composer_ft.clock import to_timestamp
from composer_ft.counters import Span
from composer_ft.errors import CheckpointError
from composer_ft.ledger import Ledger
from composer_ft.notices import say, warn
from composer_ft.team import Team

_MANY_FIT_ENDS = 20
_LOADING = "Loading the checkpoint"


class RunFolder:
    def __init__(self, options: SaveOptions, run_name: str, team: Team) -> None:
        self.options, self._team = options, team
        self.name = format_name_with_dist(options.folder, run_name)
        self.files = files_at(self.name)
        self._store = Store(self.files, team)
        self.writer = Writer(self._store, team, options.trusted)
        self.before_save: Callable[[], None] = lambda: None
        """For what a kill must not lose once the checkpoint exists, such as logged values."""
        self._stock: tuple[str, Snapshot] | None = None
        self._stock_ledger: str | None = None
        self._rules = {**vars(options.retention), "fit_ends": options.keep_fit_ends}
        self._first_own_number = self._store.next_number

    @property
    def is_taken_over(self) -> bool:
        """Whether the newest checkpoint is still one of Composer's own."""
        return self._stock is not None and self._store.latest is None

    @property
    def is_sole_writer(self) -> bool:
        return self._store.is_sole_writer

    @is_sole_writer.setter
    def is_sole_writer(self, value: bool) -> None:
        self._store.is_sole_writer = value

    @property
    def newest_number(self) -> int | None:
        return None if self._store.latest is None else self._store.latest.number

    @property
    def replaces_a_run(self) -> bool:
        return self._store.latest is None and self._store.next_number > 1

    def holds_checkpoints(self) -> bool:
        return bool(self._store.numbers() or self._stock_files())

    def has_moved_on(self) -> bool:
        return self._store.has_moved_on()

    def open(self, replays: bool = False, loads_another_first: bool = False) -> bool:
        """Find the newest good checkpoint, and say whether there is one."""

        def is_loaded_next(manifest: Manifest) -> bool:
            fit_ends = any(record["checkpoint"] for record in manifest.ledger["records"][:-1])
            return not (loads_another_first or (replays and fit_ends and self.options.keep_fit_ends))

        if self._store.open_newest(is_loaded_next) is None:
            self._stock = self._team.keep(
                _LOADING, lambda: takeover.load_newest(self.files, self._stock_files(), self.options.trusted)
            )
        return self._store.latest is not None or self.is_taken_over

    def seed(self) -> int | None:
        if self._stock is not None:
            return self._stock[1].state.get("rank_zero_seed")
        return None if self._store.latest is None else self._store.latest.ledger["seed"]

    def take_over(self, max_duration: Time | None, total: Span | None) -> None:
        if self._stock is not None:
            path, snapshot = self._stock
            self._stock_ledger = takeover.ledger_of(snapshot, max_duration, total, path).to_json()
            say(f"Taking over the run that Composer saved in {path}.")

    def ledger(self) -> Ledger | None:
        """A copy of the newest checkpoint's ledger."""
        text = self._stock_ledger if self._store.latest is None else json.dumps(self._store.latest.ledger)
        return None if text is None else Ledger.from_json(text)

    def load_newest(self, state: State) -> Snapshot:
        _make_room(state)
        if self._stock is not None and self._store.latest is None:
            return _cut_to_fit(self._stock[1], state)
        assert self._store.latest is not None
        return self._load(self._store.latest, state)

    def load_newest_of_a_live_run(self, state: State) -> Snapshot | None:
        """Its writer may prune a checkpoint between the look at it and the load."""
        is_current = self._store.latest is not None and not self._team.first(_LOADING, self.has_moved_on)
        while is_current or self.open():
            is_current = False
            try:
                return self.load_newest(state)
            except CheckpointError:
                if not self._team.first(_LOADING, self.has_moved_on):
                    raise
        return None

    def load_fit_end(self, state: State, number: int, title: str) -> Snapshot:
        _make_room(state)
        try:
            manifest = self._store.agreed_manifest(number)
            self._store.verify(manifest, Keep.IN_MEMORY)
        except Damaged as damage:
            raise CheckpointError(
                f"Cannot replay {title} of {self.name}, as its end, checkpoint {number}, is damaged: {damage}.\n"
                "A later checkpoint is good. Pass keep_fit_ends=False to go straight to it; the code between "
                "finished fits then runs on stale weights."
            ) from None
        return self._load(manifest, state)

    @property
    def next_number(self) -> int:
        return self._store.next_number

    def begin_save(
        self, state: State, snapshot: Snapshot, ledger: Ledger, scores: dict[str, float], in_background: bool
    ) -> None:
        """The ``writer`` has it from here on."""
        self.before_save()
        name, run_name = _format(self.options.filename, state.run_name, ledger), state.run_name
        notes = {"scores": scores, "retention": self._rules}
        self.writer.begin(state, snapshot, name, notes, in_background, lambda: self._tidy(run_name, ledger))
        if self.options.keep_fit_ends and ledger.records[-1].finished and len(ledger.fit_ends()) == _MANY_FIT_ENDS:
            warn(
                f"{self.name} holds the end checkpoints of {_MANY_FIT_ENDS} fits, and a restart loads each in turn. "
                "If the code between your fits does not need the weights, pass keep_fit_ends=False."
            )

    def settle(self) -> Landing:
        landing = self.writer.settle()
        self._stock = None if self._store.latest else self._stock
        return landing

    def check_loadable(self, snapshot: Snapshot, context: str) -> None:
        if not self.options.trusted:
            owned = tree.mapped(snapshot.by_owner(), lambda path, value: None if sharded.is_sharded(value) else value)
            self._team.each("Checking the state", lambda: safe_load.check_loadable(owned, context))

    def tidy(self, state: State, ledger: Ledger) -> None:
        """Do what follows a commit. A kill can cut that short, so a restart does it again."""
        for message in self._tidy(state.run_name, ledger):
            warn(message)

    def payload_paths(self, up_to: int | None) -> list[str]:
        self.writer.wait()
        store, paths = self._store, []
        folder = self.files.location if self.files.root is None else Path(self.name).expanduser()
        for number in (each for each in store.history() if up_to is None or each <= up_to):
            try:
                paths.append(f"{folder}/{store.manifest(number).load_path}")
            except Damaged:
                continue
        return paths

    def free_memory(self) -> None:
        self.writer.free_memory()
        if self._store.latest is not None:
            self._store.forget(self._store.latest)

    def _tidy(self, run_name: str, ledger: Ledger) -> list[str]:
        store, options = self._store, self.options
        if store.latest is None or self._team.rank != 0:
            return []
        if options.latest_filename:
            store.files.point(_format(options.latest_filename, run_name, ledger), store.latest.load_path)
        try:
            # Other rules, or a slip in them, delete nothing until they have made a commit of their own.
            store.prune(self._expired(ledger) if store.latest.retention in (None, self._rules) else ())
        except (OSError, CheckpointError) as error:
            return [f"Cannot delete old checkpoints in {self.name}: {error}"]
        return []

    def _expired(self, ledger: Ledger) -> list[int]:
        store, retention = self._store, self.options.retention
        history, protected = store.history(), ledger.fit_ends() if self.options.keep_fit_ends else set()
        if retention.metric and not any(retention.metric in store.scores(number) for number in history):
            # They may be the best by the metric that was meant.
            protected |= {number for number in history if number < self._first_own_number and store.scores(number)}
        return retention.expired(history, protected, store.scores)

    def _load(self, manifest: Manifest, state: State) -> Snapshot:
        live, store = _live_shards(state) if manifest.is_sharded else {}, self._store
        try:
            snapshot = Snapshot(
                *self._team.keep(_LOADING, lambda: loading.whole(store, manifest, self.options.trusted, live))
            )
        finally:
            store.forget(manifest)
        return snapshot if manifest.is_sharded else _cut_to_fit(snapshot, state)

    def _stock_files(self) -> list[str]:
        with self._store.reading():
            return takeover.stock_files(self.files, self.options.filename, self.options.latest_filename)


def _make_room(state: State) -> None:
    """What is loaded replaces the optimizer's state, and the two need not be in memory together."""
    for optimizer in (each for each in state.optimizers if each.state):
        optimizer.state.clear()
        memory.give_back_freed()


def _live_shards(state: State) -> dict[str, Any]:
    parallel.reshard(state)
    return {} if state.fsdp_config is None else payload.model_state(state)


def _cut_to_fit(snapshot: Snapshot, state: State) -> Snapshot:
    live = _live_shards(state)
    return Snapshot(sharded.cut_to_fit(snapshot.payload, live), snapshot.resume) if live else snapshot


def _format(filename: str, run_name: str, ledger: Ledger) -> str:
    return format_name_with_dist_and_time(filename.lstrip("/"), run_name, to_timestamp(ledger.records[-1].now))
