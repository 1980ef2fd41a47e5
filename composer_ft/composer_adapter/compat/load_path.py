"""The trainer's ``load_path``, which Composer's constructor loads."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from composer.core import State
from composer.utils import partial_format

from composer_ft.checkpoint import loading, safe_load
from composer_ft.checkpoint.manager import CheckpointManager
from composer_ft.checkpoint.state import model_state
from composer_ft.composer_adapter import learning_rates
from composer_ft.composer_adapter.compat.origin import Origin
from composer_ft.composer_adapter.internals.algorithms import is_composers
from composer_ft.composer_adapter.internals.state import load_path_read_by
from composer_ft.composer_adapter.internals.trainer import loading_without
from composer_ft.composer_adapter.ledger_tracker import LedgerTracker
from composer_ft.composer_adapter.state import model_weights
from composer_ft.errors import CheckpointError
from composer_ft.ledger.records import Ledger
from composer_ft.storage.backend import Backend
from composer_ft.storage.manifest import Damaged, Manifest
from composer_ft.storage.registry import backend_for
from composer_ft.storage.store import Store
from composer_ft.utils.coordinator import Coordinator
from composer_ft.utils.logging import warn

_IN_A_RUN = re.compile(r"(.*)/((\d{6,})-[0-9a-f]{8}(?:/.+)?)")


class LoadPath:
    """Restricts and checks the load that Composer's constructor does for its ``kwargs``, and says what that means."""

    def __init__(
        self, kwargs: dict[str, Any], manager: CheckpointManager | None, tracker: LedgerTracker, trusted: bool
    ) -> None:
        self._kwargs = kwargs
        self._manager = manager
        self._tracker = tracker
        self._trusted = trusted
        self._loaded: list[Any] = []
        self.text = None if kwargs.get("load_path") is None else str(kwargs["load_path"])
        """As the script gave it."""
        self.is_given = self.text is not None
        self._resolved = None
        if self.text is not None and kwargs.get("load_object_store") is None:
            self._resolved = _resolve(self.text, kwargs.get("run_name") or "")
        self.own = None if manager is None or self._resolved is None else _within(manager.backend, self._resolved)
        """What it leads to within the run's own folder, if it does."""

    @contextlib.contextmanager
    def reading(self, is_restart: bool) -> Iterator[str | None]:
        """Around Composer's constructor. It gives what that is to load."""

        def read(path: str) -> Any:
            self._loaded.append(safe_load.load_foreign(path, self._trusted))
            return self._loaded[-1]

        source = self._source_at_a_restart() if is_restart else self.text
        with (
            load_path_read_by(read),
            safe_load.restricted_shards(source is not None and not self._trusted),
            loading_without("FitTracker", "Logs"),
        ):
            yield source

    def check_model(self, state: State, coordinator: Coordinator) -> None:
        """Compare the keys, which Composer does not do for a full load. It may have loaded on rank 0 alone."""
        loaded = self._loaded[0].get("state", {}) if self._loaded else {}
        self._loaded.clear()
        is_strict = self._kwargs.get("load_strict_model_weights", True) and not self._kwargs.get("load_ignore_keys")
        if not is_strict or (source := self.text) is None or not coordinator.max("model" in loaded):
            return
        live = model_weights.state_dict(state)  # Under FSDP1 that takes all ranks.
        saved = loaded.get("model", live)
        coordinator.all_gather("Loading load_path", lambda: model_state.check_model(live, saved, source, strict=True))

    def origin(self, state: State, rng: list[dict[str, Any]] | None) -> Origin | None:
        """What the first fit of a new run continues from. None unless more than weights was loaded."""
        is_by_a_callback = any(is_composers(callback, "LoadCheckpoint") for callback in state.callbacks)
        if rng is None and not (state.timestamp.batch > 0 and (self.is_given or is_by_a_callback)):
            return None
        checkpoint = None
        # Another run's bucket may be open to Composer's client only.
        if self._resolved is not None and rng is not None and (self.own is not None or "://" not in self._resolved):
            checkpoint = _read_resume_state(self._resolved, self._trusted)
        script_settings = None if self.own is None else learning_rates.settings_of(self._tracker.groups_before_load)
        return Origin(state, rng, checkpoint, script_settings)

    def after_restart(self, state: State, ledger: Ledger) -> None:
        """The folder's newest checkpoint counts, and not this one."""
        if self._manager is None or self.text is None:
            return
        if self.own is not None and (ledger.resumed_from is not None or ledger.load_path is None):
            for optimizer in state.optimizers:  # The ledger has the script's settings, and not the loaded ones.
                learning_rates.apply_settings(optimizer, learning_rates.settings_of(self._tracker.groups_before_load))
        if self.text != ledger.load_path:
            warn(f"load_path {self.text} only begins a new run. This one resumes from {self._manager.name}.")

    def _source_at_a_restart(self) -> str | None:
        assert self._manager is not None
        source = self.text
        ledger = self._manager.ledger()
        if self.own is not None and ledger is not None and ledger.resumed_from and ledger.load_path == source:
            source = f"{self._manager.backend.location}/{ledger.resumed_from}"  # A link may have moved on since.
        is_local = source is not None and "://" not in source and self._kwargs.get("load_object_store") is None
        if source is not None and is_local and "{" not in source and not Path(source).exists():
            warn(f"load_path {source} is gone. The run resumes, but code before the first fit sees other weights.")
            return None
        return source


def _resolve(load_path: str, run_name: str) -> str:
    """The absolute path without symlinks, or the URL, that Composer reads."""
    path = partial_format(load_path, run_name=run_name, rank=0, local_rank=0, node_rank=0)
    return path.rstrip("/") if "://" in path else str(Path(path).resolve())


def _within(backend: Backend, path: str) -> str | None:
    """A resolved path relative to a folder, or None if it is outside."""
    folder = f"{backend.location.rstrip('/') if backend.root is None else backend.root.resolve()}/"
    return path.removeprefix(folder) if path.startswith(folder) else None


def _read_resume_state(path: str, trusted: bool) -> tuple[Manifest, dict[str, Any]] | None:
    """The manifest and the ``resume.state`` that belong to a resolved path.

    None for a file of Composer's, for one that was copied without the rest, and if the rest is damaged.
    """
    if (match := _IN_A_RUN.fullmatch(path)) is None:
        return None
    try:
        store = Store(backend_for(match[1]))
        manifest = store.manifest(int(match[3]))
        return (manifest, loading.read(store, manifest, "resume", trusted)) if manifest.load_path == match[2] else None
    except (Damaged, CheckpointError):
        return None
