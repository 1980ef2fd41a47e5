"""Orders as pure functions of a position, so that seeking costs nothing and needs no table.

A saved run stores positions only. Whatever changes these functions' results changes its data.
"""

import bisect
import math
from collections.abc import Sequence
from fractions import Fraction

import xxhash

_MASK = 2**64 - 1
_ROUNDS = 4
_SMALLEST_SIDE = 8
"""The fewest rows or columns of the Feistel network. With fewer, a round mixes too little."""
_RAMP_STEPS = 1024


def derive(*parts: int | str) -> int:
    """A 64-bit key. It is a hash, because with ``seed + index`` neighbouring seeds would overlap."""
    return xxhash.xxh3_64_intdigest(repr(parts).encode())


def epoch_order(seed: int, epoch: int) -> int:
    """The key of a loader's shuffle in that epoch."""
    return derive("order", seed, epoch)


def permuted(position: int, length: int, key: int) -> int:
    """The element at ``position`` of the shuffle of ``range(length)`` that ``key`` picks.

    This is a Feistel network on a near-square just larger than ``length``, applied again until it lands inside.
    """
    rows = max(math.isqrt(length - 1) + 1, _SMALLEST_SIDE)
    columns = max(-(-length // rows), _SMALLEST_SIDE)
    while True:
        row, column = divmod(position, columns)
        for salt in range(key, key + 2 * _ROUNDS, 2):
            row = (row + mix(column, salt)) % rows
            column = (column + mix(row, salt + 1)) % columns
        position = row * columns + column
        if position < length:
            return position


def mix(value: int, salt: int) -> int:
    """A 64-bit key for ``value`` under the key ``salt``. It is the quick form of ``derive``."""
    return xxhash.xxh3_64_intdigest(value.to_bytes(8, "little"), salt & _MASK)


class Blend:
    """Interleaves sources as evenly as whole samples allow.

    The shares move in a line from ``first`` to ``last`` over ``ramp`` positions, and then stay.
    """

    def __init__(self, first: Sequence[Fraction], last: Sequence[Fraction], ramp: int) -> None:
        # The positions are cut into stretches of constant ratios. The last one never ends.
        self._starts = [0]
        self._before = [[0] * len(first)]
        self._ratios: list[list[int]] = []
        steps = min(ramp, _RAMP_STEPS) if list(first) != list(last) else 0
        for step in range(1, steps + 1):
            end = ramp * step // steps
            before = self._before[-1]
            progress = Fraction(end, 2 * ramp)  # The mean over the positions so far.
            due = [end * (one + (other - one) * progress) for one, other in zip(first, last, strict=True)]
            behind = [max(wanted - given, Fraction(0)) for wanted, given in zip(due, before, strict=True)]
            counts = _apportion(end - self._starts[-1], behind)
            self._ratios.append(counts)
            self._starts.append(end)
            self._before.append([a + b for a, b in zip(before, counts, strict=True)])
        block = math.lcm(*(share.denominator for share in last))
        self._ratios.append([int(share * block) for share in last])

    def counts(self, position: int) -> list[int]:
        """How many of the positions before this one fall to each source."""
        stretch = bisect.bisect_right(self._starts, position) - 1
        left = position - self._starts[stretch]
        ratios = self._ratios[stretch]
        rest = sum(ratios)
        counts = []
        for before, ratio in zip(self._before[stretch], ratios, strict=True):
            # Each source takes its rounded share of what the sources before it have left.
            taken = (2 * left * ratio + rest) // (2 * rest) if ratio else 0
            counts.append(before + taken)
            left -= taken
            rest -= ratio
        return counts

    def locate(self, position: int) -> tuple[int, int]:
        """The source of ``position``, and how many positions it has had before."""
        pairs = zip(self.counts(position), self.counts(position + 1), strict=True)
        return next((source, before) for source, (before, after) in enumerate(pairs) if after > before)


def _apportion(total: int, claims: Sequence[Fraction]) -> list[int]:
    """Split ``total`` by ``claims``, with what rounding down leaves going to the largest remainders."""
    scale = total / sum(claims, Fraction(0))
    counts = [math.floor(claim * scale) for claim in claims]
    by_remainder = sorted(range(len(claims)), key=lambda source: counts[source] - claims[source] * scale)
    for source in by_remainder[: total - sum(counts)]:
        counts[source] += 1
    return counts
