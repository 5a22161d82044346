"""The calls that prime-rl's and SkyRL's clients make, in their order."""

import json
import os

import pyarrow
import pytest
import torch
import xxhash
from api import assert_refused
from checkpoints import WEIGHTS, save_changed, train
from harness import GENERATE
from kinds import every_kind
from lora_files import save_adapter
from safetensors.torch import load_file, save_file
from versions import PROMPT, SEEDED


def draw(server, model="tiny", **fields):
    params = SEEDED | {"temperature": 0.7, "top_k": -1, "min_tokens": 1, "stop": None} | fields
    (choice,) = server.ok(
        GENERATE, {"model": model, "token_ids": PROMPT, "sampling_params": params}
    )["choices"]
    return choice["token_ids"], choice["logprobs"]


def expected(server, model="tiny"):
    return draw(server, model, logprobs_mode="processed")


@every_kind
def test_prime_rl_sends_weights_and_then_an_adapter_under_one_name(kind, tmp_path):
    adapters = [save_adapter(kind.folder, tmp_path / str(seed), seed) for seed in range(2)]
    modules = [f"--lora-modules={seed}={folder}" for seed, folder in enumerate(adapters)]
    with (
        kind.start("--trainer", "prime-rl", "--enable-lora") as server,
        kind.start("--enable-lora", *modules, model=kind.trained) as fresh,
    ):
        server.ok("/health")
        assert [model["id"] for model in server.ok("/v1/models")["data"]] == ["tiny"]
        assert draw(server) == expected(kind.server)
        server.ok("/pause?mode=keep&clear_cache=false", b"")
        server.ok("/update_weights", {"weight_dir": str(kind.trained)})
        server.ok("/resume", b"")
        assert draw(server) == expected(fresh)
        for seed, folder in enumerate(adapters):
            server.ok("/load_lora_adapter", {"lora_name": "run", "lora_path": folder})
            assert draw(server, "run") == expected(fresh, str(seed))
        server.ok("/v1/unload_lora_adapter", {"lora_name": "run"})


def publish(sync_dir, version, old, new):
    """Writes a delta as SkyRL does, and returns its `update_info`."""
    folder, records, payloads = sync_dir / f"delta-{version:08}", [], {}
    before, after = load_file(old / WEIGHTS), load_file(new / WEIGHTS)
    for name, tensor in after.items():
        values = tensor.view(torch.uint8)
        if (change := values ^ before[name].view(torch.uint8)).any():
            packed = pyarrow.compress(change.numpy().tobytes(), "zstd", asbytes=True)
            payloads[name] = torch.frombuffer(bytearray(packed), dtype=torch.uint8)
            record = {"name": name, "payload_file": "payload", "payload_key": name}
            checksum = xxhash.xxh3_128_hexdigest(values.numpy().tobytes())
            records.append(record | {"checksum": checksum, "checksum_algorithm": "xxh3-128"})
    folder.mkdir(exist_ok=True)
    save_file(payloads, folder / "payload")
    manifest = {"version": version, "base_version": version - 1, "tensors": records}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return {"target_version": version, "sync_dir": str(sync_dir), "uri": str(folder)}


def send(server, delta):
    server.ok("/fetch_weights", delta)
    server.ok("/pause?mode=keep&clear_cache=false", b"")
    assert server.ok("/reset_prefix_cache?reset_running_requests=true", b"")["success"]
    server.ok("/start_weight_update", b"")
    server.ok("/update_weights", {"update_info": delta | {"version": delta["target_version"]}})
    server.ok("/finish_weight_update", b"")
    server.ok("/resume", b"")


@pytest.fixture
def skyrl(kind):
    with kind.start("--trainer", "skyrl") as server:
        assert server.ok("/get_world_size") == {"world_size": 1}
        server.ok("/init_weight_transfer_engine", {"init_info": {"base_model_path": "the/model"}})
        yield server
        assert "has no effect" not in server.log


@every_kind
def test_skyrl_s_deltas_give_the_bits_of_a_fresh_load(kind, skyrl, tmp_path):
    assert draw(skyrl) == expected(kind.server)
    skyrl.ok("/finish_session?session_id=1", b"")
    # The first changes nothing, as after a start from the base.
    for version, (old, new), fresh in [
        (1, (kind.folder, kind.folder), kind.server),
        (2, (kind.folder, kind.trained), kind.trained_server),
        (3, (kind.trained, kind.folder), kind.server),
    ]:
        send(skyrl, publish(tmp_path, version, old, new))
        assert draw(skyrl) == expected(fresh)
        fingerprint = fresh.ok("/v1/models")["data"][0]["fingerprint"]
        assert skyrl.ok("/weight_info") == {
            "weight_version": str(version),
            "fingerprint": fingerprint,
        }


def test_a_bad_delta_changes_nothing_and_the_right_one_then_works(kind, skyrl, tmp_path):
    def refused(delta, cause):
        assert_refused(skyrl.call("/fetch_weights", delta), 400, "sync_dir", cause)
        assert_refused(
            skyrl.call("/update_weights", {"update_info": delta}), 400, "sync_dir", cause
        )
        assert draw(skyrl) == expected(kind.server)

    other = save_changed(kind.trained, tmp_path / "other", train)
    refused(publish(tmp_path, 1, kind.trained, other), "fails its checksum")
    delta = publish(tmp_path, 1, kind.folder, kind.trained)
    refused(delta | {"sync_dir": "s3://bucket"}, "no folder")
    os.truncate(f"{delta['uri']}/payload", 9999)
    refused(delta, "truncated")
    send(skyrl, publish(tmp_path, 1, kind.folder, kind.trained))
    assert draw(skyrl) == expected(kind.trained_server)
    for change, param in [
        ({"target_version": 0, "uri": None}, "sync_dir"),
        ({"sync_dir": str(other), "uri": None}, "sync_dir"),
        ({"version": 7}, "version"),
        ({"uri": "s3://bucket"}, "uri"),
    ]:
        assert_refused(skyrl.call("/fetch_weights", delta | change), 400, param)


def test_skyrl_sleeps_and_takes_an_adapter_with_no_resume(kind, tmp_path):
    adapter = {"lora_name": "skyrl-lora", "lora_path": save_adapter(kind.folder, tmp_path)}
    with kind.start("--trainer", "skyrl", "--enable-lora") as server:
        server.ok("/pause?mode=abort&clear_cache=false", b"")
        server.ok("/sleep?level=1&mode=keep", b"")
        server.ok("/wake_up?tags=weights", b"")
        server.ok("/skyrl/v1/load_lora_adapter", adapter)
        server.ok("/wake_up?tags=kv_cache", b"")
        assert draw(server, "skyrl-lora") != draw(server) == expected(kind.server)
