"""A pretrained model under grammars, against the `openai` client and transformers."""

import collections
import enum
import os
from typing import Literal

import openai
import pydantic
import pytest
import regex
import torch
from harness import serve
from transformers import AutoModelForCausalLM, AutoTokenizer

# `make test-large` takes the minutes that 200 need.
SEEDS = 200 if os.environ.get("ROLLICK_TEST_LARGE_MODELS") else 8


class Verdict(pydantic.BaseModel):
    correct: bool
    score: int = pydantic.Field(ge=0, le=10)


class Person(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=12)
    code: str = pydantic.Field(pattern=r"^[A-Z]{2}-[0-9]{2}$")


class Colour(enum.Enum):
    RED = "red"
    GREEN = "vert pâle"


class Palette(pydantic.BaseModel):
    colours: list[Colour] = pydantic.Field(min_length=1, max_length=3)


class Point(pydantic.BaseModel):
    kind: Literal["point"]
    x: int = pydantic.Field(gt=-50, lt=50)


class Shape(pydantic.BaseModel):
    centre: Point | None


class Meeting(pydantic.BaseModel):
    grade: Literal["A", "B", 3]
    hours: list[Point] = pydantic.Field(max_length=2)


@pytest.fixture(scope="module")
def server(real_model):
    with serve(real_model, "--served-model-name", "real", "--device", "cpu") as server:
        yield server


@pytest.mark.parametrize("schema", [Verdict, Person, Palette, Shape, Meeting])
def test_parse_gets_a_valid_object_for_each_seed(server, schema):
    messages = [{"role": "user", "content": f"Give an example of a {schema.__name__} in JSON."}]
    with openai.OpenAI(base_url=server.url + "/v1", api_key="unused") as client:
        # Choice i has the seed i. `parse` raises for one that is cut off or invalid.
        reply = client.chat.completions.parse(
            model="real",
            messages=messages,
            response_format=schema,
            n=SEEDS,
            seed=0,
            max_tokens=1024,
        )
    assert [choice.seed for choice in reply.choices] == [*range(SEEDS)]
    assert all(isinstance(choice.message.parsed, schema) for choice in reply.choices)
    assert len({choice.message.content for choice in reply.choices}) > 1
    print(f"{schema.__name__}: {reply.usage.completion_tokens / SEEDS:.0f} tokens a sample")


@torch.no_grad()
def test_draws_follow_transformers_logits_over_the_ids_that_the_regex_allows(server, real_model):
    pattern, count, temperature = r" [a-f][a-z]{2,4}", 2000, 1.3
    tokenizer = AutoTokenizer.from_pretrained(real_model)
    model = AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32)
    prompt = tokenizer.encode("My favourite animal is the")
    pieces = tokenizer.batch_decode([[id] for id in range(len(tokenizer))])
    allowed = [id for id, own in enumerate(pieces) if regex.fullmatch(pattern, own, partial=True)]
    logits = model(torch.tensor([prompt])).logits[0, -1].double() / temperature
    params = {"structured_outputs": {"regex": pattern}, "temperature": temperature, "max_tokens": 1}

    (one,) = server.generate(prompt, return_sampling_mask=True, **params)["choices"]
    assert one["sampling_mask"] == [allowed]
    choices = server.generate(prompt, n=count, seed=0, **params)["choices"]
    drawn = collections.Counter(choice["token_ids"][0] for choice in choices)
    observed = torch.tensor([drawn[id] for id in allowed]).double()

    def fit(logits):
        expected = logits[allowed].softmax(0) * count
        rare = expected < 5
        got, due = (torch.cat([own[~rare], own[rare].sum()[None]]) for own in (observed, expected))
        chi_square = ((got - due) ** 2 / due).sum()
        return torch.special.gammaincc(torch.tensor((len(due) - 1) / 2), chi_square / 2).item()

    assert fit(logits) > 1e-3
    # The test can tell a temperature that is a little off.
    assert fit(logits * 1.15) < 1e-6


@torch.no_grad()
def test_entropy_and_scores_are_those_of_transformers(server, real_model):
    model = AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32)
    prompt = AutoTokenizer.from_pretrained(real_model).encode("The three primary colours are")
    params = {"temperature": 0.8, "logprobs_mode": "scaled", "seed": 0, "return_entropy": True}
    (choice,) = server.generate(prompt, max_tokens=24, ignore_eos=True, **params)["choices"]
    ids, start = prompt + choice["token_ids"], len(prompt)
    rows = (model(torch.tensor([ids])).logits[0, start - 1 : -1].double() / 0.8).log_softmax(-1)
    assert choice["entropy"] == pytest.approx((-rows.exp() * rows).sum(-1).tolist(), abs=1e-3)
    scoring = {"prompt_logprob_start": start - 1, "prompt_logprob_temperature": 0.8}
    reply = server.generate(ids, max_tokens=0, prompt_logprobs=0, return_entropy=True, **scoring)
    assert reply["prompt_entropy"][start:] == choice["entropy"]
    scores = [next(iter(own.values()))["logprob"] for own in reply["prompt_logprobs"][start:]]
    assert scores == pytest.approx(rows[range(24), ids[start:]].tolist(), abs=1e-3)
