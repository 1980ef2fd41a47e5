"""Work out the settings that an optimizer resumes with: the saved ones, and the script's accepted edits."""

import copy
from typing import Any

import torch
from torch.optim import Optimizer

from composer_ft.composer_adapter.fit_config.settings import WRAPPED, group_suffix
from composer_ft.composer_adapter.learning_rates import LEARNING_RATE_KEYS, SCHEDULED_KEYS, names_parameters, with_edits
from composer_ft.ledger.config_diff import compare
from composer_ft.ledger.records import Groups
from composer_ft.ledger.resume_plan import FitRequest, ResumePlan


def restarts_schedule(plan: ResumePlan) -> bool:
    """Whether the learning rates come from the script again, as the saved ones belong to another configuration."""
    return bool(plan.changed & {"lr", "scheduler"}) or replaces_optimizer(plan)


def replaces_optimizer(plan: ResumePlan) -> bool:
    """Whether the saved parameter groups belong to another optimizer."""
    return _has_changed(plan, "optimizer", WRAPPED, "tensors in each group")


def wraps_another_class(plan: ResumePlan) -> bool:
    """Whether the saved state belongs to another optimizer, although the wrapper around it is the same."""
    return _has_changed(plan, WRAPPED)


def settings_after(plan: ResumePlan, script: Groups) -> Groups:
    """The plain values of the groups for a fit that has a record, given those that the ``script`` has now."""
    saved = plan.saved
    # A run that Composer's trainer began does not say what its script gave, so no edit can be told from it.
    if replaces_optimizer(plan) or (restarts_schedule(plan) and not saved.groups_at_start):
        return script
    # Older ledgers lack these, so a statistic among them would pass for an edit. They are left to other_edits.
    lacking = [key for group in script for key in group if names_parameters(key)]
    settings = with_edits(saved.groups, saved.groups_at_start, script, keep={*LEARNING_RATE_KEYS, *lacking})
    if restarts_schedule(plan):  # The optimizer's own counters and statistics are kept.
        for group, given in zip(settings, script, strict=False):
            group.update({key: given[key] for key in SCHEDULED_KEYS if key in given})
    return settings


def other_edits(plan: ResumePlan, call: FitRequest, optimizer: Optimizer) -> Groups:
    """The edited values of each group that ``settings_after`` cannot give. Take them before a checkpoint is loaded."""
    if "optimizer" not in plan.changed:
        return []
    labels = [change.label for change in compare(plan.saved.setup, call.setup) if change.key == "optimizer"]
    edits = []
    for index, group in enumerate(optimizer.param_groups):
        keys = [key for key in group if any(_is_about(label, str(key), index) for label in labels)]
        plain = call.groups[index]
        edits.append({key: _own_copy(group[key]) for key in keys if key not in plain or names_parameters(key)})
    return edits


def _is_about(label: str, key: str, index: int) -> bool:
    """Whether a label names ``key`` of the group at ``index``, or a value within it."""
    suffix = group_suffix(index)
    is_of_the_group = label.endswith(suffix) if suffix else " (group " not in label
    return is_of_the_group and (label == key + suffix or label.startswith((f"{key}.", f"{key}[")))


def _own_copy(value: Any) -> Any:
    """Copy a value that a restore may fill in place."""
    return copy.deepcopy(value) if isinstance(value, torch.Tensor | dict | list | set) else value


def _has_changed(plan: ResumePlan, *labels: str) -> bool:
    return "optimizer" in plan.changed and any(change.label in labels for change in plan.changes_in("optimizer"))
