"""Capturing and loading state."""

import contextlib
import functools
import io
import pickle
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from composer.utils import checkpoint as composer_checkpoint
from composer.utils import collect_env
from torch import _weights_only_unpickler
from torchmetrics import Metric

# Composer scans the package metadata and the processors for these constants at every save.
collect_env.get_cpu_count = functools.cache(collect_env.get_cpu_count)
collect_env.get_composer_commit_hash = functools.cache(collect_env.get_composer_commit_hash)


def metric_state(metric: Metric) -> dict[str, dict[str, Any]]:
    return {
        path: {name: getattr(part, name) for name in (*part._defaults, "_update_count", "_computed")}
        for path, part in metric.named_modules()
        if isinstance(part, Metric)
    }


def has_step_hooks(optimizer: Any) -> bool:
    """Not so if it has skipped ``Optimizer.__init__``."""
    return "_optimizer_step_pre_hooks" in vars(optimizer) and getattr(type(optimizer).step, "hooked", False)


def version_of(tensor: torch.Tensor) -> int:
    """It grows with each change in place."""
    return tensor._version


@contextlib.contextmanager
def load_path_read_by(read: Callable[[str], Any]) -> Iterator[None]:
    """Make Composer read ``load_path`` with ``read`` in place of an unrestricted ``torch.load``."""
    with mock.patch.object(composer_checkpoint, "_torch_load_with_validation", lambda path, map_location: read(path)):
        yield


class _WithoutTensors(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return (OrderedDict, ()) if isinstance(value, torch.Tensor) else NotImplemented


def rehearse_restricted_load(value: Any) -> None:
    """Raise what ``torch.load(weights_only=True)`` would raise for ``value``, without copying any tensor."""
    buffer = io.BytesIO()
    _WithoutTensors(buffer, protocol=torch.serialization.DEFAULT_PROTOCOL).dump(value)
    buffer.seek(0)
    _weights_only_unpickler.load(buffer, encoding="utf-8")
