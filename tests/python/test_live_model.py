"""Real transformers models, inside real wrappers and adapters."""

import types

import peft
import pytest
import torch
from tiny_models import DELTA_NET, EXPERTS, HYBRID, MIXTURE, randomize, save_tiny, tiny_config
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Qwen3_5Config,
    Qwen3_5ForConditionalGeneration,
)

from rollick import Engine, named_weights
from rollick._live_model import iter_weights, parameter_addresses

IDS = list(range(3, 30))
FUSED_AND_ROUTER = ["experts.gate_up_proj", "experts.down_proj", "mlp.gate.weight"]
FEW_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
ROUTED = [
    MIXTURE,
    HYBRID,
    HYBRID | {"model_type": "qwen3_next"},
    {"model_type": "qwen2_moe"} | EXPERTS | {"shared_expert_intermediate_size": 52},
    {"model_type": "olmoe", "num_experts": 5, "num_experts_per_tok": 2, "eos_token_id": 2},
    {"model_type": "mixtral"} | FEW_EXPERTS,
    {"model_type": "granitemoe"} | FEW_EXPERTS,
]


@pytest.fixture
def tied(tmp_path):
    save_tiny(tmp_path, "qwen2", tie_word_embeddings=True)
    return AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.fixture
def process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def build(overrides):
    torch.manual_seed(0)
    return randomize(AutoModelForCausalLM.from_config(tiny_config(**overrides))).eval()


def with_vision_tower(tied):
    torch.manual_seed(0)
    text = tiny_config("qwen3_5_text", tie_word_embeddings=tied, **DELTA_NET).to_dict()
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
    vision |= {"out_hidden_size": 96, "num_position_embeddings": 4}
    config = Qwen3_5Config(text_config=text, vision_config=vision, tie_word_embeddings=tied)
    return randomize(Qwen3_5ForConditionalGeneration(config)).eval()


def step(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=0.05)


def assert_follows(engine, model):
    with torch.no_grad():
        logprobs = model(torch.tensor([IDS])).logits[0].log_softmax(-1)
    expected = logprobs[range(len(IDS) - 1), IDS[1:]]
    actual = torch.tensor(engine.score([IDS])[0].logprobs)
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_it_equals_an_engine_from_files(engine, folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    prompts = ["hi", [{"role": "user", "content": "hi"}]]
    with Engine.from_transformers(model, AutoTokenizer.from_pretrained(folder), threads=1) as live:
        assert live.info == engine.info
        outputs = [one.generate(prompts, seed=1, max_tokens=8) for one in (live, engine)]
    assert outputs[0] == outputs[1]


def test_plain_weights_are_shared_and_the_engine_has_its_own(tied):
    weights = named_weights(tied)
    assert {n: w.data_ptr() for n, w in weights.items()} == {
        n: p.data_ptr() for n, p in tied.named_parameters()
    }
    with Engine.from_transformers(tied, threads=1) as engine:
        before = engine.score([IDS])
        step(tied)
        assert engine.score([IDS]) == before
        engine.update_weights(tied)
        assert_follows(engine, tied)
        del tied.model.layers[2]
        with pytest.raises(ValueError, match="model.layers.2"):
            engine.update_weights(tied)


def assert_follows_updates(model):
    with Engine.from_transformers(model, threads=1) as engine:
        assert_follows(engine, model)
        for weights in model, model.state_dict():
            step(model)
            engine.update_weights(weights)
            assert_follows(engine, model)
        return engine.fingerprint


@pytest.mark.parametrize("overrides", ROUTED, ids=lambda one: one["model_type"])
def test_fused_experts_are_the_weights_that_transformers_saves(overrides, tmp_path):
    model = build(overrides)
    fingerprint = assert_follows_updates(model)
    model.save_pretrained(tmp_path)
    with Engine(tmp_path, threads=1) as from_files:
        assert from_files.fingerprint == fingerprint


@pytest.mark.parametrize("tied", [False, True])
def test_a_vision_tower_is_left_out(tied):
    assert_follows_updates(with_vision_tower(tied))


def test_nested_and_per_layer_wrappers(tied, process_group):
    model = peft.get_peft_model(tied, peft.LoraConfig(init_lora_weights=False))
    expected = named_weights(model)
    layers = tied.model.layers
    layers[0] = torch.compile(layers[0], backend="eager")
    layers[1] = torch.compile(checkpoint_wrapper(layers[1]), backend="eager")
    wrapped = torch.compile(DistributedDataParallel(model), backend="eager")
    wrapped = types.SimpleNamespace(module=wrapped)
    assert_same(named_weights(wrapped), expected)
    with Engine.from_transformers(wrapped, threads=1) as engine:
        before = engine.fingerprint
        engine.update_weights(expected)
        assert engine.fingerprint == before


def test_fsdp2(tied, process_group):
    model = peft.get_peft_model(tied, peft.LoraConfig(init_lora_weights=False))
    expected, mesh = named_weights(model), init_device_mesh("cpu", (1,))
    for module in [*tied.model.layers, model]:
        fully_shard(module, mesh=mesh)
    assert all(hasattr(parameter, "full_tensor") for parameter in model.parameters())
    assert_same(named_weights(model), expected)
    assert_same(dict(iter_weights(model, on_gpu=True)), expected)
    assert parameter_addresses(model) == set()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear", "use_rslora": True, "lora_alpha": 3},
        {"target_modules": ["q_proj"], "lora_bias": True},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["lm_head"]},
        {"modules_to_save": ["lm_head", "norm"]},
    ],
)
def test_lora_is_merged_without_touching_the_model(tied, settings):
    model = peft.get_peft_model(tied, peft.LoraConfig(**settings))
    with Engine.from_transformers(model, threads=1) as engine:
        step(model)
        state = {name: value.clone() for name, value in model.state_dict().items()}
        with torch.autocast("cpu"):
            engine.update_weights(model)
        assert_same(dict(model.state_dict()), state)
        assert_follows(engine, model)
        with model.disable_adapter():
            engine.update_weights(model)
            assert_follows(engine, model)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (lambda: build(MIXTURE), {"target_modules": ["q_proj", "gate_proj", "up_proj", "gate"]}),
        (lambda: build(HYBRID), {"target_modules": "all-linear"}),
        (lambda: build(HYBRID), {"target_modules": [], "target_parameters": FUSED_AND_ROUTER}),
        (lambda: with_vision_tower(True), {"target_modules": ["lm_head", "in_proj_qkv", "qkv"]}),
    ],
)
def test_lora_on_mixtures_and_hybrids(make, settings):
    model = peft.get_peft_model(make(), peft.LoraConfig(r=3, **settings))
    with Engine.from_transformers(model, threads=1) as engine:
        changes = [lambda: step(model), model.merge_adapter]
        for change in [*changes, model.base_model.disable_adapter_layers]:
            change()
            engine.update_weights(model)
            assert_follows(engine, model)


def test_lora_on_a_convolution_is_refused_by_name():
    # PEFT needs a rank that the convolution's groups divide.
    model = build(HYBRID)
    config = peft.LoraConfig(
        r=model.model.layers[0].linear_attn.conv1d.groups, target_modules=["conv1d"]
    )
    with pytest.warns(UserWarning), pytest.raises(ValueError, match="linear_attn.conv1d.*Conv1d"):
        Engine.from_transformers(peft.get_peft_model(model, config))


def test_active_and_merged_adapters(tied):
    model = peft.get_peft_model(tied, peft.LoraConfig(init_lora_weights=False))
    other = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    model.add_adapter("other", other)
    changes = [
        lambda: model.set_adapter("other"),
        lambda: model.base_model.set_adapter(["default", "other"]),
        model.merge_adapter,
        model.base_model.disable_adapter_layers,
    ]
    with Engine.from_transformers(model, threads=1) as engine:
        assert_follows(engine, model)
        for change in changes:
            change()
            engine.update_weights(model)
            assert_follows(engine, model)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (peft.LoraConfig(use_dora=True), "layers.0.self_attn.q_proj.*Dora"),
        (peft.LoraConfig(trainable_token_indices=[1]), "embed_tokens.*TrainableTokens"),
        (peft.IA3Config(), "IA3"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PROMPT_TUNING"),
    ],
)
def test_other_adapters_are_refused_by_name(tied, config, message):
    with pytest.raises(ValueError, match=message):
        Engine.from_transformers(peft.get_peft_model(tied, config))
