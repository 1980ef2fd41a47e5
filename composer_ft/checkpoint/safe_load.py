"""Load checkpoints without running code from them."""

import ast
import contextlib
import functools
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch

from composer_ft.errors import CheckpointError
from composer_ft.torch_utils.internals.archives import load_outline
from composer_ft.torch_utils.internals.distributed import is_part_of_a_shard_index, shards_read_by
from composer_ft.torch_utils.internals.unpickler import restricted_load, try_restricted_load

_FIX = (
    "Keep only tensors, arrays, dataclasses and Python's own kinds of values in state_dict(); or register the class "
    "with torch.serialization.add_safe_globals; or, if you trust all who can write the checkpoints, pass "
    "trust_checkpoints=True."
)


def load(path: str | Path, trusted: bool) -> Any:
    with Path(path).open("rb") as file:
        return read(file, str(path), trusted)


def read(file: BinaryIO, name: str, trusted: bool) -> Any:
    """Load what ``torch.save`` wrote, on the CPU. Unless it is ``trusted``, refuse anything that could run code."""
    if trusted:
        return torch.load(file, map_location="cpu", weights_only=False)
    with _naming_a_refusal(name):
        return restricted_load(file)


def read_outline(file: BinaryIO, name: str) -> Any:
    """As ``read`` without trust, but each tensor stays in the file, and a ``Located`` says where."""
    with _naming_a_refusal(name):
        return load_outline(file)


@contextlib.contextmanager
def _naming_a_refusal(name: str) -> Iterator[None]:
    try:
        yield
    except pickle.UnpicklingError as error:
        raise CheckpointError(f"Loading {name} could run code from it: {error}\n{_FIX}") from None


def restricted_shards(is_wanted: bool = True) -> contextlib.AbstractContextManager[None]:
    """Within this block, reading a sharded checkpoint runs no code from it."""
    load_bytes = functools.partial(read, name="a shard", trusted=False)
    return shards_read_by(load_shard_index, load_bytes) if is_wanted else contextlib.nullcontext()


def load_shard_index(file: BinaryIO) -> Any:
    return _IndexUnpickler(file).load()


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if not is_part_of_a_shard_index(module, name):
            raise CheckpointError(f"Loading the shards' .metadata could run code from it: it holds a {module}.{name}.")
        return super().find_class(module, name)


def load_foreign(path: str | Path, trusted: bool) -> Any:
    """Load a file that Composer will apply. It calls ``eval`` on the ``repr`` of some algorithms in there."""
    payload = load(path, trusted)
    algorithms = payload.get("state", {}).get("algorithms")
    if not trusted and isinstance(algorithms, list):
        for name, state in algorithms:
            if "repr" in state and not _is_plain_call(str(state["repr"]), name):
                state["repr"] = repr(str(state["repr"]))  # Composer fails to parse this, warns, and continues.
    return payload


def check_loadable(values: dict[str, Any], context: str) -> None:
    """Raise now what ``load`` would raise at a restart. The keys of ``values`` say whose state each is."""
    for owner, value in values.items():
        try:
            try_restricted_load(value)
        except pickle.UnpicklingError as error:
            raise CheckpointError(
                f"{context} a restart would refuse to load the state of {owner}: {error}\n{_FIX}"
            ) from None
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise CheckpointError(
                f"{context} the state of {owner} cannot be saved: {error}\nKeep no lambda, open file or class that "
                "is defined within a function in state_dict()."
            ) from None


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
