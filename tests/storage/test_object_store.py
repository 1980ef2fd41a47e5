import functools
import io
import os
import random
import signal
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from composer_ft import CheckpointError
from composer_ft.storage.object_store import client, download, upload
from composer_ft.storage.object_store.backend import ObjectStoreBackend
from composer_ft.storage.object_store.errors import Transient, translate
from composer_ft.storage.registry import backend_for
from tests.ranks import exit_codes, on_ranks

MIB = 1 << 20
PART = 5 * MIB
BLOCK = 1 << 15
FAULTS = (500, 503, 429, "cut_request", "cut_response", "drop_answer")


def forked(test):
    @functools.wraps(test)
    def in_fork(**fixtures):
        on_ranks(1, lambda: test(**fixtures))

    return in_fork


@pytest.fixture
def backend(bucket, monkeypatch):
    monkeypatch.setattr(upload, "SMALLEST_PART", PART)
    monkeypatch.setattr(download, "BLOCK", BLOCK)
    return ObjectStoreBackend(f"{bucket.url}/run/")


def noise(size):
    return random.Random(size).randbytes(size)


def write(backend, name, content):
    with backend.create(name, len(content)) as sink:
        for start in range(0, len(content), 3 * MIB):
            chunk = bytearray(content[start : start + 3 * MIB])
            assert sink.write(chunk) == len(chunk)
            chunk[:] = bytes(len(chunk))  # It is the caller's again.


def read(backend, name):
    with backend.read(name) as file:
        return file.read()


def operations(backend):
    return [
        backend.names,
        backend.check_writable,
        lambda: backend.exists("a"),
        lambda: backend.read("a"),
        lambda: backend.publish("a", b"1"),
        lambda: backend.overwrite("a", b"1"),
        lambda: backend.delete("a"),
        lambda: write(backend, "a", b"1"),
        lambda: write(backend, "a", bytes(PART + 1)),
    ]


def assert_all_fail(operations, why):
    for operation in operations:
        with pytest.raises(OSError) as caught:
            operation()
        assert not isinstance(caught.value, FileNotFoundError | FileExistsError)
        assert why in caught.value.strerror and "dummy" not in str(caught.value)


@pytest.mark.parametrize("prefix", ["", "my runs/é 100%25+#?[x]/"])
@forked
def test_files_are_where_their_names_say(bucket, prefix):
    backend = ObjectStoreBackend(f"{bucket.url}/{prefix}")
    assert (backend.root, backend.location) == (None, f"{bucket.url}/{prefix}".rstrip("/"))
    assert backend.names() == [] and not backend.exists("é %41")
    write(backend, "a/b/é %41", b"one")
    write(backend, "empty", b"")
    backend.publish("ab/c", b"two")
    backend.overwrite("é %41", b"old")
    backend.overwrite("é %41", b"new")
    assert bucket.keys() == [prefix + name for name in ("a/b/é %41", "ab/c", "empty", "é %41")]
    bucket.put(f"{prefix}ab/", b"")
    assert (backend.names(), backend.names("ab")) == (["a", "ab", "empty", "é %41"], ["c"])
    assert [read(backend, name) for name in ("a/b/é %41", "empty", "é %41")] == [b"one", b"", b"new"]
    assert backend.exists("empty") and backend.exists("é %41")
    with pytest.raises(FileNotFoundError):
        backend.read("missing")
    for name in ("a", "é %41", "missing"):
        backend.delete(name)
    assert bucket.keys() == [prefix + name for name in ("ab/", "ab/c", "empty")]


def test_bad_settings_name_the_fix(monkeypatch):
    for url, fix in [
        ("ftp://b/run", "s3://, gs://"),
        ("s3:///run", "s3://bucket/folder"),
        ("s3://key:hidden@b/run", "s3://bucket/folder"),
        ("gs://b/a//c", "Take the '//'"),
    ]:
        with pytest.raises(CheckpointError, match=fix) as caught:
            backend_for(url)
        assert "hidden" not in str(caught.value)
    monkeypatch.setenv("COMPOSER_FT_RETRY_SECONDS", "soon")
    with pytest.raises(CheckpointError, match="number of seconds"):
        ObjectStoreBackend("s3://b")
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(CheckpointError, match=r"composer-ft\[gcs\]"):
        ObjectStoreBackend("gs://b")


def test_a_listing_imports_nothing_slow(bucket):
    script = f"""import sys; from composer_ft.storage.registry import backend_for
assert backend_for("{bucket.url}").names() == [] and not {{"torch", "boto3", "botocore", "numpy"}} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


@forked
def test_a_profile_gives_the_keys_and_the_endpoint(bucket, tmp_path):
    del os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    assert_all_fail([ObjectStoreBackend(bucket.url).names], "no credentials")
    os.environ.update(AWS_CONFIG_FILE=str(tmp_path / "config"), AWS_PROFILE="mine")
    assert_all_fail([ObjectStoreBackend(bucket.url).names], "mine")
    endpoint = os.environ.pop("AWS_ENDPOINT_URL")
    keys = "aws_access_key_id = dummy\naws_secret_access_key = dummy"
    (tmp_path / "config").write_text(f"[profile mine]\n{keys}\nendpoint_url = {endpoint}\n")
    assert client.Address(bucket.url).store({}, {}).config["endpoint"] == endpoint
    ObjectStoreBackend(bucket.url).publish("a", b"1")
    assert bucket.keys() == ["a"]


@forked
def test_a_refusal_is_not_retried_and_is_not_a_missing_file(bucket, backend):
    assert_all_fail(operations(ObjectStoreBackend("s3://no-such-bucket/run")), "bucket does not exist")
    bucket.proxy.reset()
    bucket.proxy.inject(403, times=None)
    assert_all_fail(operations(backend), "credentials")
    assert len(bucket.proxy.requests()) == len(operations(backend)) + 1  # The one look for unfinished uploads.
    bucket.proxy.reset()
    bucket.proxy.inject(404, times=None)
    assert_all_fail(operations(backend), "404")
    bucket.proxy.reset()
    bucket.proxy.inject(404, path="run/a$", times=None)
    assert not backend.exists("a")
    bucket.put("run/a", b"1")
    assert_all_fail([lambda: backend.read("a")], "404")


@forked
def test_an_outage_ends_in_an_error(bucket, backend):
    os.environ["COMPOSER_FT_RETRY_SECONDS"] = "0.05"
    backend = ObjectStoreBackend(backend.location)
    bucket.put("run/a", b"content")
    bucket.proxy.inject(500, times=None)
    assert_all_fail([*operations(backend), backend.unfinished], "500")
    bucket.proxy.reset()
    bucket.proxy.inject("cut_response", times=None)
    assert_all_fail([backend.names, lambda: backend.read("a")], "cut")


@forked
def test_what_training_waits_for_gives_up_after_one_retry(bucket, backend):
    client.QUICK_SECONDS = 0.1
    bucket.proxy.inject("delay", seconds=5, times=None)
    assert_all_fail([lambda: backend.exists("a"), lambda: backend.overwrite("a", b"1")], "in time")
    assert 0 < len(bucket.proxy.requests()) <= 4


@forked
def test_small_requests_outlast_each_fault(bucket, backend):
    for fault in FAULTS:
        for operation, expected in [
            (lambda: backend.publish("m/1", b"manifest"), None),
            (lambda: write(backend, "p/1", b"payload"), None),
            (backend.names, ["m", "p"]),
            (lambda: read(backend, "p/1"), b"payload"),
            (lambda: backend.delete("m/1"), None),
            (lambda: backend.delete("p"), None),
        ]:
            bucket.proxy.inject(fault)
            assert operation() == expected
        assert bucket.keys() == []
    assert sum(request.fault is not None for request in bucket.proxy.requests()) == 6 * len(FAULTS)


@forked
def test_publish_tells_its_own_write_from_a_rival(bucket, backend):
    bucket.proxy.inject(409, "PUT", times=2)
    backend.publish("a", b"ours")
    with pytest.raises(FileExistsError):
        backend.publish("a", b"ours")
    bucket.proxy.inject("drop_answer", "PUT")
    with pytest.raises(FileExistsError):
        backend.publish("a", b"theirs")
    assert bucket.get("run/a") == b"ours"


@forked
def test_an_upload_outlasts_faults_in_each_request(bucket, backend):
    content = noise(2 * PART + 7)
    for fault in FAULTS:
        bucket.proxy.inject(fault, "PUT", "partNumber=1")
    bucket.proxy.inject("cut_response", "POST", r"\?uploads")
    bucket.proxy.inject(500, "POST", "uploadId")
    bucket.proxy.inject("cut_response", "POST", "uploadId")
    write(backend, "a", content)
    assert bucket.get("run/a") == content
    assert [len(bucket.proxy.requests("PUT", f"partNumber={n}")) for n in (1, 2, 3)] == [len(FAULTS) + 1, 1, 1]


@forked
def test_a_failed_upload_leaves_nothing(bucket, backend):
    upload._IN_FLIGHT = PART  # noqa: SLF001
    for size in (1, PART + 1):
        with pytest.raises(KeyboardInterrupt), backend.create("a") as sink:
            sink.write(bytes(size))
            assert len(bucket.uploads()) == (size > PART)
            raise KeyboardInterrupt
    for size in (PART + 1, 3 * PART + 1):
        bucket.proxy.inject(403, "PUT", "partNumber=2")
        assert_all_fail([functools.partial(write, backend, "a", bytes(size))], "denied")
    assert bucket.keys() == bucket.uploads() == []


@forked
def test_an_upload_holds_only_a_few_parts(bucket, backend):
    upload._IN_FLIGHT = PART  # noqa: SLF001
    chunk = bytes(MIB)
    tracemalloc.start()
    with backend.create("a") as sink:
        for _ in range(30):
            sink.write(chunk)
    assert PART < tracemalloc.get_traced_memory()[1] < 4 * PART
    assert bucket.proxy.uploaded() == 30 * MIB


def test_parts_have_room_for_twice_the_size():
    for size in (0, 10**9, 83 * 10**9, 10**12, 5 * 2**40):
        assert 5 * MIB <= upload.part_size(size) <= max(16 * MIB, size / 4000)
        assert upload.part_size(size) * 10_000 > 2 * size


def test_what_a_killed_upload_left_is_found_and_deleted(bucket, backend):
    def killed():
        sys.addaudithook(lambda event, _: event == "composer_ft.upload" and os.kill(os.getpid(), signal.SIGKILL))
        write(backend, "1/a", bytes(PART + 1))

    def cleans_up():
        assert (backend.names(), backend.unfinished()) == ([], ["1", "12"])
        backend.delete("1")
        bucket.proxy.inject(403, "GET", "uploads")
        assert backend.unfinished() == []

    assert exit_codes(1, killed) == [-signal.SIGKILL]
    assert bucket.proxy.uploaded() == PART
    for key in ("run/12/a", "run2/3/a"):
        bucket.client.create_multipart_upload(Bucket=bucket.name, Key=key)
    on_ranks(1, cleans_up)
    assert bucket.uploads() == ["run/12/a", "run2/3/a"]


@forked
def test_changes_are_announced_and_take_few_requests(bucket, backend):
    events = []
    sys.addaudithook(lambda event, args: event.startswith("composer_ft.") and events.append(f"{event[12:]} {args[0]}"))
    write(backend, "p/a", b"1")
    backend.publish("m", b"1")
    backend.delete("m")
    assert events == ["change p/a", "upload p/a", "change m", "change m"]
    assert len(bucket.proxy.requests()) == 3
    for name in "bcde":
        bucket.put(f"run/p/{name}", b"1")
    backend.delete("p")
    assert len(bucket.proxy.requests()) == 6 and bucket.keys() == []


@forked
def test_reading_fetches_each_byte_once_and_seeks_fetch_little(bucket, backend):
    content = noise(20 * BLOCK + 5)
    bucket.put("run/a", content)
    with backend.read("a") as file:
        assert b"".join(iter(lambda: file.read(10_000), b"")) == content
    assert bucket.proxy.downloaded() == len(content)
    bucket.proxy.reset()
    with backend.read("a") as file:
        assert file.seek(-3, io.SEEK_END) == len(content) - 3 and file.read(9) == content[-3:]
        file.seek(7 * BLOCK + 1)
        assert file.readinto(buffer := bytearray(99)) == 99 and buffer == content[7 * BLOCK + 1 :][:99]
        assert bucket.proxy.downloaded() == 2 * BLOCK + 5
        bucket.put("run/a", content[::-1])
        file.seek(12 * BLOCK)
        assert_all_fail([file.read], "412")
    bucket.proxy.inject("cut_response", rate=0.2, times=None)
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(read, [backend] * 2, "aa")) == [content[::-1]] * 2


@forked
def test_the_check_at_the_start(bucket, backend):
    backend.check_writable()
    bucket.proxy.inject("ignore_condition", "PUT", times=2)
    with pytest.raises(CheckpointError, match="ignores create-only"):
        backend.check_writable()
    assert bucket.keys() == []
    bucket.proxy.inject(403, "POST|DELETE")
    assert_all_fail([backend.check_writable], "denied")


@forked
def test_a_fork_after_use_fails_and_does_not_hang(bucket, backend):
    backend.publish("a", b"1")
    if (child := os.fork()) == 0:
        try:
            assert_all_fail(operations(backend) + operations(ObjectStoreBackend(bucket.url)), "spawn")
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert backend.names() == ["a"]


def test_a_bulk_delete_on_azure_gives_its_status_as_a_code():
    gone, busy = (translate(Exception(f"Bulk delete request failed (code: {n})"), "az://b") for n in (404, 503))
    assert (gone.status, gone.code) == (404, "") and isinstance(busy, Transient)
