"""Logprobs against transformers in f32."""

import os
import random

import pytest
import torch
from families import FAMILIES, GEMMA, LLAMA3, YARN
from harness import ROOT, serve
from published_models import download
from reference import assert_fast_is_far_closer_than_bf16, assert_matches_transformers
from safetensors.torch import load_file, save_file
from tiny_models import HYBRID, MIXTURE, VOCAB_SIZE, edit_config, save_tiny
from transformers import PreTrainedTokenizerFast

PROMPT = random.Random(0).choices(range(VOCAB_SIZE), k=150)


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


@pytest.mark.slow
@large
@pytest.mark.parametrize("name", [LARGE_MIXTURE, "allenai/OLMo-2-0425-1B-Instruct"])
def test_a_large_real_model(name):
    model = download(name)
    assert_matches_transformers(model, prose(model, 1200), new_tokens=100)


@pytest.mark.slow
@large
@pytest.mark.parametrize("name", [LARGE_MIXTURE, "HuggingFaceTB/SmolLM2-1.7B-Instruct"])
def test_a_large_real_model_in_fast(name):
    model = download(name)
    assert_fast_is_far_closer_than_bf16(model, prose(model, 100), new_tokens=100)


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
