"""Downloads, from a mock of the Hub and from the real one."""

import contextlib
import json
import os
import re
import shutil
import socket
import socketserver
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path

import pytest
from chat_models import save_chat
from commands import assert_refused, assert_succeeded, generate, read_lines, run, write_lines
from harness import BINARY, PATIENCE, REAL_MODEL, serve, wait_for
from huggingface_hub import hf_hub_download, scan_cache_dir, snapshot_download
from huggingface_hub.utils import WeakFileLock
from mock_hub import NAME, MockHub, etag

import rollick

WEIGHTS = "model.safetensors"
SAMPLE = ["generate", NAME, "--prompt", "hi", "--seed", "1", "--max-tokens", "4", "--threads", "1"]
FELL_BACK = "Using the cached copy"


def files_of(folder):
    return {path.name: path.read_bytes() for path in sorted(folder.iterdir())}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_chat(folder := tmp_path_factory.mktemp("model"), num_hidden_layers=1)
    return folder


@pytest.fixture(scope="module")
def files(folder):
    return files_of(folder)


@pytest.fixture(scope="module")
def other_files(tmp_path_factory):
    save_chat(folder := tmp_path_factory.mktemp("other"), num_hidden_layers=2)
    return files_of(folder)


@pytest.fixture
def hub(files, tmp_path, monkeypatch):
    """Has the model at `main`. Rollick's environment leads to it and to an empty cache."""
    for name in list(os.environ):
        if re.search("^(HF|HUGGING|TRANSFORMERS|XDG|SSL)|_PROXY$", name.upper()):
            monkeypatch.delenv(name)
    with MockHub() as hub:
        hub.first = hub.push(files | {"README.md": b"# A model", "pytorch_model.bin": b"unused"})
        hub.cache = tmp_path / "home" / "hub"
        hub.folder = hub.cache / "models--owner--name"
        hub.snapshot = hub.folder / "snapshots" / hub.first
        hub.python = {"endpoint": hub.url, "cache_dir": hub.cache, "token": False}
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(hub.cache.parent))
        yield hub


def sample(*flags, **variables):
    return run(*SAMPLE, *flags, env=os.environ | variables)


def loads(*flags, **variables):
    """The sample, which tells one model from another."""
    assert_succeeded(ran := sample(*flags, **variables))
    assert FELL_BACK not in ran.stderr
    return ran.stdout


def assert_fell_back(ran, expected, cause):
    assert_succeeded(ran)
    assert ran.stdout == expected
    assert FELL_BACK in ran.stderr
    assert cause in ran.stderr


def assert_failed(ran, words):
    """As `assert_refused`, after a download has been announced."""
    assert ran.returncode == 2, ran.stderr
    assert words in ran.stderr.splitlines()[-1]


@contextlib.contextmanager
def started():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([BINARY, *SAMPLE], **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_half_of_the_weights(hub, files):
    partial = hub.folder / "blobs" / f"{etag(WEIGHTS, files[WEIGHTS])}.incomplete"
    wait_for(lambda: partial.exists() and partial.stat().st_size == len(files[WEIGHTS]) // 2)


def lock_of_the_weights(hub, files):
    path = hub.cache / ".locks" / hub.folder.name / f"{etag(WEIGHTS, files[WEIGHTS])}.lock"
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


# One cache for Rollick and Python


def test_python_uses_what_rollick_downloaded(hub, files):
    loads()
    assert files_of(hub.snapshot) == files
    only = {"allow_patterns": ["*.json", "*.safetensors"]}
    hub.requests.clear()
    for offline in True, False:
        found = snapshot_download(NAME, local_files_only=offline, **only, **hub.python)
        assert Path(found) == hub.snapshot
    # Not even for the listing.
    assert [path for path, _ in hub.requests if "/revision/" not in path] == []
    scan = scan_cache_dir(hub.cache)
    assert not scan.warnings
    [[revision]] = [repo.revisions for repo in scan.repos]
    assert (revision.commit_hash, revision.refs) == (hub.first, {"main"})


def test_rollick_leaves_the_cache_that_python_would(hub, files, tmp_path):
    def describe(path):
        if path.is_symlink():
            return path.readlink()
        if path.parent.name == "trees":
            return json.loads(path.read_text())
        return path.stat().st_mode, path.is_file() and path.read_bytes()

    template = {"additional_chat_templates/a b#.jinja": b"unused"}
    hub.push(files | template, "refs/pr/1")
    loads("--revision", "refs/pr/1")
    snapshot_download(NAME, revision="refs/pr/1", **hub.python | {"cache_dir": tmp_path / "python"})
    ours, theirs = (
        {path.relative_to(root): describe(path) for path in root.rglob("*")}
        for root in (hub.folder, tmp_path / "python" / hub.folder.name)
    )
    assert ours == theirs


def test_rollick_uses_what_python_downloaded(hub):
    snapshot_download(NAME, **hub.python)
    hub.requests.clear()
    assert loads(HF_HUB_OFFLINE="1") == loads()
    assert [path for path, _ in hub.requests] == [f"/api/models/{NAME}/revision/main"]


def test_a_new_commit_costs_only_its_new_files(hub, files):
    loads()
    hub.push(files | {"generation_config.json": b"{}"})
    hub.requests.clear()
    loads()
    [path] = [path for path, _ in hub.requests if "/resolve/" in path]
    assert path.endswith("/generation_config.json")


# Several processes


def test_processes_wait_for_one_download(hub, files):
    hub.faults["/cdn/"] = iter(["stall"])
    with contextlib.ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("HF_HUB_DOWNLOAD_TIMEOUT", "300")
        first = stack.enter_context(started())
        wait_for_half_of_the_weights(hub, files)
        others = [stack.enter_context(started()) for _ in range(3)]
        for process in others:
            assert any(f"another download of {WEIGHTS}" in line for line in process.stderr)
        with (
            pytest.raises(TimeoutError),
            WeakFileLock(lock_of_the_weights(hub, files), timeout=0.1),
        ):
            pass
        python = stack.enter_context(ThreadPoolExecutor())
        path = python.submit(hf_hub_download, NAME, WEIGHTS, **hub.python)
        hub.released.set()
        assert Path(path.result()).read_bytes() == files[WEIGHTS]
        outputs = {process.communicate(timeout=PATIENCE)[0] for process in [first, *others]}
    assert outputs == {loads()}
    assert len(hub.headers_of("/cdn/")) == 1


def test_rollick_waits_for_pythons_lock_however_long(hub, files):
    with contextlib.ExitStack() as stack:
        with WeakFileLock(lock_of_the_weights(hub, files)):
            process = stack.enter_context(started())
            with pytest.raises(subprocess.TimeoutExpired):
                # Past the default of every timeout.
                process.wait(11)
            assert not hub.headers_of("/cdn/")
        assert process.wait(PATIENCE) == 0


def test_a_killed_download_is_taken_up_where_it_ended(hub, files):
    hub.faults["/cdn/"] = repeat("stall")
    with started():
        wait_for_half_of_the_weights(hub, files)
    assert_refused(sample(HF_HUB_OFFLINE="1"), "it is not cached")
    hub.faults.clear()
    loads()
    assert hub.headers_of("/cdn/")[-1]["Range"] == f"bytes={len(files[WEIGHTS]) // 2}-"
    assert files_of(hub.snapshot) == files
    assert not list(hub.folder.glob("blobs/*.incomplete"))


# Stalls and broken replies


@pytest.mark.parametrize(
    ("part", "faults"),
    [
        ("/api/", ["silence", "cut", 503, "html"]),
        ("/tree/", ["stall", 429]),
        ("/cdn/", ["stall", "silence", 502]),
        ("/cdn/", ["cut"] * 8),
        ("/cdn/", ["cut", "corrupt"]),
        ("/small/", ["cut", "html"]),
    ],
)
def test_a_faulty_reply_is_asked_for_again(hub, files, part, faults):
    hub.faults[part] = left = iter(faults)
    loads(HF_HUB_ETAG_TIMEOUT="1", HF_HUB_DOWNLOAD_TIMEOUT="1")
    assert list(left) == []
    assert files_of(hub.snapshot) == files


def test_a_server_without_ranges_sends_the_file_again(hub, files):
    hub.honours_ranges, hub.faults["/cdn/"] = False, iter(["cut", "cut"])
    loads()
    assert files_of(hub.snapshot) == files


@pytest.mark.parametrize(("fault", "cause"), [("silence", "timeout"), ("html", "not the Hub's")])
def test_an_outage_gives_the_cached_copy(hub, fault, cause):
    expected = loads()
    hub.faults["/"] = repeat(fault)
    assert_fell_back(sample(HF_HUB_ETAG_TIMEOUT="1"), expected, cause)


def test_a_failed_update_leaves_the_earlier_copy_in_use(hub, other_files):
    expected = loads()
    hub.push(other_files)
    hub.faults["/cdn/"] = repeat("corrupt")
    assert_fell_back(
        sample(), expected, f"{WEIGHTS}: what arrived does not have the Hub's checksum"
    )
    assert loads(HF_HUB_OFFLINE="1") == expected
    hub.faults.clear()
    assert loads() != expected


def test_a_full_disk_is_an_error_and_no_reason_to_load_older_weights(hub, other_files):
    loads()
    hub.push(other_files)
    limited = ["prlimit", "--fsize=100000", BINARY, *SAMPLE]
    ran = subprocess.run(limited, capture_output=True, text=True, timeout=PATIENCE)
    assert_failed(ran, "the cache cannot be written")


# Access


def test_a_read_only_cache_serves(hub, files, other_files):
    def sample_read_only():
        # Root writes anywhere, unless it gives that up.
        humble = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
        command = [*humble * (os.geteuid() == 0), BINARY, *SAMPLE]
        return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)

    for name in files:
        hf_hub_download(NAME, name, **hub.python)
    expected = loads(HF_HUB_OFFLINE="1")
    subprocess.run(["chmod", "-R", "a-w", hub.cache], check=True)
    assert_succeeded(ran := sample_read_only())
    assert ran.stdout == expected
    assert "WARN" not in ran.stderr
    hub.push(other_files)
    assert_fell_back(sample_read_only(), expected, "Permission denied")


@pytest.mark.parametrize("access", ["gated", "private"])
def test_a_token_is_needed_only_to_download(hub, other_files, access):
    hub.access = access
    assert_refused(sample(), "set HF_TOKEN if it is gated")
    expected = loads(HF_TOKEN="secret")
    assert [headers["Authorization"] for headers in hub.headers_of("/cdn/")] == [None]
    hub.push(other_files)
    assert_fell_back(sample(), expected, "set HF_TOKEN")


def test_a_gated_model_whose_listing_is_cached_asks_for_a_token(hub):
    snapshot_download(NAME, allow_patterns="README.md", **hub.python)
    hub.access = "gated"
    assert_failed(sample(), "set HF_TOKEN if it is gated")


# Which files


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize("lost", ["generation_config.json", "tokenizer_config.json", WEIGHTS])
def test_a_partial_snapshot_is_refused_offline_and_completed_online(hub, files, lost, listed):
    expected = loads()
    (hub.snapshot / lost).resolve().unlink()
    if not listed:
        shutil.rmtree(hub.folder / "trees")
    assert_refused(sample(HF_HUB_OFFLINE="1"), f"the cached copy lacks {lost}")
    assert loads() == expected


def test_a_file_that_the_model_never_had_is_not_missed(hub, files):
    fewer = {name: data for name, data in files.items() if name != "generation_config.json"}
    hub.push(fewer)
    expected = loads()
    assert loads(HF_HUB_OFFLINE="1") == expected
    # As transformers leaves it: no listing, and a mark for each file that it did not find.
    shutil.rmtree(hub.cache)
    for name in files:
        with contextlib.suppress(OSError):
            hf_hub_download(NAME, name, **hub.python)
    assert loads(HF_HUB_OFFLINE="1") == expected


def test_shards_are_fetched_by_the_index(hub, files, tmp_path):
    expected = loads()
    save_chat(tmp_path / "sharded", num_hidden_layers=1, max_shard_size="200KB")
    sharded = {
        name.replace("model-0", "part-0"): data.replace(b"model-0", b"part-0")
        for name, data in files_of(tmp_path / "sharded").items()
    }
    shards = [name for name in sharded if name.startswith("part-")]
    assert len(shards) > 1
    snapshot = hub.folder / "snapshots" / hub.push(sharded | {"model-old.safetensors": b"unused"})
    assert loads() == expected
    assert files_of(snapshot) == sharded
    (snapshot / shards[-1]).unlink()
    assert_refused(sample(HF_HUB_OFFLINE="1"), f"lacks {shards[-1]}")


@pytest.mark.parametrize("lateness", [-60, 0, 60])
@pytest.mark.parametrize(
    ("name", "status"),
    [
        ("pytorch_model.bin", 0),
        ("model-00001-of-00001.safetensors", 0),
        ("adapter_model.safetensors", 2),
    ],
)
def test_the_order_in_which_files_arrived_decides_nothing(hub, files, name, status, lateness):
    hub.push(files | {name: b"other weights"})
    snapshot = Path(snapshot_download(NAME, **hub.python))
    os.utime(snapshot / name, ns=((snapshot / WEIGHTS).stat().st_mtime_ns + lateness * 10**9,) * 2)
    ran = sample()
    assert ran.returncode == status, ran.stderr
    assert (name in ran.stderr) == name.endswith(".safetensors")


def test_an_adapter_beside_the_model_is_fetched_and_refused(hub, files):
    hub.push(files | {"adapter_config.json": b"{}", "adapter_model.safetensors": b"an adapter"})
    assert_failed(sample(), "adapter_model.safetensors")


def test_no_name_leads_out_of_the_cache(hub, files):
    hub.push(files | {"additional_chat_templates/../../../out.jinja": b"text"})
    loads()
    assert not hub.headers_of("out.jinja")
    for revision in "../out", "/out", "":
        assert_refused(sample("--revision", revision), "cannot be the name of a branch")


# The environment


@pytest.mark.parametrize(
    ("variables", "offline"),
    [
        ({"TRANSFORMERS_OFFLINE": "1"}, True),
        ({"HF_HUB_OFFLINE": "", "TRANSFORMERS_OFFLINE": "Yes"}, True),
        ({"HF_HUB_OFFLINE": "0", "TRANSFORMERS_OFFLINE": "1"}, False),
    ],
)
def test_offline_is_read_as_in_python(hub, variables, offline):
    ran = sample(**variables)
    assert (ran.returncode, bool(hub.requests)) == ((2, False) if offline else (0, True))
    assert ("TRANSFORMERS_OFFLINE is set" in ran.stderr) == offline


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ({}, ".cache/huggingface/hub"),
        ({"HF_HOME": "~/hf"}, "hf/hub"),
        ({"XDG_CACHE_HOME": "~/xdg"}, "xdg/huggingface/hub"),
        ({"HF_HUB_CACHE": "$HOME/new", "HUGGINGFACE_HUB_CACHE": "~/old"}, "new"),
    ],
)
def test_the_cache_is_where_python_has_it(hub, tmp_path, monkeypatch, variables, place):
    monkeypatch.delenv("HF_HOME")
    monkeypatch.chdir(tmp_path)
    loads(HOME=str(tmp_path), **variables)
    assert (tmp_path / place / hub.folder.name).is_dir()


@pytest.mark.parametrize(
    ("variables", "sent"),
    [
        ({"HF_HUB_DISABLE_IMPLICIT_TOKEN": "0"}, "Bearer saved"),
        ({"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "HF_TOKEN": "given"}, None),
        ({"HF_TOKEN": "", "HUGGING_FACE_HUB_TOKEN": "given\r\n"}, "Bearer given"),
    ],
)
def test_the_token_is_the_one_that_python_sends(hub, variables, sent):
    hub.cache.mkdir(parents=True)
    (hub.cache.parent / "token").write_text("saved\n")
    loads(**variables)
    assert {headers["Authorization"] for headers in hub.headers_of(NAME)} == {sent}


def test_a_bad_setting_is_named(hub):
    assert_refused(sample(HF_HUB_ETAG_TIMEOUT="soon"), "HF_HUB_ETAG_TIMEOUT must be whole seconds")
    assert_refused(ran := sample(HF_TOKEN="two\nlines"), "the token is malformed")
    assert "lines" not in ran.stderr


class Tunnel(socketserver.StreamRequestHandler):
    """A proxy that leads only to the mock."""

    def handle(self):
        def copy(source, sink):
            with contextlib.suppress(OSError):
                while data := source.recv(1 << 16):
                    sink.sendall(data)
                sink.shutdown(socket.SHUT_WR)

        self.server.seen.append(self.rfile.readline())
        while self.rfile.readline().strip():
            pass
        with socket.create_connection(self.server.target) as upstream:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            threading.Thread(target=copy, args=[self.request, upstream], daemon=True).start()
            copy(upstream, self.request)


def test_a_proxy_and_a_private_certificate_are_honoured(hub, files, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=mock"
    request += (
        " -addext subjectAltName=DNS:localhost,IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    )
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with MockHub(tls) as secure, socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as proxy:
        secure.push(files)
        proxy.target, proxy.seen, proxy.daemon_threads = secure.server_address, [], True
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        route = {
            "HF_ENDPOINT": secure.url,
            "https_proxy": f"http://127.0.0.1:{proxy.server_address[1]}",
        }
        expected = loads(**route, SSL_CERT_FILE=str(certificate))
        assert f"CONNECT localhost:{secure.server_port} HTTP/1.1\r\n".encode() in proxy.seen
        proxy.seen.clear()
        assert_fell_back(sample(**route, no_proxy="127.0.0.1"), expected, "certificate")
        assert not proxy.seen
        proxy.shutdown()


# Revisions


def test_a_revision_pins_the_model(hub, folder, other_files):
    expected = loads()
    hub.refs["v1.0"] = hub.first
    hub.push(other_files)
    assert loads() != expected
    assert (
        loads("--revision", "v1.0") == loads("--revision", "v1.0", HF_HUB_OFFLINE="1") == expected
    )
    hub.requests.clear()
    assert loads("--revision", hub.first) == expected
    assert not hub.requests
    del hub.refs["v1.0"]
    assert_refused(sample("--revision", "v1.0"), 'the Hub has no revision "v1.0"')
    assert_refused(run("serve", folder, "--port", 0, "--revision", "main"), "read as a folder")


def test_a_model_that_python_cached_by_commit_loads_by_commit(hub):
    snapshot_download(NAME, revision=hub.first, **hub.python)
    assert_refused(sample(HF_HUB_OFFLINE="1"), f"give a cached commit as the revision: {hub.first}")
    assert loads("--revision", hub.first, HF_HUB_OFFLINE="1") == loads()


def test_python_takes_a_revision(hub, folder, other_files):
    def logprobs(model, **settings):
        with rollick.Engine(model, threads=1, **settings) as engine:
            return engine.generate(["hi"], max_tokens=2, seed=0)[0].completions[0].logprobs

    hub.push(other_files)
    assert logprobs(NAME, revision=hub.first) == logprobs(folder) != logprobs(NAME)
    for weights in None, {}:
        with pytest.raises(ValueError, match="^revision is for a model that loads from the Hub"):
            rollick.Engine(folder, revision="main", weights=weights)


@pytest.fixture
def prompts(tmp_path):
    return write_lines(tmp_path / "prompts.jsonl", [{"prompt": "one"}, {"prompt": "two"}])


def assert_resumes(model, prompts, path, cuts):
    whole = path.read_bytes()
    for cut in cuts:
        path.write_bytes(whole[:cut])
        assert_succeeded(generate(model, prompts, path, "--resume"))
        assert path.read_bytes() == whole


def test_replay_and_resume_outlive_a_push(hub, folder, other_files, prompts, tmp_path):
    old, new, both = (tmp_path / f"{name}.jsonl" for name in ("old", "new", "both"))
    assert_succeeded(generate(NAME, prompts, old))
    second = hub.push(other_files)
    assert_succeeded(generate(NAME, prompts, new))
    both.write_bytes(old.read_bytes() + new.read_bytes())
    assert [line["commit"] for line in read_lines(both)] == [hub.first] * 2 + [second] * 2

    shutil.rmtree(hub.cache)
    assert_succeeded(run("replay", NAME, both))
    assert_succeeded(run("replay", folder, old))
    ran = run("replay", NAME, old, "--revision", "main")
    assert (ran.returncode, "other weights" in ran.stdout) == (1, True)

    whole = old.read_bytes()
    assert_resumes(NAME, prompts, old, [whole.index(b',"fingerprint"'), -9])
    assert_resumes(folder, prompts, old, [-9])
    assert_refused(
        generate(NAME, prompts, old, "--resume", "--revision", "main"), "weights changed"
    )


def test_files_from_python_record_the_commit(hub, other_files, tmp_path):
    path, copy = tmp_path / "rollouts.jsonl", tmp_path / "copy.jsonl"
    with rollick.Engine(NAME, threads=1) as engine:
        rollick.save_rollouts(path, engine.generate(["hi"], max_tokens=2))
    rollick.save_rollouts(copy, list(rollick.read_rollouts(path)))
    assert [line["commit"] for line in read_lines(copy)] == [hub.first]
    hub.push(other_files)
    assert_succeeded(run("replay", NAME, copy))


def test_a_report_needs_only_the_tokenizer(hub, other_files, prompts, tmp_path):
    def report(page, *flags):
        assert_succeeded(ran := run("report", path, "--html", tmp_path / page, *flags))
        assert "shown as ids" not in ran.stderr

    path = tmp_path / "rollouts.jsonl"
    assert_succeeded(generate(NAME, prompts, path, "--revision", hub.first))
    hub.requests.clear()
    report("cached.html")
    assert not hub.requests

    expected = loads()
    snapshot = hub.folder / "snapshots" / hub.push(other_files)
    report("given.html", "--tokenizer", NAME)
    assert list(files_of(snapshot)) == ["tokenizer.json", "tokenizer_config.json"]
    assert loads(HF_HUB_OFFLINE="1") == expected


def test_a_file_without_commits_resumes_without_them(hub, prompts, tmp_path):
    assert_succeeded(generate(NAME, prompts, path := tmp_path / "rollouts.jsonl"))
    whole = path.read_bytes()
    assert_resumes(NAME, prompts, path, [whole.index(b'"commit"') + cut for cut in (1, 2, 20)])
    # As the first release wrote it.
    whole = whole.replace(f'"commit":"{hub.first}",'.encode(), b"")
    path.write_bytes(whole.replace(b'"logit_bias":null', b'"logit_bias":{}'))
    assert_resumes(NAME, prompts, path, [whole.index(b"\n") - 9, -9])
    assert_succeeded(run("replay", NAME, path))


def test_a_folder_has_no_commit_even_in_the_cache(hub, prompts, tmp_path):
    loads()
    assert_succeeded(generate(hub.snapshot, prompts, path := tmp_path / "rollouts.jsonl"))
    assert "commit" not in read_lines(path)[0]


# The real Hub


def test_a_model_loads_by_name_and_then_offline(tmp_path, monkeypatch):
    try:
        snapshot_download(REAL_MODEL, allow_patterns="config.json", cache_dir=tmp_path / "python")
    except OSError as error:
        (pytest.fail if "CI" in os.environ else pytest.skip)(
            f"Python's client gets no snapshot of {REAL_MODEL} either: {error}"
        )
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "rollick"))
    choices = []
    for offline in "01":
        monkeypatch.setenv("HF_HUB_OFFLINE", offline)
        with serve(REAL_MODEL, "--device", "cpu") as server:
            choices.append(server.generate([1], max_tokens=2, logprobs=0, seed=0)["choices"])
    assert choices[0] == choices[1]
    assert list((tmp_path / "rollick").glob("*/snapshots/*/model.safetensors"))
