import pytest


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from tests.curriculum.chat_models import save_model

    return save_model(tmp_path_factory.mktemp("llama"))
