"""LoRA adapters over HTTP."""

import json
import os
import subprocess

import pytest
from api import ADAPTER_ROUTES, ROUTES, assert_refused, logprobs_of, request, wait_for_samples
from harness import BINARY, GENERATE, PATIENCE
from kinds import every_kind
from lora_files import WEIGHTS, save_adapter
from sglang_api import body as sglang_body
from split import KV, alone, choices, prefill, pulled, watch
from uncached import fresh
from versions import PROMPT, SEEDED

LOAD, UNLOAD = ADAPTER_ROUTES
SHORT = {"token_ids": PROMPT, "sampling_params": SEEDED}


@pytest.fixture
def adapters(kind, tmp_path):
    return [save_adapter(kind.folder, tmp_path / str(seed), seed) for seed in range(2)]


@pytest.fixture
def host(kind):
    flags = ["--enable-lora", "--max-lora-rank", "4", "--max-loras", "2", "--enable-rl-control"]
    with kind.start(*flags) as server:
        yield server


def load(server, name, folder, route=LOAD, **fields):
    return server.call(route, {"lora_name": name, "lora_path": str(folder)} | fields)


def digests(server):
    return {model["id"]: model.get("digest") for model in server.ok("/v1/models")["data"]}


@every_kind
@pytest.mark.parametrize("route", ROUTES)
def test_a_request_names_an_adapter_or_the_base_and_they_share_a_batch(kind, host, adapters, route):
    names = ["a", "b", "tiny"]
    loaded = [
        load(host, name, folder)[1]["digest"] for name, folder in zip("ab", adapters, strict=True)
    ]
    assert list(digests(host).items()) == [("tiny", None), *zip("ab", loaded, strict=True)]
    bodies = [request(route, **SEEDED) | {"model": name} for name in names]
    apart = [host.ok(route, body) for body in bodies]
    assert [reply["model"] for reply in apart] == names
    assert apart[2]["choices"] == choices(kind.server, bodies[2], route)
    assert len({json.dumps(reply["choices"]) for reply in apart}) == 3

    host.ok("/pause?mode=keep", b"")
    with (
        host.send(route, bodies[0]) as a,
        host.send(route, bodies[1]) as b,
        host.send(route, bodies[2]) as base,
    ):
        wait_for_samples(host, 0, 3)
        # They were accepted, so they keep theirs.
        host.ok(UNLOAD, {"lora_name": "a"})
        assert load(host, "b", adapters[0], load_inplace=True)[1]["digest"] == loaded[0]
        host.ok("/resume", b"")
        together = [json.load(connection.getresponse())["choices"] for connection in (a, b, base)]
    assert together == [reply["choices"] for reply in apart]
    assert choices(host, bodies[1], route) == apart[0]["choices"]
    assert_refused(host.call(route, bodies[0]), 404, "model")


def test_sglang_s_route_names_one_too(host, adapters):
    load(host, "a", adapters[0])
    expected = logprobs_of(choices(host, SHORT | {"model": "a"})[0])
    for field in ("lora_path", "model"):
        meta = host.ok("/generate", sglang_body() | {field: "a"})["meta_info"]
        assert [entry[0] for entry in meta["output_token_logprobs"]] == expected
    assert_refused(host.call("/generate", sglang_body() | {"lora_path": "b"}), 400, "lora_path")


@every_kind
def test_kv_moves_only_between_equal_adapters_whatever_their_names(kind, adapters):
    def start(**modules):
        flags = [f"--lora-modules={name}={folder}" for name, folder in modules.items()]
        return kind.start_kv("--enable-lora", *flags)

    with start(a=adapters[0]) as prefiller, start(a=adapters[1], same=adapters[0]) as decoder:
        body, risen = prefill(prefiller, fresh() | {"model": "a"}), watch(decoder)
        assert choices(decoder, body | {"model": "same"}) == alone(prefiller, body)
        assert risen() == pulled(39)
        for model in ("a", "tiny"):
            body = prefill(prefiller, fresh() | {"model": "a"})
            assert body[KV]
            assert_refused(decoder.post(body | {"model": model}), 500, None, "weights or adapter")


def test_a_wrong_cut_or_oversized_adapter_is_refused_by_name(kind, kinds, host, adapters, tmp_path):
    assert load(host, "a", adapters[0])[0] == 200
    before = digests(host), choices(host, SHORT | {"model": "a"})

    def resized(name, size):
        weights = tmp_path / name / WEIGHTS
        save_adapter(kind.folder, weights.parent)
        os.truncate(weights, size(weights.stat().st_size))
        return weights.parent

    for folder, status, cause in [
        (tmp_path / "absent", 404, "no such folder"),
        (kind.folder, 400, "no adapter_config.json"),
        (resized("cut", lambda size: size - 1), 400, 'truncated, in tensor "base_model.model.'),
        (resized("huge", lambda _: 1 << 40), 400, "at this --max-lora-rank"),
        (
            save_adapter(kind.folder, tmp_path / "wide", rank=5),
            400,
            "rank 5, and --max-lora-rank is 4",
        ),
        (save_adapter(kinds("hybrid").folder, tmp_path / "other"), 400, "lora_A.weight"),
    ]:
        assert_refused(load(host, "a", folder, load_inplace=True), status, "lora_path", cause)
    assert (digests(host), choices(host, SHORT | {"model": "a"})) == before


def test_names_are_checked_and_counted(server, host, adapters):
    assert_refused(load(server, "a", adapters[0]), 403, None, "--enable-lora")
    assert [load(host, name, adapters[0])[0] for name in "ab"] == [200, 200]
    for name, cause in [
        ("a", "load_inplace"),
        ("tiny", "base model"),
        ("", "1 to 256 characters"),
        ("c", "--max-loras"),
    ]:
        assert_refused(load(host, name, adapters[1]), 400, "lora_name", cause)
    assert_refused(host.call(UNLOAD, {"lora_name": "c"}), 404, "lora_name")
    assert host.ok("/tokenize", {"model": "a", "prompt": "x"}) == server.ok(
        "/tokenize", {"prompt": "x"}
    )
    config = host.ok("/server_info")["vllm_config"]["lora_config"]
    assert config == {"max_lora_rank": 4, "max_loras": 2}


@every_kind
def test_the_command_line_samples_and_replays_with_an_adapter(kind, host, adapters, tmp_path):
    def run(command, *flags):
        words = [BINARY, command, kind.folder, "--threads", "1", *flags]
        ran = subprocess.run(words, capture_output=True, text=True, timeout=PATIENCE, cwd=tmp_path)
        return ran.returncode, ran.stdout + ran.stderr

    (tmp_path / "in").write_text(json.dumps({"token_ids": PROMPT}))
    flags = ["--input", "in", "--seed", "1", "--max-tokens", "8", "--ignore-eos", "--output"]
    assert run("generate", *flags, "base")[0] == 0
    assert run("generate", *flags, "adapted", "--adapter", adapters[0])[0] == 0
    base, adapted = ((tmp_path / name).read_text() for name in ("base", "adapted"))
    line, digest = json.loads(adapted), load(host, "a", adapters[0])[1]["digest"]
    assert line["params"]["adapter"] == digest and '"adapter"' not in base
    body = {"model": "a", "token_ids": PROMPT, "sampling_params": SEEDED | {"seed": line["seed"]}}
    (served,) = host.ok(GENERATE, body)["choices"]
    assert line["logprobs"] == [entry["logprob"] for entry in served["logprobs"]["content"]]

    (tmp_path / "both").write_text(base + adapted)
    both = [f"--adapter={folder}" for folder in reversed(adapters)]
    assert run("replay", "both", *both) == (0, "ok: the same bits in 2 lines (16 tokens)\n")
    for others in ([], ["--adapter", adapters[1]]):
        status, output = run("replay", "both", *others)
        assert status == 2 and f'line 2: it was sampled with the adapter "{digest}"' in output
        status, output = run("generate", *flags, "adapted", "--resume", *others)
        assert status == 2 and f'--adapter was "{digest}"' in output
    texts = [run("generate", "--prompt", "x", *flags[2:-1], *more)[1] for more in ([], both[:1])]
    assert texts[0].split("\n\n")[0] != texts[1].split("\n\n")[0]
