"""A run's ``save_folder``: snapshots in, snapshots out."""

import functools
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from composer.core import State, Time
from composer.utils import format_name_with_dist, format_name_with_dist_and_time, is_compressed_pt, is_tar

from composer_ft import parallel, tree
from composer_ft.checkpoint import payload, safe_load, sharded, takeover
from composer_ft.checkpoint.files import LocalFiles
from composer_ft.checkpoint.manifest import Damaged, Manifest, stays_inside
from composer_ft.checkpoint.payload import Snapshot
from composer_ft.checkpoint.policy import expired
from composer_ft.checkpoint.store import Part, Store
from composer_ft.clock import to_timestamp
from composer_ft.counters import Span
from composer_ft.errors import CheckpointError
from composer_ft.ledger import Ledger
from composer_ft.notices import say, warn
from composer_ft.team import Team

_RESUME_FILE = "resume.state"
_OUTLINE_FILE = "outline.state"
_MANY_FIT_ENDS = 20
_LOADING = "Loading the checkpoint"


@dataclass(frozen=True)
class SaveOptions:
    """The trainer's arguments that say what the folder holds."""

    folder: str
    filename: str
    latest_filename: str | None
    keep: int
    keep_fit_ends: bool
    trusted: bool

    def __post_init__(self) -> None:
        if "://" in self.folder:
            raise ValueError(f"save_folder={self.folder!r} is not supported: it must be a folder on a disk or mount.")
        if unknown := set(re.findall(r"\{[^}]*\}", self.folder)) - {"{run_name}"}:
            raise ValueError(
                f"save_folder cannot use {min(unknown)}: every rank and every restart must find the same folder."
            )
        if is_tar(self.filename) or is_compressed_pt(self.filename):
            raise ValueError(f"save_filename={self.filename!r} is not supported: checkpoints are plain .pt files.")
        for name in filter(None, (self.filename, self.latest_filename)):
            if not stays_inside(name.lstrip("/")) or name == _RESUME_FILE:
                raise ValueError(f"{name!r} cannot be the name of a checkpoint inside the save_folder.")
        if self.keep == 0:
            raise ValueError("save_num_checkpoints_to_keep=0 would leave nothing to resume from. Keep 1 or more.")


class RunFolder:
    def __init__(self, options: SaveOptions, run_name: str, team: Team) -> None:
        self.options, self._team = options, team
        self.name = format_name_with_dist(options.folder, run_name)
        self.files = LocalFiles(Path(self.name).expanduser())
        self._store = Store(self.files, team)
        self._stock: tuple[Path, Snapshot] | None = None
        self._stock_ledger: str | None = None

    @property
    def is_taken_over(self) -> bool:
        """Whether the newest checkpoint is still one of Composer's own."""
        return self._stock is not None

    @property
    def is_sole_writer(self) -> bool:
        return self._store.is_sole_writer

    @is_sole_writer.setter
    def is_sole_writer(self, value: bool) -> None:
        self._store.is_sole_writer = value

    @property
    def newest_number(self) -> int | None:
        return None if self._store.latest is None else self._store.latest.number

    def holds_checkpoints(self) -> bool:
        return bool(self._store.numbers() or self._stock_files())

    def has_moved_on(self) -> bool:
        return self._store.has_moved_on()

    def open(self) -> bool:
        """Find the newest good checkpoint, and say whether there is one."""
        if self._store.open_newest() is None:
            self._stock = self._team.keep(
                _LOADING, lambda: takeover.load_newest(self._stock_files(), self.options.trusted)
            )
        return self._store.latest is not None or self.is_taken_over

    def seed(self) -> int | None:
        if self._stock is not None:
            return self._stock[1].state.get("rank_zero_seed")
        return None if self._store.latest is None else self._store.latest.ledger["seed"]

    def take_over(self, max_duration: Time | None, total: Span | None) -> None:
        if self._stock is not None:
            path, snapshot = self._stock
            self._stock_ledger = takeover.ledger_of(snapshot, max_duration, total, str(path)).to_json()
            say(f"Taking over the run that Composer saved in {path}.")

    def ledger(self) -> Ledger | None:
        """A copy of the newest checkpoint's ledger."""
        text = self._stock_ledger if self._store.latest is None else json.dumps(self._store.latest.ledger)
        return None if text is None else Ledger.from_json(text)

    def load_newest(self, state: State) -> Snapshot:
        if self._stock is not None:
            return _cut_to_fit(self._stock[1], state)
        assert self._store.latest is not None
        return self._load(self._store.latest, state)

    def load_newest_of_a_live_run(self, state: State) -> Snapshot | None:
        """Its writer may prune a checkpoint between the look at it and the load."""
        while self.open():
            try:
                return self.load_newest(state)
            except CheckpointError:
                if not self._team.first(_LOADING, self.has_moved_on):
                    raise
        return None

    def load_fit_end(self, state: State, number: int, title: str) -> Snapshot:
        try:
            manifest = self._store.agreed_manifest(number)
            self._store.verify(manifest)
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

    def save(self, state: State, snapshot: Snapshot, ledger: Ledger) -> None:
        team, body = self._team, json.loads(snapshot.state["callbacks"][payload.TRACKER]["ledger"])
        if state.fsdp_config is None:
            name = _format(self.options.filename, state.run_name, ledger)
            parts = [_part("payload", name, snapshot.payload), _part("resume", _RESUME_FILE, snapshot.resume)]
            manifest = self._store.commit(parts if team.rank == 0 else [], body)
        else:
            shards = sharded.Shards(snapshot.payload, snapshot.resume, team)
            snapshot = Snapshot(shards.payload, shards.resume)
            parts = [_part("outline", _OUTLINE_FILE, shards.payload), _part("resume", _RESUME_FILE, shards.resume)]
            manifest = self._store.commit([*(parts if team.rank == 0 else []), shards.part()], body, shards.index)
        self._stock = None
        self.tidy(state, ledger)
        if self.options.keep_fit_ends and ledger.records[-1].finished and len(ledger.fit_ends()) == _MANY_FIT_ENDS:
            warn(
                f"{self.name} holds the end checkpoints of {_MANY_FIT_ENDS} fits, and a restart loads each in turn. "
                "If the code between your fits does not need the weights, pass keep_fit_ends=False."
            )
        self.check_loadable(snapshot, f"Checkpoint {manifest.number} is saved, but")

    def check_loadable(self, snapshot: Snapshot, context: str) -> None:
        if not self.options.trusted:
            owned = tree.mapped(snapshot.by_owner(), lambda path, value: None if sharded.is_sharded(value) else value)
            self._team.each("Checking the state", lambda: safe_load.check_loadable(owned, context))

    def tidy(self, state: State, ledger: Ledger) -> None:
        """Do what follows a commit. A kill can cut that short, so a restart does it again."""
        store, options = self._store, self.options
        if store.latest is None or self._team.rank != 0:
            return
        if options.latest_filename:
            store.files.point(_format(options.latest_filename, state.run_name, ledger), store.latest.load_path)
        try:
            store.prune(expired(store.history(), ledger.fit_ends() if options.keep_fit_ends else (), options.keep))
        except OSError as error:
            warn(f"Cannot delete old checkpoints in {self.name}: {error}")

    def payload_paths(self, up_to: int | None) -> list[str]:
        store, paths = self._store, []
        for number in (each for each in store.history() if up_to is None or each <= up_to):
            try:
                paths.append(str(Path(self.name).expanduser() / store.manifest(number).load_path))
            except Damaged:
                continue
        return paths

    def _load(self, manifest: Manifest, state: State) -> Snapshot:
        def read(role: str) -> Any:
            with self._store.reading():
                return safe_load.load(self.files.root / manifest.path_of(role), self.options.trusted)

        if not manifest.is_sharded:
            return _cut_to_fit(self._team.keep(_LOADING, lambda: Snapshot(read("payload"), read("resume"))), state)
        folder, live = self.files.root / manifest.load_path, _live_shards(state)
        return self._team.keep(
            _LOADING, lambda: Snapshot(*sharded.read([read("outline"), read("resume")], folder, live))
        )

    def _stock_files(self) -> list[Path]:
        return takeover.stock_files(self._store.files.root, self.options.filename, self.options.latest_filename)


def _part(role: str, name: str, value: Any) -> Part:
    return Part(role, name, functools.partial(torch.save, value))


def _live_shards(state: State) -> dict[str, Any]:
    parallel.reshard(state)
    return {} if state.fsdp_config is None else payload.model_state(state)


def _cut_to_fit(snapshot: Snapshot, state: State) -> Snapshot:
    live = _live_shards(state)
    return Snapshot(sharded.cut_to_fit(snapshot.payload, live), snapshot.resume) if live else snapshot


def _format(filename: str, run_name: str, ledger: Ledger) -> str:
    return format_name_with_dist_and_time(filename.lstrip("/"), run_name, to_timestamp(ledger.records[-1].now))
