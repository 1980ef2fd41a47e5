"""An ``hf`` dataset with ``streaming``: its rows in their order, with a position that a checkpoint holds."""

import copy
from collections.abc import Callable, Iterator
from itertools import groupby, islice
from typing import Any

import torch
from composer.utils import dist
from torch.utils.data import IterableDataset, get_worker_info

from composer_ft.curriculum.components.counts import Counts, RunningCounts
from composer_ft.curriculum.components.origins import Origin
from composer_ft.curriculum.components.tables.arrow_files import library_row
from composer_ft.curriculum.components.tables.rows import Row
from composer_ft.curriculum.components.tables.table import Table
from composer_ft.data.cursors.delegate import ContinuesAcrossEpochs
from composer_ft.data.fingerprint import Digested
from composer_ft.data.libraries import ChecksItsStream, holds_a_lossy_stream
from composer_ft.data.order import mix
from composer_ft.errors import CurriculumError
from composer_ft.utils import liveness

MakeSample = Callable[[Row, Counts], Any]
"""Gives a row's sample, or counts why it is left out and gives None."""
MakeTokens = Callable[[list[Row], Counts], list[int]]


def stream_of_samples(rows: Any, digest: str, make: MakeSample, is_legacy: bool) -> "_Stream":
    """``rows`` is a ``Table`` of files, or a stream of the ``datasets`` library."""
    return _Stream(rows, digest, _Sample(make), is_legacy)


def stream_of_text(rows: Any, digest: str, make: MakeTokens, length: int, is_legacy: bool) -> "_Stream":
    """As ``stream_of_samples``, but the rows' tokens are joined and cut into samples of ``length``."""
    return _Stream(rows, digest, _Packer(make, length), is_legacy)


class _Sample:
    """Turns a row into a sample. It has the same shape as ``_Packer``, so that a stream can take either."""

    def __init__(self, make: MakeSample) -> None:
        self._make = make

    def add(self, row: Row, waiting: list[Any], counts: Counts) -> None:
        counts.rows += 1
        if (sample := self._make(row, counts)) is not None:
            waiting.append(sample)

    def take(self, waiting: list[Any], length: int | None) -> Any:
        return waiting.pop() if waiting else None


class _Packer:
    """Tokenises a stream's rows, and cuts the tokens into samples of one length."""

    def __init__(self, make: MakeTokens, length: int) -> None:
        self._make = make
        self._length = length

    def add(self, row: Row, waiting: list[int], counts: Counts) -> None:
        waiting += self._make([row], counts)

    def take(self, waiting: list[int], length: int | None) -> dict[str, torch.Tensor] | None:
        length = length or self._length
        if len(waiting) < length:
            return None
        ids = torch.tensor(waiting[:length])
        del waiting[:length]
        return {"input_ids": ids, "labels": ids.clone()}


class _Tracer:
    """Gives each of a maker's samples together with its origins."""

    def __init__(self, maker: _Sample | _Packer) -> None:
        self.maker = maker
        self._origins: list[tuple[int, str, int]] = []
        """For each item that is waiting: the count of its row, that row's place, and its own position in the row."""
        self._rows = 0

    def add(self, row: Row, waiting: list[Any], counts: Counts) -> None:
        before = len(waiting)
        self.maker.add(row, waiting, counts)
        self._rows += 1
        self._origins[before:] = [(self._rows, row.place, offset) for offset in range(len(waiting) - before)]

    def take(self, waiting: list[Any], length: int | None) -> tuple[Any, list[Origin]] | None:
        before = len(waiting)
        if (sample := self.maker.take(waiting, length)) is None:
            return None
        origins = []
        start = 0
        for _, items in groupby(self._origins[: before - len(waiting)], lambda item: item[0]):
            (_, place, offset), *rest = items
            stop = start + 1 + len(rest)
            origins.append(Origin(place, start, stop, offset) if isinstance(self.maker, _Packer) else Origin(place))
            start = stop
        del self._origins[:start]
        return sample, origins


class _Files:
    """Reads a table from a position, which is a file's number and the rows that were read of it."""

    def __init__(self, table: Table) -> None:
        self._parts = table.parts
        self._position = [0, 0]

    def position(self) -> Any:
        return list(self._position)

    def read_from(self, position: Any, seen: int) -> Iterator[Row]:
        self._position = list(position or [0, 0])
        return self._read(*self._position)

    def _read(self, first: int, done: int) -> Iterator[Row]:
        for number, part in enumerate(self._parts[first:], start=first):
            for count, row in enumerate(part.read(), start=1):
                if number > first or count > done:
                    self._position = [number, count]
                    yield row
                else:
                    liveness.tick()


class _Source(ChecksItsStream):
    """Reads a stream of the ``datasets`` library from a position."""

    def __init__(self, rows: Any) -> None:
        import datasets

        self.rows = rows
        self.reading = rows
        self._version = datasets.__version__
        self._is_whole = not holds_a_lossy_stream(rows)

    def position(self) -> Any:
        return {"datasets": self._version, "state": self.reading.state_dict()} if self._is_whole else None

    def read_from(self, position: Any, seen: int) -> Iterator[Row]:
        """Read the rows after the first ``seen``. Where the library's state is exact, those are not read again."""
        # A copy, as the library's stream would start every later pass from the state that it was once given.
        self.reading = copy.deepcopy(self.rows)
        can_seek = self._is_whole and position is not None and position.get("datasets") == self._version
        if can_seek:
            self.reading.load_state_dict(position["state"])
        rows = iter(self.reading)
        for _ in islice(rows, 0 if can_seek else seen):
            liveness.tick()
        numbered = enumerate(rows, start=seen + 1)
        return (library_row(values, self.rows.features, f"row {number}") for number, values in numbered)


class _Stream(IterableDataset[Any], Digested, ContinuesAcrossEpochs):
    """The rows in their order, dealt out to the ranks and their workers in turn."""

    def __init__(self, rows: Any, digest: str, maker: _Sample | _Packer, is_legacy: bool) -> None:
        self._is_legacy = is_legacy
        self.ends_on_all_ranks = not is_legacy
        self._source = _Files(rows) if isinstance(rows, Table) else _Source(rows)
        self._maker: _Sample | _Packer | _Tracer = maker
        self.digest = digest
        self._rank = dist.get_global_rank()
        self._ranks = dist.get_world_size()
        self._length: int | None = None
        self.counts = RunningCounts()
        self._seen = 0
        self._waiting: list[Any] = []
        self._loaded: dict[str, Any] | None = None

    def cut_text_to(self, length: int | None) -> None:
        """Give samples of text this length from now on. Stages of all lengths share the one position."""
        self._length = length

    def whole(self) -> Iterator[Any]:
        """All samples from the start, as a single rank gets them. The stream is then of no use for training."""
        self._begin_as(0, 1)
        return iter(self)

    def trace(self, rank: int, ranks: int) -> None:
        """Begin again as that rank, and give each sample as a pair with its origins. This is not for training."""
        self._maker = _Tracer(self._maker.maker if isinstance(self._maker, _Tracer) else self._maker)
        self._begin_as(rank, ranks)

    def state_dict(self) -> dict[str, Any]:
        if self._loaded is not None:
            return self._loaded
        rows = self._source.position() if self._seen else None
        return {"rows": rows, "seen": self._seen, "waiting": list(self._waiting)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded = state

    def __iter__(self) -> Iterator[Any]:
        try:
            yield from self._samples()
        except ValueError as error:
            raise CurriculumError(f"A stream cannot be read: {error}") from None

    def _samples(self) -> Iterator[Any]:
        loaded = self._loaded or {"rows": None, "seen": 0, "waiting": []}
        self._loaded = None
        self._seen = loaded["seen"]
        self._waiting = list(loaded["waiting"])
        rows = self._source.read_from(loaded["rows"], self._seen)
        place, readers = self._share()
        while True:
            while (sample := self._maker.take(self._waiting, self._length)) is not None:
                yield sample
            if (row := next(rows, None)) is None:
                self.counts.log()
                return
            self._seen += 1
            if self._reader_of(self._seen - 1, readers) == place:
                try:
                    self._maker.add(row, self._waiting, self.counts)
                except ValueError as error:
                    raise ValueError(f"{row.place}: {error}") from None

    def _begin_as(self, rank: int, ranks: int) -> None:
        self._rank = rank
        self._ranks = ranks
        self._loaded = {"rows": None, "seen": 0, "waiting": []}

    def _reader_of(self, row: int, readers: int) -> int:
        """Each round of rows begins with another reader, or one might get all the blank lines between paragraphs."""
        return (row + (0 if self._is_legacy else mix(row // readers, 0))) % readers

    def _share(self) -> tuple[int, int]:
        """This reader's place among those that get the same rows, and their number."""
        worker = get_worker_info()
        if worker is None or isinstance(self._source, _Source):  # The library gives each worker files of its own.
            return self._rank, self._ranks
        return self._rank + worker.id * self._ranks, self._ranks * worker.num_workers
