"""Logprobs against transformers in f32."""

import os
import random

import pytest
import torch
from harness import ROOT, serve
from huggingface_hub import snapshot_download
from reference import assert_fast_is_far_closer_than_bf16, assert_matches_transformers
from safetensors.torch import load_file, save_file
from tiny_models import (
    DELTA_NET,
    EXPERTS,
    HYBRID,
    MIXTURE,
    SHARED_EXPERT,
    VOCAB_SIZE,
    edit_config,
    save_tiny,
)
from transformers import PreTrainedTokenizerFast

PROMPT = random.Random(0).choices(range(VOCAB_SIZE), k=150)
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}

GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.7,
    "attention_multiplier": 0.17,
    "logits_scaling": 1.7,
}
WIDE_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
GEMMA = {
    "model_type": "gemma3_text",
    "head_dim": 24,
    "query_pre_attn_scalar": 90,
    "sliding_window": 29,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    # Its norms add one to their weights, and a tied head would then give huge logits.
    "tie_word_embeddings": False,
}


def prose(model, length):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(model)
    prompt = tokenizer.encode((ROOT / "LICENSE").read_text())[:length]
    assert len(prompt) == length
    return prompt


def test_a_real_model(real_model):
    assert_matches_transformers(real_model, prose(real_model, 1200), new_tokens=100)


def test_a_real_model_in_fast(real_model):
    assert_fast_is_far_closer_than_bf16(real_model, prose(real_model, 100), new_tokens=100)


large = pytest.mark.skipif(
    not os.environ.get("ROLLICK_TEST_LARGE_MODELS"),
    reason="it downloads 3 GB; `make test-large` runs it",
)
LARGE_MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def download(name):
    return snapshot_download(name, allow_patterns=["*.json", "*.safetensors"])


@large
@pytest.mark.parametrize("name", [LARGE_MIXTURE, "allenai/OLMo-2-0425-1B-Instruct"])
def test_a_large_real_model(name):
    model = download(name)
    assert_matches_transformers(model, prose(model, 1200), new_tokens=100)


@large
@pytest.mark.parametrize("name", [LARGE_MIXTURE, "HuggingFaceTB/SmolLM2-1.7B-Instruct"])
def test_a_large_real_model_in_fast(name):
    model = download(name)
    assert_fast_is_far_closer_than_bf16(model, prose(model, 100), new_tokens=100)


FAMILIES = {
    "llama": {},
    "llama3 rope, biases, bf16, sharded": {
        "rope_parameters": LLAMA3 | {"rope_theta": 500_000.0},
        "attention_bias": True,
        "mlp_bias": True,
        "dtype": torch.bfloat16,
        "max_shard_size": "100KB",
    },
    "llama, linear rope, no grouping, narrow heads": {
        "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 10_000.0},
        "num_key_value_heads": 6,
        "head_dim": 6,
    },
    "qwen2, tied, f16": {
        "model_type": "qwen2",
        "tie_word_embeddings": True,
        "dtype": torch.float16,
    },
    "qwen2, some layers sliding": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 24,
        "max_window_layers": 1,
    },
    "qwen3": {"model_type": "qwen3", "num_key_value_heads": 1},
    "qwen3, yarn": {
        "model_type": "qwen3",
        "head_dim": 32,
        "attention_bias": True,
        "rope_parameters": YARN | {"rope_theta": 1e6},
    },
    "qwen3, yarn with every option": {
        "model_type": "qwen3",
        "head_dim": 32,
        "rope_parameters": YARN
        | {"rope_theta": 1e4, "beta_fast": 8, "beta_slow": 2, "truncate": False}
        | {"mscale": 1.0, "mscale_all_dim": 0.7},
    },
    "mistral, sliding": {"model_type": "mistral", "sliding_window": 37, "head_dim": 80},
    "mistral, no window": {"model_type": "mistral", "sliding_window": None},
    "qwen3_moe, a dense layer": MIXTURE,
    "qwen3_moe, every other layer, sliding, bf16": MIXTURE
    | {"mlp_only_layers": [], "decoder_sparse_step": 2, "norm_topk_prob": False}
    | {"use_sliding_window": True, "sliding_window": 33, "dtype": torch.bfloat16},
    "qwen2_moe": {"model_type": "qwen2_moe", "use_sliding_window": True, "sliding_window": 33}
    | EXPERTS
    | SHARED_EXPERT,
    "mixtral, sliding, f16": {"model_type": "mixtral", "sliding_window": 50, "dtype": torch.float16}
    | WIDE_EXPERTS,
    "olmoe, clipped": {"model_type": "olmoe", "clip_qkv": 1.5, "num_experts": 19},
    "granitemoe, tied": {"model_type": "granitemoe", "tie_word_embeddings": True}
    | GRANITE
    | WIDE_EXPERTS,
    "granite, biases": {"model_type": "granite", "attention_bias": True, "mlp_bias": True}
    | GRANITE,
    "olmo2": {"model_type": "olmo2"},
    "smollm3, sliding where it has no rope": {"model_type": "smollm3", "no_rope_layer_interval": 2}
    | {"use_sliding_window": True, "sliding_window": 20},
    "gemma3_text": GEMMA,
    "qwen3_5, bf16": {"model_type": "qwen3_5_text", "dtype": torch.bfloat16} | DELTA_NET,
    "qwen3_5, yarn, biases, two taps, keys wider than a tile of KV": {"model_type": "qwen3_5_text"}
    | DELTA_NET
    | {"attention_bias": True, "linear_conv_kernel_dim": 2, "linear_key_head_dim": 100}
    | {"rope_parameters": YARN | {"rope_theta": 1e4, "partial_rotary_factor": 0.5}},
    "qwen3_5_moe": HYBRID,
    "qwen3_next": HYBRID | {"model_type": "qwen3_next", "mlp_only_layers": [2]},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tiny_model_of_each_family(tmp_path, family):
    assert_matches_transformers(save_tiny(tmp_path, **FAMILIES[family]), PROMPT)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tiny_model_of_each_family_in_fast(tmp_path, family):
    # With random weights, one flipped expert outweighs the rounding of all the other tokens.
    model = save_tiny(tmp_path, **FAMILIES[family])
    assert_fast_is_far_closer_than_bf16(model, PROMPT, same_experts=True)


def test_every_spelling_of_a_config_gives_the_same_logprobs(tmp_path):
    theta = {"rope_theta": 500_000.0}
    save_tiny(tmp_path, dtype=torch.bfloat16, rope_parameters=LLAMA3 | theta)
    with serve(tmp_path) as server:
        expected = server.score(PROMPT)
    legacy = {("type" if key == "rope_type" else key): value for key, value in LLAMA3.items()}
    keys = ["rope_parameters", "rope_scaling", "rope_theta", "dtype", "torch_dtype"]
    for spelling in [
        theta | {"rope_scaling": LLAMA3, "torch_dtype": "bfloat16"},
        theta | {"rope_scaling": legacy, "dtype": "bfloat16"},
        theta | {"rope_parameters": LLAMA3},
        {"rope_parameters": LLAMA3 | theta, "rope_scaling": None, "rope_theta": 10_000.0},
        {"rope_parameters": {"rope_type": "default"} | theta, "rope_scaling": LLAMA3},
    ]:
        edit_config(tmp_path, remove=keys, **spelling)
        with serve(tmp_path) as server:
            assert server.score(PROMPT) == expected, spelling


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_theta": 5e5, "rope_scaling": LLAMA3},
        {"rope_theta": 5e5, "rope_parameters": YARN, "original_max_position_embeddings": 32},
        {"rope_parameters": YARN | {"rope_theta": 1e4, "truncate": None}},
    ],
)
def test_a_mixed_config_means_what_it_does_to_transformers(tmp_path, changes):
    edit_config(save_tiny(tmp_path), **changes)
    assert_matches_transformers(tmp_path, PROMPT)


@pytest.mark.parametrize(
    ("family", "removed", "changes"),
    [
        (
            GEMMA,
            ["rope_parameters", "layer_types"],
            {"rope_theta": 5e4, "rope_local_base_freq": 300.0, "sliding_window_pattern": 2}
            | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        ),
        (MIXTURE, ["num_local_experts", "rope_parameters"], {"num_experts": 7}),
        ({"model_type": "mixtral"}, ["rope_parameters", "rms_norm_eps", "num_experts_per_tok"], {}),
        (
            {"model_type": "smollm3", "num_hidden_layers": 4},
            ["rope_parameters", "no_rope_layers"],
            {},
        ),
        (
            HYBRID | {"layer_types": None},
            ["rope_parameters", "partial_rotary_factor", "layer_types"],
            {},
        ),
    ],
)
def test_older_keys_and_absent_ones_mean_what_they_do_to_transformers(
    tmp_path, family, removed, changes
):
    edit_config(save_tiny(tmp_path, **family), remove=removed, **changes)
    assert_matches_transformers(tmp_path, PROMPT)


def test_an_unknown_rope_type_is_refused_by_name(tmp_path):
    edit_config(save_tiny(tmp_path), rope_parameters={"rope_type": "longrope"})
    with pytest.raises(RuntimeError, match='"longrope" is not supported'), serve(tmp_path):
        pass


@pytest.mark.parametrize("head_is_stored", [False, True])
def test_tied_embeddings_before_and_after_a_change_of_the_embedding_alone(tmp_path, head_is_stored):
    path = save_tiny(tmp_path, tie_word_embeddings=True) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    embedding = tensors["model.embed_tokens.weight"]
    assert "lm_head.weight" not in tensors
    if head_is_stored:
        tensors["lm_head.weight"] = embedding.clone()
    for _ in range(2):
        save_file(tensors, path, {"format": "pt"})
        assert_matches_transformers(tmp_path, PROMPT)
        embedding += 0.05 * torch.randn_like(embedding)
