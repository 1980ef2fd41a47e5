import pytest

from tests.data import sources


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """A folder with shards for mosaicml-streaming and chunks for LitData."""
    folder = tmp_path_factory.mktemp("files")
    sources.write_shards(folder / "shards")
    sources.write_chunks(folder / "chunks")
    return folder
