"""What the core needs to know of a training loop. ``composer_adapter.fit_state`` answers for Composer's."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from torch.optim import Optimizer

from composer_ft.checkpoint.snapshot import Snapshot
from composer_ft.ledger.records import FitRecord, Ledger


class Hardware(NamedTuple):
    """What a rank computes on."""

    name: str
    is_cpu: bool
    is_float32: bool
    """Whether both the parameters and the arithmetic have at least 32 bits."""


class GuardView(NamedTuple):
    """What a ``SpikeGuard`` asks of the saves."""

    rewind_points: list[int]
    """The steps whose checkpoints have to be kept."""
    decisions: list[dict[str, Any]]
    is_skipping: bool


class FitState(Protocol):
    """A live view of the model, the optimizer and the clock of one trainer."""

    open_step: int | None
    """``batch`` as it was when the step began that is being read or trained. None between steps."""

    @property
    def batch(self) -> int:
        """The number of batches that the trainer has completed."""

    @property
    def loss(self) -> float:
        """The loss of the last step, or NaN."""

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        """The optimizer, if there is one."""

    @property
    def shard_folder(self) -> str | None:
        """The name pattern of a sharded checkpoint's folder, or None if the model is not sharded."""

    @property
    def can_capture_within_a_step(self) -> bool:
        """False under FSDP1."""

    @property
    def is_within_a_fit(self) -> bool:
        """False while the script only loads or evaluates."""

    @property
    def is_rank_invariant(self) -> bool:
        """Whether the fit gives the same bits on any number of ranks, so that no rank has any state of its own."""

    @property
    def can_be_saved_by_one_rank(self) -> bool:
        """Whether each rank has the whole model, and a step needs no other rank once its update has begun."""

    def can_save(self) -> bool:
        """Whether a restart could resume from the safe point at which the loop stands."""

    def capture(self) -> Snapshot:
        """This rank's state. It shares its tensors with the live one."""

    def capture_loop(self) -> Snapshot:
        """The part of ``capture`` that changes from step to step, and is quick to read: the clock, hooks and data."""

    def capture_model(self) -> Snapshot:
        """The part of ``capture`` that has the model and the optimizer."""

    def glance_at_model(self) -> list[Any]:
        """The attributes of the model's and the optimizer's objects. It is quick enough for every step."""

    def capture_metadata(self) -> Snapshot:
        """The rest of ``capture``, which no restart reads."""

    def capture_own(self) -> dict[str, Any]:
        """This rank's ``rng`` state, and what a step changes of its ``entry`` among a snapshot's ranks."""

    def logger_names(self) -> set[str]:
        """The classes of the hooks that only report, so that their state may be any rank's."""

    def record(self) -> FitRecord:
        """The record of the running fit, up to this moment."""

    def ledger_with(self, record: FitRecord) -> Ledger:
        """The run's ledger, with ``record`` for the running fit."""

    def take_scores(self) -> dict[str, float]:
        """The evaluation scores of the present weights. Only the first checkpoint that asks gets them."""

    def weights(self) -> dict[str, Any]:
        """The model's ``state_dict``, under the keys of a checkpoint."""

    def guard_view(self) -> GuardView | None:
        """None without a ``SpikeGuard``."""

    def live_shards(self) -> dict[str, Any]:
        """This rank's shards of the weights, by name. Empty if the model is not sharded."""

    def parameter_names(self) -> list[str]:
        """The keys of the parameters among the saved weights."""

    def bytes_to_save(self) -> int:
        """A guess at the size of this rank's part of a checkpoint."""

    def learning_rate(self) -> float:
        """The learning rate of the first parameter group, or NaN."""

    def learning_rates_as_text(self) -> str:
        """The learning rates of a few groups, exactly, and without waiting for a GPU."""

    def hardware(self) -> Hardware:
        """What this rank computes on."""
