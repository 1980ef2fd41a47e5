"""Write an object as a stream: one request if it is small, and parts sent in parallel if not."""

import contextlib
import errno
import queue
import sys
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from composer_ft.storage.object_store.client import Client

SMALLEST_PART = 16 << 20
_LARGEST_PART = 4000 << 20  # Azure's limit. That of S3 and GCS is 5 GiB.
_MOST_PARTS = 10_000
_MOST_AT_ONCE = 8
_IN_FLIGHT = 192 << 20
_ABORT_SECONDS = 10


def part_size(size: int) -> int:
    """Choose the size of an upload's parts: whole MiB, with room for a file of twice ``size`` and a little more."""
    return min(_LARGEST_PART, max(SMALLEST_PART, (2 * size // (_MOST_PARTS - 100) >> 20) + 1 << 20))


class Upload:
    """One object, open for writing. It cuts the bytes into parts, and sends a file of one part in a single request."""

    def __init__(self, client: Client, name: str, size: int) -> None:
        self._client = client
        self._name = name
        self._key = client.address.key(name)
        self._part_size = part_size(size)
        self._at_once = max(1, min(_MOST_AT_ONCE, _IN_FLIGHT // self._part_size))
        self._part = np.empty(self._part_size, np.uint8)  # Its pages cost nothing until they are written.
        self._filled = 0
        self._written = 0
        self._waiting: list[memoryview] = []
        """The first full parts. They wait until their number shows how many can be sent at once."""
        self._sender: _Sender | None = None

    @property
    def is_multipart(self) -> bool:
        return self._sender is not None

    def write(self, chunk: Any, /) -> int:
        left = whole = np.frombuffer(chunk, np.uint8)
        if self._written + len(whole) > _MOST_PARTS * self._part_size:
            raise OSError(errno.EFBIG, f"the file does not fit in {_MOST_PARTS:,} parts of {self._part_size:,} bytes")
        while len(left):
            if self._filled == self._part_size:
                self._pass_on()
            count = min(len(left), self._part_size - self._filled)
            self._part[self._filled : self._filled + count] = left[:count]  # numpy lets training have the GIL.
            self._filled += count
            left = left[count:]
        self._written += len(whole)
        return len(whole)

    def finish(self) -> None:
        client = self._client
        rest = self._part[: self._filled].data
        if self._sender is None and not self._waiting:
            sys.audit("composer_ft.upload", self._name)
            store = client.upload_store(len(rest), retries_itself=False)
            client.call(self._name, lambda: store.put(self._key, rest, use_multipart=False))
            return
        sender = self._sender or self._start()
        sender.send(rest)
        try:
            sender.finish()
        except OSError:
            # The answer to the last request may be all that was lost. Nobody else writes this name.
            with contextlib.suppress(OSError):
                if client.call(self._name, lambda: client.store().head(self._key), quick=True)["size"] == self._written:
                    return
            raise

    def abort(self) -> None:
        if self._sender is not None:
            self._sender.abort()

    def _pass_on(self) -> None:
        if self._sender is not None:
            self._sender.send(self._part.data)
        else:
            self._waiting.append(self._part.data)
            if len(self._waiting) == self._at_once:
                self._start()
        self._part = np.empty(self._part_size, np.uint8)
        self._filled = 0

    def _start(self) -> "_Sender":
        self._sender = _Sender(self._client, self._name, self._part_size, len(self._waiting))
        while self._waiting:
            self._sender.send(self._waiting.pop(0))
        # Every slot is taken, so obstore accepts this only when a part has arrived.
        self._sender.send(memoryview(b""))
        sys.audit("composer_ft.upload", self._name)
        return self._sender


class _Sender:
    """Feeds obstore's ``put``, which pulls its input and so needs a thread. Its file-like writer cannot abort."""

    def __init__(self, client: Client, name: str, part_size: int, at_once: int) -> None:
        self._inbox: queue.SimpleQueue[memoryview | Exception | None] = queue.SimpleQueue()
        self._taken = threading.Semaphore(0)
        self._cannot_retry = threading.Event()
        self._error: OSError | None = None
        store = client.upload_store(part_size * at_once, retries_itself=True)
        key = client.address.key(name)

        def put() -> None:
            store.put(key, self._parts(), use_multipart=True, chunk_size=part_size, max_concurrency=at_once)

        def run() -> None:
            try:
                client.call(name, put, stop=self._cannot_retry)
            except BaseException as error:  # A panic in Rust is not an Exception.
                self._error = error if isinstance(error, OSError) else OSError(errno.EIO, "obstore failed to upload")
                self._taken.release()

        self._thread = threading.Thread(target=run, name="composer_ft-upload", daemon=True)
        self._thread.start()

    def send(self, part: memoryview) -> None:
        if self._error is None:
            self._inbox.put(part)
            self._taken.acquire()
        if self._error is not None:
            raise self._error

    def finish(self) -> None:
        self._inbox.put(None)
        self._thread.join()
        if self._error is not None:
            raise self._error

    def abort(self) -> None:
        self._cannot_retry.set()
        self._inbox.put(InterruptedError())
        self._thread.join(_ABORT_SECONDS)

    def _parts(self) -> Iterator[memoryview]:
        self._cannot_retry.set()  # Parts are not kept, so the upload cannot start over from here on.
        while (part := self._inbox.get()) is not None:
            if isinstance(part, Exception):
                raise part
            yield part
            self._taken.release()
