"""The ways in which transformers stores mixtures and hybrids."""

import random
import shutil

import pytest
import torch
from harness import serve
from reference import assert_matches_transformers
from safetensors.torch import load_file, save_file
from tiny_models import DELTA_NET, HYBRID, MIXTURE, VOCAB_SIZE, randomize, save_tiny, tiny_config
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

PROMPT = random.Random(0).choices(range(VOCAB_SIZE), k=70)


def identity(server):
    return server.ok("/v1/models")["data"][0]["fingerprint"], server.score(PROMPT)


@pytest.mark.parametrize(
    "family",
    [MIXTURE, {"model_type": "mixtral"}, {"model_type": "granitemoe"}],
    ids=lambda family: family["model_type"],
)
def test_a_checkpoint_and_a_state_dict_are_one_model(tmp_path, family):
    saved, live = save_tiny(tmp_path / "saved", **family), tmp_path / "live"
    shutil.copytree(saved, live)
    tensors = AutoModelForCausalLM.from_pretrained(saved).state_dict()
    assert any(name.endswith("experts.gate_up_proj") for name in tensors)
    assert set(tensors) != set(load_file(saved / "model.safetensors"))
    save_file(tensors, live / "model.safetensors")
    with serve(saved) as one, serve(live) as other:
        assert identity(one) == identity(other)


@pytest.mark.parametrize(
    "family",
    [{"model_type": "qwen3_5_text", "tie_word_embeddings": True} | DELTA_NET, HYBRID],
    ids=lambda family: family["model_type"],
)
def test_a_multimodal_checkpoint_is_its_text_model(tmp_path, family):
    text = tiny_config(**family)
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    config = AutoConfig.for_model(
        family["model_type"].removesuffix("_text"),
        text_config=text.to_dict(),
        vision_config=vision | {"out_hidden_size": text.hidden_size},
        tie_word_embeddings=text.tie_word_embeddings,
    )
    torch.manual_seed(0)
    whole, alone = tmp_path / "whole", tmp_path / "alone"
    randomize(AutoModelForImageTextToText.from_config(config)).save_pretrained(whole)
    tensors = load_file(whole / "model.safetensors") | {"mtp.fc.weight": torch.ones(2, 2)}
    assert {"model.language_model.norm.weight", "model.visual.pos_embed.weight"} <= set(tensors)
    save_file(tensors, whole / "model.safetensors", {"format": "pt"})
    assert_matches_transformers(whole, PROMPT, loader=AutoModelForImageTextToText)

    AutoModelForCausalLM.from_pretrained(whole).save_pretrained(alone)
    with serve(whole) as one, serve(alone) as other:
        assert identity(one) == identity(other)
        assert "not loaded" not in one.log
