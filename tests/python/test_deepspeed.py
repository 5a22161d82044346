"""The DeepSpeed adapter: fresh weights, what it adds, and what it warns of or refuses."""

import os
from types import SimpleNamespace

import pytest
import torch
from rollout_models import VOCAB_SIZE, assert_same_batch, prompts, small_model, tokenizer, wrapped
from tiny_models import HYBRID, MIXTURE, randomize, tiny_config
from transformers import AutoModelForCausalLM, TopKLogitsWarper, TopPLogitsWarper

from rollick.deepspeed import (
    HybridEngineRollout,
    HybridEngineRolloutConfig,
    RolloutConfig,
    RolloutRequest,
    SamplingConfig,
    build_rollout,
)

DEVICE = os.environ.get("ROLLICK_TEST_DEVICE", "cuda-emulator")
REQUEST = RolloutRequest(*prompts())


@pytest.fixture
def model():
    return small_model()


def start(model, config=None, **settings):
    return HybridEngineRollout(wrapped(model), tokenizer(), config, threads=1, **settings)


def sample(rollout, request=REQUEST, **fields):
    return rollout.generate(request, SamplingConfig(8, **fields))


@pytest.mark.parametrize("sleep", [False, True])
def test_writes_that_no_version_counter_sees_reach_the_next_rollout(model, sleep):
    rollout = start(model, sleep=sleep)
    before, engine = sample(rollout, seed=1), rollout.rollick_engine
    for weight in model.parameters():
        weight.data.neg_()
    after = sample(rollout, seed=1)
    assert rollout.rollick_engine is engine and engine.is_sleeping == sleep
    assert_same_batch(after, sample(start(model), seed=1))
    assert not torch.equal(after.input_ids, before.input_ids)


@pytest.mark.parametrize("overrides", [MIXTURE, HYBRID], ids=["mixture", "hybrid"])
def test_mixtures_and_hybrids_give_the_greedy_tokens_of_their_present_weights(overrides):
    torch.manual_seed(0)
    config = tiny_config(vocab_size=VOCAB_SIZE, **overrides)
    model = AutoModelForCausalLM.from_config(config).eval()
    rollout = start(model)
    for _ in range(2):
        randomize(model)
        batch = sample(rollout, temperature=0, continuous_batch_size=3)
        for ids, mask in zip(batch.input_ids, batch.attention_mask.bool(), strict=True):
            count = int(mask[REQUEST.prompt_ids.size(1) :].sum())
            best = model(ids[mask][None, :-1]).logits[0].argmax(-1)
            assert torch.equal(ids[mask][-count:], best[-count:])


def test_another_module_or_type_starts_another_engine(model):
    rollout = start(model.bfloat16())
    sample(rollout)
    for other in (model.float(), small_model(num_hidden_layers=1)):
        other.lm_head.weight.data.mul_(1.001)
        rollout.engine.module = other
        batches = [sample(one, seed=1, logprobs=True) for one in (rollout, start(other))]
        assert torch.equal(batches[0].logprobs, batches[1].logprobs)


def test_torchs_seed_repeats_a_run_and_a_greedy_call_draws_nothing(model):
    rollout = start(model)
    torch.manual_seed(3)
    first, second = sample(rollout), sample(rollout)
    assert not torch.equal(first.input_ids, second.input_ids)
    torch.manual_seed(3)
    sample(rollout, temperature=0), sample(rollout, seed=9)
    assert_same_batch(sample(rollout), first)


def test_continuous_batching_gives_the_same_groups(model):
    rollout, fields = start(model), {"seed": 1, "n_samples_per_prompt": 5}
    expected = sample(rollout, **fields)
    assert torch.equal(
        sample(rollout, continuous_batch_size=2, **fields).input_ids, expected.input_ids
    )
    assert rollout.rollick_engine.info.max_num_seqs == 2


def test_copies_of_a_prompt_are_sampled_independently(model):
    copies = RolloutRequest(*(rows[:1].repeat(4, 1) for rows in prompts()))
    rollout = HybridEngineRollout(wrapped(model), tokenizer(eos=None), threads=1)
    batch = sample(rollout, copies, seed=0, n_samples_per_prompt=2, temperature=5)
    assert len(batch.input_ids.unique(dim=0)) == 8


@pytest.mark.parametrize(("mode", "divisor"), [(True, 1.0), ("processed", 0.7)])
def test_logprobs_are_the_models(model, mode, divisor):
    batch = sample(start(model), seed=1, temperature=0.7, logprobs=mode, continuous_batch_size=4)
    ids, mask = batch.input_ids, batch.attention_mask
    with torch.no_grad():
        logits = model(ids, mask, (mask.cumsum(1) - 1).clamp(min=0)).logits[:, 5:-1] / divisor
    expected = logits.log_softmax(-1).gather(-1, ids[:, 6:, None])[..., 0] * mask[:, 6:]
    assert not mask[:, 6:].all()
    torch.testing.assert_close(batch.logprobs, expected, atol=2e-4, rtol=0)


def test_top_p_of_zero_and_min_p_of_one_keep_only_the_best_token(model):
    rollout = start(model)
    best = sample(rollout, temperature=0)
    assert_same_batch(sample(rollout, top_p=0), best)
    model.generation_config.min_p = 1.0
    assert_same_batch(sample(rollout, top_k=10**6), best)


def two_token_odds(model, prompt, temperature, top_k, top_p):
    """By transformers, the probability of each pair of next tokens."""
    rows = torch.cat([prompt.repeat(VOCAB_SIZE, 1), torch.arange(VOCAB_SIZE)[:, None]], dim=1)
    with torch.no_grad():
        logits = model(rows).logits
    scores = torch.cat([logits[:1, -2], logits[:, -1]]) / temperature
    odds = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k)(None, scores)).softmax(-1)
    return (odds[0, :, None] * odds[1:]).flatten()


def p_value(counts, odds):
    """Of a chi-square test, with the rare outcomes pooled."""
    if counts[odds == 0].any():
        return 0.0
    expected = odds * counts.sum()
    rare = expected < 5
    seen, due = (torch.cat([x[~rare], x[rare].sum()[None]]) for x in (counts, expected))
    statistic = ((seen - due) ** 2 / due)[due > 0]
    return torch.special.gammaincc(torch.tensor((len(statistic) - 1) / 2), statistic.sum() / 2)


@pytest.mark.parametrize(
    ("graphs", "batch_size"),
    [(True, None), (False, 48), (True, 48)],
    ids=["graphs", "continuous", "both"],
)
def test_samples_follow_the_models_distribution_on_cuda(graphs, batch_size):
    model, prompt = small_model(num_hidden_layers=1).bfloat16().float(), torch.tensor([[3, 9]])
    config = HybridEngineRolloutConfig(use_graph_capture=graphs)
    sizes = {"max_num_seqs": 64, "kv_cache_tokens": 4096, "decode_steps": 1}
    rollout = HybridEngineRollout(
        wrapped(model), tokenizer(eos=None), config, device=DEVICE, **sizes
    )
    right = {"temperature": 1.6, "top_k": 5, "top_p": 0.8}
    # The second token comes from a decoding step, which is what a graph replays.
    sampling = SamplingConfig(
        2, **right, n_samples_per_prompt=600, continuous_batch_size=batch_size, seed=batch_size or 1
    )
    ids = rollout.generate(RolloutRequest(prompt, torch.ones_like(prompt)), sampling).input_ids
    counts = (ids[:, 2] * VOCAB_SIZE + ids[:, 3]).bincount(minlength=VOCAB_SIZE**2)

    engine = rollout.rollick_engine
    assert engine.info.numerics.startswith("cuda")
    assert engine.info.max_num_seqs == (batch_size or 64)
    assert (engine.stats.graph_steps > 0) == graphs
    assert p_value(counts, two_token_odds(model, prompt, **right)) > 1e-3
    for wrong in ({"temperature": 1.0}, {"top_k": VOCAB_SIZE}, {"top_p": 1.0}):
        assert p_value(counts, two_token_odds(model, prompt, **right | wrong)) < 1e-6


def test_options_without_effect_warn_once(model, caplog):
    config = HybridEngineRolloutConfig(True, use_shared_prefill=True, use_segki=True)
    rollout, sampling = start(model, config), SamplingConfig(2)
    sampling.num_beams = 2
    for _ in range(2):
        rollout.generate(REQUEST, sampling)
    assert caplog.messages == [
        "HybridEngineRolloutConfig sets use_segki, to no effect in Rollick",
        "SamplingConfig sets num_beams, to no effect in Rollick",
        "use_graph_capture has no effect on a CPU",
    ]


@pytest.mark.parametrize(
    ("name", "value"),
    [("no_repeat_ngram_size", 2), ("num_beams", 2), ("forced_eos_token_id", 0), ("typical_p", 0.5)],
)
def test_a_generation_setting_that_cannot_be_applied_is_refused(model, name, value):
    setattr(model.generation_config, name, value)
    with pytest.raises(ValueError, match=f"sets {name},"):
        sample(start(model))


def test_neutral_and_overridden_generation_settings_pass(model, caplog):
    expected = sample(start(model), seed=1)
    vars(model.generation_config).update(num_beams=1, min_length=0, top_k=1, chat_format="chatml")
    assert_same_batch(sample(start(model), seed=1), expected)
    assert not caplog.messages


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"n_samples_per_prompt": 0}, "n_samples_per_prompt"),
        ({"continuous_batch_size": 0}, "continuous_batch_size"),
        ({"top_p": -1}, "top_p"),
        ({"seed": -1}, "seed"),
        ({"logprobs": "all"}, "all"),
        ({"max_new_tokens": 40, "seed": 0}, "filled the context"),
    ],
)
def test_bad_sampling_settings_are_refused(model, fields, message):
    with pytest.raises(ValueError, match=message):
        sampling = SamplingConfig(**{"max_new_tokens": 2} | fields)
        start(model, max_model_len=8).generate(REQUEST, sampling)


def test_bad_arguments_are_refused(model):
    ids, mask = prompts()
    with pytest.raises(ValueError, match="2-D"):
        RolloutRequest(ids[0], mask[0])
    with pytest.raises(ValueError, match="mask"):
        RolloutRequest(ids, mask[1:])
    with pytest.raises(ValueError, match="prompt 1 is empty or padded on the right"):
        sample(start(model), RolloutRequest(ids, mask.flip(1)))
    with pytest.raises(ValueError, match="pad_token_id"):
        sample(HybridEngineRollout(wrapped(model), tokenizer(None, None)))
    with pytest.raises(ValueError, match="tensor parallelism"):
        HybridEngineRollout(SimpleNamespace(module=model, autotp_size=lambda: 2), tokenizer())
    with pytest.raises(ValueError, match="vllm"):
        build_rollout(RolloutConfig("vllm"), wrapped(model), tokenizer())
    with pytest.raises(TypeError, match="no_graphs"):
        start(model, no_graphs=True)
    with pytest.raises(TypeError, match="enable_return_routed_experts"):
        start(model, enable_return_routed_experts=True)
