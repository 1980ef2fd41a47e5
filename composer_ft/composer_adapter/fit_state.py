"""Composer's ``State``, as the core's ``FitState``."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from composer.core import Precision, State
from composer.loggers import LoggerDestination
from torch.optim import Optimizer

from composer_ft.checkpoint.fit_state import GuardView, Hardware
from composer_ft.checkpoint.sharded import local_part
from composer_ft.checkpoint.snapshot import IS_INVARIANT, Snapshot
from composer_ft.checkpoint.state import parameters
from composer_ft.composer_adapter import clock, parallel
from composer_ft.composer_adapter.data_position import DataPosition
from composer_ft.composer_adapter.guarding import Guard
from composer_ft.composer_adapter.learning_rates import learning_rate_of
from composer_ft.composer_adapter.ledger_tracker import LedgerTracker
from composer_ft.composer_adapter.save_interval import iteration_is_ending
from composer_ft.composer_adapter.state import model_weights, payload
from composer_ft.composer_adapter.state.scores import Scores
from composer_ft.composer_adapter.state.trainer_objects import TrainerObjects
from composer_ft.data.loader import ResumableLoader
from composer_ft.ledger.records import FitRecord, Ledger
from composer_ft.objects.changes import unsaved_structure
from composer_ft.objects.fields import count_of
from composer_ft.torch_utils import rng
from composer_ft.utils.logging import first_few, warn
from composer_ft.utils.processor import processor_name

_MOST_LEARNING_RATES = 8


class ComposerFitState:
    """All that a checkpoint holds of one trainer. ``FitState`` documents the methods that the core calls."""

    def __init__(
        self, state: State, tracker: LedgerTracker, attempt: str | None, best_metric: str | None, wants_invariance: bool
    ) -> None:
        self.objects = TrainerObjects(state)
        self.data = DataPosition(tracker.rules.allowed, self.objects.graph, self.objects.device)
        self.scores = Scores(state, best_metric)
        self.guard = Guard(state, can_rewind=attempt is not None)
        self.open_step: int | None = None
        self._state = state
        self._tracker = tracker
        self._wants_invariance = wants_invariance
        self._attempt = attempt
        """The name of the attempt that saves, if any."""
        self._unsaved_structure: set[str] = set()
        """The modules that a restart is known not to rebuild by itself."""

    @property
    def batch(self) -> int:
        return int(self._state.timestamp.batch.value)

    @property
    def loss(self) -> float:
        # Composer has fetched it from the device already.
        loss: float = self._state.total_loss_dict.get("loss/train/total", math.nan)
        return loss

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return list(self._state.optimizers)

    @property
    def shard_folder(self) -> str | None:
        config = self._state.fsdp_config
        return None if config is None else config.sharded_ckpt_prefix_dir

    @property
    def can_capture_within_a_step(self) -> bool:
        return not parallel.is_fsdp1(self._state)

    @property
    def is_within_a_fit(self) -> bool:
        return self._tracker.is_within_a_call

    @property
    def is_rank_invariant(self) -> bool:
        return self._wants_invariance and isinstance(self.data.cursor.loader, ResumableLoader)

    @property
    def can_be_saved_by_one_rank(self) -> bool:
        # An "auto" microbatch has the ranks agree, after each update, that none has run out of memory.
        return parallel.is_replicated(self._state) and not self._state.auto_microbatching

    def can_save(self) -> bool:
        # At the fit's last step, the save comes after the hooks and the evaluation that are still due.
        return not clock.is_at_last_step(self._state) and not iteration_is_ending(self._state)

    def capture(self, is_at_fit_start: bool = False) -> Snapshot:
        model = self.capture_model()
        snapshot = self.capture_loop().with_parts(model, self.capture_metadata())
        unsaved = unsaved_structure(snapshot.resume["model_objects"])
        causes = dict.fromkeys(cause for key, cause in unsaved.items() if key not in self._unsaved_structure)
        self.note_unsaved_structure(unsaved)
        if causes and not is_at_fit_start:  # That event comes again at a restart.
            warn(
                f"Training has added {first_few(causes)} to the model, which a checkpoint cannot hold, so a restart "
                "will not have it. Build it before the fit, or also at FIT_START if state.timestamp is past it."
            )
        return snapshot

    def capture_loop(self) -> Snapshot:
        snapshot = payload.capture_loop(self._state, self.data.state_dict(), self.objects)
        snapshot.resume["saved_by"] = self._attempt
        if self.is_rank_invariant:
            snapshot.resume[IS_INVARIANT] = True
        return snapshot

    def capture_model(self) -> Snapshot:
        return payload.capture_model(self._state, self.objects)

    def glance_at_model(self) -> list[Any]:
        return self.objects.glance(self._state)

    def capture_metadata(self) -> Snapshot:
        return payload.capture_metadata(self._state)

    def capture_own(self) -> dict[str, Any]:
        entry = payload.entry_of_this_rank(self._state, self.data.state_dict(), with_evaluation=False)
        return {"rng": rng.global_state(), "entry": entry}

    def logger_names(self) -> set[str]:
        return {type(hook).__qualname__ for hook in self._state.callbacks if isinstance(hook, LoggerDestination)}

    def note_unsaved_structure(self, keys: Iterable[str]) -> None:
        """Give no further warning for these modules."""
        self._unsaved_structure.update(keys)

    def record(self) -> FitRecord:
        return self._tracker.now(self._state)

    def ledger_with(self, record: FitRecord) -> Ledger:
        return self._tracker.ledger_with(record)

    def take_scores(self) -> dict[str, float]:
        return self.scores.take()

    def guard_view(self) -> GuardView | None:
        if (policy := self.guard.policy) is None:
            return None
        history = policy.history
        return GuardView(list(history.rewind_points), list(map(dict, history.decisions)), policy.is_skipping)

    def weights(self) -> dict[str, Any]:
        parallel.reshard(self._state)
        return model_weights.state_dict(self._state)

    def live_shards(self) -> dict[str, Any]:
        return {} if self._state.fsdp_config is None else self.weights()

    def parameter_names(self) -> list[str]:
        return parameters.parameter_names(self._state.model)

    def bytes_to_save(self) -> int:
        return bytes_to_save(self._state.model)

    def learning_rate(self) -> float:
        value = learning_rate_of(self._state.optimizers[0].param_groups[0])
        return math.nan if value is None else value

    def learning_rates_as_text(self) -> str:
        groups = self._state.optimizers[0].param_groups
        return ",".join([_as_text(group) for group in groups[:: len(groups) // _MOST_LEARNING_RATES + 1]])

    def hardware(self) -> Hardware:
        state = self._state
        gpu = torch.cuda.get_device_name() if state.device.name == "gpu" else ""
        name = f"{processor_name()} {torch.backends.cpu.get_cpu_capability()} {gpu}"
        is_narrow = any(parameter.dtype.itemsize < 4 for parameter in state.model.parameters())
        return Hardware(name, state.device.name == "cpu", state.precision is Precision.FP32 and not is_narrow)


def bytes_to_save(model: torch.nn.Module) -> int:
    """The size of this rank's weights, with Adam's two moments for those that train."""
    return sum((1 + 2 * p.requires_grad) * count_of(local_part(p)) * p.dtype.itemsize for p in model.parameters())


def _as_text(group: dict[str, Any]) -> str:
    value = group.get("lr")
    if type(value) is float:
        return repr(value)
    return "on_the_device" if isinstance(value, torch.Tensor) and not value.is_cpu else repr(learning_rate_of(group))
