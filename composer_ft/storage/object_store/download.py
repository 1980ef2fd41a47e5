"""Read an object as a file, in blocks that are fetched ahead while the reading is sequential."""

import errno
import io
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from composer_ft.checkpoint.bucket.client import Client
from composer_ft.checkpoint.bucket.errors import Refused

BLOCK = 4 << 20
_AHEAD = 8
_KEPT = _AHEAD + 3
"""The spare ones serve a zip reader, which goes back and forth between the index and the records."""


class Download(io.RawIOBase):
    def __init__(self, client: Client, name: str) -> None:
        self._client, self._name = client, name
        self._stop = threading.Event()
        self._pool = ThreadPoolExecutor(_AHEAD, "composer_ft-download")
        self._blocks: dict[int, memoryview | Future[memoryview]] = {}
        """The least recently used comes first."""
        self._position = self._size = self._current = self._streak = 0
        self._version: str | None = None
        try:
            self._blocks[0] = self._fetch(0)
        except Refused as error:
            if error.status != 416:  # An empty object has no first byte.
                raise

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "Cannot seek to before the start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        piece = self._take(len(target))
        target[: len(piece)] = piece
        return len(piece)

    def readall(self) -> bytes:
        whole = io.BytesIO()
        while piece := self._take(BLOCK):
            whole.write(piece)
        return whole.getvalue()

    def close(self) -> None:
        self._stop.set()
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._blocks.clear()
        super().close()

    def _take(self, most: int) -> memoryview:
        if self._position >= self._size:
            return memoryview(b"")
        index, start = divmod(self._position, BLOCK)
        if index != self._current:
            self._streak = self._streak + 1 if index == self._current + 1 else 0
            self._current = index
            self._fetch_ahead(index)
        # Taken out first, so that a failure is not kept.
        block = self._blocks.pop(index, None) or self._fetch(index)
        self._blocks[index] = block = block.result() if isinstance(block, Future) else block
        while len(self._blocks) > _KEPT:
            if isinstance(dropped := self._blocks.pop(next(iter(self._blocks))), Future):
                dropped.cancel()
        piece = block[start : start + most]
        self._position += len(piece)
        return piece

    def _fetch_ahead(self, index: int) -> None:
        for each in range(index + 1, index + 1 + min(2 * self._streak, _AHEAD)):
            if each * BLOCK < self._size:
                known = self._blocks.pop(each, None)
                self._blocks[each] = known or self._pool.submit(self._fetch, each)

    def _fetch(self, index: int) -> memoryview:
        def request() -> memoryview:
            options: dict[str, Any] = {"range": (index * BLOCK, (index + 1) * BLOCK)}
            if self._version:  # Or an object that is replaced meanwhile would be read as a mix of both.
                options["if_match"] = self._version
            answer = self._client.store().get(self._client.address.key(self._name), options=options)
            meta, content = answer.meta, memoryview(answer.bytes())
            if len(content) != min(BLOCK, meta["size"] - index * BLOCK):
                raise EOFError
            self._size, self._version = meta["size"], meta["e_tag"]
            return content

        return self._client.call(self._name, request, stop=self._stop)
