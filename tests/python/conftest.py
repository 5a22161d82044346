import pytest
from chat_models import HERMES, save_chat

import rollick


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A tiny model with a tokenizer and a long context."""
    folder = tmp_path_factory.mktemp("chat")
    save_chat(folder, HERMES)
    return folder


@pytest.fixture
def engine(folder):
    with rollick.Engine(folder, threads=1) as engine:
        yield engine
