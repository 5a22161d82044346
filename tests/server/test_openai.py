"""The unmodified `openai` client."""

import openai
import pytest
from api import HELLO, logprobs_of
from chat_models import BOS, EOS
from transformers import PreTrainedTokenizerFast

# The client marks plain completions as deprecated, and trainers still use them.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

IDS = {"return_token_ids": True}


def test_the_model_is_listed_with_its_context(client):
    (model,) = client.models.list()
    assert (model.id, model.max_model_len) == ("tiny", 100_000)


@pytest.mark.parametrize(
    ("prompt", "texts"),
    [
        ("ab", [b"ab"]),
        ([BOS, *b"ab"], [b"ab"]),
        (["ab", "c"], [b"ab", b"c"]),
        ([[BOS, *b"ab"], [BOS, *b"c"]], [b"ab", b"c"]),
    ],
)
def test_each_form_of_prompt_gives_the_token_routes_samples(server, client, prompt, texts):
    params = {"n": 2, "seed": 1, "max_tokens": 5}
    reply = client.completions.create(model="tiny", prompt=prompt, extra_body=IDS, **params)
    expected = [
        choice["token_ids"]
        for text in texts
        for choice in server.generate([BOS, *text], **params)["choices"]
    ]
    assert [(choice.index, choice.token_ids) for choice in reply.choices] == [*enumerate(expected)]
    assert reply.usage.prompt_tokens == sum(1 + len(text) for text in texts)
    assert reply.usage.completion_tokens == sum(map(len, expected))


def test_a_completion_has_16_tokens_unless_told(client):
    reply = client.completions.create(model="tiny", prompt="a", extra_body={"ignore_eos": True})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (16, "length")


def test_trls_fields_all_take_effect(server, client):
    own = {"n": 2, "temperature": 0.7, "top_p": 0.9, "max_tokens": 6, "logprobs": 0, "seed": 4}
    extra = {"top_k": 0, "min_p": 0.05, "repetition_penalty": 1.3}
    prompts = [[1, 2, 3], [4, 5]]
    raw = client.completions.with_raw_response.create(
        model="tiny",
        prompt=prompts,
        extra_body=extra | IDS | {"return_tokens_as_token_ids": True},
        **own,
    )
    assert "rollick-ignored-fields" not in raw.headers
    expected = [(p, c) for p in prompts for c in server.generate(p, **own, **extra)["choices"]]
    for choice, (prompt, same) in zip(raw.parse().choices, expected, strict=True):
        names = [f"token_id:{id}" for id in same["token_ids"]]
        assert (choice.prompt_token_ids, choice.token_ids) == (prompt, same["token_ids"])
        assert (choice.logprobs.tokens, choice.logprobs.token_logprobs) == (
            names,
            logprobs_of(same),
        )
        pairs = zip(names, logprobs_of(same), strict=True)
        assert choice.logprobs.top_logprobs == [{name: logprob} for name, logprob in pairs]


def test_a_teacher_scores_a_prompt_with_100_alternatives(server, client):
    reply = client.completions.create(
        model="tiny", prompt=[7, 8, 9], max_tokens=1, extra_body={"prompt_logprobs": 100}
    )
    first, *rest = reply.choices[0].prompt_logprobs
    assert first is None
    assert [rest[0]["8"]["logprob"], rest[1]["9"]["logprob"]] == server.score([7, 8, 9])
    for entry in rest:
        assert sorted(top["rank"] for top in entry.values())[:100] == [*range(1, 101)]


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_puts_the_scored_prompt_first(server, client, max_tokens):
    (choice,) = client.completions.create(
        model="tiny",
        prompt=list(b"abc"),
        echo=True,
        logprobs=1,
        max_tokens=max_tokens,
        logit_bias={ord("z"): 100},
    ).choices
    text = "abc" + "z" * max_tokens
    assert (choice.text, choice.logprobs.tokens) == (text, list(text))
    assert choice.logprobs.token_logprobs == [None, *server.score(list(text.encode()))]
    assert choice.logprobs.text_offset == [*range(len(text))]


def test_a_chat_has_the_logprobs_of_its_templated_prompt(server, client):
    params = {"seed": 2, "temperature": 1.5}
    reply = client.chat.completions.create(
        model="tiny",
        messages=HELLO,
        logprobs=True,
        top_logprobs=3,
        max_completion_tokens=8,
        extra_body=IDS | {"allowed_token_ids": list(b"abcdef")},
        **params,
    )
    # The template writes BOS, and the tokenizer would add another.
    prompt = [BOS, *b"[user]Hello", EOS, *b"[assistant]"]
    assert reply.prompt_token_ids == prompt
    params |= {"logprobs": 3, "max_tokens": 8, "allowed_token_ids": list(b"abcdef")}
    (same,) = server.generate(prompt, **params)["choices"]
    (choice,) = reply.choices
    assert choice.message.role == "assistant"
    assert choice.message.content == bytes(same["token_ids"]).decode()
    for got, entry in zip(choice.logprobs.content, same["logprobs"]["content"], strict=True):
        id = entry["token_id"]
        assert (got.token, got.bytes, got.logprob) == (chr(id), [id], entry["logprob"])
        best = sorted((top["logprob"] for top in entry["top_logprobs"]), reverse=True)
        assert [top.logprob for top in got.top_logprobs] == best[:3]


def test_template_kwargs_reach_the_template_and_unread_ones_are_named(client):
    raw = client.chat.completions.with_raw_response.create(
        model="tiny",
        messages=HELLO,
        max_tokens=1,
        extra_body=IDS | {"chat_template_kwargs": {"terse": True, "enable_thinking": False}},
    )
    assert bytes(raw.parse().prompt_token_ids[-9:]) == b"In short:"
    assert raw.headers["rollick-ignored-fields"] == "chat_template_kwargs.enable_thinking"


def test_refusals_raise_the_clients_own_errors(client):
    with pytest.raises(openai.NotFoundError, match="other"):
        client.completions.create(model="other", prompt="a")
    with pytest.raises(openai.BadRequestError) as refusal:
        client.completions.create(model="tiny", prompt="a", suffix="b")
    assert refusal.value.param == "suffix"


def test_the_key_guards_every_route_but_health_and_metrics(start):
    with start("--api-key", "sesame") as server:
        with openai.OpenAI(base_url=server.url + "/v1", api_key="sesame") as client:
            assert client.models.list().data[0].id == "tiny"
            with pytest.raises(openai.AuthenticationError):
                client.with_options(api_key="sesam").models.list()
        paths = server.ok("/openapi.json", None, {"Authorization": "Bearer sesame"})["paths"]
        unguarded = {}
        for path, methods in (paths | {"/openapi.json": {}}).items():
            with server.send(path, {} if "post" in methods else None) as connection:
                if (status := connection.getresponse().status) != 401:
                    unguarded[path] = status
        assert unguarded == {"/health": 200, "/metrics": 200}
        assert "sesame" not in server.log


def test_a_real_model_answers_a_streamed_chat(start, real_model):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with (
        start(model=real_model) as server,
        openai.OpenAI(base_url=server.url + "/v1", api_key="unused") as client,
    ):
        chunks = list(
            client.chat.completions.create(
                model="tiny",
                messages=messages,
                temperature=0,
                stop=".",
                stream=True,
                extra_body=IDS,
            )
        )
    text = "".join(chunk.choices[0].delta.content for chunk in chunks)
    assert text == "The capital of France is Paris"
    tokenizer = PreTrainedTokenizerFast.from_pretrained(real_model)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert chunks[0].prompt_token_ids == prompt


def test_text_offsets_count_the_characters_of_the_text(server):
    params = {"echo": True, "logprobs": 0, "max_tokens": 2, "allowed_token_ids": [ord("z")]}
    (choice,) = server.ok("/v1/completions", {"prompt": "héy"} | params)["choices"]
    assert choice["text"] == "héyzz"
    # The BOS is not in the text, and the two bytes of é are one character.
    assert choice["logprobs"]["text_offset"] == [0, 0, 1, 1, 2, 3, 4]


def test_the_clients_stream_helper_counts_each_logprob_once(client):
    ask = {"model": "tiny", "messages": HELLO, "n": 3, "logprobs": True, "max_tokens": 4}
    extra = {"allowed_token_ids": list(b"ab")}
    with client.chat.completions.stream(**ask, extra_body=extra) as stream:
        choices = stream.until_done().current_completion_snapshot.choices
    assert [len(choice.logprobs.content) for choice in choices] == [4, 4, 4]
