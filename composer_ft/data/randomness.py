"""The random streams that decide what a loader yields: the process's own, and generators that the loader holds."""

import contextlib
import random
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random

_SEARCH_DEPTH = 6
_SEARCH_WIDTH = 64


def global_state() -> dict[str, Any]:
    """This rank's global streams, in the layout of Composer's checkpoints."""
    state = {"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state()}
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state()
    return state


def set_global_state(state: Mapping[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "cuda" in state and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(state["cuda"])


def seed_cpu_streams(seed: int) -> None:
    random.seed(seed)
    np.random.seed([seed & 0xFFFFFFFF, seed >> 32])
    torch.default_generator.manual_seed(seed)


def generator_states(generators: Mapping[str, Generator]) -> dict[str, Any]:
    return {path: _state_of(generator) for path, generator in generators.items()}


def set_generator_states(generators: Mapping[str, Generator], states: Mapping[str, Any]) -> None:
    for path in generators.keys() & states.keys():
        generator, state = generators[path], states[path]
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        elif isinstance(generator, random.Random):
            generator.setstate(state)
        else:
            generator.set_state(state)


def _state_of(generator: Generator) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


@contextlib.contextmanager
def preserved(generators: Mapping[str, Generator]) -> Iterator[None]:
    """Undo whatever the block draws from the global streams or from ``generators``."""
    before = global_state(), generator_states(generators)
    try:
        yield
    finally:
        set_global_state(before[0])
        set_generator_states(generators, before[1])


def generators_in(loader: Any) -> dict[str, Generator]:
    """Find the generators in a loader, its sampler, its dataset and their transforms, by attribute path."""
    found: dict[str, Generator] = {}
    seen = {id(loader)}
    level = [("loader", loader)]
    for _ in range(_SEARCH_DEPTH):
        children = [(f"{path}.{name}", child) for path, value in level for name, child in _children(value)]
        level = []
        for path, child in children:
            if id(child) in seen or isinstance(child, random.SystemRandom):
                continue
            seen.add(id(child))
            if isinstance(child, Generator):
                # The key names the type, so that a state never meets a generator of another kind.
                found[f"{path}:{type(child).__name__}"] = child
            else:
                level.append((path, child))
    return found


def _children(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, list | tuple):
        return list(enumerate(value)) if len(value) <= _SEARCH_WIDTH else []
    if isinstance(value, dict):
        return list(value.items()) if len(value) <= _SEARCH_WIDTH else []
    if isinstance(value, type | types.ModuleType):
        return []
    return [(name, child) for name, child in getattr(value, "__dict__", {}).items() if name != "_iterator"]
