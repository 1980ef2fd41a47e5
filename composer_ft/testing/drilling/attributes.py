"""Watch the plain attributes of callbacks, algorithms, optimizers and modules, and which of them are read.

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

from composer_ft.checkpoint.state import parameters
from composer_ft.testing.harness.digests import digest

_MONITORS = ("composer.callbacks.", "composer.loggers.", "composer.profiler.", "composer_ft.")
_LIBRARIES = ("torch.", "torchvision.", "transformers.", "peft.", "composer.", "composer_ft.")
_MOST_FIELDS = 32
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))
_OF_EVERY_OPTIMIZER = ("state", "param_groups", "defaults", "step")
_TORCHS_OPTIMIZER_PREFIXES = ("_opt", "_zero_grad", "_warned")


class AttributeWatcher:
    """Digests the attributes, and patches their owners' classes to see which are read."""

    def __init__(self) -> None:
        self._watched: set[type] = set()
        self._was_read: dict[tuple[int, str], bool] = {}
        """For each attribute that was touched since the last ``collect``, whether the first touch read it."""

    def collect(self, state: State) -> tuple[dict[str, str], list[str]]:
        """Return the attributes' digests, and the names of those that were read since the last call."""
        touched = dict(self._was_read)
        values: dict[str, str] = {}
        read = []
        for title, owner in _owners(state):
            kind: type = type(owner)
            self._watch(kind)
            inherited = _names_in_monitor_bases(kind)
            is_optimizer = isinstance(owner, torch.optim.Optimizer)
            for name, value in list(vars(owner).items()):
                is_common = name in _OF_EVERY_OPTIMIZER or name.startswith(_TORCHS_OPTIMIZER_PREFIXES)
                if name not in inherited and not (is_optimizer and is_common):
                    values |= _digests(f"{title}.{name}", value)
                    if touched.get((id(owner), name)):
                        read.append(f"{title}.{name}")
        # Modules are not watched for reads, which would break their compiling.
        for path, module in parameters.bare_model(state.model).named_modules():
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
        get = kind.__getattribute__
        assign = kind.__setattr__
        was_read = self._was_read

        def noting_get(owner: Any, name: str) -> Any:
            was_read.setdefault((id(owner), name), True)
            return get(owner, name)

        def noting_assign(owner: Any, name: str, value: Any) -> None:
            was_read.setdefault((id(owner), name), False)
            assign(owner, name, value)

        kind.__getattribute__ = noting_get
        kind.__setattr__ = noting_assign


def _owners(state: State) -> Iterator[tuple[str, Any]]:
    """Yield the objects to watch, each with a unique title such as ``"callback Printer[2]"``."""
    owners: dict[str, list[Any]] = {
        "callback": [callback for callback in state.callbacks if not _is_monitor(callback)],
        "algorithm": list(state.algorithms),
        "optimizer": [optim for optim in state.optimizers if not type(optim).__module__.startswith(_LIBRARIES)],
    }
    seen: Counter[str] = Counter()
    for kind, found in owners.items():
        for owner in found:
            title = f"{kind} {type(owner).__name__}"
            seen[title] += 1
            yield title + (f"[{seen[title]}]" if seen[title] > 1 else ""), owner


def _is_monitor(callback: Any) -> bool:
    """Whether a callback only reports, as ``SpeedMonitor`` does. Those rightly begin anew in each process."""
    return type(callback).__module__.startswith(_MONITORS) and not isinstance(callback, EarlyStopper)


@functools.cache
def _names_in_monitor_bases(kind: type) -> set[str]:
    """List the names that a class's monitor bases use, so that only what the subclass adds is watched."""
    bases = [base for base in kind.__mro__ if base.__module__.startswith(_MONITORS) and base is not EarlyStopper]
    methods = (value for base in bases for value in vars(base).values() if isinstance(value, types.FunctionType))
    return {name for method in methods for name in method.__code__.co_names}


def _digests(title: str, value: Any) -> dict[str, str]:
    """Digest a value. A small record goes field by field, so that a timer in it does not hide a count."""
    is_record = isinstance(value, types.SimpleNamespace) or dataclasses.is_dataclass(type(value))
    fields = getattr(value, "__dict__", None) if is_record else value
    if not (isinstance(fields, dict) and 0 < len(fields) <= _MOST_FIELDS and all(type(key) is str for key in fields)):
        return {title: digest(value, whole=False)}
    return {f"{title}.{key}": digest(field, whole=False) for key, field in fields.items()}
