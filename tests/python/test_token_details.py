"""Grammars, entropy and scores in Python."""

import asyncio
import dataclasses
import json
import math
import subprocess

import pydantic
import pytest
import torch
from harness import BINARY

import rollick
from rollick import _native


class Verdict(pydantic.BaseModel):
    correct: bool


def test_the_parameters_and_their_defaults_are_the_engines():
    own = json.loads(json.dumps(dataclasses.asdict(rollick.SamplingParams())))
    assert list(own.items()) == list(json.loads(_native.default_params()).items())


def test_a_pydantic_model_serves_as_a_schema_in_every_kind_of_call(engine):
    structure = {"json": Verdict, "disable_additional_properties": True}
    params = rollick.SamplingParams(n=4, seed=0, structured_outputs=structure, return_entropy=True)

    async def gathered():
        return [output async for output in engine.generate_async(["a"], params)]

    [output] = engine.generate(["a"], params)
    assert all(Verdict.model_validate_json(sample.text) for sample in output.completions)
    assert all(len(sample.entropy) == len(sample.token_ids) for sample in output.completions)
    assert asyncio.run(gathered()) == [output] == [engine.submit("a", params).result()]
    with pytest.raises(ValueError, match="unknown field `schema`"):
        engine.generate(["a"], structured_outputs={"schema": {}})


def test_an_episode_leaves_forced_tokens_out_of_the_loss(engine):
    episode = rollick.Episode(engine, [{"role": "user", "content": "Hi"}])
    params = {"thinking_token_budget": 2, "structured_outputs": {"choice": ["b"]}, "seed": 0}
    [sample] = engine.submit(episode.token_ids, logit_bias={ord("<"): 50}, **params)
    assert sample.text == "<think><<" + "/think>b"
    assert sample.forced == [False] * 9 + [True] * 7 + [False] * 2
    episode.add_sample(sample)
    assert episode.loss_mask[-18:] == [1] * 9 + [0] * 7 + [1] * 2


def test_a_teacher_scores_the_students_top_ids_from_each_start(engine):
    prompts, params = [[5, 6, 7], [8]], {"temperature": 0.5, "logprobs_mode": "scaled"}
    outputs = engine.generate(
        prompts, max_tokens=4, min_tokens=4, logprobs=3, return_entropy=True, **params
    )
    samples = [output.completions[0] for output in outputs]
    top_ids = torch.tensor([[[*row, -1] for row in own.top_logprobs] for own in samples])
    sequences = [prompt + own.token_ids for prompt, own in zip(prompts, samples, strict=True)]
    scores = engine.score(
        sequences,
        start=torch.tensor([3, 1]),
        temperature=0.5,
        logprob_token_ids=top_ids,
        return_entropy=True,
    )
    for score, own in zip(scores, samples, strict=True):
        assert score.token_ids[score.start :] == own.token_ids
        assert (score.logprobs, score.entropy) == (own.logprobs, own.entropy)
        assert score.token_id_logprobs == [[*row.values(), -math.inf] for row in own.top_logprobs]
    for wrong, words in [
        ({"start": 0}, "at least 1"),
        ({"start": [1]}, "1 items for 2 sequences"),
        ({"start": 6}, "prompt 1: prompt_logprob_start"),
        ({"logprob_token_ids": top_ids}, "4 rows for 6 scored positions"),
    ]:
        with pytest.raises(ValueError, match=words):
            engine.score(sequences, **wrong)


def test_a_file_run_has_pythons_details_and_replays(engine, folder, tmp_path):
    prompts, rollouts = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    prompts.write_text(json.dumps({"token_ids": [*b"Hi <think>"]}))
    flags = ["--structured-outputs", '{"regex": "[a-c]{3}"}', "--bad-words", "aa"]
    flags += ["--thinking-token-budget", "2", "--return-entropy", "--logprob-token-ids", "97,3"]
    flags += ["--logprobs-mode", "processed", "--prompt-logprobs", "0"]
    flags += ["--prompt-logprob-start", "7", "--input", prompts, "--output", rollouts]
    subprocess.run([BINARY, "generate", folder, *flags], check=True)
    line = json.loads(rollouts.read_text())
    [output] = engine.generate([line["prompt_token_ids"]], seed=line["seed"], **line["params"])
    [sample] = output.completions
    assert (line["token_ids"], line["forced"]) == (sample.token_ids, sample.forced)
    assert line["entropy"] == pytest.approx(sample.entropy)
    assert line["prompt_entropy"] == pytest.approx([None] * 8 + output.prompt_entropy)
    assert line["token_id_logprobs"][-1] == [None, None]

    def replay(line):
        command = [BINARY, "replay", folder, "-"]
        return subprocess.run(command, input=json.dumps(line), capture_output=True, text=True)

    assert replay(line).returncode == 0
    for key in ["entropy", "forced", "token_id_logprobs", "prompt_entropy"]:
        assert f"`{key}` has" in replay(line | {key: line[key][::-1]}).stdout


def test_saved_details_read_back_and_replay(engine, folder, tmp_path):
    outputs = engine.generate(
        [[*b"Hi <think>"]],
        n=2,
        structured_outputs={"json": Verdict, "disable_additional_properties": True},
        thinking_token_budget=1,
        return_entropy=True,
        logprobs_mode="processed",
        logprob_token_ids=[3],
        prompt_logprobs=1,
        prompt_logprob_start=7,
        prompt_logprob_token_ids=[[1, -1], []],
    )
    rollick.save_rollouts(tmp_path / "saved.jsonl", outputs)
    assert list(rollick.read_rollouts(tmp_path / "saved.jsonl")) == outputs
    subprocess.run([BINARY, "replay", folder, tmp_path / "saved.jsonl"], check=True)
