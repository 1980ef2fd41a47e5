"""Work out where each byte of a file goes before any is written, so that threads and ranks can write it at once."""

import bisect
import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np
import torch
import xxhash

from composer_ft.objects.tensors import is_plain, tensors_in
from composer_ft.storage.backend import Range
from composer_ft.storage.commit import Part

LONGEST_RANGE = 16 << 20
_MOST_BYTES_WITH_CRCS = 256 << 20
_SAMPLE = 4096

Stretches = Sequence[tuple[int, int]]
"""The start and the end of each."""
Digests = dict[int, int]
"""That of each stretch's bytes, by its start."""


class Layout:
    """The content of ``part``, which is made of ``value``. It points into the tensors' memory, and copies the rest."""

    def __init__(self, part: Part, value: Any) -> None:
        self._part = part
        tensors = (tensor for _, tensor in tensors_in(value) if is_plain(tensor) and tensor.is_cpu)
        self._storages = {storage.data_ptr(): storage for storage in (tensor.untyped_storage() for tensor in tensors)}
        self._chunks: list[bytearray | memoryview] = []
        self._starts: list[int] = []
        self._offsets: dict[int, int] = {}
        self.size = 0
        with _crcs(part.size <= _MOST_BYTES_WITH_CRCS):
            self._result = part.write(self)

    def write(self, chunk: Any) -> int:
        """For ``torch.save``, which passes each storage in one call."""
        content = memoryview(chunk).cast("B")
        address = np.frombuffer(content, np.uint8).ctypes.data
        if address in self._storages and len(content) == self._storages[address].nbytes():
            self._offsets[address] = self.size
            self._append(content)
        elif self._chunks and isinstance(self._chunks[-1], bytearray):
            self._chunks[-1].extend(content)
        else:
            self._append(bytearray(content))
        self.size += len(content)
        return len(content)

    def flush(self) -> None:
        """For ``torch.save``."""

    def offset_of(self, tensor: torch.Tensor) -> int | None:
        """Where the file has the bytes of a tensor that is all of its storage. None for any other."""
        is_whole = is_plain(tensor) and tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
        return self._offsets.get(tensor.data_ptr()) if is_whole else None

    def part(self, shares: Sequence[Stretches] = ()) -> Part:
        """The file, without the ``shares`` that other ranks write. They are in the file's order."""
        edges = [0, *(edge for share in shares for stretch in share for edge in stretch), self.size]
        own = list(self._ranges(list(zip(edges[::2], edges[1::2], strict=True))))
        expected: Digests = {}

        def write(file: Any) -> Any:
            """It runs beside the threads that write, so the shares are hashed here and not after the write."""
            for chunk in self._chunks:
                file.write(chunk)
            for share in shares:
                expected.update({start: digest(self._content_from(start)[: end - start]) for start, end in share})
            return self._result

        missing = functools.partial(self._missing, shares, expected) if shares else None
        return replace(self._part, write=write, ranges=own, missing=missing)

    def _append(self, chunk: bytearray | memoryview) -> None:
        self._chunks.append(chunk)
        self._starts.append(self.size)

    def _ranges(self, stretches: Stretches) -> Iterator[Range]:
        for start, end in stretches:
            while start < end:
                content = self._content_from(start)[: min(end - start, LONGEST_RANGE)]
                yield Range(start, content.toreadonly)
                start += len(content)

    def _content_from(self, start: int) -> memoryview:
        """Up to the end of the chunk."""
        index = bisect.bisect_right(self._starts, start) - 1
        return memoryview(self._chunks[index])[start - self._starts[index] :]

    def _missing(
        self, shares: Sequence[Stretches], expected: Digests, file: BinaryIO, reports: list[Digests]
    ) -> list[Range]:
        """The stretches that a rank has written with other bytes, and the shares that are not in this very file."""
        written = {start: found for report in reports for start, found in report.items()}
        lost: list[tuple[int, int]] = []
        for share in shares:
            has_arrived = self._begins_right(share, file) and self._begins_right(share[::-1], file)
            lost += [(start, end) for start, end in share if not has_arrived or written.get(start) != expected[start]]
        return list(self._ranges(lost))

    def _begins_right(self, stretches: Stretches, file: BinaryIO) -> bool:
        """Compare a sample that is not all zeros, which is what a hole reads as."""
        for start, end in stretches:
            content = self._content_from(start)[: end - start]
            first = int(np.frombuffer(content, np.uint8).astype(bool).argmax())
            if content[first]:
                sample = content[first : first + _SAMPLE]
                file.seek(start + first)
                return file.read(len(sample)) == sample
        return True


def digest(content: Any) -> int:
    return xxhash.xxh3_64_intdigest(content)


@contextlib.contextmanager
def _crcs(are_wanted: bool) -> Iterator[None]:
    """A zip file's checksums take one thread as long as the write takes all. ``torch.load`` never reads them."""
    before = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(before and are_wanted)
    try:
        yield
    finally:
        torch.serialization.set_crc32_options(before)
