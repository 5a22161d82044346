"""Settings, sampling and scoring."""

import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from chat_models import BOS, EOS, SECOND_EOS
from harness import serve
from tiny_models import VOCAB_SIZE, save_tiny
from transformers import AutoModelForCausalLM

import rollick
from rollick import Engine, SamplingParams

PARAMS = SamplingParams(n=3, seed=7, max_tokens=12, ignore_eos=True)
CHAT = [{"role": "user", "content": "hi"}]


def test_samples_equal_the_servers(engine, folder):
    settings = {"n": 3, "seed": 2**63 + 5, "max_tokens": 9, "temperature": 0.7, "top_p": 0.9}
    [output] = engine.generate([[5, 6, 7]], **settings)
    with serve(folder, "--threads", "1") as server:
        choices = server.generate([5, 6, 7], logprobs=0, **settings)["choices"]
    for completion, choice in zip(output.completions, choices, strict=True):
        assert completion.token_ids == choice["token_ids"]
        theirs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        assert completion.logprobs == np.float32(theirs).tolist()


@pytest.mark.parametrize(("precision", "numerics"), [("exact", "cpu-1"), ("fast", "cpu-fast-1")])
def test_speculation_changes_nothing_but_the_counts(folder, precision, numerics):
    outputs = []
    for speculation in ("off", "always"):
        with Engine(folder, device="cpu", precision=precision, speculation=speculation) as engine:
            outputs.append(engine.generate([[5, 6]], PARAMS)[0].completions)
            assert engine.info.numerics == numerics
            stats = engine.stats
        assert (0 < stats.accepted_tokens <= stats.drafted_tokens) == (speculation == "always")
    assert outputs[0] == outputs[1]
    with pytest.raises(ValueError, match="must be exact or fast"):
        Engine(folder, precision="bf16")


def test_sample_i_uses_seed_plus_i(engine):
    [group] = engine.generate([[5, 6]], PARAMS)
    each = [dataclasses.replace(PARAMS, seed=7 + i) for i in range(3)]
    alone = engine.generate([[5, 6]] * 3, each, n=1)
    assert [output.completions[0] for output in alone] == group.completions
    assert [output.index for output in alone] == [0, 1, 2]
    assert rollick.derive_seed(1, 2) == rollick.derive_seed(1, 2) != rollick.derive_seed(1, 3)
    assert rollick.random_seed() != rollick.random_seed()


def test_every_kind_of_prompt(engine):
    ids = [BOS, *b"hi"]
    kinds = [ids, tuple(ids), np.array(ids), torch.tensor(ids), "hi"]
    first, *others = engine.generate(kinds, PARAMS)
    assert all(other.completions == first.completions for other in others)
    assert engine.generate(torch.tensor([ids]), PARAMS) == [first]
    assert engine.generate([]) == []

    [chat] = engine.generate([CHAT], PARAMS, chat_template_kwargs={"terse": True})
    assert chat.prompt_token_ids == [BOS, *b"[user]hi", EOS, *b"[assistant]In short:"]
    assert engine.encode([CHAT], tools=[{"a": 1}])[0][:9] == [BOS, *b'{"a": 1}']


def test_optional_outputs_and_stops(engine):
    [plain] = engine.generate([[5, 6]], max_tokens=2)
    [completion] = plain.completions
    assert plain.prompt_logprobs is completion.top_logprobs is completion.sampling_mask is None

    [output] = engine.generate([[5, 6]], PARAMS, top_k=4, logprobs=4, return_sampling_mask=True)
    completion = output.completions[0]
    for place, top in enumerate(completion.top_logprobs):
        assert list(top.values()) == sorted(top.values(), reverse=True)
        assert sorted(top) == completion.sampling_mask[place]
        assert top[completion.token_ids[place]] == completion.logprobs[place]

    each = [SamplingParams(stop="aa"), SamplingParams(stop_token_ids=[97]), SamplingParams()]
    outputs = engine.generate([[5]] * 3, each, logit_bias={97: 100}, max_tokens=3)
    ends = [(c.text, c.finish_reason, c.stop_reason) for o in outputs for c in o.completions]
    assert ends == [("", "stop", "aa"), ("", "stop", 97), ("aaa", "length", None)]


def test_values_pickle_and_compare(engine):
    params = dataclasses.replace(PARAMS, logprobs=2, prompt_logprobs=1, logit_bias={3: 1.0})
    values = [params, engine.generate([[5, 6]], params), engine.score([[5, 6]], 2), engine.info]
    assert pickle.loads(pickle.dumps(values)) == values
    assert isinstance(pickle.loads(pickle.dumps(rollick.EngineError("x"))), rollick.EngineError)
    same = {SamplingParams(stop_token_ids=ids) for ids in ([1], (1,), np.array([1]))}
    assert len(same) == 1
    with pytest.raises(TypeError, match="each process"):
        pickle.dumps(engine)


def test_scores_match_sampling_and_transformers(engine, folder):
    completion = engine.generate([[5, 6]], PARAMS)[0].completions[0]
    ids = [5, 6, *completion.token_ids]
    score, lone = engine.score([ids, [5]], top_k=3)
    assert score.logprobs[1:] == completion.logprobs
    assert (lone.logprobs, lone.top_logprobs) == ([], [])
    model = AutoModelForCausalLM.from_pretrained(folder)
    best = model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1).topk(3)
    assert [list(top) for top in score.top_logprobs] == best.indices.tolist()
    ours = torch.tensor([list(top.values()) for top in score.top_logprobs])
    torch.testing.assert_close(ours, best.values, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("prompts", "arguments", "error", "message"),
    [
        ("hi", {}, TypeError, "list of prompts"),
        ([1, 2], {}, TypeError, "prompt 0: .*not int"),
        ([[1], []], {}, ValueError, "prompt 1: token_ids is empty"),
        ([[1], [VOCAB_SIZE]], {}, ValueError, "prompt 1: token_ids"),
        ([[1], [-1]], {}, ValueError, "prompt 1: token_ids"),
        ([[1], [1.5]], {}, TypeError, "prompt 1: token_ids"),
        ([[1], [{"content": "x"}]], {}, ValueError, r"prompt 1: messages\[0\]"),
        ([CHAT], {"chat_template_kwargs": {"unread": 1}}, ValueError, "unread"),
        (["hi"], {"tools": [{}]}, ValueError, "only to chat"),
        ([[1]], {"top_p": 0}, ValueError, "top_p"),
        ([[1]], {"top_k": -2}, ValueError, "top_k"),
        ([[1]], {"n": "2"}, TypeError, "n: invalid type.*u32$"),
        ([[1]], {"n": -1}, ValueError, "n: invalid value"),
        ([[1]], {"ignore_eos": None}, TypeError, "ignore_eos"),
        ([[1]], {"stop": ["a", 1]}, TypeError, r"stop\[1\]"),
        ([[1]], {"logit_bias": {1: "a"}}, TypeError, "logit_bias"),
        ([[1]], {"logit_bias": {1.5: 1}}, TypeError, "logit_bias"),
        ([[1]], {"logit_bias": {"a": 1}}, ValueError, "logit_bias"),
        ([[1]], {"logprobs_mode": "invalid type"}, ValueError, "logprobs_mode"),
        ([[1]], {"routed_experts_prompt_start": 1}, ValueError, "with enable_return_routed"),
        ([[1]], {"temperature": float("nan")}, ValueError, "temperature must be finite"),
        ([[1]], {"logprobs_mode": "cooked"}, ValueError, "logprobs_mode"),
        ([[1]], {"cache_salt": ""}, ValueError, "cache_salt"),
        ([[1]], {"max_new_tokens": 1}, TypeError, "max_new_tokens"),
        ([[1]], {"params": {"n": 1}}, TypeError, "not dict"),
        (["a" * 2**24], {}, ValueError, "far past the maximum context length"),
        ([[1]], {"params": [PARAMS] * 2}, ValueError, "2 params for 1 prompts"),
    ],
)
def test_bad_input_is_named_and_nothing_runs(engine, prompts, arguments, error, message):
    with pytest.raises(error, match=message):
        engine.generate(prompts, **arguments)
    engine.generate([[1]], max_tokens=1)
    assert engine.stats.prompt_tokens == 1


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"threads": 0}, ValueError, "threads must be positive"),
        ({"threads": "2"}, TypeError, "threads"),
        ({"max_num_seqs": 10**6}, ValueError, "^max_num_seqs must be 1 to"),
        ({"device": "tpu"}, ValueError, "no device"),
        ({"device": "cuda:999"}, rollick.EngineError, "."),
    ],
)
def test_bad_settings(folder, settings, error, message):
    with pytest.raises(error, match=message):
        Engine(folder, **settings)


def test_a_users_text_that_looks_like_a_flag_is_quoted_as_it_is(folder):
    name = "my --max-loras run"
    with Engine(folder, enable_lora=True) as engine, pytest.raises(ValueError, match=name):
        engine.unload_adapter(name)


def test_settings_apply_and_warnings_are_logged(folder, caplog):
    with Engine(folder, device=torch.device("cpu"), max_num_seqs=3, kv_cache_tokens=64) as engine:
        info = engine.info
    assert (info.max_num_seqs, info.max_model_len, info.eos_token_ids) == (3, 64, [EOS, SECOND_EOS])
    [record] = [record for record in caplog.records if record.name == "rollick"]
    assert record.levelname == "WARNING" and "raise kv_cache_tokens" in record.message


def test_without_a_model_or_a_tokenizer(tmp_path):
    with pytest.raises(ValueError, match="config.json"):
        Engine(tmp_path)
    with Engine(save_tiny(tmp_path)) as engine:
        assert engine.generate([[1]], PARAMS)[0].completions[0].text is None
        with pytest.raises(ValueError, match="no tokenizer"):
            engine.generate(["hi"])


def test_prefix_cache(engine):
    def cached(**arguments):
        return engine.generate([range(40)], max_tokens=1, **arguments)[0].cached_tokens

    assert (cached(), cached() > 0, cached(cache_salt="other")) == (0, True, 0)
    engine.reset_prefix_cache()
    assert cached() == 0


def test_threads_share_an_engine(engine):
    prompts = [[[id, 6]] for id in range(16)]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda prompt: engine.generate(prompt, PARAMS), prompts))
    assert together == [engine.generate(prompt, PARAMS) for prompt in prompts]


def test_a_trainers_spellings_are_taken(folder):
    assert SamplingParams(top_k=-1) == SamplingParams()
    with Engine(folder, threads=1, weight_version=0) as engine:
        assert engine.weight_version == "0"
        engine.update_weights(AutoModelForCausalLM.from_pretrained(folder), version=np.int64(3))
        assert engine.weight_version == "3"


@pytest.mark.parametrize(
    ("settings", "warns"),
    [({"seed": 1}, True), ({}, False), ({"seed": 1, "temperature": 0}, False)],
)
def test_copies_of_a_prompt_under_one_seed_get_a_warning(engine, caplog, settings, warns):
    engine.generate([[5], [6], [5], [5]], max_tokens=1, **settings)
    assert [said.startswith("prompts 0 and 2") for said in caplog.messages] == [True] * warns


def test_a_final_message_of_the_assistants_goes_on_or_gets_a_warning(engine, caplog):
    chat = [*CHAT, {"role": "assistant", "content": "Well, "}]
    [output] = engine.generate([chat], continue_final_message=True, max_tokens=1)
    assert output.prompt_token_ids[-18:] == [EOS, *b"[assistant]Well, "] and not caplog.messages
    engine.generate([CHAT, chat, chat], max_tokens=1)
    [said] = caplog.messages
    assert said.startswith("prompt 1: its last message is the assistant's")
