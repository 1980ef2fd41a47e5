"""Spot notices, from a mock of the three metadata services on loopback."""

import email.utils
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from composer.core import Callback
from composer.utils import dist

from composer_ft import Preempted
from composer_ft.callbacks import Preemption
from composer_ft.data import ResumableLoader
from composer_ft.preemption.spot import CLOUDS, Notice
from tests import parts
from tests.ranks import on_ranks

ACTION = "/latest/meta-data/spot/instance-action"
REBALANCE = "/latest/meta-data/events/recommendations/rebalance"
PREEMPTED = "/computeMetadata/v1/instance/preempted"
EVENTS = "/metadata/scheduledevents?api-version=2020-07-01"
NAME = "/metadata/instance/compute/name?api-version=2021-02-01&format=text"


def azure(kind, machine="vm_3", in_seconds=30):
    start = "" if in_seconds is None else email.utils.formatdate(time.time() + in_seconds, usegmt=True)
    event = {"EventId": "1", "EventType": kind, "Resources": [machine], "NotBefore": start}
    return {EVENTS: json.dumps({"DocumentIncarnation": 2, "Events": [event]})}


NOTICES = {
    "aws": {ACTION: '{"action": "terminate", "time": "2030-01-01T08:22:00Z"}'},
    "gcp": {PREEMPTED: "TRUE"},
    "azure": azure("Preempt"),
}


class Handler(BaseHTTPRequestHandler):
    def do_PUT(self):
        is_valid = self.path == "/latest/api/token" and int(self.headers["X-aws-ec2-metadata-token-ttl-seconds"]) > 0
        self.answer(*((200, self.server.token) if is_valid else (400, "")))

    def do_GET(self):
        self.server.polls += 1
        if self.server.fault is not None:
            return self.server.fault(self)
        header, value, refusal = {
            "latest": ("X-aws-ec2-metadata-token", self.server.token, 401),
            "computeMetadata": ("Metadata-Flavor", "Google", 403),
            "metadata": ("Metadata", "true", 400),
        }[self.path.split("/")[1]]
        if self.headers[header] != value:
            return self.answer(refusal, "")
        self.answer(200 if self.path in self.server.replies else 404, self.server.replies.get(self.path, ""))

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def service(monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.replies = {PREEMPTED: "FALSE", EVENTS: '{"DocumentIncarnation": 1, "Events": []}', NAME: "vm_3"}
    server.token, server.fault, server.polls = "first", None, 0
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    for cloud in CLOUDS.values():
        monkeypatch.setattr(cloud, "interval", 0.005)
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")
    yield server
    server.shutdown()
    server.server_close()


class Announces(Callback):
    """Changes the service's replies at step 2, and waits until they have been read."""

    def __init__(self, service, replies):
        self.service, self.replies = service, replies

    def batch_end(self, state, logger):
        if state.timestamp.batch == 2:
            self.service.replies.update(self.replies)
            enough = self.service.polls + 8
            while self.service.polls < enough:
                time.sleep(0.002)


def train(folder, service, cloud, *callbacks):
    """Why it stopped, and the checkpoints that it wrote."""
    preemption, reason = Preemption(spot_notices=cloud, metadata_url=service.url), None
    trainer = parts.trainer(folder, preemption, *callbacks, save_interval="100ba")
    try:
        trainer.fit(train_dataloader=ResumableLoader(parts.Numbered(), 4), duration="4ba")
    except Preempted as stop:
        reason = stop.reason
    trainer.close()
    return reason, [path.name[4:7] for path in parts.payloads(folder)]


@pytest.mark.parametrize("cloud", CLOUDS)
def test_a_notice_saves_and_stops(folder, service, cloud):
    reason, saves = train(folder, service, cloud, Announces(service, NOTICES[cloud]))
    assert (reason.lower().split("'")[0], saves) == (cloud, ["ba2"])


def test_a_rebalance_recommendation_saves_once_and_goes_on(folder, service):
    announces = Announces(service, {REBALANCE: '{"noticeTime": "2030-01-01T08:22:00Z"}'})
    assert train(folder, service, "aws", announces) == (None, ["ba2", "ba4"])


def test_a_notice_on_the_second_node_stops_all_ranks(folder, service):
    class Waits(Callback):
        def batch_end(self, state, logger):
            time.sleep(0.3)

    def script():
        monkeypatch = pytest.MonkeyPatch()
        monkeypatch.setenv("LOCAL_RANK", "0")
        return train(folder, service, "gcp" if dist.get_global_rank() else "aws", Waits())[0]

    service.replies.update(NOTICES["gcp"])
    assert on_ranks(2, script) == ["GCP's preemption notice"] * 2


@pytest.mark.parametrize(
    "fault",
    [
        lambda request: request.answer(500, "busy"),
        lambda request: request.answer(429, ""),
        lambda request: request.answer(200, "<html>"),
        lambda request: request.connection.close(),
    ],
)
def test_a_failing_poll_does_no_harm_and_is_reported_once(folder, service, fault, notices):
    service.fault = fault
    assert train(folder, service, "azure", Announces(service, {})) == (None, ["ba4"])
    assert sum("Cannot read spot notices" in line for line in notices()) == 1


def test_a_poll_that_hangs_does_not_hold_training_up(folder, service):
    released = threading.Event()
    service.fault = lambda request: released.wait()
    assert train(folder, service, "azure") == (None, ["ba4"])
    released.set()


def test_an_expired_token_is_renewed(service):
    aws = CLOUDS["aws"](service.url)
    assert list(aws.notices()) == []
    service.token = "second"
    service.replies.update(NOTICES["aws"])
    assert list(aws.notices()) == [Notice("AWS's notice to terminate this instance at 2030-01-01T08:22:00Z", True)]


@pytest.mark.parametrize(
    ("event", "stops"),
    [
        (("Preempt", "vm_30"), []),
        (("Freeze",), []),
        (("Reboot", "vm_3", 3 * 86400), []),
        (("Redeploy", "vm_3", 100), [True]),
        (("Terminate", "VM_3", None), [True]),
    ],
)
def test_which_of_azures_events_count(service, event, stops):
    service.replies.update(azure(*event))
    assert [notice.must_stop for notice in CLOUDS["azure"](service.url).notices()] == stops


def test_without_its_own_name_an_azure_machine_saves_for_any_event(service):
    service.replies = azure("Preempt")
    assert [notice.must_stop for notice in CLOUDS["azure"](service.url).notices()] == [False]
