"""Ask a cloud's metadata service whether this machine is about to be taken away."""

import contextlib
import email.utils
import http.client
import json
import socket
import threading
import time
import urllib.parse
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

from composer_ft.utils.logging import log_info

_LONGEST_REPLY = 1 << 20
_FAILURES_TO_LOG = 3


class Notice(NamedTuple):
    """What a cloud has announced for this machine."""

    text: str
    must_stop: bool
    """If not, the machine is only at risk: save, and keep training."""


class _Cloud:
    default_url: ClassVar[str] = "http://169.254.169.254"
    interval: ClassVar[float] = 1.0
    timeout: ClassVar[float] = 2.0
    notice: ClassVar[float] = 30.0

    def __init__(self, url: str | None) -> None:
        self.url = url or self.default_url
        self._address = urllib.parse.urlsplit(self.url)
        if self._address.scheme != "http" or not self._address.hostname or self._address.port == 0:
            raise ValueError(f"metadata_url must look like http://host:port, not {url!r}.")

    def notices(self) -> Iterator[Notice]:
        raise NotImplementedError

    def _ask(self, method: str, path: str, headers: dict[str, str], *expected: int) -> tuple[int, str]:
        # Unlike urllib, this uses no proxy and follows no redirect.
        connection = http.client.HTTPConnection(self._address.netloc, timeout=self.timeout)
        with contextlib.closing(connection):
            connection.request(method, self._address.path.rstrip("/") + path, headers=headers)
            reply = connection.getresponse()
            if reply.status not in (200, *expected):
                raise OSError(f"{path} answered {reply.status}")
            return reply.status, reply.read(_LONGEST_REPLY).decode().strip()


class _Aws(_Cloud):
    interval = 5.0
    notice = 120.0
    _token: str | None = None

    def notices(self) -> Iterator[Notice]:
        if (action := self._get("spot/instance-action")) is not None:
            yield Notice("AWS's notice to {action} this instance at {time}".format_map(json.loads(action)), True)
        elif self._get("events/recommendations/rebalance") is not None:
            yield Notice("AWS's rebalance recommendation", False)

    def _get(self, path: str) -> str | None:
        for may_expire in ((401,), ()):
            if self._token is None:
                lifetime = {"X-aws-ec2-metadata-token-ttl-seconds": "21600"}
                self._token = self._ask("PUT", "/latest/api/token", lifetime)[1]
            token = {"X-aws-ec2-metadata-token": self._token}
            status, body = self._ask("GET", f"/latest/meta-data/{path}", token, 404, *may_expire)
            if status != 401:
                break
            self._token = None
        return body if status == 200 else None


class _Gcp(_Cloud):
    default_url = "http://metadata.google.internal"

    def notices(self) -> Iterator[Notice]:
        if self._ask("GET", "/computeMetadata/v1/instance/preempted", {"Metadata-Flavor": "Google"})[1] == "TRUE":
            yield Notice("GCP's preemption notice", True)


class _Azure(_Cloud):
    timeout = 130.0  # The first request switches the service on.
    _SOON = 300
    """Seconds. Maintenance can be announced days ahead."""
    _name: str | None = None

    def notices(self) -> Iterator[Notice]:
        events = json.loads(self._get("scheduledevents?api-version=2020-07-01"))["Events"]
        for event in events:
            kind = event["EventType"]
            not_before = event.get("NotBefore")
            if kind not in ("Preempt", "Terminate", "Redeploy", "Reboot"):
                continue
            start = email.utils.parsedate_to_datetime(not_before).timestamp() if not_before else 0
            if kind != "Preempt" and start > time.time() + self._SOON:
                continue
            # The events of sibling machines are listed too.
            if self._own_name().lower() in map(str.lower, event["Resources"]):
                yield Notice(f"Azure's {kind} event", True)
            elif self._name is None:
                yield Notice(f"Azure's {kind} event for {', '.join(event['Resources'])}", False)

    def _own_name(self) -> str:
        with contextlib.suppress(OSError):
            self._name = self._name or self._get("instance/compute/name?api-version=2021-02-01&format=text")
        return self._name or socket.gethostname()

    def _get(self, path: str) -> str:
        return self._ask("GET", f"/metadata/{path}", {"Metadata": "true"})[1]


CLOUDS: dict[str, type[_Cloud]] = {"aws": _Aws, "gcp": _Gcp, "azure": _Azure}


class SpotWatch:
    """Polls on a thread of its own, so that a slow or broken service cannot hold up training."""

    def __init__(self, cloud: str, url: str | None) -> None:
        if str(cloud).lower() not in CLOUDS:
            raise ValueError(f"spot_notices takes one of {', '.join(CLOUDS)}, not {cloud!r}.")
        self._cloud = CLOUDS[cloud.lower()](url)
        self.notice = self._cloud.notice
        """The seconds that the cloud gives."""
        self._closed: threading.Event | None = None
        self._seen: set[Notice] = set()
        self.stop_reason: str | None = None
        self._wants_save = False

    def take_save_request(self) -> bool:
        """Whether a new notice has put the machine at risk since the last call."""
        if not self._wants_save:
            return False
        self._wants_save = False
        return True

    def start(self) -> None:
        if self._closed is None:
            self._closed = threading.Event()
            threading.Thread(target=self._watch, args=(self._closed,), name="spot notices", daemon=True).start()

    def close(self) -> None:
        if self._closed is not None:
            self._closed.set()
        self._closed = None

    def _watch(self, closed: threading.Event) -> None:
        failures = 0
        while not closed.is_set():
            try:
                self._note(list(self._cloud.notices()))
                failures = 0
            except Exception as error:
                failures += 1
                if failures == _FAILURES_TO_LOG:
                    log_info(
                        f"Cannot read spot notices from {self._cloud.url}, and still trying: {error!r}", any_rank=True
                    )
            closed.wait(self._cloud.interval)

    def _note(self, notices: list[Notice]) -> None:
        self.stop_reason = next((notice.text for notice in notices if notice.must_stop), None)
        for notice in notices:
            if not notice.must_stop and notice not in self._seen:
                self._seen.add(notice)
                log_info(f"Saving because of {notice.text}.", any_rank=True)
                self._wants_save = True
