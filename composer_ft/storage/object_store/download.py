"""Read an object as a file, in blocks that are fetched ahead while the reading is sequential."""

import errno
import io
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from composer_ft.storage.object_store.client import Client
from composer_ft.storage.object_store.errors import Refused

BLOCK = 4 << 20
_AHEAD = 8
_KEPT = _AHEAD + 3
"""The spare ones serve a zip reader, which goes back and forth between the index and the records."""


class Download(io.RawIOBase):
    """One object, open for reading. The constructor fetches the first block, and so raises if there is no object."""

    def __init__(self, client: Client, name: str) -> None:
        self._client = client
        self._name = name
        self._stop = threading.Event()
        self._pool = ThreadPoolExecutor(_AHEAD, "composer_ft-download")
        self._blocks: dict[int, memoryview | Future[memoryview]] = {}
        """The least recently used comes first."""
        self._position = 0
        self._size = 0
        self._current_block = 0
        self._streak = 0  # How many blocks in a row have been read in order.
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
        if self._position >= self._size:
            return 0
        target = memoryview(buffer).cast("B")
        index, start = divmod(self._position, BLOCK)
        piece = self._block(index)[start : start + len(target)]
        target[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)

    def close(self) -> None:
        self._stop.set()
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._blocks.clear()
        super().close()

    def _block(self, index: int) -> memoryview:
        if index != self._current_block:
            self._streak = self._streak + 1 if index == self._current_block + 1 else 0
            self._current_block = index
            self._fetch_ahead(index)
        # Taken out first, so that a failure is not kept.
        block = self._blocks.pop(index, None) or self._fetch(index)
        self._blocks[index] = block = block.result() if isinstance(block, Future) else block
        while len(self._blocks) > _KEPT:
            if isinstance(dropped := self._blocks.pop(next(iter(self._blocks))), Future):
                dropped.cancel()
        return block

    def _fetch_ahead(self, index: int) -> None:
        for later in range(index + 1, index + 1 + min(2 * self._streak, _AHEAD)):
            if later * BLOCK < self._size:
                known = self._blocks.pop(later, None)
                self._blocks[later] = known or self._pool.submit(self._fetch, later)

    def _fetch(self, index: int) -> memoryview:
        def request() -> memoryview:
            options: dict[str, Any] = {"range": (index * BLOCK, (index + 1) * BLOCK)}
            if self._version:  # Or an object that is replaced meanwhile would be read as a mix of both.
                options["if_match"] = self._version
            answer = self._client.store().get(self._client.address.key(self._name), options=options)
            meta = answer.meta
            content = memoryview(answer.bytes())
            if len(content) != min(BLOCK, meta["size"] - index * BLOCK):
                raise EOFError
            self._size = meta["size"]
            self._version = meta["e_tag"]
            return content

        return self._client.call(self._name, request, stop=self._stop)
