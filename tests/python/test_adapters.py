"""Live PEFT models as adapters and as bases, and what is refused."""

import types

import peft
import pytest
import torch
from lora_models import IDS, SETTINGS, adapted, assert_serves, scores, train
from peft.helpers import rescale_adapter_scale
from reference import assert_close, logprobs
from test_live_model import FUSED_AND_ROUTER, assert_same, build, process_group  # noqa: F401
from tiny_models import HYBRID
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from rollick import Engine, base_of, named_weights

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TIED = {"tie_word_embeddings": True}


@pytest.fixture
def engine():
    with Engine.from_transformers(build({}), max_lora_rank=8, **SETTINGS) as engine:
        yield engine


def test_a_loop_follows_the_adapter_and_keeps_the_base():
    model = adapted(build(TIED), target_modules=["lm_head", "q_proj"])
    with Engine.from_transformers(base_of(model), **SETTINGS) as engine:
        for step in range(2):
            state = {name: one.clone() for name, one in train(model, step).state_dict().items()}
            with torch.autocast("cpu"):
                digest = engine.load_adapter("policy", model)
            assert_same(dict(model.state_dict()), state)
            assert engine.adapters == {"policy": digest}
            assert_serves(engine, "policy", model)
        [sample] = engine.generate([IDS], adapter="policy", max_tokens=5, seed=0)[0].completions
        expected = logprobs(model, IDS + sample.token_ids)[0][len(IDS) - 1 :]
        assert_close(torch.tensor(sample.logprobs), expected)

        model.get_input_embeddings().weight.data.mul_(1.25)
        engine.update_weights(base_of(model))
        assert_serves(engine, "policy", model)
        with model.disable_adapter():
            assert_close(scores(engine), logprobs(model, IDS)[0])


@pytest.mark.parametrize(
    "settings",
    [
        {"use_dora": True},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["lm_head", "norm"]},
        {"trainable_token_indices": [1]},
    ],
    ids=str,
)
def test_the_base_is_the_models_own_memory_whatever_adapts_it(settings):
    base = build(TIED)
    expected = {name: weight.data_ptr() for name, weight in named_weights(base).items()}
    weights = named_weights(base_of(adapted(base, **settings)))
    assert {name: weight.data_ptr() for name, weight in weights.items()} == expected


def test_the_scale_is_the_one_that_the_layers_use(engine):
    model = adapted(build({}))
    model.get_submodule("base_model.model.model.layers.1.mlp.up_proj").set_scale("default", 4.0)
    with rescale_adapter_scale(model, 0.5):
        engine.load_adapter("scaled", model)
        assert_serves(engine, "scaled", model)


@pytest.mark.parametrize(
    ("overrides", "shared"), [({}, {}), (HYBRID, {"target_parameters": FUSED_AND_ROUTER})]
)
def test_the_active_adapters_add_up(overrides, shared):
    model = adapted(build(overrides), target_modules=["q_proj", "v_proj"], **shared)
    other = peft.LoraConfig(r=2, use_rslora=True, target_modules=["q_proj", "o_proj"], **shared)
    model.add_adapter("other", other)
    model.add_adapter("idle", peft.LoraConfig(use_dora=True, target_modules=["k_proj"]))
    train(model)
    with Engine.from_transformers(base_of(model), **SETTINGS) as engine:
        for active in ["default"], ["other"], ["default", "other"]:
            model.base_model.set_adapter(active)
            engine.load_adapter("active", model)
            assert_serves(engine, "active", model)


def test_an_adapter_that_transformers_added(engine):
    model = build({})
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj", "down_proj"]))
    engine.load_adapter("own", train(model))
    assert_serves(engine, "own", model)


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize("sharded", [False, True], ids=["wrappers", "FSDP2"])
def test_wrappers_and_shards_change_nothing(engine, sharded):
    model = adapted(build({}))
    expected = engine.load_adapter("plain", model), engine.fingerprint
    layers = model.get_base_model().model.layers
    if sharded:
        for module in [*layers, model]:
            fully_shard(module, mesh=init_device_mesh("cpu", (1,)))
        assert all(hasattr(parameter, "full_tensor") for parameter in model.parameters())
    else:
        layers[0].mlp.up_proj = checkpoint_wrapper(layers[0].mlp.up_proj)
        layers[1] = torch.compile(checkpoint_wrapper(layers[1]), backend="eager")
        model = torch.compile(DistributedDataParallel(model), backend="eager")
        model = types.SimpleNamespace(module=model)
    engine.update_weights(base_of(model))
    assert (engine.load_adapter("wrapped", model), engine.fingerprint) == expected


def assert_refused(engine, message, *source):
    before = engine.adapters
    with pytest.raises(ValueError, match=message):
        engine.load_adapter("policy", *source)
    assert engine.adapters == before


def test_merged_disabled_and_absent_adapters_are_refused_by_name(engine):
    model = adapted(build({}))
    engine.load_adapter("policy", model)
    with model.disable_adapter():
        assert_refused(engine, "disabled", model)
    assert_refused(engine, "no LoRA adapter", base_of(model))
    assert_refused(engine, "no LoRA adapter", build({}))
    assert_refused(engine, "its own config", model, model.active_peft_config)
    model.merge_adapter()
    assert_refused(engine, "q_proj: adapter 'default' is merged.*unmerge_adapter", model)
    with pytest.raises(ValueError, match="is merged.*unmerge_adapter"):
        engine.update_weights(base_of(model))
    with pytest.raises(TypeError, match="not OrderedDict"):
        base_of(model.state_dict())


# The model's overrides, the adapter's settings, and the refusal of the folder and the live model.
UNFIT = {
    "DoRA": ({}, {"use_dora": True}, "use_dora", "q_proj.*Dora"),
    "PiSSA": ({}, {"init_lora_weights": "pissa"}, *["init_lora_weights.*pissa"] * 2),
    "OLoRA": ({}, {"init_lora_weights": "olora"}, *["init_lora_weights.*olora"] * 2),
    "modules_to_save": ({}, {"modules_to_save": ["norm"]}, *["modules_to_save"] * 2),
    "tokens": ({}, {"trainable_token_indices": [1]}, *["trainable_token_indices"] * 2),
    "embedding": ({}, {"target_modules": ["embed_tokens"]}, *["embed_tokens.*the embedding"] * 2),
    "lora_bias": ({}, {"lora_bias": True}, *["lora_bias"] * 2),
    "bias": ({"attention_bias": True}, {"bias": "all"}, *["bias"] * 2),
    "replication": ({}, {"layer_replication": [(0, 2), (1, 2)]}, *["layer_replication"] * 2),
    "another width": ({"intermediate_size": 40}, {}, *[r"mlp.*shape \[96, 40\].*\[96, 136\]"] * 2),
    "another family": (HYBRID, {}, *["linear_attn.*no place"] * 2),
    # Not all-linear: PEFT saves under 20 such targets by their full names, as if they were chosen.
    "fewer layers": (
        {"num_hidden_layers": 2},
        {"target_modules": ["q_proj", "up_proj"]},
        *[r"layers\.2\..*is missing"] * 2,
    ),
    "more layers": ({"num_hidden_layers": 4}, {}, *[r"layers\.3\..*no place"] * 2),
    "rank": ({}, {"rank_pattern": {"v_proj": 9}}, *["v_proj.*rank 9, and max_lora_rank is 8"] * 2),
}


@pytest.mark.parametrize("case", UNFIT)
def test_an_adapter_that_does_not_fit_is_refused_by_name(engine, tmp_path, case):
    overrides, settings, saved, live = UNFIT[case]
    model = adapted(build(overrides), **settings)
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    assert_refused(engine, saved, tmp_path)
    assert_refused(engine, live, model)


def test_another_method_is_refused_by_name(engine, tmp_path):
    model = peft.get_peft_model(build({}), peft.IA3Config())
    model.save_pretrained(tmp_path)
    assert_refused(engine, "IA3", tmp_path)
    assert_refused(engine, "IA3", model)


def test_a_copy_of_the_head_in_the_file_must_be_the_engine_s(engine, tmp_path):
    model = adapted(build({}), target_modules=["lm_head"])
    model.save_pretrained(tmp_path)
    with Engine.from_transformers(base_of(model), enable_lora=True, threads=1) as own:
        own.sleep(level=2)
        assert own.load_adapter("saved", tmp_path) == own.load_adapter("live", model)
    model.get_output_embeddings().base_layer.weight.data[0, 0] += 1
    model.save_pretrained(tmp_path)
    assert_refused(engine, "lm_head.base_layer.weight.*save_embedding_layers=False", tmp_path)


def test_damaged_files_and_values_leave_the_old_adapter(engine, tmp_path):
    model = adapted(build({}))
    engine.load_adapter("policy", model)
    train(model).save_pretrained(tmp_path)
    path = tmp_path / "adapter_model.safetensors"
    content = path.read_bytes()
    for size in len(content) - 1, 100, 0:
        path.write_bytes(content[:size])
        assert_refused(engine, "adapter_model.safetensors", tmp_path)
    path.unlink()
    model.save_pretrained(tmp_path, safe_serialization=False)
    assert_refused(engine, "no adapter_model.safetensors", tmp_path)
    next(p for p in model.parameters() if p.requires_grad).data[0, 0] = torch.nan
    assert_refused(engine, "layers.0.self_attn.q_proj.lora_A.*NaN", model)
