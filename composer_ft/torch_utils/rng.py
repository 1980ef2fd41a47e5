"""Get, set and isolate the RNG state of Python, NumPy and torch: the global one, and that of a generator."""

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch


def global_state() -> dict[str, Any]:
    """This rank's global RNG state, in the layout of Composer's checkpoints."""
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


def generator_state(generator: Any) -> Any:
    """The state of one of ``ordinary.GENERATORS``."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def seed_generator(generator: Any, seed: int) -> None:
    """Seed one of ``ordinary.GENERATORS`` in place, from a 64-bit key."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed >> 32 if isinstance(generator, np.random.RandomState) else seed)


def seed_cpu_generators(seed: int) -> None:
    """Seed the global CPU generators from a 64-bit key. This runs for every sample, so it must be fast."""
    random.seed(seed)
    # The upper half, because torch seeds the same algorithm in the same way from the lower half.
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed)


@contextlib.contextmanager
def preserved(generators: Iterable[Any] = ()) -> Iterator[None]:
    """Undo whatever the block draws from the global generators, or from ``generators``."""
    before = global_state()
    with generators_preserved(generators):
        try:
            yield
        finally:
            set_global_state(before)


@contextlib.contextmanager
def generators_preserved(generators: Iterable[Any]) -> Iterator[None]:
    """The same for ``generators`` alone."""
    states = [(generator, generator_state(generator)) for generator in generators]
    try:
        yield
    finally:
        for generator, state in states:
            set_generator_state(generator, state)


def draw_key() -> int:
    """Draw a seed for the data's own RNG state from torch's global generator."""
    return int(torch.randint(2**63 - 1, ()))


def with_own_rng_state(begin: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    """Create an iterator with ``begin``, and advance it under a global RNG state that nothing else draws from.

    A shuffle buffer draws between the model's steps, and remembers what it drew. A restart can replay those draws
    only if the model's are not mixed in.
    """
    key = draw_key()
    with preserved():
        seed_cpu_generators(key)
        return _advance(begin(), global_state())


def _advance(items: Iterator[Any], state: dict[str, Any]) -> Iterator[Any]:
    while True:
        with preserved():
            set_global_state(state)
            fetched = list(islice(items, 1))
            state = global_state()
        if not fetched:
            return
        yield fetched.pop()
