"""Give a model that has gone back in time the torch hooks that a new process would have.

No checkpoint holds a script's hooks. After a restart they are gone, and callbacks register them again at ``FIT_START``.
After a rewind they are still there, and the callbacks register them again all the same.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from composer_ft.torch_utils.internals.modules import hook_tables

_NOT_THE_SCRIPTS = ("torch", "composer_ft")


class Hook(NamedTuple):
    table: dict[int, Any]
    """Where it is registered."""
    kind: tuple[int, Any]
    """The same for two registrations of one function's code in one table."""


def script_hooks(model: torch.nn.Module, optimizers: Sequence[Optimizer]) -> dict[int, Hook]:
    """By handle id, which grows with each registration."""
    found = {}
    for table in hook_tables(model, *optimizers):
        for key, function in table.items():
            while isinstance(function, functools.partial):
                function = function.func
            if str(getattr(function, "__module__", "")).partition(".")[0] not in _NOT_THE_SCRIPTS:
                found[key] = Hook(table, (id(table), getattr(function, "__code__", type(function))))
    return found


def remove_stale(now: dict[int, Hook], older: Sequence[int], added: Sequence[int], count: int | None) -> None:
    """Remove those ``older`` hooks that one of the ``added`` replaces, and then the newest until ``count`` are left."""
    left = sorted((key for key in older if key in now), reverse=True)
    stale = []
    for new in added:
        if (twin := next((key for key in left if now[key].kind == now[new].kind), None)) is not None:
            left.remove(twin)
            stale.append(twin)
    if count is not None:
        stale += left[: max(len(now) - len(stale) - count, 0)]
    for key in stale:
        del now[key].table[key]
