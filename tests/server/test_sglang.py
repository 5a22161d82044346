"""SGLang's `/generate`, against the token route."""

import base64
import io
import itertools
import json

import numpy as np
import pytest
from api import assert_refused, ended, logprobs_of, wait_for_requests, wait_for_samples
from chat_models import BOS, EOS
from harness import wait_for
from kinds import every_kind, routed_kinds
from sglang_api import ENDLESS, MASKS, SLIME, body, int32s, masks_of, steady
from versions import PROMPT

SHARED = {"temperature": 0.7, "top_k": 40, "top_p": 0.9, "min_p": 0.001, "n": 2}
SHARED |= {"repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": 0.1}
SHARED |= {"logit_bias": {"7": 2.0}}
SAME = {"seed": 3, "max_tokens": 8, "ignore_eos": True, "logprobs": 0}


def ignored(server, request):
    with server.send("/generate", request) as connection:
        reply = connection.getresponse()
        assert reply.status == 200, reply.read()
        return set(filter(None, reply.headers.get("rollick-ignored-fields", "").split(", ")))


def logprobs(result):
    return [logprob for logprob, _, _ in result["meta_info"]["output_token_logprobs"]]


@every_kind
def test_it_gives_what_the_token_route_gives_whole_and_streamed(kind):
    request = body(**SHARED, **MASKS) | {"top_logprobs_num": 3}
    results = kind.server.ok("/generate", request)
    same = SAME | {"logprobs": 3, "logprobs_mode": "processed", "return_sampling_mask": True}
    choices = kind.server.generate(PROMPT, **SHARED, **same)["choices"]
    assert len(results) == 2
    for result, choice in zip(results, choices, strict=True):
        meta, entries = result["meta_info"], choice["logprobs"]["content"]
        assert result["output_ids"] == choice["token_ids"]
        expected = [[entry["logprob"], entry["token_id"], None] for entry in entries]
        assert meta["output_token_logprobs"] == expected
        for listed, entry in zip(meta["output_top_logprobs"], entries, strict=True):
            best = sorted(entry["top_logprobs"], key=lambda top: top["rank"])[:3]
            assert listed == [[top["logprob"], top["token_id"], None] for top in best]
        assert masks_of(result) == choice["sampling_mask"]
        assert meta["finish_reason"] == {"type": "length", "length": 8}
        assert (meta["prompt_tokens"], meta["completion_tokens"]) == (len(PROMPT), 8)
        assert (meta["weight_version"], meta["sampling_seed"]) == ("default", choice["seed"])
        assert meta["weight_versions"] == choice["weight_versions"]
        assert ("routed_experts" in meta) == bool(kind.flags)
        if kind.flags:
            experts = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
            assert int32s(meta["routed_experts"]) == experts.ravel().tolist()

    chunks = kind.server.stream("/generate", request)
    for index, result in enumerate(results):
        *early, last = (chunk for chunk in chunks if chunk["index"] == index)
        assert steady(last) == steady(result) | {"index": index}
        assert early
        for chunk in early:
            count, meta = len(chunk["output_ids"]), chunk["meta_info"]
            assert logprobs(chunk) == logprobs(result)[:count]
            assert result["text"].startswith(chunk["text"])
            assert meta["finish_reason"] is None and "top_p_token_ids" not in meta


def test_for_slime_logprobs_are_scaled_and_with_masks_normalized_over_them(server, start):
    warm = {"temperature": 0.7, "top_p": 0.6}
    with start(*SLIME) as attached:
        plain, masked = (attached.ok("/generate", body(**warm, **more)) for more in ({}, MASKS))
    (choice,) = server.generate(PROMPT, **SAME, **warm, logprobs_mode="scaled")["choices"]
    assert logprobs(plain) == logprobs_of(choice) and "top_p_token_ids" not in plain["meta_info"]
    # What the trainer computes: the scaled logits, of the mask's ids only.
    whole = SAME | {"logprobs": -1, "logprobs_mode": "scaled"}
    entries = server.generate(PROMPT, **whole, **warm)["choices"][0]["logprobs"]["content"]
    for entry, mask, got in zip(entries, masks_of(masked), logprobs(masked), strict=True):
        kept = [top["logprob"] for top in entry["top_logprobs"] if top["token_id"] in mask]
        assert got == pytest.approx(entry["logprob"] - np.logaddexp.reduce(kept), abs=1e-5)


def test_under_argmax_a_mask_is_its_token(server):
    result = server.ok("/generate", body(temperature=0, **MASKS))
    assert masks_of(result) == [[id] for id in result["output_ids"]]


@routed_kinds
def test_routed_experts_can_start_later_or_be_declined(kind):
    whole = int32s(kind.server.ok("/generate", body())["meta_info"]["routed_experts"])
    later = body() | {"return_routed_experts": True, "routed_experts_start_len": 30}
    meta = kind.server.ok("/generate", later)["meta_info"]
    row = len(whole) // (len(PROMPT) + 8 - 1)
    assert int32s(meta["routed_experts"]) == whole[30 * row :]
    assert meta["routed_experts_start_len"] == 30
    declined = kind.server.ok("/generate", body() | {"return_routed_experts": False})
    assert "routed_experts" not in declined["meta_info"]


@pytest.mark.parametrize("first", [-1, 0, 17, len(PROMPT) - 1, len(PROMPT)])
def test_the_prompt_is_scored_from_logprob_start_len(server, first):
    request = body(max_new_tokens=0) | {"logprob_start_len": first, "top_logprobs_num": 2}
    meta = server.ok("/generate", request)["meta_info"]
    listed = [] if first < 0 else PROMPT[first:]
    scores = [None, *server.score(PROMPT)[first:]][: len(listed)]
    expected = [[score, id, None] for score, id in zip(scores, listed, strict=True)]
    assert meta["input_token_logprobs"] == expected
    assert [top and len(top) for top in meta["input_top_logprobs"]] == [s and 2 for s in scores]
    assert (meta["output_token_logprobs"], meta["finish_reason"]["type"]) == ([], "length")


def test_a_batch_equals_its_prompts_alone(server):
    texts, own = ["one", "three"], [body(top_k=5), body(sampling_seed=9, max_new_tokens=3)]
    batch = {"text": texts, "sampling_params": [each["sampling_params"] for each in own]}
    batch |= {"return_logprob": [True, False], "rid": "stem"}
    results = server.ok("/generate", batch)
    assert [result["meta_info"]["id"] for result in results] == ["stem_0", "stem_1"]
    for result, text, alone, listed in zip(results, texts, own, [True, False], strict=True):
        alone |= {"input_ids": [BOS, *text.encode()], "return_logprob": listed}
        assert steady(result) == steady(server.ok("/generate", alone))
    groups = server.ok("/generate", body([[1], [2]], n=2) | {"return_prompt_token_ids": True})
    order = [(each["prompt_token_ids"], each["meta_info"]["sampling_seed"]) for each in groups]
    assert order == [([1], 3), ([1], 4), ([2], 3), ([2], 4)]
    assert len(server.ok("/generate", body([[1]]))) == 1


def test_by_default_it_gives_128_tokens_and_no_logprobs(server):
    result = server.ok("/generate", {"text": "a", "sampling_params": {"ignore_eos": True}})
    assert len(result["output_ids"]) == 128
    assert "output_token_logprobs" not in result["meta_info"]


def test_a_stop_is_named_and_trimmed_unless_it_is_to_stay(server):
    def stopped(id, **params):
        request = body(logit_bias={id: 99}, ignore_eos=False, skip_special_tokens=False, **params)
        result = server.ok("/generate", request | {"return_text_in_logprobs": True})
        assert result["meta_info"]["finish_reason"]["type"] == "stop"
        spelled = "".join(text for _, _, text in result["meta_info"]["output_token_logprobs"])
        return result["meta_info"]["finish_reason"]["matched"], result["text"], spelled

    assert stopped(EOS) == (EOS, "", "<|end|>")
    assert stopped(EOS, no_stop_trim=True) == (EOS, "<|end|>", "<|end|>")
    assert stopped(97, stop_token_ids=[97]) == (97, "", "a")
    assert stopped(97, stop="aa") == ("aa", "", "aa")
    assert stopped(97, stop=["aa"], no_stop_trim=True, min_new_tokens=1) == ("aa", "aa", "aa")


def test_cached_tokens_are_counted_within_a_salt(server):
    def cached(stream=False, **salts):
        request = body(max_new_tokens=1) | salts
        last = (
            server.stream("/generate", request)[-1] if stream else server.ok("/generate", request)
        )
        return last["meta_info"]["cached_tokens"]

    assert cached(extra_key="sg") == 0
    assert cached(extra_key="sg") == cached(True, extra_key="sg") == len(PROMPT) - 1
    assert cached(extra_key="sg", cache_salt="other") == 0


def test_chunks_thin_out_as_they_grow_or_as_asked(start):
    def sizes(**params):
        chunks = server.stream("/generate", body(**params) | {"return_logprob": False})
        return [len(chunk["output_ids"]) for chunk in chunks]

    # A step with drafts may give several tokens, which stay in one chunk.
    with start("--speculation", "off") as server:
        assert sizes(stream_interval=3) == [3, 6, 8]
        long = sizes(max_new_tokens=800)
    assert long[-1] == 800 and max(b - a for a, b in itertools.pairwise(long)) == 3


def test_a_higher_priority_runs_first_and_leaving_aborts(narrow):
    with narrow.send("/generate", body(**ENDLESS)) as blocker:
        wait_for_samples(narrow, 1, 0)
        with narrow.send("/generate", body(**ENDLESS) | {"priority": 1}):
            wait_for_samples(narrow, 1, 1)
            with narrow.send("/generate", body() | {"priority": 2}) as urgent:
                wait_for_samples(narrow, 1, 2)
                blocker.close()
                assert len(json.load(urgent.getresponse())["output_ids"]) == 8
    wait_for(lambda: ended(narrow, "abort") == 2)
    wait_for_requests(narrow, 0)


def test_fields_without_effect_are_named(server):
    neutral = {"lora_path": None, "image_data": [], "return_hidden_states": False, "no_logs": False}
    assert ignored(server, body(regex=None, spaces_between_special_tokens=False) | neutral) == set()
    request = body(seed=1, custom_params={"return_top_p_token_ids": True, "x": 1})
    request |= {"text": "a", "novel": 1, "return_logprob": False, "top_logprobs_num": 1}
    custom = {"custom_params.x", "custom_params.return_top_p_token_ids"}
    assert ignored(server, request) == {"seed", "text", "novel", "top_logprobs_num"} | custom


@pytest.mark.parametrize(
    ("request_", "param"),
    [
        ({}, "input_ids"),
        ({"text": []}, "text"),
        (body([]), "input_ids"),
        (body("text"), "input_ids"),
        (body([10**6]), "input_ids"),
        (body(top_k=0), "top_k"),
        (body(top_p=0), "top_p"),
        (body(temperature=-1), "temperature"),
        (body(min_new_tokens=9), "min_new_tokens"),
        (body(sampling_seed=0.5), "sampling_seed"),
        (body(stop_regex="a"), "stop_regex"),
        (body() | {"lora_path": "adapter"}, "lora_path"),
        (body() | {"image_data": ["a"]}, "image_data"),
        (body() | {"token_ids_logprob": [1]}, "token_ids_logprob"),
        (body() | {"kv_transfer_params": {"do_remote_decode": True}}, "kv_transfer_params"),
        (body() | {"return_routed_experts": True}, "return_routed_experts"),
        (body() | {"logprob_start_len": len(PROMPT) + 1}, "logprob_start_len"),
        (body() | {"logprob_start_len": 0, "stream": True}, "stream"),
        (body() | {"top_logprobs_num": 2000}, "top_logprobs_num"),
        (body() | {"return_logprob": [True, True]}, "return_logprob"),
        (body() | {"rid": ["a", "b"]}, "rid"),
        (body() | {"rid": 1025 * "a"}, "rid"),
        (body() | {"sampling_params": [{}, {}]}, "sampling_params"),
        (body([[1], [2]]) | {"sampling_params": [{"n": 2}, {}]}, "n"),
    ],
)
def test_a_bad_field_is_refused_by_name(server, request_, param):
    assert_refused(server.call("/generate", request_), 400, param)


def test_the_key_and_the_queue_limit_hold(start):
    key = {"Authorization": "Bearer key"}
    with start("--api-key", "key", "--max-queued-samples", "3") as server:
        assert_refused(server.call("/generate", body()), 401, None)
        assert_refused(server.call("/generate", body([[1], [2]], n=2), key), 400, "n", "queued")
        with server.send("/generate", body(n=3, **ENDLESS), key):
            wait_for_samples(server, 3, 0)
            assert_refused(server.call("/generate", body(), key), 503, None, "full")
