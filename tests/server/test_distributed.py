"""Weights that another process sends over gloo to a server that Python started."""

import contextlib
import json
import select
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from api import assert_refused
from checkpoints import WEIGHTS, save_changed, train
from harness import PATIENCE, ROOT, serve
from kinds import every_kind
from safetensors.torch import load_file
from sglang_api import GROUP_ROUTES, SLIME, draw
from tiny_models import save_tiny

INIT, BUCKET, DESTROY = GROUP_ROUTES
GROUP, NORM = "slime-pp_0", "model.norm.weight"


@pytest.fixture(scope="module", autouse=True)
def gloo_on_loopback():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        patch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=":")
        yield


def start_in_python(model, *flags):
    return serve(model, *SLIME, "--threads", "1", *flags, program=[sys.executable, "-m", "rollick"])


def outcome(connection):
    reply = connection.getresponse()
    return reply.status, json.load(reply)


def invitation(port, **fields):
    body = {"master_address": "127.0.0.1", "master_port": port, "backend": "gloo"}
    return body | {"rank_offset": 1, "world_size": 2, "group_name": GROUP} | fields


def names_of(folder):
    return list(load_file(folder / WEIGHTS))


def announcement(folder, names, group=GROUP, version="new"):
    weights = load_file(folder / WEIGHTS)
    dtypes = [str(weights[name].dtype).removeprefix("torch.") for name in names]
    body = {"names": names, "dtypes": dtypes, "shapes": [weights[name].shape for name in names]}
    return body | {"group_name": group, "flush_cache": False, "weight_version": version}


class Sender:
    def __init__(self, process):
        self.process = process

    def do(self, *command):
        print(json.dumps(command), file=self.process.stdin, flush=True)
        assert select.select([self.process.stdout], [], [], PATIENCE)[0], "the sender hangs"
        if not (answer := self.process.stdout.readline()):
            raise EOFError("the sender has failed")
        return json.loads(answer)

    def connect(self, *servers, group=GROUP, **fields):
        size = len(servers) + 1
        body = invitation(self.do("listen", group), group_name=group, world_size=size, **fields)
        with contextlib.ExitStack() as stack:
            calls = [
                stack.enter_context(server.send(INIT, body | {"rank_offset": rank}))
                for rank, server in enumerate(servers, 1)
            ]
            self.do("join", group, size)
            assert [outcome(call)[0] for call in calls] == len(servers) * [200]

    def bucket(self, servers, folder, names, group=GROUP, version="new"):
        """Each server's status and reply."""
        body = announcement(folder, names, group, version)
        with contextlib.ExitStack() as stack:
            calls = [stack.enter_context(server.send(BUCKET, body)) for server in servers]
            self.do("send", group, str(folder / WEIGHTS), names)
            return [outcome(call) for call in calls]

    def buckets(self, servers, folder, names, **options):
        for start in range(0, len(names), 10):
            for status, reply in self.bucket(servers, folder, names[start : start + 10], **options):
                assert status == 200, reply

    def update(self, server, folder, version="new"):
        server.ok("/pause_generation", {})
        server.ok("/flush_cache")
        self.buckets([server], folder, names_of(folder), version=version)
        server.ok("/continue_generation", {})


@contextlib.contextmanager
def start_sender():
    command = [sys.executable, Path(__file__).with_name("weight_sender.py")]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
        try:
            yield Sender(process)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def sender():
    with start_sender() as sender:
        yield sender


@pytest.fixture(scope="module")
def dense(folder):
    with start_in_python(folder) as server:
        yield server


@pytest.fixture
def receiver(dense, folder):
    """Shared, since importing torch takes seconds, and put back on the first weights."""
    dense.ok("/update_weights_from_disk", {"model_path": str(folder), "weight_version": "default"})
    dense.ok("/continue_generation", {})
    return dense


def state(server):
    return server.ok("/v1/models")["data"][0]["fingerprint"], draw(server)


@every_kind
def test_an_update_has_the_bits_of_a_fresh_load(kind, sender, trained):
    with start_in_python(kind.folder, *kind.flags) as server:
        sender.connect(server)
        assert state(server) == state(kind.server)
        sender.update(server, trained)
        assert state(server) == state(kind.trained_server) != state(kind.server)
        sender.update(server, kind.folder, "default")
        assert state(server) == state(kind.server)
        server.ok(DESTROY, {"group_name": GROUP})
        assert_refused(server.call(DESTROY, {"group_name": GROUP}), 400, "group_name")
        assert_refused(server.call(BUCKET, announcement(trained, [NORM])), 400, "group_name")


def test_two_pipeline_stages_update_two_servers_with_a_tied_model_in_bf16(start, sender, tmp_path):
    def train_in_bf16(weights):
        train(weights)
        weights.update({name: weight.bfloat16() for name, weight in weights.items()})

    def as_sent(weights):
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
        weights["model.rotary_emb.inv_freq"] = torch.arange(3)

    base = save_tiny(tmp_path / "base", dtype=torch.bfloat16, tie_word_embeddings=True)
    trained = save_changed(base, tmp_path / "trained", train_in_bf16)
    sent = save_changed(trained, tmp_path / "sent", as_sent)
    stages = {f"slime-pp_{stage}": names_of(sent)[stage::2] for stage in range(2)}
    with (
        start_in_python(base) as first,
        start_in_python(base) as second,
        start("--weight-version", "new", model=trained) as fresh,
    ):
        servers = [first, second]
        for group in stages:
            sender.connect(*servers, group=group, master_address="localhost")
        for server in servers:
            server.ok("/pause_generation", {})
        for group, names in stages.items():
            sender.buckets(servers, sent, names, group=group)
        for server in servers:
            assert server.ok("/get_weight_version") == {"weight_version": "default"}
            server.ok("/continue_generation", {})
            assert state(server) == state(fresh)


@pytest.mark.parametrize("end", ["dies inside a bucket", "hangs inside one", "dies between two"])
def test_a_sender_that_stops_halfway_changes_nothing(fresh_servers, receiver, sender, trained, end):
    names = names_of(trained)
    with start_sender() as doomed:
        doomed.connect(receiver)
        receiver.ok("/pause_generation", {})
        doomed.buckets([receiver], trained, names[:10])
        if end == "dies between two":
            doomed.process.kill()
            assert_refused(receiver.call("/continue_generation", {}), 400, None, "is missing")
            assert receiver.ok("/is_paused") == {"is_paused": True}
        else:
            with receiver.send(BUCKET, announcement(trained, names[10:])) as call:
                doomed.do("send", GROUP, str(trained / WEIGHTS), names[10:-1])
                if end == "hangs inside one":
                    doomed.process.send_signal(signal.SIGSTOP)
                    sender.connect(receiver)
                doomed.process.kill()
                assert_refused(outcome(call), 400, None, GROUP)
    receiver.ok("/continue_generation", {})
    assert state(receiver) == state(fresh_servers["default"])
    if end != "hangs inside one":
        sender.connect(receiver)
    sender.update(receiver, trained)
    assert state(receiver) == state(fresh_servers["new"])


@pytest.mark.parametrize("between", ["init", "label", "resume"])
def test_the_halves_of_two_updates_do_not_make_one(server, receiver, sender, trained, between):
    names = names_of(trained)
    sender.connect(receiver)
    receiver.ok("/pause_generation", {})
    sender.buckets([receiver], trained, names[:10], version="old" if between == "label" else "new")
    if between == "init":
        sender.connect(receiver)
    elif between == "resume":
        receiver.ok("/resume", {})
        receiver.ok("/pause_generation", {})
    sender.buckets([receiver], trained, names[10:])
    assert_refused(receiver.call("/continue_generation", {}), 400, None, "is missing")
    receiver.ok("/continue_generation", {})
    assert state(receiver) == state(server)


def test_a_bad_tensor_is_named_and_the_group_goes_on(
    fresh_servers, receiver, sender, trained, tmp_path
):
    def spoil(weights):
        weights["model.nrm"], weights["lm_head.weight"] = torch.ones(3), torch.ones(2, 2)
        weights[NORM] = weights[NORM].double()

    bad = save_changed(trained, tmp_path / "bad", spoil)
    infinite = save_changed(trained, tmp_path / "inf", lambda w: w[NORM].fill_(float("inf")))
    sender.connect(receiver)
    receiver.ok("/pause_generation", {})
    for name, param in ("model.nrm", "names"), ("lm_head.weight", "names"), (NORM, "dtypes"):
        assert_refused(*sender.bucket([receiver], bad, [name]), 400, param, name)
    assert_refused(*sender.bucket([receiver], trained, 2 * [NORM]), 400, "names", "twice")
    assert_refused(*sender.bucket([receiver], trained, [NORM], version=""), 400, "weight_version")
    sender.buckets([receiver], infinite, names_of(infinite))
    assert_refused(receiver.call("/continue_generation", {}), 400, None, f"{NORM} holds a NaN")
    receiver.ok("/continue_generation", {})
    assert state(receiver) == state(fresh_servers["default"])
    sender.update(receiver, trained)
    assert state(receiver) == state(fresh_servers["new"])


def test_without_a_pause_a_bucket_must_be_the_whole_model(fresh_servers, receiver, sender, trained):
    sender.connect(receiver)
    assert_refused(*sender.bucket([receiver], trained, [NORM]), 400, None, "/pause_generation")
    assert state(receiver) == state(fresh_servers["default"])
    assert sender.bucket([receiver], trained, names_of(trained))[0][0] == 200
    assert state(receiver) == state(fresh_servers["new"])


def test_a_call_that_cannot_be_followed_is_refused_by_name(receiver, trained):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        for field in {"rank_offset": 2}, {"world_size": 1}, {"backend": "mpi"}, {"group_name": ""}:
            assert_refused(receiver.call(INIT, invitation(port, **field)), 400, *field)
    for change, param in [
        ({"dtypes": []}, "names"),
        ({"shapes": [[2**40, 2**40]]}, "shapes"),
        ({"load_format": "flattened_bucket"}, "load_format"),
    ]:
        assert_refused(receiver.call(BUCKET, announcement(trained, [NORM]) | change), 400, param)


def test_a_bucket_that_cannot_be_received_does_not_leave_its_sender_waiting(receiver, trained):
    with start_sender() as sender:
        sender.connect(receiver)
        body = announcement(trained, [NORM]) | {"dtypes": ["float7"]}
        assert_refused(receiver.call(BUCKET, body), 400, "dtypes", "float7")
        with pytest.raises(EOFError, match="failed"):
            sender.do("send", GROUP, str(trained / WEIGHTS), [NORM])


def test_a_host_outside_the_flag_is_not_dialled(folder):
    with start_in_python(folder, "--weight-senders", "127.0.0.3") as server:
        for name, address in ("127.0.0.2", "127.0.0.2"), ("localhost", "127.0.0.1"):
            with socket.create_server((address, 0)) as listener:
                body = invitation(listener.getsockname()[1], master_address=name)
                assert_refused(server.call(INIT, body), 400, "master_address", "--weight-senders")
                listener.setblocking(False)
                with pytest.raises(BlockingIOError):
                    listener.accept()


def test_a_silent_sender_is_given_up_on(server, folder):
    with (
        start_in_python(folder, "--weight-timeout-seconds", "1") as receiver,
        socket.create_server(("127.0.0.1", 0)) as silent,
    ):
        refusal = receiver.call(INIT, invitation(silent.getsockname()[1]))
        assert_refused(refusal, 400, None, "--weight-timeout-seconds")
        assert state(receiver) == state(server)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_a_server_that_waits_inside_torch(folder, sender, trained, number):
    flags = ["--shutdown-timeout", "9999", "--weight-timeout-seconds", "9999"]
    with start_in_python(folder, *flags) as server:
        sender.connect(server)
        names = names_of(trained)
        with server.send(BUCKET, announcement(trained, names)) as call:
            sender.do("send", GROUP, str(trained / WEIGHTS), names[:1])
            server.process.send_signal(number)
            assert_refused(outcome(call), 400, None, "shutting down")
        assert server.process.wait(PATIENCE) == 0


def test_torch_is_not_imported_until_it_is_needed():
    check = (
        "import sys, rollick.__main__ as main; main.Receiver(); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", check], check=True, timeout=PATIENCE)
