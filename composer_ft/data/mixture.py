"""Several datasets as one, in set proportions."""

import math
import operator
from collections.abc import Mapping, Sequence
from fractions import Fraction
from numbers import Real
from typing import Any, NamedTuple

from torch.utils.data import Dataset, IterableDataset

from composer_ft.data.order import Blend, derive, epoch_order, permuted

_FINEST_SHARE = 10**9


class SourceUse(NamedTuple):
    """How many samples a source has given, and how many passes over it that is."""

    samples: int
    passes: float


class Mixture(Dataset[Any]):
    """Draws from named map-style datasets in exact proportions. Give it to a ``ResumableLoader``.

    The sources are interleaved evenly: with weights of 70 and 30, any 10 samples in a row hold 7 and 3. A source that
    runs out is shuffled again and continues, whatever the mixture's epoch.

    Args:
        sources: The datasets, by name.
        weights: Each source's share of the samples, in any scale.
        final_weights: Shares to move to, linearly over the first ``length`` samples. It requires ``length``.
        length: The samples in an epoch. By default the sum of the sources' lengths.
        shuffle: Whether to shuffle each pass over a source, by the loader's seed.
        continue_sources: Whether a source continues where an earlier fit's mixture left it.

    Example:
        >>> mixture = Mixture({"prose": prose, "code": code}, weights={"prose": 70, "code": 30})
        >>> trainer.fit(train_dataloader=ResumableLoader(mixture, global_batch_size=256), duration="4000ba")
    """

    def __init__(
        self,
        sources: Mapping[str, Any],
        weights: Mapping[str, float],
        *,
        final_weights: Mapping[str, float] | None = None,
        length: int | None = None,
        shuffle: bool = True,
        continue_sources: bool = True,
    ) -> None:
        if not isinstance(sources, Mapping) or not sources or not all(isinstance(name, str) for name in sources):
            raise ValueError("sources must map one or more names to datasets.")
        # By name, so that the order in which they are written changes nothing.
        self._sources = dict(sorted(sources.items()))
        self._names = list(self._sources)
        self._lengths = [map_style_length(source, f"Source {name!r}") for name, source in self._sources.items()]
        for name, source, size in zip(self._names, self._sources.values(), self._lengths, strict=True):
            if not size or isinstance(source, Mixture):
                raise ValueError(f"Source {name!r} is {'a Mixture: list its sources here' if size else 'empty'}.")
        if final_weights is not None and length is None:
            raise ValueError("final_weights needs length=, the number of samples over which the weights move.")
        self._length = sum(self._lengths) if length is None else operator.index(length)
        if self._length < 1:
            raise ValueError(f"length must be at least 1, not {length}.")
        self._first = _shares("weights", weights, self._names)
        self._last = self._first if final_weights is None else _shares("final_weights", final_weights, self._names)
        self._blend = Blend(self._first, self._last, self._length)
        self._shuffle = shuffle
        self._continues = continue_sources
        self._earlier: Sequence[int] = [0] * len(self._names)
        """The samples that each source had given before this mixture's first."""
        self._drawn = 0
        self._plain_passes: Mapping[str, tuple[int, int]] = {}
        """By source, a pass that a loader of its own has begun, and the epoch in whose order."""

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        """The sample at ``index`` of the first epoch, under seed 0."""
        if not 0 <= index < self._length:
            raise IndexError(index)
        source, source_index, _ = self._pick(index, 0, [0] * len(self._names))
        return source[source_index]

    def report(self) -> dict[str, SourceUse]:
        """The samples that each source has given so far, earlier fits included, and how many passes that is.

        Example:
            >>> samples, passes = mixture.report()["code"]
        """
        rows = zip(self._names, self._earlier, self._blend.counts(self._drawn), self._lengths, strict=True)
        return {name: SourceUse(earlier + drawn, (earlier + drawn) / size) for name, earlier, drawn, size in rows}

    def _set_progress(self, earlier: Sequence[int], drawn: int) -> None:
        self._earlier = earlier
        self._drawn = drawn

    def _finish_passes(self, plain_passes: Mapping[str, tuple[int, int]]) -> None:
        self._plain_passes = plain_passes

    def _pick(self, position: int, seed: int, earlier: Sequence[int]) -> tuple[Any, int, int]:
        """The dataset and index of the sample at ``position``, and a key for its randomness."""
        source, draw = self._blend.locate(position)
        name = self._names[source]
        size = self._lengths[source]
        draw += earlier[source]
        passes, index = divmod(draw, size)
        plain, epoch = self._plain_passes.get(name, (None, 0))
        if passes == plain:
            index = permuted(index, size, epoch_order(seed, epoch))
        elif self._shuffle:
            index = permuted(index, size, derive("source order", seed, name, passes))
        return self._sources[name], index, derive("source sample", seed, name, draw)

    def _stream_config(self) -> dict[str, Any]:
        """What decides the stream, besides the seed and the sources' contents."""
        return {
            "sources": dict(zip(self._names, self._lengths, strict=True)),
            "weights": [str(share) for share in self._first],
            "final weights": [str(share) for share in self._last],
            "shuffled sources": self._shuffle,
            "continue_sources": self._continues,
        }


def map_style_length(dataset: Any, what: str) -> int:
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
        raise TypeError(
            f"{what} must be a map-style dataset, with __len__ and __getitem__, not a {type(dataset).__name__}. "
            "A stream goes into a plain DataLoader."
        )
    return len(dataset)


def _shares(argument: str, weights: Mapping[str, float], names: list[str]) -> list[Fraction]:
    if not isinstance(weights, Mapping) or set(weights) != set(names):
        raise ValueError(f"{argument} must have one entry for each source ({', '.join(names)}), not {weights!r}.")
    for name, weight in weights.items():
        if not isinstance(weight, Real) or not math.isfinite(weight) or weight < 0:
            raise ValueError(f"{argument}[{name!r}] must be a number of 0 or more, not {weight!r}.")
    exact = [Fraction(float(weights[name])) for name in names]
    if not (total := sum(exact, Fraction(0))):
        raise ValueError(f"{argument} are all 0.")
    # Undo binary rounding, so that 0.7 and 0.3 are 7 and 3 in 10.
    shares = [(weight / total).limit_denominator(_FINEST_SHARE) for weight in exact]
    return [share / sum(shares) for share in shares]
