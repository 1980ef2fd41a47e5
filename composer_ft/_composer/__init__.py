"""Every touch of a private name of Composer, torch or torchmetrics. After an upgrade, look here first."""

from composer_ft._composer.distributed import (
    ShardedTensor,
    fix_buckets,
    is_part_of_a_shard_index,
    shard_place,
    shards_read_by,
    shared_store,
)
from composer_ft._composer.loaders import has_live_workers, replace_indices, shield_workers, stop_workers
from composer_ft._composer.seams import (
    SeamedTrainer,
    around_events,
    expect_no_batch,
    generate_run_name,
    mute_loggers,
    run_evaluators,
    save_with,
    weightless_batches,
    without_idle_work,
)
from composer_ft._composer.state import (
    has_step_hooks,
    load_path_read_by,
    metric_state,
    rehearse_restricted_load,
    version_of,
)
from composer_ft._composer.timing import (
    convert_time,
    interval_of,
    iteration_length,
    last_batch_due,
    other_clock,
    refresh_last_lr,
    scheduler_function,
    scheduler_parts,
)

__all__ = [
    "SeamedTrainer",
    "ShardedTensor",
    "around_events",
    "convert_time",
    "expect_no_batch",
    "fix_buckets",
    "generate_run_name",
    "has_live_workers",
    "has_step_hooks",
    "interval_of",
    "is_part_of_a_shard_index",
    "iteration_length",
    "last_batch_due",
    "load_path_read_by",
    "metric_state",
    "mute_loggers",
    "other_clock",
    "refresh_last_lr",
    "rehearse_restricted_load",
    "replace_indices",
    "run_evaluators",
    "save_with",
    "scheduler_function",
    "scheduler_parts",
    "shard_place",
    "shards_read_by",
    "shared_store",
    "shield_workers",
    "stop_workers",
    "version_of",
    "weightless_batches",
    "without_idle_work",
]
