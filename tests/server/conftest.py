import pytest
from chat_models import save_chat, save_scripted
from harness import serve
from openai import OpenAI

pytest.register_assert_rewrite("api")

# More threads only slow a tiny model.
FLAGS = ["--served-model-name", "tiny", "--threads", "1"]


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    save_chat(folder)
    return folder


@pytest.fixture(scope="session")
def start(folder):
    """Starts a server of the test's own."""
    return lambda *flags, model=folder: serve(model, *FLAGS, *flags)


@pytest.fixture(scope="session")
def server(start):
    with start() as server:
        yield server


@pytest.fixture
def client(server):
    with OpenAI(base_url=server.url + "/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture
def narrow(start):
    """A fresh server that runs one sample at a time."""
    with start("--max-num-seqs", "1") as server:
        yield server


@pytest.fixture(scope="session")
def speaker(start, tmp_path_factory):
    """A server that says "Un café, 5 €. Merci", with both wide characters split over tokens."""
    folder = tmp_path_factory.mktemp("speaker")
    pieces = [b"Un", b" caf\xc3", b"\xa9, 5", b" \xe2", b"\x82", b"\xac. Me", b"rci"]
    script = save_scripted(folder, pieces)
    with start(model=folder) as server:
        server.script = script
        yield server
