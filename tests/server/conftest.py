import contextlib
import functools

import pytest
from chat_models import save_chat, save_scripted
from harness import serve
from kinds import RECORD, ROUTED, Kind
from openai import OpenAI

pytest.register_assert_rewrite("api", "split", "versions", "wiretap")

# More threads only slow a tiny model.
FLAGS = ["--served-model-name", "tiny", "--threads", "1"]
# Longer than any test waits, so that no expiry or timeout can stand in for a release.
KV_TERMS = {"--kv-lease-seconds": "3600", "--kv-timeout-seconds": "3600"}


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
def kinds(start, start_kv, folder, tmp_path_factory):
    """Gives the `Kind` of a name."""

    @functools.cache
    def kinds(name):
        if name == "dense":
            return Kind(folder, [], start, start_kv, stack)
        model = tmp_path_factory.mktemp(name)
        save_chat(model, **ROUTED[name])
        return Kind(model, [RECORD], start, start_kv, stack)

    with contextlib.ExitStack() as stack:
        yield kinds


@pytest.fixture
def kind(request, kinds):
    return kinds(getattr(request, "param", "dense"))


@pytest.fixture(scope="session")
def server(kinds):
    return kinds("dense").server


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


@pytest.fixture(scope="session")
def start_kv(start, folder):
    """Starts a server that takes part in transfers, and by default cannot hide a failed one."""

    def start_kv(*flags, model=folder, policy="fail"):
        terms = [word for term in KV_TERMS.items() if term[0] not in flags for word in term]
        terms += ["--kv-load-failure-policy", policy] if policy else []
        return start("--kv-port", "0", "--enable-rl-control", *terms, *flags, model=model)

    return start_kv


@pytest.fixture(scope="session")
def prefiller(kinds):
    return kinds("dense").prefiller


@pytest.fixture(scope="session")
def decoder(kinds):
    return kinds("dense").decoder


@pytest.fixture
def trained(kind):
    """A later checkpoint of the model."""
    return kind.trained


@pytest.fixture
def fresh_servers(kind):
    """By version, servers that loaded those weights and are never updated."""
    return {"default": kind.server, "new": kind.trained_server}


@pytest.fixture
def trainee(kind):
    with kind.start("--enable-rl-control") as server:
        yield server
