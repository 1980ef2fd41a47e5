"""Check the trainer's arguments for what ``rank_invariant`` needs."""

from typing import Any

from composer_ft.composer_adapter import parallel
from composer_ft.composer_adapter.invariance import causes


def is_possible(kwargs: dict[str, Any]) -> bool:
    """Whether a trainer with these of Composer's arguments can be rank-invariant at all. If not, it warns."""
    if parallel.asks_for_shards(kwargs.get("parallelism_config"), kwargs.get("model")):
        causes.warn_of(causes.SHARDING)
        return False
    check_microbatch_size(kwargs.get("device_train_microbatch_size"), is_required=False)
    return True


def check_microbatch_size(size: Any, is_required: bool) -> None:
    if not (type(size) is int or (size is None and not is_required)):
        raise ValueError(
            f"rank_invariant needs a whole number as device_train_microbatch_size, not {size!r}: any other size would "
            "follow the number of ranks or the free memory. Choose one that fits the smallest machine."
        )
