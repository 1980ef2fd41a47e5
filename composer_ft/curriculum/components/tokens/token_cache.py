"""Tokenise a dataset once, in parallel and in bounded memory, into files that are read through memory maps.

An entry has a flat file of integers for each column, and a JSON file that says how much of them is sound. That is
rewritten every second, so tokenising goes on after a kill. The same input always gives the same bytes at the same
offsets, so whatever a killed process wrote beyond that point is simply written again.
"""

import contextlib
import fcntl
import functools
import json
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from composer_ft.curriculum.components import Context
from composer_ft.curriculum.components.chunks import Part, in_chunks
from composer_ft.curriculum.components.counts import Counts
from composer_ft.utils.caching import cache_by_identity
from composer_ft.utils.logging import goes_to_a_person, log_info

_LAYOUT = 4
"""Change it with whatever changes the files, so that no entry of another release is taken for one of this."""
_MOST_WORKERS = 32
_FEWEST_CHUNKS_FOR_WORKERS = 4
_SECONDS_BETWEEN_COMMITS = 1.0
_SECONDS_BETWEEN_BARS_IN_A_LOG = 30.0
_ORIGIN_COLUMNS = {"origin_starts": "<i8", "place_starts": "<i8", "places": "u1"}
"""They say where the other columns come from. The digest leaves them out, so that files can be moved and renamed."""

Encode = Callable[[list[Any], Counts], Mapping[str, Sequence[int]]]
"""Turns items into what they add to each column. It raises a ``ValueError`` for a bad one."""


def origin_columns(origins: Sequence[tuple[int, str]]) -> dict[str, Sequence[int]]:
    """The further columns of an ``Encode`` whose entry is ``traced``.

    Each origin is a position among the values that these items add to that column, and the place that begins there.
    """
    places = [place.encode(errors="surrogatepass") for _, place in origins]
    return {
        "origin_starts": [start for start, _ in origins],
        "place_starts": [0, *accumulate(map(len, places))][:-1],
        "places": bytearray().join(places),
    }


@dataclass
class _Progress:
    """What an entry's JSON file holds."""

    part: int = 0
    items: int = 0
    """Those that are done, of that part."""
    size: int = 0
    """The size of all that is done, for the progress bar."""
    lengths: dict[str, int] = field(default_factory=dict)
    counts: Counts = field(default_factory=Counts)
    digest: str | None = None
    """Of the columns, once they are whole."""


class Entry:
    """The columns of a tokenised dataset."""

    def __init__(self, place: Path, dtypes: Mapping[str, str], progress: _Progress) -> None:
        self.digest = str(progress.digest)
        self.lengths = progress.lengths
        self._place = place
        self._dtypes = dtypes
        self._maps: dict[str, np.ndarray] = {}

    def __getitem__(self, column: str) -> np.ndarray:
        if not self.lengths[column]:  # An empty file cannot be mapped.
            return np.empty(0, self._dtypes[column])
        if column not in self._maps:
            self._maps[column] = np.memmap(_file_of(self._place, column), self._dtypes[column], "r")
        return self._maps[column]

    def place_of(self, origin: int) -> str:
        """The place of the origin with that number."""
        start, stop = [*self["place_starts"][origin : origin + 2], self.lengths["places"]][:2]
        return self["places"][start:stop].tobytes().decode(errors="surrogatepass")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_maps": {}}  # Pickling a memory map would copy the whole file.


def cached(
    context: Context,
    identity: Any,
    parts: Sequence[Part],
    encode: Encode,
    dtypes: Mapping[str, str],
    traced: str | None = None,
) -> Entry:
    """Encode ``parts`` into the cache, unless they are there. ``identity`` must change whenever the result would.

    ``traced`` names the column whose origins ``encode`` gives, through ``origin_columns``.
    """
    dtypes = dtypes if traced is None else {**dtypes, **_ORIGIN_COLUMNS}
    points_into = {} if traced is None else {"origin_starts": traced, "place_starts": "places"}
    described = json.dumps([_LAYOUT, identity, dict(dtypes), _digest_of(context.tokenizer)], default=str)
    place = context.cache / xxhash.xxh3_128_hexdigest(described.encode())
    progress = _read_progress(place, dtypes)
    if progress.digest is None:
        place.parent.mkdir(parents=True, exist_ok=True)
        with _file_of(place, "lock").open("w") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)  # The first rank to come tokenises, and the others find it done.
            progress = _read_progress(place, dtypes)
            if progress.digest is None:
                _fill(context, place, progress, parts, encode, dtypes, points_into)
    context.notes.extend(progress.counts.sentences())
    return Entry(place, dtypes, progress)


def _fill(
    context: Context,
    place: Path,
    progress: _Progress,
    parts: Sequence[Part],
    encode: Encode,
    dtypes: Mapping[str, str],
    points_into: Mapping[str, str],
) -> None:
    total = sum(part.size for part in parts)
    resumed = f", from {progress.size / max(total, 1):.0%} on" if progress.size else ""
    log_info(f"Tokenising {context.title} into {place.parent}{resumed}.", any_rank=True)
    with contextlib.ExitStack() as stack:
        files = {column: stack.enter_context(_open_at(place, column, dtypes[column], progress)) for column in dtypes}
        bar = stack.enter_context(_bar(total, progress.size, context.shows_progress))
        committed_at = time.monotonic()
        for result in _encoded(in_chunks(_items_after(progress.part, progress.items, parts)), encode, dtypes):
            for column, other in points_into.items():  # A chunk counts from its own start.
                result.columns[column] += progress.lengths[other]
            for column, values in result.columns.items():
                files[column].write(values.data)
                progress.lengths[column] += len(values)
            progress.counts.extend(result.counts)
            progress.part, progress.items, size = result.end
            bar.update(size - progress.size)
            progress.size = size
            if time.monotonic() - committed_at > _SECONDS_BETWEEN_COMMITS:
                _commit(place, progress, files.values())
                committed_at = time.monotonic()
        bar.update(total - progress.size)
        for file in files.values():
            file.truncate()
        progress.digest = _digest_of_files(file for column, file in files.items() if column not in _ORIGIN_COLUMNS)
        _commit(place, progress, files.values())


class _Placed(NamedTuple):
    item: Any
    size: int
    end: tuple[int, int, int]
    """The progress once it is done: the part, the items of that part, and the size of all."""


class _Result(NamedTuple):
    columns: dict[str, np.ndarray]
    counts: Counts
    end: tuple[int, int, int]


def _items_after(first_part: int, done: int, parts: Sequence[Part]) -> Iterator[_Placed]:
    before = sum(part.size for part in parts[:first_part])
    for number, part in enumerate(parts[first_part:], start=first_part):
        size = 0
        for count, item in enumerate(part.read(), start=1):
            size += item.size
            if number > first_part or count > done:
                yield _Placed(item, item.size, (number, count, before + min(size, part.size)))
        before += part.size


class _EncodedChunks(Dataset[Any]):
    """Takes a chunk as its index, so that a ``DataLoader`` can be the pool, which reads only a few chunks ahead."""

    def __init__(self, encode: Encode, dtypes: Mapping[str, str]) -> None:
        self._encode = encode
        self._dtypes = dtypes

    def __getitem__(self, chunk: list[_Placed]) -> _Result | ValueError:
        counts = Counts()
        try:
            columns = self._encode([placed.item for placed in chunk], counts)
        except ValueError as error:  # Returned, as the loader would wrap it in a traceback.
            return self._blame(chunk) or ValueError(str(error))
        arrays = {column: np.array(values, self._dtypes[column]) for column, values in columns.items()}
        return _Result(arrays, counts, chunk[-1].end)

    def _blame(self, chunk: list[_Placed]) -> ValueError | None:
        for placed in chunk:
            try:
                self._encode([placed.item], Counts())
            except ValueError as error:
                return ValueError(f"{placed.item.place}: {error}")
        return None


def _encoded(chunks: Iterator[list[_Placed]], encode: Encode, dtypes: Mapping[str, str]) -> Iterator[_Result]:
    """Encode the chunks in their order, on all processors if there are enough of them."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # The tokenizer's threads do not survive a fork.
    first = list(islice(chunks, _FEWEST_CHUNKS_FOR_WORKERS))
    processors = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    workers = min(processors, _MOST_WORKERS) if len(first) == _FEWEST_CHUNKS_FOR_WORKERS and processors > 1 else 0
    pool = DataLoader(
        _EncodedChunks(encode, dtypes),
        batch_size=None,
        sampler=chain(first, chunks),
        num_workers=workers,
        collate_fn=lambda result: result,
        worker_init_fn=functools.partial(_end_with, os.getpid()),
        multiprocessing_context="fork" if workers else None,
    )
    for result in pool:
        if isinstance(result, ValueError):
            raise result
        yield result


def _end_with(parent: int, worker: int) -> None:
    """End this worker if its parent is killed. It would wait for ever to hand in a result, and keep the output open."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _bar(total: int, done: int, is_shown: bool) -> Any:
    seconds = 0.1 if goes_to_a_person() else _SECONDS_BETWEEN_BARS_IN_A_LOG
    options = {"unit": "B", "unit_scale": True, "mininterval": seconds, "maxinterval": 2 * seconds, "delay": 0.5}
    return tqdm(desc="Tokenising", total=total, initial=done, disable=not is_shown, **options)


def _file_of(place: Path, name: str) -> Path:
    return place.with_suffix(f".{name}")


def _open_at(place: Path, column: str, dtype: str, progress: _Progress) -> BinaryIO:
    path = _file_of(place, column)
    path.touch()
    file = path.open("r+b")
    file.seek(progress.lengths.setdefault(column, 0) * np.dtype(dtype).itemsize)
    return file


def _commit(place: Path, progress: _Progress, files: Iterable[BinaryIO]) -> None:
    for file in files:
        file.flush()
        os.fsync(file.fileno())
    partial = _file_of(place, f"{os.uname().nodename}.partial")  # A lock may not hold between machines.
    partial.write_text(json.dumps(asdict(progress)))
    partial.replace(_file_of(place, "json"))


def _read_progress(place: Path, dtypes: Mapping[str, str]) -> _Progress:
    """Read how far an entry has got. One that is missing or damaged has not begun."""
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        values = json.loads(_file_of(place, "json").read_bytes())
        progress = _Progress(**values | {"counts": Counts(**values["counts"])})
        sound = {column: progress.lengths[column] * np.dtype(dtype).itemsize for column, dtype in dtypes.items()}
        extra = [_file_of(place, column).stat().st_size - size for column, size in sound.items()]
        if min(extra) >= 0 and (progress.digest is None or not any(extra)):
            return progress
    return _Progress()


def _digest_of_files(files: Iterable[BinaryIO]) -> str:
    digest = xxhash.xxh3_64()
    for file in files:
        file.seek(0)
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


@cache_by_identity
def _digest_of(tokenizer: Any) -> str:
    rules = json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else tokenizer.get_vocab()
    if tokenizer.is_fast:
        rules.update(truncation=None, padding=None)  # Each call sets these anew.
    settings = [tokenizer.special_tokens_map, tokenizer.split_special_tokens, tokenizer.truncation_side]
    described = [type(tokenizer).__name__, settings, tokenizer.model_input_names, rules]
    return xxhash.xxh3_128_hexdigest(json.dumps(described, sort_keys=True).encode())
