"""The plain attributes of hooks, modules and optimizers, and which of them are read.

That an attribute differs after a restart is no fault yet: many hold a step's scratch values. It is one once
the old value would have been read.
"""

import dataclasses
import functools
import types
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from composer.callbacks import EarlyStopper
from composer.core import State
from torchmetrics import Metric

from composer_ft.checkpoint import optimizer
from composer_ft.drill.digests import digest

_ONLY_REPORT = ("composer.callbacks.", "composer.loggers.", "composer.profiler.", "composer_ft.")
_LIBRARIES = ("torch.", "torchvision.", "transformers.", "peft.", "composer.", "composer_ft.")
_MOST_FIELDS = 32
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))
_OF_EVERY_OPTIMIZER = ("state", "param_groups", "defaults", "step", "_opt", "_zero_grad", "_warned")


class Memory:
    def __init__(self) -> None:
        self._watched: set[type] = set()
        self._was_read: dict[tuple[int, str], bool] = {}
        """For each attribute that was touched since the last look, whether the first touch read it."""

    def look(self, state: State) -> tuple[dict[str, str], list[str]]:
        """The attributes' digests, and the names of those that were read since the last look."""
        touched, values, read = dict(self._was_read), dict[str, str](), list[str]()
        for title, owner in _hooks(state):
            kind: type = type(owner)
            self._watch(kind)
            stock = _names_in_reporting_bases(kind)
            is_optimizer = isinstance(owner, torch.optim.Optimizer)
            for name, value in list(vars(owner).items()):
                is_common = name in _OF_EVERY_OPTIMIZER[:4] or name.startswith(_OF_EVERY_OPTIMIZER[4:])
                if name not in stock and not (is_optimizer and is_common):
                    values |= _digests(f"{title}.{name}", value)
                    read += [f"{title}.{name}"] * touched.get((id(owner), name), False)
        # Modules are not watched for reads, which would break their compiling.
        for path, module in optimizer.bare_model(state).named_modules():
            if not type(module).__module__.startswith(_LIBRARIES) and not isinstance(module, Metric):
                for name in vars(module).keys() - _OF_EVERY_MODULE:
                    title = f"module {type(module).__name__}.{name}" + (f" (at {path})" if path else "")
                    values[title] = digest(vars(module)[name], whole=False)
        self._was_read.clear()
        return values, read

    def _watch(self, kind: Any) -> None:
        if kind in self._watched:
            return
        self._watched.add(kind)
        get, assign, was_read = kind.__getattribute__, kind.__setattr__, self._was_read

        def noting_get(owner: Any, name: str) -> Any:
            was_read.setdefault((id(owner), name), True)
            return get(owner, name)

        def noting_assign(owner: Any, name: str, value: Any) -> None:
            was_read.setdefault((id(owner), name), False)
            assign(owner, name, value)

        kind.__getattribute__, kind.__setattr__ = noting_get, noting_assign


def _hooks(state: State) -> Iterator[tuple[str, Any]]:
    owners: dict[str, list[Any]] = {
        "callback": [each for each in state.callbacks if not _only_reports(each)],
        "algorithm": list(state.algorithms),
        "optimizer": [each for each in state.optimizers if not type(each).__module__.startswith(_LIBRARIES)],
    }
    seen: Counter[str] = Counter()
    for kind, found in owners.items():
        for each in found:
            title = f"{kind} {type(each).__name__}"
            seen[title] += 1
            yield title + (f"[{seen[title]}]" if seen[title] > 1 else ""), each


def _only_reports(callback: Any) -> bool:
    """Monitors such as ``SpeedMonitor`` rightly begin anew in each process."""
    return type(callback).__module__.startswith(_ONLY_REPORT) and not isinstance(callback, EarlyStopper)


@functools.cache
def _names_in_reporting_bases(kind: type) -> set[str]:
    """In a subclass of a monitor, only what the subclass adds is watched."""
    bases = [each for each in kind.__mro__ if each.__module__.startswith(_ONLY_REPORT) and each is not EarlyStopper]
    methods = (each for base in bases for each in vars(base).values() if isinstance(each, types.FunctionType))
    return {name for method in methods for name in method.__code__.co_names}


def _digests(title: str, value: Any) -> dict[str, str]:
    """A small record goes field by field, so that a timer in it does not hide a count beside it."""
    is_record = isinstance(value, types.SimpleNamespace) or dataclasses.is_dataclass(type(value))
    fields = getattr(value, "__dict__", None) if is_record else value
    if not (isinstance(fields, dict) and 0 < len(fields) <= _MOST_FIELDS and all(type(key) is str for key in fields)):
        return {title: digest(value, whole=False)}
    return {f"{title}.{key}": digest(each, whole=False) for key, each in fields.items()}
