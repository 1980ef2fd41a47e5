"""Load checkpoints without running code from them."""

import ast
import contextlib
import datetime
import functools
import pickle
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from composer.core import Time, Timestamp, TimeUnit

from composer_ft import _composer
from composer_ft.errors import CheckpointError

_ALLOWED: list[Any] = [
    datetime.timedelta,
    torch.torch_version.TorchVersion,
    Time,
    Timestamp,
    TimeUnit,
    np.ndarray,
    np.dtype,
    np.empty(0).__reduce__()[0],
    np.float64(0).__reduce__()[0],
    *{type(np.dtype(code)) for code in np.typecodes["AllInteger"] + np.typecodes["AllFloat"] + "?SU"},
]

_CURE = (
    "Keep only tensors, arrays, numbers, strings, lists, tuples and dicts in state_dict(); or register the class with "
    "torch.serialization.add_safe_globals; or, if you trust all who can write the checkpoints, pass "
    "trust_checkpoints=True."
)


def load(path: str | Path, trusted: bool) -> Any:
    with Path(path).open("rb") as file:
        return read(file, str(path), trusted)


def read(file: BinaryIO, name: str, trusted: bool) -> Any:
    with _allow_list():
        try:
            return torch.load(file, map_location="cpu", weights_only=not trusted)
        except pickle.UnpicklingError as error:
            raise CheckpointError(f"Loading {name} could run code from it: {_cause(error)}\n{_CURE}") from None


def restricted_shards(is_wanted: bool = True) -> contextlib.AbstractContextManager[None]:
    """Within this block, reading a sharded checkpoint runs no code from it."""
    load_bytes = functools.partial(read, name="a shard", trusted=False)
    return _composer.shards_read_by(load_shard_index, load_bytes) if is_wanted else contextlib.nullcontext()


def load_shard_index(file: BinaryIO) -> Any:
    return _IndexUnpickler(file).load()


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if not _composer.is_part_of_a_shard_index(module, name):
            raise CheckpointError(f"Loading the shards' .metadata could run code from it: it holds a {module}.{name}.")
        return super().find_class(module, name)


def load_foreign(path: str | Path, trusted: bool) -> Any:
    """Load a file that Composer will apply. It calls ``eval`` on the ``repr`` of some algorithms in there."""
    payload = load(path, trusted)
    algorithms = payload.get("state", {}).get("algorithms")
    if not trusted and isinstance(algorithms, list):
        for name, state in algorithms:
            if "repr" in state and not _is_plain_call(str(state["repr"]), name):
                state["repr"] = repr(str(state["repr"]))  # Composer fails to parse this, warns, and goes on.
    return payload


def check_loadable(values: dict[str, Any], context: str) -> None:
    """Raise now what ``load`` would raise at a restart. The keys of ``values`` say whose state each is."""
    with _allow_list():
        for owner, value in values.items():
            try:
                _composer.rehearse_restricted_load(value)
            except (pickle.PickleError, AttributeError, TypeError) as error:
                raise CheckpointError(
                    f"{context} a restart would refuse to load the state of {owner}: {_cause(error)}\n{_CURE}"
                ) from None


@contextlib.contextmanager
def _allow_list() -> Iterator[None]:
    # Leaving the block removes its entries, so leave out those that the user has registered too.
    registered = torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals([entry for entry in _ALLOWED if entry not in registered]):
        yield


def _cause(error: Exception) -> str:
    named = re.search(r"GLOBAL (\S+)", str(error))
    return f"it holds a {named[1]}." if named else str(error)


def _is_plain_call(source: str, name: str) -> bool:
    """Whether ``source`` only calls ``name`` with literals."""
    try:
        call = ast.parse(source, mode="eval").body
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and call.func.id == name):
            return False
        for argument in (*call.args, *(keyword.value for keyword in call.keywords)):
            ast.literal_eval(argument)
    except (SyntaxError, ValueError):
        return False
    return True
