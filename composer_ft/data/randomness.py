"""The global random streams of Python, NumPy and torch."""

import contextlib
import random
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch

from composer_ft.data.held import Held, set_states, states_of


def global_state() -> dict[str, Any]:
    """This rank's global streams, in the layout of Composer's checkpoints."""
    state = {"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state()}
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state()
    return state


def set_global_state(state: Mapping[str, Any]) -> None:
    random.setstate(state["python"])
    kind, words, *rest = state["numpy"]
    np.random.set_state((kind, words.tolist(), *rest))  # Ten times as fast as from an array.
    torch.set_rng_state(state["torch"])
    if "cuda" in state and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(state["cuda"])


def seed_cpu_streams(seed: int) -> None:
    """Seed from a 64-bit key. This runs for every sample."""
    random.seed(seed)
    # torch seeds the same generator in the same way, from the key's lower half.
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed)


@contextlib.contextmanager
def preserved(held: Mapping[str, Held] | None = None) -> Iterator[None]:
    """Undo whatever the block draws from the global streams, or does to ``held``."""
    before = global_state(), states_of(held or {})
    try:
        yield
    finally:
        set_global_state(before[0])
        set_states(held or {}, before[1])


def draw_key() -> int:
    """A key for streams of the data's own, from the model's stream."""
    return int(torch.randint(2**63 - 1, ()))


def with_own_streams(begin: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    """Make and advance an iterator on global streams that nothing else draws from.

    A shuffle buffer draws between the model's steps, and remembers what it drew. That can only be done again
    if the model's draws stay out of its streams.
    """
    key = draw_key()
    with preserved():
        seed_cpu_streams(key)
        return _advance(begin(), global_state())


def _advance(items: Iterator[Any], streams: dict[str, Any]) -> Iterator[Any]:
    while True:
        with preserved():
            set_global_state(streams)
            fetched = list(islice(items, 1))
            streams = global_state()
        if not fetched:
            return
        yield fetched.pop()
