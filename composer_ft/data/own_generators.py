"""Seed the random generators that a dataset, a transform or a layer holds for itself.

Left alone, each would go on from what its rank has drawn so far, which depends on the number of ranks.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import xxhash

from composer_ft.data.implicit_state import generators_in
from composer_ft.data.order import derive
from composer_ft.torch_utils import rng
from composer_ft.utils import tree


class DataGenerators:
    """Those within the ``parts`` of a loader. Their own seeds count for nothing, as they often have none.

    Two that begin in the same state stay in step, as those for an image and its mask have to.
    """

    def __init__(self, parts: Sequence[Any]) -> None:
        found = generators_in(list(parts))
        self.all = list(found.values())
        first_paths: dict[int, str] = {}
        self._names = [first_paths.setdefault(_digest(generator), path) for path, generator in found.items()]

    def seed(self, key: int) -> None:
        for generator, name in zip(self.all, self._names, strict=True):
            rng.seed_generator(generator, derive(name, key))


@contextlib.contextmanager
def branched(generators: Sequence[Any], key: int) -> Iterator[None]:
    """Seed each generator from its present state and ``key``, and give it that state back after the block."""
    states = list(map(rng.generator_state, generators))
    for generator in generators:
        rng.seed_generator(generator, derive(_digest(generator), key))
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            rng.set_generator_state(generator, state)


def _digest(generator: Any) -> int:
    def plain(path: tree.Path, value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else value

    return xxhash.xxh3_64_intdigest(repr(tree.mapped([rng.generator_state(generator)], plain)).encode())
