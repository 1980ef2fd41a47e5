"""Count what is dropped, cut or altered, so that none of it goes without a word."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from composer_ft.utils.logging import log_info


@dataclass
class Counts:
    """The rows that were read, and how many of them met each fate, such as ``left out, as they have no text``."""

    rows: int = 0
    fates: dict[str, int] = field(default_factory=dict)
    firsts: dict[str, str] = field(default_factory=dict)
    """The place of the first row with each fate."""

    def add(self, fate: str, place: str) -> None:
        self.fates[fate] = self.fates.get(fate, 0) + 1
        self.firsts.setdefault(fate, place)

    def extend(self, later: "Counts") -> None:
        self.rows += later.rows
        self.fates |= {fate: self.fates.get(fate, 0) + count for fate, count in later.fates.items()}
        self.firsts = later.firsts | self.firsts

    def sentences(self) -> Iterator[str]:
        for fate, count in self.fates.items():
            first = f" The first is {self.firsts[fate]}." if self.firsts[fate] else ""
            yield f"{count:,} of {self.rows:,} rows are {fate}.{first}"


def notes_on_the_first(counts: Counts) -> list[str]:
    """Describe the first rows of a dataset that is read only as it trains."""
    caveat = (
        f"It is read as it trains, so only its first {counts.rows:,} rows are counted here, and the rest in the log."
    )
    return [caveat, *counts.sentences()]


def count_if_cut(counts: Counts, length: int, max_seq_len: int, place: str = "") -> None:
    if length > max_seq_len:
        counts.add(f"cut to max_seq_len ({max_seq_len:,})", place)


class RunningCounts(Counts):
    """For rows that are read only as they train. It logs the 1st, 10th, 100th and so on of each fate."""

    _logged: tuple[str, ...] = ()

    def add(self, fate: str, place: str) -> None:
        super().add(fate, place)
        if str(self.fates[fate]).rstrip("0") == "1":
            self.log()

    def log(self) -> None:
        """Log the counts, unless nothing was read since they last were."""
        sentences = tuple(self.sentences())
        if sentences != self._logged:
            for sentence in sentences:
                log_info(f"Of the data that this process has read so far, {sentence}", any_rank=True)
        self._logged = sentences
