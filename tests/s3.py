"""S3 on loopback: moto behind a proxy that injects faults.

Tests take the fixture ``bucket``. Without pytest::

    with Server() as server:
        bucket = server.new_bucket()
        os.environ.update(server.environment)

obstore does not survive a fork, so tests use it only in forks of their own. The proxy has a process to itself, so a
fork can steer it and read its counts just as the test can, and the test's process has no threads when it forks.
"""

import contextlib
import http.client
import json
import os
import random
import re
import secrets
import socket
import struct
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote

import pytest

_CONTROL = "/_proxy"
_CODES = {403: "AccessDenied", 409: "ConditionalRequestConflict", 500: "InternalError", 503: "SlowDown"}
_FAULTS = ("cut_request", "cut_response", "drop_answer", "delay", "ignore_condition")


class Proxy:
    def __init__(self, port):
        self.port = port

    def inject(self, fault, method="", path="", *, times=1, after=0, rate=1.0, seed=0, seconds=0.0, code=None):
        """Spoil the requests whose method and decoded ``/bucket/key?query`` match these regular expressions.

        ``fault`` is an HTTP status, with ``code`` as S3's error code, or one of ``_FAULTS``. The first ``after``
        requests pass. Each later one is hit with the chance ``rate``, at most ``times`` times, or None for no end.
        """
        assert isinstance(fault, int) or fault in _FAULTS
        rule = {"fault": fault, "method": method, "path": path, "times": times, "after": after, "rate": rate}
        self._ask("inject", **rule, seed=seed, seconds=seconds, code=code)

    def heal(self):
        self._ask("heal")

    def reset(self):
        """Forget the faults and the requests."""
        self._ask("reset")

    def requests(self, method="", path=""):
        """Each has ``method``, ``path``, ``key``, ``fault``, and the bytes ``uploaded`` and ``downloaded``."""
        return [SimpleNamespace(**entry) for entry in self._ask("log") if _matches(method, path, entry)]

    def downloaded(self, path=""):
        return sum(entry.downloaded for entry in self.requests("GET", path))

    def uploaded(self, path=""):
        return sum(entry.uploaded for entry in self.requests("PUT", path))

    def _ask(self, order, **rule):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request("POST", f"{_CONTROL}/{order}", json.dumps(rule))
            return json.load(connection.getresponse())


class Bucket:
    def __init__(self, server):
        self.name = f"bucket-{secrets.token_hex(4)}"
        self.url = f"s3://{self.name}"
        self.proxy = server.proxy
        self.client = server.client
        """boto3's, straight to moto: it meets no faults and is not counted."""
        self.client.create_bucket(Bucket=self.name)

    def keys(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        return [entry["Key"] for page in pages for entry in page.get("Contents", [])]

    def uploads(self):
        """The keys of the unfinished uploads."""
        return sorted(entry["Key"] for entry in self.client.list_multipart_uploads(Bucket=self.name).get("Uploads", []))

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def put(self, key, content):
        self.client.put_object(Bucket=self.name, Key=key, Body=content)

    def delete(self, key):
        self.client.delete_object(Bucket=self.name, Key=key)


class Server:
    def __enter__(self):
        import boto3

        pipe = subprocess.PIPE
        self._process = subprocess.Popen([sys.executable, "-P", __file__], stdin=pipe, stdout=pipe)
        moto_port, proxy_port = map(int, self._process.stdout.readline().split())
        self.proxy = Proxy(proxy_port)
        self.direct_endpoint = f"http://127.0.0.1:{moto_port}"
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{proxy_port}",
            "AWS_ACCESS_KEY_ID": "dummy-key",
            "AWS_SECRET_ACCESS_KEY": "dummy-secret",
            "AWS_REGION": "us-east-1",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": f"{os.devnull}/none",
            "AWS_SHARED_CREDENTIALS_FILE": f"{os.devnull}/none",
            "NO_PROXY": "127.0.0.1",
        }
        self.client = boto3.Session("dummy-key", "dummy-secret", region_name="us-east-1").client(
            "s3", endpoint_url=self.direct_endpoint
        )
        return self

    def __exit__(self, *error):
        self._process.kill()
        self._process.communicate()

    def new_bucket(self):
        return Bucket(self)


@pytest.fixture(scope="session")
def s3_server(pytestconfig):
    # Each module that imports a fixture gets its own copy of it, and they should share the server.
    if not hasattr(pytestconfig, "s3_server"):
        pytestconfig.s3_server = Server().__enter__()
        pytestconfig.add_cleanup(pytestconfig.s3_server.__exit__)
    return pytestconfig.s3_server


@pytest.fixture
def bucket(s3_server, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in (s3_server.environment | {"COMPOSER_FT_RETRY_SECONDS": "5"}).items():
        monkeypatch.setenv(name, value)
    s3_server.proxy.reset()
    fresh = s3_server.new_bucket()
    yield fresh
    for key in fresh.keys(prefix=""):  # moto would keep them for the whole session.
        fresh.delete(key)


def _matches(method, path, request):
    return re.match(method, request["method"]) and re.search(path, request["path"])


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_any(self):
        length = int(self.headers.get("Content-Length", 0))
        if self.path.startswith(_CONTROL):
            return self._obey(self.path.rpartition("/")[2], json.loads(self.rfile.read(length)))
        key = unquote(self.path.partition("?")[0])[1:].partition("/")[2]
        entry = {"method": self.command, "path": unquote(self.path), "key": key, "uploaded": 0, "downloaded": 0}
        with self.server.lock:
            rule = self._rule_for(entry)
            fault = entry["fault"] = rule.get("fault")
            self.server.log.append(entry)
        body = self.rfile.read(length // 2 if fault == "cut_request" else length)
        entry["uploaded"] = len(body)
        if fault == "cut_request" or len(body) < length:
            return self._hang_up()
        if isinstance(fault, int):
            code = _CODES.get(fault, "") if rule["code"] is None else rule["code"]
            return self._answer(fault, f"<Error><Code>{code}</Code></Error>".encode() if code else b"")
        time.sleep(rule.get("seconds", 0))
        del self.headers["Expect"]
        if fault == "ignore_condition":
            del self.headers["If-None-Match"]
        # moto checks a condition and writes in two steps, and S3 in one.
        turn = self.server.conditional if "If-None-Match" in self.headers else contextlib.nullcontext()
        with turn, contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.moto_port)) as moto:
            moto.request(self.command, self.path, body, dict(self.headers))
            answer = moto.getresponse()
            content = answer.read()
        if fault == "drop_answer" or (fault == "cut_response" and not content):
            return self._hang_up()
        sent = content[: len(content) // 2] if fault == "cut_response" else content
        entry["downloaded"] = len(sent)
        headers = {name.title(): value for name, value in answer.getheaders()}
        self._answer(answer.status, sent, {"Content-Length": len(content)} | headers)
        self.close_connection |= fault == "cut_response"

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_any

    def _rule_for(self, entry):
        for rule in self.server.rules:
            if rule["times"] != 0 and _matches(rule["method"], rule["path"], entry):
                rule["after"] -= 1
                if rule["after"] < 0 and rule["random"].random() < rule["rate"]:
                    rule["times"] = rule["times"] and rule["times"] - 1
                    return rule
        return {}

    def _obey(self, order, rule):
        with self.server.lock:
            if order == "inject":
                self.server.rules.append(rule | {"random": random.Random(rule["seed"])})
            if order in ("heal", "reset"):
                self.server.rules.clear()
            if order == "reset":
                self.server.log.clear()
            content = json.dumps(self.server.log if order == "log" else None).encode()
        self._answer(200, content)

    def _answer(self, status, content, headers=None):
        self.send_response_only(status)
        for name, value in (headers or {"Content-Length": len(content)}).items():
            if name not in ("Connection", "Transfer-Encoding"):
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def _hang_up(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True


class _ProxyServer(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # Tests kill their clients.
            super().handle_error(request, client_address)


def _serve():
    import logging

    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    # moto_server's S3 app alone, which spares each request the search for its service.
    moto = make_server("127.0.0.1", 0, create_backend_app("s3"), threaded=True)
    proxy = _ProxyServer(("127.0.0.1", 0), _Handler)
    proxy.moto_port = moto.port
    proxy.rules = []
    proxy.log = []
    proxy.lock = threading.Lock()
    proxy.conditional = threading.Lock()
    for server in (moto, proxy):
        threading.Thread(target=server.serve_forever, daemon=True).start()
    print(moto.port, proxy.server_port, flush=True)
    sys.stdin.read()  # It ends with its parent, however that ends.


if __name__ == "__main__":
    _serve()
