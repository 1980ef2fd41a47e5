"""The plain attributes of hooks, modules and optimizers, and which of them are read.

That an attribute differs after a restart is no fault yet: many hold a step's scratch values. It is one once
the old value would have been read.
"""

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
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))
_OF_EVERY_OPTIMIZER = ("state", "param_groups", "defaults", "step", "_opt", "_zero_grad", "_warned")


class Memory:
    def __init__(self) -> None:
        self._watched: set[type] = set()
        self._was_read: dict[tuple[int, str], bool] = {}
        """For each attribute that was touched since the last look, whether the first touch read it."""

    def look(self, state: State) -> tuple[dict[str, str], list[str]]:
        """The attributes' digests, and the names of those that were read since the last look."""
        touched, values, read = dict(self._was_read), {}, []
        for title, owner in _hooks(state):
            self._watch(type(owner))
            is_optimizer = isinstance(owner, torch.optim.Optimizer)
            for name, value in list(vars(owner).items()):
                if not (is_optimizer and (name in _OF_EVERY_OPTIMIZER[:4] or name.startswith(_OF_EVERY_OPTIMIZER[4:]))):
                    values[f"{title}.{name}"] = digest(value, whole=False)
            read += [f"{title}.{name}" for (whose, name), is_read in touched.items() if is_read and whose == id(owner)]
        # Modules are not watched for reads, which would break their compiling.
        for path, module in optimizer.bare_model(state).named_modules():
            if not type(module).__module__.startswith(_LIBRARIES) and not isinstance(module, Metric):
                for name in vars(module).keys() - _OF_EVERY_MODULE:
                    title = f"module {type(module).__name__}.{name}" + (f" (at {path})" if path else "")
                    values[title] = digest(vars(module)[name], whole=False)
        self._was_read.clear()
        return values, [name for name in read if name in values]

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
    is_stock = any(kind.__module__.startswith(_ONLY_REPORT) for kind in type(callback).__mro__)
    return is_stock and not isinstance(callback, EarlyStopper)
