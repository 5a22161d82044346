"""Against the real DeepSpeed. test_deepspeed_processes.py runs these under transformers 4 too."""

import dataclasses
import importlib
import os

import pytest
import torch
import transformers
from rollout_models import EOS, PAD, assert_same_batch, prompts, small_model, tokenizer, wrapped

import rollick.deepspeed as ours

os.environ["DS_ACCELERATOR"] = "cpu"
theirs = pytest.importorskip("deepspeed.runtime.rollout.hybrid_engine_rollout")
their_package = pytest.importorskip("deepspeed.runtime.rollout")

WIDTH = 6
both_paths = pytest.mark.parametrize("batch_size", [None, 3], ids=["default", "continuous"])


def greedy(batch_size, **fields):
    return theirs.SamplingConfig(12, temperature=0, continuous_batch_size=batch_size, **fields)


def compare(model, tokens, rows, sampling):
    """Both get DeepSpeed's own objects."""
    request = theirs.RolloutRequest(*rows)
    expected = theirs.HybridEngineRollout(wrapped(model), tokens).generate(request, sampling)
    actual = ours.HybridEngineRollout(wrapped(model), tokens, threads=1).generate(request, sampling)
    assert_same_batch(actual, expected)
    return actual.input_ids[:, WIDTH:], actual.attention_mask[:, WIDTH:]


@both_paths
def test_a_sampled_pad_id_is_hidden_except_under_continuous_batching(batch_size):
    ids, mask = compare(small_model(), tokenizer(eos=None), prompts(), greedy(batch_size))
    assert set(mask[ids == PAD].tolist()) == {0 if batch_size is None else 1}


@both_paths
@pytest.mark.parametrize("pad", [EOS, None])
def test_the_first_eos_is_visible_though_it_pads_too(batch_size, pad):
    ids, mask = compare(small_model(), tokenizer(pad), prompts(pad=EOS), greedy(batch_size))
    assert set(mask[ids == EOS].tolist()) == {0, 1}


@both_paths
def test_every_eos_id_stops_and_the_batch_ends_with_its_longest_row(batch_size):
    model = small_model()
    model.generation_config.eos_token_id = [0, 3, 7, 9, 11, 12, -1, 99]
    ids, mask = compare(model, tokenizer(), prompts(), greedy(batch_size))
    assert ids.size(1) < 12 and len(set(mask.sum(1).tolist())) > 1


@both_paths
@pytest.mark.parametrize("penalty", [0.6, 1.8])
def test_the_repetition_penalty_comes_from_the_model(batch_size, penalty):
    model, rows = small_model(), prompts([WIDTH] * 8)
    plain, _ = compare(model, tokenizer(eos=None), rows, greedy(batch_size))
    model.generation_config.repetition_penalty = penalty
    penalized, _ = compare(model, tokenizer(eos=None), rows, greedy(batch_size))
    assert not torch.equal(plain, penalized)


@both_paths
def test_padding_is_exempt_from_the_penalty(batch_size, caplog):
    model = small_model()
    model.generation_config.repetition_penalty = 1.8
    if not transformers.__version__.startswith("4."):
        compare(model, tokenizer(), prompts(), greedy(batch_size))
        assert "exempts masked tokens" not in caplog.text
        return
    # Here DeepSpeed penalizes the padding, so it is the reference only for rows that have none.
    (ids, mask), sampling = prompts(), greedy(batch_size)
    rollout = ours.HybridEngineRollout(wrapped(model), tokenizer(), threads=1)
    reference = theirs.HybridEngineRollout(wrapped(model), tokenizer())
    batch = rollout.generate(theirs.RolloutRequest(ids, mask), sampling)
    assert "exempts masked tokens" in caplog.text
    for row, start in enumerate((mask == 0).sum(1).tolist()):
        alone = theirs.RolloutRequest(ids[row, None, start:], mask[row, None, start:])
        [expected] = reference.generate(alone, sampling).input_ids.tolist()
        assert batch.input_ids[row, start : start + len(expected)].tolist() == expected


def test_a_prompts_samples_are_neighbours():
    ids, _ = compare(small_model(), tokenizer(), prompts(), greedy(None, n_samples_per_prompt=3))
    assert len(ids) == 24


@both_paths
@pytest.mark.parametrize("dtype", [torch.bool, torch.int32])
def test_masks_of_other_types_and_with_holes(batch_size, dtype):
    ids, mask = prompts()
    mask[0, 2] = mask[4, 3:5] = 0
    compare(small_model(), tokenizer(), (ids.int(), mask.to(dtype)), greedy(batch_size))


@pytest.mark.parametrize(
    "setting", [{"min_new_tokens": 9}, {"min_length": 15}, {"suppress_tokens": [EOS, 7]}], ids=str
)
def test_other_generation_settings_apply_only_on_the_default_path(setting, caplog):
    model, rows = small_model(), prompts()
    plain, _ = compare(model, tokenizer(), rows, greedy(None))
    model.generation_config.update(**setting)
    changed, _ = compare(model, tokenizer(), rows, greedy(None))
    assert not torch.equal(plain, changed) and "to no effect" not in caplog.text
    # No reference here: DeepSpeed's continuous batching applies them to a row's first token alone.
    rollout = ours.HybridEngineRollout(wrapped(model), tokenizer(), threads=1)
    batch = rollout.generate(theirs.RolloutRequest(*rows), greedy(3))
    assert torch.equal(batch.input_ids[:, WIDTH:], plain)
    assert f"sets {next(iter(setting))}, to no effect" in caplog.text


@both_paths
def test_profiles_have_deepspeeds_keys_and_counts(batch_size):
    model, config = small_model(), theirs.HybridEngineRolloutConfig(enable_profiling=True)
    reference = theirs.HybridEngineRollout(wrapped(model), tokenizer(), config)
    rollout = ours.HybridEngineRollout(wrapped(model), tokenizer(), config, threads=1)
    for one in (reference, rollout):
        one.generate(theirs.RolloutRequest(*prompts()), greedy(batch_size))
    expected, actual = reference.get_last_profile(), rollout.get_last_profile()
    assert actual.keys() == expected.keys() | {"weight_sync_ms", "graph_steps", "eager_steps"}
    counts = [key for key in expected if key.endswith(("_size", "_length", "_tokens", "_prompt"))]
    assert [actual[key] for key in counts] == [expected[key] for key in counts]
    stats = [set(one.get_last_continuous_stats() or ()) for one in (reference, rollout)]
    assert stats[0] == stats[1]


@pytest.mark.parametrize(
    "name", [name for name in ours.__all__ if dataclasses.is_dataclass(getattr(ours, name))]
)
def test_fields_have_deepspeeds_order_and_defaults(name):
    def fields(kind):
        return [(field.name, field.default) for field in dataclasses.fields(kind)]

    expected = fields(getattr(theirs, name, None) or getattr(their_package, name))
    assert fields(getattr(ours, name))[: len(expected)] == expected


def test_deepspeeds_training_targets_come_from_our_batch():
    config = their_package.RolloutConfig()
    rollout = ours.build_rollout(config, wrapped(small_model()), tokenizer(), threads=1)
    batch = rollout.generate(ours.RolloutRequest(*prompts()), ours.SamplingConfig(5))
    targets = their_package.ResponseTokenBatch.from_rollout(batch)
    assert targets.response_mask.sum() == batch.attention_mask[:, WIDTH:].sum()


def test_all_that_deepspeed_exports_can_be_imported_from_rollick():
    theirs, ours = map(importlib.import_module, ["deepspeed.runtime.rollout", "rollick.deepspeed"])
    assert [name for name in theirs.__all__ if not hasattr(ours, name)] == []
    assert ours.generalized_jsd_loss is theirs.generalized_jsd_loss
