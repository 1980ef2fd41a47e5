import contextlib

import pytest

from tests.data import sources
from tests.ranks import streaming_lock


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
    uses_streaming = "streaming" in request.node.name.lower() or request.path.name == "test_libraries.py"
    with streaming_lock() if uses_streaming else contextlib.nullcontext():
        yield
