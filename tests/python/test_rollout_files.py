"""Rollout files that Python saves and reads, against the real command."""

import asyncio
import dataclasses
import fcntl
import json
import pickle
import resource
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
from chat_models import EOS, save_chat
from harness import BINARY, PATIENCE, ROOT, wait_for
from lora_models import adapted, train
from tiny_models import MIXTURE
from transformers import AutoModelForCausalLM

from rollick import Completion, Engine, SamplingParams, base_of, read_rollouts, save_rollouts

PROMPTS = ["Hi ☕", [5, 6, 7]]
USUAL = {"n": 2, "max_tokens": 6, "ignore_eos": True}
EVERYTHING = USUAL | {
    "seed": 2**64 - 1,
    "min_tokens": 2,
    "temperature": 0.7,
    "top_p": 0.9,
    "repetition_penalty": 1.1,
    "logit_bias": {7: 0.1},
    "stop": ["é"],
    "logprobs": 2,
    "prompt_logprobs": 1,
    "logprobs_mode": "processed",
    "return_sampling_mask": True,
}
FLAGS = """-n 2 --max-tokens 6 --ignore-eos --min-tokens 2 --temperature 0.7 --top-p 0.9 --stop é
    --repetition-penalty 1.1 --logit-bias 7=0.1 --logprobs 2 --prompt-logprobs 1
    --logprobs-mode processed --return-sampling-mask --enable-return-routed-experts"""
NORM = "model.norm.weight"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rollouts.jsonl"


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    save_chat(folder := tmp_path_factory.mktemp("mixture"), **MIXTURE)
    return folder


def run(*args, status=0):
    done = subprocess.run(
        [BINARY, *args, "--threads", "1"], capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode == status, done
    return done.stderr if status == 2 else done.stdout


def lines_of(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def checkpoint(model, folder, to):
    shutil.copytree(folder, to)
    model.save_pretrained(to)
    return to


@pytest.mark.parametrize(
    "params",
    [
        EVERYTHING | {"routed_experts_prompt_start": 2},
        {"max_tokens": 0, "prompt_logprobs": 0, "routed_experts_prompt_start": 0},
        {"allowed_token_ids": [97, 98], "stop": "ab", "include_stop_str_in_output": True},
        {"allowed_token_ids": [97, 259, EOS], "skip_special_tokens": False, "n": 8, "seed": 0},
        {"ignore_eos": True},
    ],
    ids=["everything", "scores", "stop kept", "special tokens", "to the end of the context"],
)
def test_results_read_back_equal_and_replay(mixture, path, params):
    settings = {"max_model_len": 40, "enable_return_routed_experts": True, "precision": "fast"}
    with Engine(mixture, threads=1, **settings) as engine:
        groups = engine.generate(PROMPTS, **params)
    save_rollouts(path, groups)
    read = list(read_rollouts(path))
    assert read == groups
    origin = read[0].completions[0].origin
    assert origin.params == SamplingParams(**params | {"seed": None})
    assert run("replay", mixture, path).startswith("ok: the same bits")


def test_a_line_has_the_bytes_of_the_commands(mixture, path, tmp_path):
    (prompts := tmp_path / "prompts").write_text('{"token_ids": [5, 6, 7], "answer": "☕"}')
    run(
        "generate",
        mixture,
        "--input",
        prompts,
        "--output",
        theirs := tmp_path / "o",
        *FLAGS.split(),
    )
    with Engine(mixture, threads=1, enable_return_routed_experts=True) as engine:
        groups = engine.generate([[5, 6, 7]], **EVERYTHING | {"seed": lines_of(theirs)[0]["seed"]})
    save_rollouts(path, groups, metadata=[{"answer": "☕"}])
    spans = ',"weight_versions":[{"version":"default","start":0,"end":6}]'
    ours, expected = (
        [line.partition('"record"')[2] for line in text.split("\n")]
        for text in (path.read_text().replace(spans, ""), theirs.read_text())
    )
    assert len(ours) == 3 and ours == expected
    [group] = read_rollouts(theirs)
    unlabelled = [dataclasses.replace(one, weight_versions=[]) for one in groups[0].completions]
    assert group == dataclasses.replace(groups[0], completions=unlabelled)


def test_the_first_releases_file_is_read_and_saved_again_without_loss(path):
    golden = ROOT / "crates/rollick/src/cli/rollout/version1.jsonl"
    save_rollouts(path, read_rollouts(golden))
    places = dict.fromkeys(["run", "record", "sample"])
    assert [one | places for one in lines_of(path)] == [one | places for one in lines_of(golden)]


def test_added_keys_survive_and_steps_stay_apart(engine, folder, path, tmp_path):
    groups, rewards = engine.generate(PROMPTS[:1], **USUAL), torch.tensor([0.5, 1])
    save_rollouts(
        path, groups, metadata={"step": 0}, extra={"reward": rewards, "note": ["a\n", None]}
    )
    save_rollouts(path, engine.generate(PROMPTS[:1], **USUAL), append=True, metadata={"step": 1})
    assert [line.get("reward") for line in lines_of(path)] == [0.5, 1, None, None]
    assert len({line["run"]["seed"] for line in lines_of(path)}) == 2
    # As a tool on Windows would leave it.
    path.write_text("\r\n".join(map(json.dumps, lines_of(path))), encoding="utf-16")
    save_rollouts(again := tmp_path / "again", read_rollouts(path))
    first, second = read_rollouts(again)
    assert first == groups[0]
    assert [one.origin.extra for one in first.completions] == [
        {"reward": 0.5, "note": "a\n"},
        {"reward": 1, "note": None},
    ]
    assert [one.origin.metadata for one in second.completions] == [{"step": 1}] * 2
    assert run("replay", folder, again) == "ok: the same bits in 4 lines (24 tokens)\n"


def test_a_training_run_is_checked_one_checkpoint_at_a_time(folder, path, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(folder)
    # With no tokenizer, as under TRL.
    with Engine.from_transformers(model, threads=1, weight_version=0) as engine:
        steps = []
        for step in range(8):
            steps.append(engine.generate([[5, 6]], **USUAL))
            if step == 3:
                saved = checkpoint(model, folder, tmp_path / "step-3")
            model.get_parameter(NORM).data *= 1.01
            engine.update_weights(model, version=step + 1)
    for groups in steps:
        save_rollouts(path, groups, append=True)
    assert run("replay", saved, path, "--skip-other-weights") == (
        'not checked: 14 lines from other weights (weight versions "0", "1", "2", "4", "5", and '
        "more)\nok: the same bits in 2 lines (12 tokens)\n"
    )
    assert "--skip-other-weights leaves such lines out" in run("replay", saved, path, status=1)
    last = checkpoint(model, folder, tmp_path / "step-8")
    assert "can be checked" in run("replay", last, path, "--skip-other-weights", status=2)
    lines = lines_of(path)
    lines[6]["logprobs"][1] = -1
    path.write_text("\n".join(map(json.dumps, lines)))
    assert "line 7: token 1" in run("replay", saved, path, "--skip-other-weights", status=1)


def test_each_line_has_the_adapter_that_its_request_began_with(folder, path, tmp_path):
    model = adapted(AutoModelForCausalLM.from_pretrained(folder))
    model.save_pretrained(first := tmp_path / "first")
    with Engine.from_transformers(base_of(model), threads=1, enable_lora=True) as engine:
        digests = [engine.load_adapter("policy", model)]
        handle = engine.submit([5, 6], adapter="policy", **USUAL)
        digests.append(engine.load_adapter("policy", train(model, seed=2)))
        groups = [handle.result(), *engine.generate([[5, 6]], adapter="policy", **USUAL)]
    assert [group.completions[0].origin.adapter for group in groups] == digests
    save_rollouts(path, groups)
    assert run("replay", folder, path, "--adapter", first, "--skip-other-weights") == (
        "not checked: 2 lines from an adapter that was not given as --adapter\n"
        "ok: the same bits in 2 lines (12 tokens)\n"
    )


def test_samples_that_an_abort_or_an_update_cut_replay_as_far_as_their_first_weights(mixture, path):
    with Engine(mixture, threads=1, enable_return_routed_experts=True) as engine:
        params = {"ignore_eos": True, "logprobs": 1, "frequency_penalty": 0.5, "min_tokens": 9999}
        aborted, kept = (engine.submit([5], **params) for _ in range(2))
        wait_for(lambda: engine.stats.running == 2 and engine.stats.generated_tokens > 4)
        engine.pause("keep")
        empty = engine.submit([5, 6], prompt_logprobs=1)
        aborted.abort(), empty.abort()
        groups = [aborted.result(), empty.result()]
        engine.update_weights({NORM: torch.ones(96)})
        before = engine.stats.generated_tokens
        engine.resume()
        wait_for(lambda: engine.stats.generated_tokens > before)
        kept.abort()
        groups.append(kept.result())
    save_rollouts(path, groups)
    assert [one.completions for one in read_rollouts(path)] == [one.completions for one in groups]
    lines = lines_of(path)
    first, second = lines[2]["weight_versions"]
    assert (first["version"], first["end"]) == ("default", second["start"])
    report = run("replay", mixture, path).splitlines()
    assert report[0] == "not checked: 1 line aborted before the first token"
    assert report[1].startswith(f"not checked: {second['end'] - second['start']} token")
    assert report[2] == f"ok: the same bits in 2 lines ({before} tokens)"
    lines[0]["routed_experts"][-1][0].reverse()
    lines[2]["logprobs"][first["end"] - 1] = -99
    path.write_text("\n".join(map(json.dumps, lines)))
    assert run("replay", mixture, path, status=1).endswith("mismatch in 2 of 2 lines\n")


def test_a_sample_names_its_own_weights_whenever_it_is_taken(engine, folder, path):
    def update(value, version):
        engine.update_weights({NORM: torch.full([96], value)}, version=version)
        return engine.fingerprint

    def fingerprint(handle):
        return handle.result().completions[0].origin.fingerprint

    first, early = engine.fingerprint, engine.submit([5], **USUAL)
    second, _ = update(1.0, "latest"), update(1.0, "latest")
    assert fingerprint(early) == next(iter(early)).origin.fingerprint == first
    assert fingerprint(engine.submit([5], **USUAL)) == second

    # A label that is given again during a call could mean either weights.
    unclear = engine.submit([5], **USUAL)
    third = update(2.0, "latest")
    assert (fingerprint(unclear), fingerprint(engine.submit([5], **USUAL))) == (None, third)

    # Of an update in parts, only the last weights ever ran.
    engine.pause("keep")
    held = engine.submit([5], **USUAL)
    whole = [update(value, "in parts") for value in (3.0, 4.0, 5.0)][-1]
    engine.resume()
    assert fingerprint(held) == whole

    save_rollouts(path, [early.result(), unclear.result()])
    assert "2 lines with no fingerprint" in run("replay", folder, path, "--skip-other-weights")


def test_the_origin_changes_neither_equality_nor_pickling(engine, folder):
    async def streamed():
        return [group async for group in engine.generate_async([[5]], seed=1, **USUAL)]

    [group] = asyncio.run(streamed())
    one = group.completions[0]
    assert one.origin.params == SamplingParams(seed=1, **USUAL)
    assert (one.origin.model, one.origin.numerics) == (str(folder), engine.info.numerics)
    assert pickle.loads(pickle.dumps(one)).origin == one.origin
    as_released = Completion(*[getattr(one, name) for name in Completion.__match_args__])
    assert as_released == one and repr(as_released) == repr(one)
    del vars(as_released)["origin"]
    assert pickle.loads(pickle.dumps(as_released)).origin is None


def test_bad_input_is_named_and_nothing_is_written(engine, path):
    groups = engine.generate(PROMPTS, **USUAL)
    for options, kind, words in [
        ({"extra": {"reward": [[0, 1], [1, 0]]}}, ValueError, "2 values for 4 samples"),
        ({"extra": {"step": 3}}, TypeError, "one value for each sample"),
        ({"extra": {"reward": [0, 0, 0, float("nan")]}}, ValueError, "group 1, sample 1: `reward`"),
        ({"extra": {"text": list("abcd")}}, ValueError, "'text', which is a key of the format"),
        ({"extra": {"version": [1] * 4}}, ValueError, "key of the format"),
        ({"metadata": [{}]}, ValueError, "1 items for 2 groups"),
        ({"metadata": ["a", "b"]}, TypeError, "one mapping for each group"),
        ({"metadata": {"seen": {1}}}, TypeError, "`metadata`: a set is not JSON"),
        ({"metadata": {"half": "\ud800"}}, ValueError, "group 0, sample 0"),
    ]:
        with pytest.raises(kind, match=words):
            save_rollouts(path, groups, **options)
        assert not path.exists()
    with pytest.raises(FileNotFoundError):
        read_rollouts(path)

    save_rollouts(path, groups)
    whole = path.read_bytes()
    for content, append, kind, words in [
        (whole, False, FileExistsError, "append=True"),
        (whole[:-9], True, ValueError, "does not end with a newline"),
        (b'{"prompt": "Hi"}\n', True, ValueError, "line 1: it is not a rollout"),
    ]:
        path.write_bytes(content)
        with pytest.raises(kind, match=words):
            save_rollouts(path, groups, append=append)
        assert path.read_bytes() == content
    for content, words in [(whole[:-9], "line 4: it is cut off"), (b'{"version": 2}', "upgrade")]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=words):
            list(read_rollouts(path))


def test_a_write_that_fails_midway_is_taken_back(engine, path):
    groups = engine.generate(PROMPTS, **USUAL)
    save_rollouts(path, groups)
    whole, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(whole) * 3 // 2, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            save_rollouts(path, groups, append=True)
        with pytest.raises(OSError, match="too large"):
            save_rollouts(new := path.with_name("new"), groups * 2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == whole and not new.exists()


def test_a_writer_waits_for_another_that_is_within_a_line(engine, path):
    groups = engine.generate(PROMPTS, **USUAL)
    save_rollouts(path, groups)
    whole = path.read_bytes()
    with ThreadPoolExecutor() as pool, open(path, "ab", buffering=0) as other:
        fcntl.flock(other, fcntl.LOCK_EX)
        other.write(whole[:9])
        saving = pool.submit(save_rollouts, path, groups, append=True)
        assert wait([saving], timeout=0.2).not_done
        other.write(whole[9:])
    saving.result()
    assert list(read_rollouts(path)) == groups * 3
