import logging
import os
import signal
import tempfile

import pytest
import torch
from hypothesis import HealthCheck, settings

from composer_ft.preemption.signals import STOP_SIGNALS
from tests.mount import mount  # noqa: F401
from tests.s3 import bucket, s3_server  # noqa: F401

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")

torch.set_num_threads(1)
# The data libraries must not ask the network for anything. Only the pretrained models are downloaded.
os.environ.update(HF_DATASETS_OFFLINE="1", LITDATA_DISABLE_VERSION_CHECK="1", TOKENIZERS_PARALLELISM="false")
# Without keys, a storage client would ask the cloud's metadata address.
os.environ.update(AWS_ACCESS_KEY_ID="none", AWS_SECRET_ACCESS_KEY="none", AWS_EC2_METADATA_DISABLED="true")
os.environ["AWS_ENDPOINT_URL"] = "http://127.0.0.1:9"
_CACHE = tempfile.TemporaryDirectory(prefix="composer_ft-tests-")
os.environ["HF_DATASETS_CACHE"] = _CACHE.name


def pytest_configure(config):
    """Composer takes a GPU if it sees one, and a process that has used CUDA cannot fork another that does."""
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_runtest_setup(item):
    # Unlike is_available(), this asks NVML and leaves CUDA alone.
    if item.get_closest_marker("gpu") and not torch.cuda.device_count():
        pytest.skip("needs a GPU and -m gpu")


@pytest.fixture(autouse=True)
def signal_handlers():
    """A trainer that a test leaves open must not decide what Ctrl-C does to the test run."""
    before = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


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
