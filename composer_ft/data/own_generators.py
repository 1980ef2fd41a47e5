"""Seed the random generators that a dataset, a transform or a layer holds for itself.

Left alone, each would go on from what its rank has drawn so far, which depends on the number of ranks.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import xxhash

from composer_ft.data.implicit_state import generators_in
from composer_ft.data.order import derive
from composer_ft.torch_utils import rng
from composer_ft.utils import tree

Result = TypeVar("Result")


class OwnGenerators:
    """Seeds the generators within one dataset or ``collate_fn`` for each of its calls.

    Their own seeds count for nothing, as they often have none. But two that are in the same state stay in step, as
    those for an image and its mask have to.
    """

    def __init__(self, holder: Any) -> None:
        self._holder = holder
        self._generators: list[Any] = []
        self._names: list[str] = []
        self._has_searched = False

    def call(self, work: Callable[[], Result], key: int) -> Result:
        """Return ``work()``. The first is repeated if it has made a generator, as Hugging Face's collators do."""
        if not self._has_searched:
            self._search()
            known = self._generators
            result = self._call(work, key)
            self._search()
            if self._generators == known:
                return result
        return self._call(work, key)

    def _search(self) -> None:
        found = generators_in(self._holder)
        first_paths: dict[int, str] = {}
        self._generators = list(found.values())
        self._names = [first_paths.setdefault(_digest(generator), path) for path, generator in found.items()]
        self._has_searched = True

    def _call(self, work: Callable[[], Result], key: int) -> Result:
        rng.seed_cpu_generators(key)
        if not self._generators:
            return work()
        with _seeded(self._generators, [derive(name, key) for name in self._names]):
            return work()


def branched(generators: Sequence[Any], key: int) -> contextlib.AbstractContextManager[None]:
    """Seed each generator from its present state and ``key``, and give it that state back after the block."""
    return _seeded(generators, [derive(_digest(generator), key) for generator in generators])


@contextlib.contextmanager
def _seeded(generators: Sequence[Any], seeds: Sequence[int]) -> Iterator[None]:
    with rng.generators_preserved(generators):
        for generator, seed in zip(generators, seeds, strict=True):
            rng.seed_generator(generator, seed)
        yield


def _digest(generator: Any) -> int:
    def plain(path: tree.Path, value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else value

    return xxhash.xxh3_64_intdigest(repr(tree.mapped([rng.generator_state(generator)], plain)).encode())
