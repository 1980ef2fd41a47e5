"""Link each rank to the two next to it, so that all hear of a death at once, whatever their collectives are doing.

A killed process closes its links, and a frozen one or a vanished machine falls silent. News goes round both ways, so
one gap cuts no rank off. Nothing here depends on rank 0, on torch's store, or on the training thread.
"""

import contextlib
import enum
import ipaddress
import json
import os
import secrets
import selectors
import socket
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from composer_ft.utils.coordinator import Coordinator

_SECONDS_TO_CONNECT = 10.0
_LONGEST_PAUSE = 1.0
_TOKEN_BYTES = 16
_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class News(enum.StrEnum):
    """What can be said of a rank. Each is said at most once."""

    LOST = "lost"
    FAILED = "failed"
    """It has left the fit with an error."""
    FINISHED = "finished"
    """It has left the fit as planned. Only its neighbours hear that."""
    OFFERS = "offers"
    """It can save this step."""
    SAVED = "saved"
    GAVE_UP = "gave up"


class _Link:
    def __init__(self, connection: socket.socket, rank: int) -> None:
        self.connection = connection
        self.rank = rank
        self.unread = b""
        self.silence = 0.0


class Ring:
    """One rank's place in the ring. A neighbour is lost after ``timeout`` seconds of silence.

    ``on_loss`` is called whenever a rank is lost or has begun to act on a loss. It must not block.
    """

    def __init__(self, coordinator: Coordinator, timeout: float, on_loss: Callable[[], None]) -> None:
        self._coordinator = coordinator
        self._timeout = timeout
        self._on_loss = on_loss
        self._links: list[_Link] = []
        self._is_linked = False
        self._has_left = False
        self._news: dict[News, dict[int, Any]] = {kind: {} for kind in News}
        self._changed = threading.Condition()

    def connect(self) -> str | None:
        """All ranks call it together. If any link cannot be made, none is, and the result says why."""
        coordinator = self._coordinator
        after = (coordinator.rank + 1) % coordinator.size
        before = (coordinator.rank - 1) % coordinator.size
        token = secrets.token_bytes(_TOKEN_BYTES)
        problem = None
        with contextlib.ExitStack() as stack:
            address = None
            try:
                interface, host = _own_address(coordinator)
                family = socket.AF_INET6 if ":" in host else socket.AF_INET
                listener = stack.enter_context(socket.create_server((interface, 0), family=family))
                address = host, listener.getsockname()[1]
            except OSError as error:
                problem = str(error)
            found = coordinator.all_gather("Linking the ranks", lambda: (address, token))
            if all(address for address, _ in found):
                try:
                    self._links = [_Link(_call(*found[after]), after), _Link(_answer(listener, token), before)]
                except OSError as error:
                    problem = str(error)
        if problem := next(filter(None, coordinator.all_gather("Linking the ranks", lambda: problem)), None):
            for link in list(self._links):
                self._drop(link)
            return problem
        self._is_linked = True
        threading.Thread(target=self._listen, name="composer_ft ring", daemon=True).start()
        return None

    def tell(self, kind: News, value: Any = None) -> None:
        """Say something of this rank, to all."""
        self._hear(kind, self._coordinator.rank, value)

    def heard(self, kind: News) -> dict[int, Any]:
        """The values by rank."""
        with self._changed:
            return dict(self._news[kind])

    def wait(self, condition: Callable[[], object], seconds: float) -> bool:
        """Wait until the news makes ``condition`` true, and say whether it has."""
        with self._changed:
            return bool(self._changed.wait_for(condition, seconds))

    def reachable(self) -> set[int]:
        """This rank, and those up to the first gap on each side."""
        rank = self._coordinator.rank
        size = self._coordinator.size
        gone = {*self.heard(News.LOST), *self.heard(News.FAILED), *self.heard(News.FINISHED)}
        found = {rank}
        for direction in (1, -1):
            other = (rank + direction) % size
            while self._is_linked and other not in gone and other != rank:
                found.add(other)
                other = (other + direction) % size
        return found

    def leave(self, has_failed: bool) -> None:
        """Say goodbye. The neighbours then close the links."""
        self._has_left = True
        self.tell(News.FAILED if has_failed else News.FINISHED)

    def _listen(self) -> None:
        pause = min(_LONGEST_PAUSE, self._timeout / 10)
        looked = sent = time.monotonic()
        with selectors.DefaultSelector() as selector:
            for link in self._links:
                selector.register(link.connection, selectors.EVENT_READ, link)
            while self._links:
                ready = [key.data for key, _ in selector.select(pause)]
                now = time.monotonic()
                for link in list(self._links):
                    # Time in which this process has not run either, as in a suspended job, is no silence.
                    link.silence = 0.0 if link in ready else link.silence + min(now - looked, 2 * pause)
                    if (end := self._end_of(link, link in ready)) is not None:
                        selector.unregister(link.connection)
                        self._drop(link)
                        if end and not self._has_left:
                            self._hear(News.LOST, link.rank, end)
                looked = now
                if now - sent >= pause:
                    sent = now
                    self._send(b"\n")

    def _end_of(self, link: _Link, is_ready: bool) -> str | None:
        """Read from a link. If it is over, return how its rank was lost, or nothing if that has said goodbye."""
        if not is_ready:
            return f"has not answered for {self._timeout:g} s" if link.silence > self._timeout else None
        content = b""
        with contextlib.suppress(OSError):
            content = link.connection.recv(1 << 16)
        *lines, link.unread = (link.unread + content).split(b"\n")
        for kind, rank, value in map(json.loads, filter(None, lines)):
            self._hear(News(kind), rank, value)
        if link.rank in self.heard(News.FAILED) | self.heard(News.FINISHED):
            return ""
        return None if content else "has died"

    def _hear(self, kind: News, rank: int, value: Any) -> None:
        with self._changed:
            if rank in self._news[kind]:
                return
            self._news[kind][rank] = value
            if kind is not News.FINISHED or rank == self._coordinator.rank:
                self._send(json.dumps([kind, rank, value]).encode() + b"\n")
            self._changed.notify_all()
        if kind in (News.LOST, News.OFFERS) and not self._has_left:
            self._on_loss()

    def _send(self, content: bytes) -> None:
        with self._changed:
            for link in self._links:
                with contextlib.suppress(OSError):  # Reading shows what has become of the link.
                    link.connection.sendall(content)

    def _drop(self, link: _Link) -> None:
        with self._changed:
            self._links.remove(link)
            link.connection.close()


def _own_address(coordinator: Coordinator) -> tuple[str, str]:
    """The interface to listen on, and the name under which the other ranks reach it."""
    if coordinator.local_size == coordinator.size:
        return "127.0.0.1", "127.0.0.1"
    master = os.environ.get("MASTER_ADDR") or socket.gethostname()
    family, kind, _, _, address = socket.getaddrinfo(master, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # It sends nothing, but finds the interface that leads there.
        own = probe.getsockname()[0]
    # A machine may know its own name as a loopback address, and others by one that is not.
    is_only_its_name = ipaddress.ip_address(own).is_loopback and master not in ("localhost", address[0])
    return ("", master) if is_only_its_name else (own, own)


def _call(address: Any, token: bytes) -> socket.socket:
    connection = socket.create_connection(address, _SECONDS_TO_CONNECT)
    connection.sendall(token)
    return _prepared(connection)


def _answer(listener: socket.socket, token: bytes) -> socket.socket:
    """Accept the rank that knows the ``token``, and nobody else who happens to call."""
    listener.settimeout(_SECONDS_TO_CONNECT)
    while True:
        connection = _prepared(listener.accept()[0])
        with contextlib.suppress(OSError):
            if connection.recv(_TOKEN_BYTES) == token:
                return connection
        connection.close()


def _prepared(connection: socket.socket) -> socket.socket:
    connection.settimeout(_LONGEST_PAUSE)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    _sockets.add(connection)
    return connection


def _close_in_child() -> None:
    """A loader's worker outlives a killed rank, and would keep its links open."""
    for connection in list(_sockets):
        connection.close()


os.register_at_fork(after_in_child=_close_in_child)
