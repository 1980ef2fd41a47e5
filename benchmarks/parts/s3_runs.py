"""A tiny run with three checkpoints on S3, from the constructor to the end of ``close()``.

The store is moto's server on loopback, with dummy keys. Composer runs once, as it takes over a minute.
"""

import contextlib
import importlib.util
import os
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator

from parts.figures import show, verdict
from parts.forks import in_fork
from parts.workload import COMPOSER, OURS, AdamW, Workload, fit, saving


@contextlib.contextmanager
def server() -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        host, port = free.getsockname()
    command = [sys.executable, "-m", "moto.server", "-H", host, "-p", str(port)]
    endpoint = f"http://{host}:{port}"
    with subprocess.Popen(
        command, env=environment(endpoint), stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT
    ) as moto:
        try:
            deadline = time.monotonic() + 60
            while not is_listening(host, port):
                if moto.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError("moto's server did not start.")
                time.sleep(0.1)
            yield endpoint
        finally:
            moto.kill()


def is_listening(host: str, port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def environment(endpoint: str) -> dict[str, str]:
    """This process's environment without its credentials and proxies, so that no client looks beyond ``endpoint``."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("AWS_", "S3_")) and not name.lower().endswith("_proxy")
    }
    return kept | {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": endpoint,
        "S3_ENDPOINT_URL": endpoint,
        "AWS_ALLOW_HTTP": "true",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


def run(way: str, workload: Workload, endpoint: str) -> float:
    import boto3

    variables = environment(endpoint)
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(tempfile.mkdtemp())  # Composer keeps a copy of each checkpoint under the working directory.
    client, bucket = boto3.client("s3", endpoint_url=endpoint), uuid.uuid4().hex
    client.create_bucket(Bucket=bucket)
    network = workload.network()
    optimizer, start = AdamW(network), workload.now()
    arguments = saving(f"s3://{bucket}/run", "2ba") | {"save_num_checkpoints_to_keep": -1}
    fit(way, workload, network, optimizer, max_duration="6ba", **arguments)
    seconds = workload.now() - start
    stored = sum(each["Size"] for each in client.list_objects_v2(Bucket=bucket).get("Contents", ()))
    assert stored > 2.9e6 * workload.megabytes, f"{way} stored only {stored} bytes."
    return seconds


def report(device: str, rounds: int) -> None:
    print("A tiny run with three checkpoints, S3 on loopback")
    if importlib.util.find_spec("moto") is None:
        print("  Skipped: moto is not installed.")
        return
    workload = Workload(1, device, layers=2)
    with server() as endpoint:
        ours = show(OURS, [in_fork(run, OURS, workload, endpoint) for _ in range(2 * rounds + 1)], "s", 1)
        stock = show(COMPOSER, [in_fork(run, COMPOSER, workload, endpoint)], "s", 1)
    verdict(f"against {COMPOSER}", f"{stock / ours:.1f}x faster", "at least 10x", stock >= 10 * ours)
