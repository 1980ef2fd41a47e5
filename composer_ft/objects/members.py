"""Track the members of a long list or dict, which are too many to get a node each.

A digest of a sample shows whether they have changed in place. If so, the whole container is saved, along with each
member's index in the baseline. A restore then puts the values back into the very members that the script has built.
"""

from itertools import islice
from typing import Any

import torch
import xxhash

from composer_ft.objects import fields
from composer_ft.torch_utils import ordinary
from composer_ft.torch_utils.equality import cheap_digest

_SAMPLED_MEMBERS = 512
_PARTS_PER_MEMBER = 16
_DEPTH = 3


def digest_of_members(container: Any) -> int:
    """A digest of an evenly spaced sample of the members. Its cost hardly grows with their number."""
    sample = islice(fields.members_of(container), 0, None, max(len(container) - 1, 0) // _SAMPLED_MEMBERS + 1)
    summaries = [_summary(member, _DEPTH) for member in sample if type(member) not in ordinary.IMMUTABLE]
    return xxhash.xxh3_64_intdigest(ascii(summaries))


def baseline_indices(container: Any, baseline: list[Any]) -> tuple[int | None, ...]:
    """For each member, its index in ``baseline``, or None. Empty if none of those can be restored in place."""
    indices = {id(member): index for index, member in enumerate(baseline) if _can_be_filled(member)}
    return tuple(indices.get(id(member)) for member in fields.members_of(container)) if indices else ()


def reuse_baseline_members(container: Any, baseline: list[Any], indices: tuple[int | None, ...]) -> None:
    """Move the restored content into the members that the script has built, as it may hold them elsewhere too."""
    keys = list(container) if isinstance(container, dict) else range(len(container))
    # All are read first, as a member may be both a source and a target.
    moves = [
        (key, baseline[index], _copy_of_fields(container[key]))
        for key, index in zip(keys, indices, strict=False)
        if index is not None and index < len(baseline)
        if container[key] is not baseline[index] and type(container[key]) is type(baseline[index])
    ]
    for key, member, content in moves:
        fields.replace_fields(member, content)
        container[key] = member


def _can_be_filled(member: Any) -> bool:
    kind = type(member)
    if kind in ordinary.IMMUTABLE or isinstance(member, tuple):
        return False
    return kind is torch.Tensor or fields.is_container(member) or _is_a_record(member)


def _is_a_record(value: Any) -> bool:
    return isinstance(value, ordinary.NAMESPACES) or fields.is_user_defined(type(value))


def _copy_of_fields(member: Any) -> fields.Fields:
    return fields.fields_of(member.clone() if isinstance(member, torch.Tensor) else member)


def _summary(value: Any, depth: int) -> Any:
    kind = type(value)
    if kind in ordinary.IMMUTABLE:
        return hash(value) if kind in (str, bytes) else value
    if fields.is_tensor(value) or fields.is_array(value):
        return None if fields.has_no_values(value) else cheap_digest(value)
    if not depth:
        return None
    if not (isinstance(value, tuple) or fields.is_container(value)):
        value = fields.attributes_of(value) if _is_a_record(value) else ()
    parts = islice(fields.members_of(value), _PARTS_PER_MEMBER)
    return len(value), [_summary(part, depth - 1) for part in parts]
