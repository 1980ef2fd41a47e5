"""Taking turns, and printing medians and verdicts."""

from collections.abc import Callable, Iterable, Sequence
from statistics import median
from typing import TypeVar

T = TypeVar("T")


def in_turns(ways: Iterable[str], rounds: int, trial: Callable[[str], T]) -> dict[str, list[T]]:
    """Each way's results. Every other round runs backwards, so that a drift of the machine hits all alike."""
    results: dict[str, list[T]] = {way: [] for way in ways}
    for number in range(rounds):
        for way in list(results)[:: -1 if number % 2 else 1]:
            results[way].append(trial(way))
    return results


def show(label: str, values: Sequence[float], unit: str = "ms", scale: float = 1000) -> float:
    """Print the median and the range, and return the median."""
    low, middle, high = (scale * each(values) for each in (min, median, max))
    print(f"  {label:48} {middle:9.3f} {unit} ({low:.3f} to {high:.3f}, n={len(values)})")
    return median(values)


def verdict(label: str, figure: str, target: str, is_met: bool) -> None:
    print(f"  => {label}: {figure}, target {target}: {'met' if is_met else 'MISSED'}")


def at_most(label: str, ratio: float, limit: float) -> None:
    verdict(label, f"{ratio:.3f}x", f"at most {limit}x", ratio <= limit)
