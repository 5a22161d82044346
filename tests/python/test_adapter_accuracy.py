"""Adapters against real PEFT in f32."""

import copy
import json

import peft
import pytest
import torch
from families import FAMILIES
from harness import ROOT
from lora_models import IDS, SETTINGS, adapted, assert_serves, scores
from reference import assert_close, logprobs
from safetensors.torch import load_file, save_file
from test_live_model import with_vision_tower
from tiny_models import HYBRID, MIXTURE, save_tiny
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollick import Engine, base_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

FUSED = ["experts.gate_up_proj", "experts.down_proj"]
MIXTRAL = FAMILIES["mixtral, sliding, f16"]
TIED = {"model_type": "qwen2", "tie_word_embeddings": True}


def load(folder, **overrides):
    return AutoModelForCausalLM.from_pretrained(save_tiny(folder, **overrides), dtype=torch.float32)


def assert_saved_and_live_match(model, base, saved):
    """`base` is the folder of the model's base."""
    model.save_pretrained(saved, save_embedding_layers=False)
    with Engine(base, **SETTINGS) as engine:
        assert engine.load_adapter("saved", saved) == engine.load_adapter("live", model)
        assert_serves(engine, "saved", model.float())
        expected = scores(engine, "saved")
        assert torch.equal(scores(engine, "live"), expected)
    with Engine.from_transformers(base_of(model), **SETTINGS) as engine:
        engine.load_adapter("live", model)
        assert torch.equal(scores(engine, "live"), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_all_linear_on_each_family(tmp_path, family):
    model = adapted(load(tmp_path, **FAMILIES[family]))
    assert_saved_and_live_match(model, tmp_path, tmp_path / "adapter")


@pytest.mark.parametrize(
    "family", [name for name, one in FAMILIES.items() if any("experts" in key for key in one)]
)
def test_routers_and_fused_experts_of_each_mixture(tmp_path, family):
    base = load(tmp_path, **FAMILIES[family])
    routers = [
        f"{name}.weight" for name, one in base.named_modules() if "Router" in type(one).__name__
    ]
    assert routers
    model = adapted(base, target_modules=[], target_parameters=FUSED + routers)
    assert_saved_and_live_match(model, tmp_path, tmp_path / "adapter")


CASES = {
    "a head of its own": ({}, {"target_modules": ["lm_head"]}),
    "a tied head": (TIED, {"target_modules": ["lm_head", "v_proj"]}),
    "a scaled head": (FAMILIES["granitemoe, tied"], {"target_modules": ["lm_head"]}),
    "rsLoRA": ({}, {"use_rslora": True}),
    "patterns": (
        {},
        {
            "rank_pattern": {"layers.1.self_attn.q_proj": 1, "q_proj": 7, "^model.layers.0.*": 2},
            "alpha_pattern": {"up_proj": 11, r"layers\.[12]\.self_attn\.(k|v)_proj": 0.5},
        },
    ),
    "patterns on parameters, with rsLoRA": (
        MIXTURE,
        {
            "target_modules": ["o_proj"],
            "target_parameters": [*FUSED, "gate.weight"],
            "rank_pattern": {"experts.down_proj": 2, "gate.weight": 4},
            "alpha_pattern": {"gate_up_proj": 9, "gate.weight": 1},
            "use_rslora": True,
        },
    ),
    "some layers": ({}, {"target_modules": ["k_proj", "up_proj"], "layers_to_transform": [0, 2]}),
    "excluded modules": ({}, {"exclude_modules": ["layers.1.mlp.gate_proj"]}),
    "a regular expression": ({}, {"target_modules": r".*\.1\..*_proj"}),
    "PEFT's conversion of experts' names": (
        MIXTURE,
        {"target_modules": ["gate_proj", "up_proj", "down_proj", "gate"]},
    ),
    "PEFT's conversion of Mixtral's": (MIXTRAL, {"target_modules": ["w1", "w2", "w3", "gate"]}),
    "DeltaNet's gates alone": (HYBRID, {"target_modules": ["in_proj_a", "in_proj_b", "in_proj_z"]}),
    "DeltaNet's grouped projections": (
        FAMILIES["qwen3_next"],
        {"target_modules": ["in_proj_qkvz", "in_proj_ba"]},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_targets_ranks_and_scales(tmp_path, case):
    overrides, settings = copy.deepcopy(CASES[case])
    model = adapted(load(tmp_path, **overrides), **settings)
    assert_saved_and_live_match(model, tmp_path, tmp_path / "adapter")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_an_adapter_in_16_bits(tmp_path, dtype):
    model = adapted(load(tmp_path, dtype=dtype))
    # Not the buffers: rounded rope frequencies would make it another model.
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    assert_saved_and_live_match(model, tmp_path, tmp_path / "adapter")
    saved = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    assert {tensor.dtype for tensor in saved.values()} == {dtype}


@pytest.mark.parametrize("targets", ["all-linear", ["lm_head", "in_proj_qkv", "q_proj", "qkv"]])
def test_a_checkpoint_with_a_vision_tower(tmp_path, targets):
    base = with_vision_tower(tied=True)
    base.save_pretrained(tmp_path)
    model = adapted(base, target_modules=targets)
    assert any("visual" in name and "lora" in name for name, _ in model.named_parameters())
    assert_saved_and_live_match(model, tmp_path, tmp_path / "adapter")


@pytest.mark.parametrize(
    ("overrides", "targets"),
    [(MIXTURE, ["gate_proj", "up_proj", "down_proj"]), (MIXTRAL, ["w1", "w2", "w3"])],
    ids=["qwen3_moe", "mixtral"],
)
def test_experts_one_by_one_as_transformers_4_had_them(tmp_path, overrides, targets):
    base, saved, tensors = load(tmp_path, **overrides), tmp_path / "adapter", {}
    peft.LoraConfig(r=3, lora_alpha=5, target_modules=targets).save_pretrained(saved)
    for name, weight in load_file(tmp_path / "model.safetensors").items():
        if name.split(".")[-2] in targets:
            module = "base_model.model." + name.removesuffix(".weight")
            tensors[f"{module}.lora_A.weight"] = 0.1 * torch.randn(3, weight.shape[1])
            tensors[f"{module}.lora_B.weight"] = 0.1 * torch.randn(weight.shape[0], 3)
    assert any(".experts.4." in name for name in tensors)
    save_file(tensors, saved / "adapter_model.safetensors")
    config = json.loads((saved / "adapter_config.json").read_text())
    # PEFT fuses them as it loads.
    model = peft.PeftModel.from_pretrained(base, saved)
    with Engine(tmp_path, **SETTINGS) as engine:
        assert engine.load_adapter("saved", saved) == engine.load_adapter("given", tensors, config)
        engine.load_adapter("live", model)
        assert_serves(engine, "saved", model)
        assert_serves(engine, "live", model)


def shares_of_one_step(folder, ids):
    """How much of one small Adam step the engine shows, with the adapter unmerged and merged.

    A share is the slope, through the origin, of the engine's shift in each token's logprob on the
    trainer's. The step is taken in bf16, but the trainer's shift is computed in f32 over the same
    values, since its own rounding would be larger than the shift.
    """
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear"))
    batch = torch.tensor([ids])
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=1e-5)
    model(batch, labels=batch).loss.backward()
    optimizer.step()

    with Engine.from_transformers(base_of(model), **SETTINGS) as engine:
        before = scores(engine, ids=ids)
        engine.load_adapter("stepped", model)
        unmerged = scores(engine, "stepped", ids)
        engine.update_weights(model)
        merged = scores(engine, ids=ids)

    after = logprobs(model.float(), ids)[0]
    with model.disable_adapter():
        shift = after - logprobs(model, ids)[0]
    assert_close(unmerged, after)
    shares = [float((one - before) @ shift / (shift @ shift)) for one in (unmerged, merged)]
    missed = [float((one - before - shift).norm() / shift.norm()) for one in (unmerged, merged)]
    print(f"mean shift {shift.abs().mean():.1e}; unmerged, merged: {shares=}, {missed=}")
    # A slope alone would pass a shift that is right on average and wrong at each token.
    assert missed[0] <= 0.05
    return shares


def assert_only_merging_loses_the_step(folder, ids):
    unmerged, merged = shares_of_one_step(folder, ids)
    assert 0.95 <= unmerged <= 1.05
    assert merged < 0.5


def test_one_small_step_shows_unless_it_is_merged(tmp_path):
    assert_only_merging_loses_the_step(save_tiny(tmp_path, dtype=torch.bfloat16), IDS)


def test_so_it_does_on_a_real_model(real_model):
    ids = AutoTokenizer.from_pretrained(real_model).encode((ROOT / "LICENSE").read_text())
    assert_only_merging_loses_the_step(real_model, ids[:96])
