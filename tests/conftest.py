import logging
import os
import signal
import sys
import tempfile

import pytest
import torch
from hypothesis import HealthCheck, settings

from composer_ft.checkpoint.async_writer import AsyncWriter
from composer_ft.preemption.signals import STOP_SIGNALS
from composer_ft.storage.object_store import client
from tests.mount import mount  # noqa: F401
from tests.s3 import bucket, s3_server  # noqa: F401

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")

torch.set_num_threads(1)
# Or a busy machine would decide which checkpoints a test finds. The tests of slow storage turn it on.
AsyncWriter.thins_saves = False
# The data libraries must not ask the network for anything. Only the pretrained models are downloaded.
os.environ.update(HF_DATASETS_OFFLINE="1", LITDATA_DISABLE_VERSION_CHECK="1", TOKENIZERS_PARALLELISM="false")
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
# Without keys, a storage client would ask the cloud's metadata address.
os.environ.update(AWS_ACCESS_KEY_ID="none", AWS_SECRET_ACCESS_KEY="none", AWS_EC2_METADATA_DISABLED="true")
os.environ["AWS_ENDPOINT_URL"] = "http://127.0.0.1:9"
_CACHE = tempfile.TemporaryDirectory(prefix="composer_ft-tests-")
os.environ["HF_DATASETS_CACHE"] = _CACHE.name


def pytest_configure(config):
    """Composer takes a GPU if it sees one, and a process that has used CUDA cannot fork another that does."""
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_finish():
    if "composer" in sys.modules:
        from tests import causal_models

        causal_models.check_by_name()


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not os.environ.get("FULL_SWEEP"):
        pytest.skip("takes long; set FULL_SWEEP=1")
    # Unlike is_available(), this asks NVML and leaves CUDA alone.
    count = max((mark.kwargs.get("count", 1) for mark in item.iter_markers("gpu")), default=0)
    if count and torch.cuda.device_count() < count:
        pytest.skip(f"needs -m gpu, and GPUs: {count}")


@pytest.fixture(autouse=True)
def signal_handlers():
    """A trainer that a test leaves open must not decide what Ctrl-C does to the test run."""
    before = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.fixture(autouse=True)
def forks_can_use_buckets():
    """Or a later test would fail, and only if it happens to run in the same worker."""
    before = vars(client)["_first_user"]
    yield
    assert vars(client)["_first_user"] == before, "Use a bucket only in a fork, as within on_ranks."


@pytest.fixture
def full_sweep():
    return bool(os.environ.get("FULL_SWEEP"))


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def notices(caplog):
    """A function that gives the lines that the package has logged so far."""
    caplog.set_level(logging.INFO, logger="composer_ft")
    return lambda: [record.getMessage() for record in caplog.records if record.name == "composer_ft"]
