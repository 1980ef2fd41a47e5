import fcntl
import os
import tempfile
from pathlib import Path

import pytest

from tests.data import sources


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """A folder with shards for mosaicml-streaming and chunks for LitData."""
    folder = tmp_path_factory.mktemp("files")
    sources.write_shards(folder / "shards")
    sources.write_chunks(folder / "chunks")
    sources.write_chunks(folder / "few", range(8))
    sources.write_chunks(folder / "more", range(100, 116))
    return folder


@pytest.fixture(autouse=True)
def one_streaming_test_at_a_time(request):
    """mosaicml-streaming takes the first free number for its shared memory, and two processes can take the same."""
    with Path(tempfile.gettempdir(), f"composer_ft-tests-{os.getuid()}.lock").open("w") as lock:
        if "streaming" in request.node.name.lower() or request.path.name == "test_libraries.py":
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        fcntl.flock(lock, fcntl.LOCK_UN)
