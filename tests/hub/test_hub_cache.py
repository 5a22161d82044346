"""Which files are downloaded, into one cache for Rollick and Python."""

import contextlib
import json
import os
import shutil
from pathlib import Path

import pytest
from chat_models import save_chat
from commands import assert_refused
from harness import REAL_MODEL, serve
from hub_commands import (
    WEIGHTS,
    assert_failed,
    files_of,
    loads,
    sample,
)
from huggingface_hub import hf_hub_download, scan_cache_dir, snapshot_download
from mock_hub import NAME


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
        ("indexed.safetensors", 2),
        ("adapter_model.safetensors", 2),
    ],
)
def test_the_order_in_which_files_arrived_decides_nothing(hub, files, name, status, lateness):
    others = {name: b"other weights"}
    if name.startswith("indexed"):
        others[f"{WEIGHTS}.index.json"] = json.dumps({"weight_map": {"a": name}}).encode()
    hub.push(files | others)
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
