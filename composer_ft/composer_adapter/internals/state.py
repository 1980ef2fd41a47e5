"""Patches for how Composer captures and loads state."""

import contextlib
import functools
from collections.abc import Callable, Collection
from typing import Any

from composer.core import State
from composer.utils import checkpoint as composer_checkpoint
from composer.utils import collect_env

from composer_ft.utils.patching import replaced
from composer_ft.utils.processor import processor_name

# Composer scans the package metadata and the processors for these constants at every save, which takes 5 ms.
_cpu_count = functools.cache(collect_env.get_cpu_count)
_commit_hash = functools.cache(collect_env.get_composer_commit_hash)


def cache_machine_facts() -> None:
    """Look up what each process's first save would, so that forks of this one need not."""
    _cpu_count()
    _commit_hash()


def state_dict_without(state: State, names: Collection[str]) -> dict[str, Any]:
    """Composer's ``state.state_dict()``, without the work of capturing the entries in ``names`` and the metadata."""
    with (
        replaced(state, "serialized_attributes", [name for name in state.serialized_attributes if name not in names]),
        replaced(state, "_get_integrations_state_dict", dict),
        replaced(state, "_get_state_metadata", dict),
    ):
        return state.state_dict()


def metadata_of(state: State) -> dict[str, Any]:
    """The entries of ``state.state_dict()`` that describe the machine and a Hugging Face model."""
    with (
        replaced(collect_env, "get_cpu_model", processor_name),
        replaced(collect_env, "get_cpu_count", _cpu_count),
        replaced(collect_env, "get_composer_commit_hash", _commit_hash),
    ):
        return {"integrations": state._get_integrations_state_dict(), "metadata": state._get_state_metadata()}


def load_path_read_by(read: Callable[[str], Any]) -> contextlib.AbstractContextManager[None]:
    """Make Composer read ``load_path`` with ``read`` in place of an unrestricted ``torch.load``."""
    return replaced(composer_checkpoint, "_torch_load_with_validation", lambda path, map_location: read(path))
