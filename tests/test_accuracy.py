"""Logprobs against transformers in f32."""

import random

import pytest
import torch
from harness import ROOT, serve
from safetensors.torch import load_file, save_file
from tiny_models import VOCAB_SIZE, edit_config, save_tiny
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

PROMPT = random.Random(0).choices(range(VOCAB_SIZE), k=150)
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


def assert_matches_transformers(model, prompt, new_tokens=40):
    """Compares the scores of the prompt, and those of a sample that continues it."""
    with serve(model, "--device", "cpu") as server:
        got = server.score(prompt)
        reply = server.generate(prompt, max_tokens=new_tokens, ignore_eos=True, logprobs=0, seed=0)
    choice = reply["choices"][0]
    got += [entry["logprob"] for entry in choice["logprobs"]["content"]]

    ids = torch.tensor([prompt + choice["token_ids"]])
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)(ids).logits
    expected = logits[0, :-1].log_softmax(-1).gather(-1, ids[0, 1:, None])[:, 0]
    error = (torch.tensor(got) - expected).abs()
    print(f"{len(got)} logprobs: mean error {error.mean():.1e}, worst {error.max():.1e}")
    assert error.mean() <= 1e-4
    assert error.max() <= 2e-3


def test_a_real_model_past_1000_tokens(real_model):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(real_model)
    prompt = tokenizer.encode((ROOT / "LICENSE").read_text())[:1200]
    assert len(prompt) == 1200
    assert_matches_transformers(real_model, prompt, new_tokens=100)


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
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tiny_model_of_each_family(tmp_path, family):
    assert_matches_transformers(save_tiny(tmp_path, **FAMILIES[family]), PROMPT)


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
