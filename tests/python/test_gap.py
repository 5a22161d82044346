"""`Engine.compare`. Each test plants a cause of a gap, and it must be named."""

import copy
import dataclasses
import math
from types import SimpleNamespace

import pytest
import torch
from families import FAMILIES
from lora_models import adapted, train
from test_live_model import FUSED_AND_ROUTER, process_group, with_vision_tower  # noqa: F401
from tiny_models import HYBRID, MIXTURE, randomize, tiny_config
from transformers import AutoModelForCausalLM

from rollick import Engine, EngineError, RoutedExperts, base_of, read_rollouts, save_rollouts
from rollick.trl._policy import Policy

PROMPTS = [list(range(3, 14)), [40, 7, 99]]
KINDS = {"dense": {}, "mixture": MIXTURE, "hybrid": HYBRID}
DOWN, NORM = "model.layers.1.mlp.down_proj.weight", "model.norm.weight"

each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def build(kind=(), dtype=torch.float32):
    torch.manual_seed(0)
    # torch's grouped product refuses these odd widths in bf16.
    model = AutoModelForCausalLM.from_config(
        tiny_config(**dict(kind)), experts_implementation="eager", dtype=dtype
    )
    return randomize(model).eval()


def start(model, **settings):
    return Engine.from_transformers(model, threads=1, **settings)


def sample(engine, **params):
    usual = {"n": 2, "max_tokens": 16, "seed": 1, "ignore_eos": True}
    return engine.generate(
        PROMPTS, **usual | {"temperature": 0.7, "logprobs_mode": "scaled"} | params
    )


def step(model, *names, size=0.02):
    with torch.no_grad():
        for weight in map(model.get_parameter, names):
            weight.add_(torch.randn_like(weight), alpha=size)


def assert_explained(gap, *causes):
    assert set(gap.causes) == set(causes), str(gap)
    assert gap.unexplained < 2e-5, str(gap)
    assert gap.cause == (gap.causes[0] if causes else None)


@each_kind
def test_with_no_fault_it_names_none(kind):
    model = build(kind)
    with start(model) as engine:
        for params in [{}, {"top_p": 0.8, "repetition_penalty": 1.3}, {"temperature": 0}]:
            gap = engine.compare(model, sample(engine, **params))
            assert_explained(gap)
            assert (gap.experiments, gap.stale_tensors) == ([], [])
        # The mode is wrong only on paper.
        gap = engine.compare(model, sample(engine, logprobs_mode="raw", temperature=1))
        assert_explained(gap)
        assert "no cause" in str(gap)


def test_the_gaps_are_those_of_a_plain_forward_pass():
    model = build()
    with start(model) as engine:
        # Longer than the rows that are taken at a time.
        groups = sample(engine, logprobs_mode="raw", max_tokens=270, n=1) + sample(engine)[1:]
        gap, every = engine.compare(model, groups), []
    assert [(one.group, one.sample) for one in gap.samples] == [(0, 0), (1, 0), (2, 0), (2, 1)]
    for one in gap.samples:
        prompt, own = groups[one.group].prompt_token_ids, groups[one.group].completions[one.sample]
        logits = model(torch.tensor([prompt + own.token_ids])).logits[0, len(prompt) - 1 : -1]
        trainer = (logits / 0.7).log_softmax(-1)[range(len(logits)), own.token_ids]
        every += (expected := (trainer - torch.tensor(own.logprobs)).tolist())
        assert one.by_token == pytest.approx(expected, abs=1e-4)
        assert one.log_ratio == pytest.approx(sum(expected), abs=1e-3)
    assert gap.mean == pytest.approx(sum(map(abs, every)) / len(every), rel=1e-3)
    assert gap.max == pytest.approx(max(map(abs, every)), rel=1e-3)


@pytest.mark.parametrize(
    ("params", "temperature", "causes"),
    [
        ({"logprobs_mode": "raw"}, None, ["logprobs mode"]),
        ({"logprobs_mode": "raw", "top_k": 5}, None, ["logprobs mode"]),
        ({"logprobs_mode": "raw"}, 1, []),
        ({}, 1, ["logprobs mode"]),
        ({"logprobs_mode": "processed"}, None, []),
        ({"logprobs_mode": "processed", "repetition_penalty": 1.5}, None, ["logprobs mode"]),
        ({"logprobs_mode": "processed", "logit_bias": {5: 4}}, None, ["logprobs mode"]),
        ({"logprobs_mode": "processed", "top_k": 5}, None, ["truncation"]),
        ({"logprobs_mode": "processed", "top_p": 0.8}, None, ["truncation"]),
        ({"logprobs_mode": "processed", "min_p": 0.1, "top_p": 0.9}, None, ["truncation"]),
        ({"logprobs_mode": "processed", "top_k": 5, "temperature": 0}, None, []),
        (
            {"logprobs_mode": "processed", "top_p": 0.8, "return_sampling_mask": True},
            None,
            ["truncation"],
        ),
        (
            {"logprobs_mode": "processed", "top_k": 5, "presence_penalty": 1},
            None,
            ["truncation", "logprobs mode"],
        ),
    ],
    ids=str,
)
def test_the_mode_and_truncation(params, temperature, causes):
    model = build()
    with start(model) as engine:
        gap = engine.compare(model, sample(engine, **params), temperature=temperature)
    assert_explained(gap, *causes)


@pytest.mark.parametrize("precision", ["exact", "fast"])
@each_kind
def test_stale_tensors_are_named(kind, precision):
    model, names = build(kind), ["model.layers.2.self_attn.v_proj.weight", NORM]
    with start(model, precision=precision) as engine:
        groups, fingerprint = sample(engine), engine.fingerprint
        step(model, *names)
        gap = engine.compare(model, groups)
        assert engine.fingerprint == fingerprint
    assert_explained(gap, "stale weights", *["precision"] * (precision == "fast"))
    assert (gap.cause, gap.stale_tensors) == ("stale weights", names)
    assert names[0] in str(gap) and "update_weights(model)" in str(gap)


def test_one_stale_expert_is_named_and_the_flips_that_it_brings_are_not():
    model = build(MIXTURE)
    with start(model, enable_return_routed_experts=True) as engine:
        groups = sample(engine)
        model.model.layers[0].mlp.experts.down_proj.data[4] *= -3
        gap = engine.compare(model, groups)
    assert_explained(gap, "stale weights")
    assert gap.stale_tensors == ["model.layers.0.mlp.experts.4.down_proj.weight"]


def test_a_stale_tensor_that_moves_no_logprob_is_listed_and_is_no_cause():
    model = build()
    with start(model) as engine:
        groups = sample(engine, logprobs_mode="raw", allowed_token_ids=range(200))
        model.model.embed_tokens.weight.data[300] += 1
        gap = engine.compare(model, groups)
    assert_explained(gap, "logprobs mode")
    assert gap.stale_tensors == ["model.embed_tokens.weight"]


def test_samples_from_before_an_update_are_stale_though_no_tensor_is(tmp_path):
    model = build()
    old = copy.deepcopy(model)
    with start(model, weight_version="step-3") as engine:
        save_rollouts(tmp_path / "old", sample(engine))
        step(model, DOWN)
        engine.update_weights(model)
        gap = engine.compare(model, [*read_rollouts(tmp_path / "old"), *sample(engine)])
        assert_explained(gap, "stale weights")
        assert gap.stale_tensors == []
        assert "4 of 8 samples" in str(gap) and "'step-3'" in str(gap)
        assert_explained(engine.compare(old, read_rollouts(tmp_path / "old")))


def test_another_config_is_stale():
    model = build()
    with start(build({"rms_norm_eps": 0.01})) as engine:
        gap = engine.compare(model, sample(engine))
    assert_explained(gap, "stale weights")
    assert "config" in str(gap)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_trainer_that_was_cast_to_16_bits(family):
    """The cast rounds the rope's frequencies too."""
    kind = {key: value for key, value in FAMILIES[family].items() if key != "max_shard_size"}
    dtype = torch.float16 if kind.pop("dtype", None) == torch.float16 else torch.bfloat16
    model = build(kind).to(dtype)
    with start(model) as engine:
        gap = engine.compare(model, sample(engine, n=1, max_tokens=8))
    assert_explained(gap, "precision", *{"flipped experts"} & set(gap.causes))
    assert "num_experts_per_tok" in vars(model.config) or gap.causes == ["precision"]


def test_a_model_with_a_vision_tower():
    model = with_vision_tower(tied=True).to(torch.bfloat16)
    with start(model) as engine:
        groups = sample(engine, n=1)
        step(model, "model.language_model.norm.weight", size=0.2)
        gap = engine.compare(model, groups)
    assert_explained(gap, "stale weights", "precision")
    assert gap.stale_tensors == [NORM]


def test_autocast_around_the_call_or_in_the_forward_method():
    model, autocast = adapted(build()), torch.autocast("cpu", torch.bfloat16)
    with start(model) as engine:
        groups = sample(engine)
        with autocast:
            assert_explained(engine.compare(model, groups), "precision")
        # As accelerate does it.
        model.forward = autocast(model.forward)
        assert_explained(engine.compare(model, groups), "precision")


@pytest.mark.parametrize("settings", [{"precision": "fast"}, {"device": "cuda-emulator"}], ids=str)
def test_the_engines_own_rounding(settings):
    model = build(
        {"head_dim": 64, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    )
    with start(model, **settings) as engine:
        gap = engine.compare(model, sample(engine, n=1))
        assert_explained(gap, "precision")
        assert engine.info.numerics in str(gap)


def test_the_same_values_in_another_type_are_not_stale():
    narrow, wide = build(dtype=torch.bfloat16), build()
    wide.load_state_dict(narrow.state_dict())
    with start(narrow) as engine:
        gap = engine.compare(wide, groups := sample(engine))
        assert (gap.causes, gap.stale_tensors) == ([], [])
        step(wide, DOWN)
        assert engine.compare(wide, groups).stale_tensors == [DOWN]


def test_weights_that_either_side_rounded_are_not_stale():
    wide, narrow = build(), build(dtype=torch.bfloat16)
    narrow.load_state_dict(wide.state_dict())
    for served, trained in [(narrow, wide), (wide, narrow)]:
        with start(served) as engine:
            gap = engine.compare(trained, groups := sample(engine))
            assert_explained(gap, "precision")
            assert gap.stale_tensors == []
            moved = copy.deepcopy(trained)
            step(moved, DOWN, size=0.1)
            gap = engine.compare(moved, groups)
            assert gap.cause == "stale weights" and DOWN in gap.stale_tensors


def tie_routers(model):
    """Leaves each choice to rounding, and makes the experts count."""
    for name, weight in model.named_parameters():
        if name.endswith(("mlp.gate.weight", "router.weight")):
            weight.data = weight.data[0] + weight.data * 0.01
        if name.endswith("experts.down_proj"):
            weight.data *= 3
    return model


@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.parametrize("kind", [MIXTURE, HYBRID], ids=["mixture", "hybrid"])
def test_flipped_experts(kind, recorded):
    model = tie_routers(build(kind, torch.bfloat16))
    with start(model, enable_return_routed_experts=recorded) as engine:
        gap = engine.compare(model, sample(engine, routed_experts_prompt_start=2 * recorded))
    assert_explained(gap, "flipped experts", "precision")
    assert gap.cause == "flipped experts"
    assert ("no routed_experts" in str(gap)) != recorded


@pytest.mark.parametrize("family", ["mixtral", "olmoe", "granitemoe", "qwen2_moe", "qwen3_next"])
def test_each_kind_of_router_takes_the_engines_experts(family):
    [kind] = (kind for name, kind in FAMILIES.items() if name.split(",")[0] == family)
    model = build({key: value for key, value in kind.items() if key != "dtype"})
    with start(model, enable_return_routed_experts=True) as engine:
        groups = sample(engine, n=1)

        def choose_others(_, __, output):
            return *output[:2], (output[2] + 1) % output[0].shape[-1]

        routers = [one for one in model.modules() if type(one).__name__.endswith("Router")]
        routers[0].register_forward_hook(choose_others)
        assert_explained(engine.compare(model, groups), "flipped experts")


def test_several_causes_come_in_the_order_of_their_size():
    model = build(dtype=torch.bfloat16)
    with start(model) as engine:
        groups = sample(engine, logprobs_mode="processed", top_k=3)
        step(model, DOWN)
        gap = engine.compare(model, groups)
    assert gap.causes == ["truncation", "stale weights", "precision"]
    assert gap.unexplained < 2e-5


def test_a_cause_that_it_has_no_experiment_for_is_not_guessed():
    model = build()
    with start(model) as engine:
        model.model.norm.register_forward_hook(lambda _, __, output: output * 1.1)
        gap = engine.compare(model, sample(engine))
    assert (gap.cause, gap.causes) == (None, [])
    assert gap.unexplained > 0.01 and "unexplained" in str(gap)


@pytest.mark.parametrize(
    ("kind", "targets"), [({}, {}), (HYBRID, {"target_parameters": FUSED_AND_ROUTER})]
)
def test_an_adapter(kind, targets):
    model = adapted(build(kind), **targets)
    with start(base_of(model), enable_lora=True) as engine:
        engine.load_adapter("policy", model)
        groups, of_base = sample(engine, adapter="policy", n=1), sample(engine, n=1)
        assert_explained(engine.compare(model, groups))
        with model.disable_adapter():
            assert_explained(engine.compare(model, of_base))
            assert_explained(engine.compare(model, groups), "stale weights")
        gap = engine.compare(model, of_base)
        assert_explained(gap, "stale weights")
        assert "without the model's adapter" in str(gap)
        gap = engine.compare(train(model, seed=2), groups)
        assert_explained(gap, "stale weights")
        assert "load_adapter" in str(gap) and gap.stale_tensors == []
        assert list(engine.adapters) == ["policy"]
        with pytest.raises(ValueError, match="only some of the samples have an adapter"):
            engine.compare(model, groups + of_base)


def test_the_engine_that_serves_an_adapter_for_trl():
    model = adapted(build())
    with Policy(model, None, {"threads": 1}, "0", pytest.fail).engine as engine:
        assert_explained(engine.compare(model, groups := sample(engine)))
        assert_explained(engine.compare(train(model, seed=2), groups), "stale weights")


def test_an_adapter_that_counts_twice():
    model = adapted(build(), target_modules=["down_proj"], layers_to_transform=[1])
    with start(model, enable_lora=True) as engine:
        engine.load_adapter("policy", model)
        gap = engine.compare(model, sample(engine, adapter="policy"))
    assert_explained(gap, "stale weights")
    assert gap.stale_tensors == [DOWN] and "update_weights(base_of(model))" in str(gap)


def test_merging_into_bf16_rounds():
    model = adapted(build(dtype=torch.bfloat16))
    with start(model) as engine:
        gap = engine.compare(model, sample(engine))
    assert_explained(gap, "precision")
    assert gap.stale_tensors == [] and "load_adapter serves it unmerged" in str(gap)


def state_of(model):
    weights = {
        name: (id(one), one.data_ptr(), one.dtype, one.requires_grad, one.tolist())
        + (one.grad is not None and one.grad.tolist(),)
        for name, one in model.named_parameters()
    }
    modules = [(type(one), one.training, len(one._forward_hooks)) for one in model.modules()]
    return weights, modules, torch.get_rng_state().tolist(), torch.is_grad_enabled()


def test_the_model_is_left_as_it_was_even_by_an_error():
    base = build(HYBRID | {"attention_dropout": 0.5}, torch.bfloat16)
    model = adapted(base, target_parameters=FUSED_AND_ROUTER).train()
    base.model.layers[0].eval()
    model(torch.tensor(PROMPTS[:1])).logits.sum().backward()
    with start(base_of(model), enable_lora=True, enable_return_routed_experts=True) as engine:
        engine.load_adapter("policy", model)
        groups, before = sample(engine, adapter="policy", n=1), state_of(model)
        gap = engine.compare(model, groups)
        assert "precision" in gap.causes and gap.unexplained < 2e-5, str(gap)
        assert state_of(model) == before
        with base.lm_head.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
            engine.compare(model, groups)
        assert state_of(model) == before


def test_wrappers_are_seen_through_and_shards_refused(process_group):  # noqa: F811
    model = build(dtype=torch.bfloat16)
    with start(model) as engine:
        groups = sample(engine)
        wrapped = torch.compile(torch.nn.parallel.DistributedDataParallel(model))
        assert engine.compare(SimpleNamespace(module=wrapped), groups) == engine.compare(
            model, groups
        )
        with pytest.raises(ValueError, match="sharded by ZeRO-3 or FSDP"):
            engine.compare(torch.distributed.fsdp.fully_shard(build()), groups)


def test_refusals():
    model = build()
    with start(model) as engine:
        groups, no_rows = sample(engine), RoutedExperts(b"", (0, 3, 3), "uint8", 0)

        def edited(**changes):
            one = dataclasses.replace(groups[0].completions[0], **changes)
            return [dataclasses.replace(groups[0], completions=[one])]

        for args, options, kind, words in [
            ((model, []), {}, ValueError, "no sampled token"),
            ((model, groups[0].completions), {}, TypeError, "must be RequestOutputs"),
            ((model, edited(origin=None)), {}, ValueError, "no origin"),
            ((model, edited(logprobs=[0.0])), {}, ValueError, "one logprob for each token"),
            ((model, edited(token_ids=[999] * 16)), {}, ValueError, "has token 999"),
            ((model, edited(routed_experts=no_rows)), {}, ValueError, "experts for each token"),
            ((model.state_dict(), groups), {}, TypeError, "expected a transformers model"),
            ((base_of(model), groups), {}, TypeError, "disable_adapter"),
            ((build({"hidden_size": 48}), groups), {}, ValueError, "has shape"),
            ((adapted(build(), use_dora=True), groups), {}, ValueError, "Dora"),
            ((model, groups), {"temperature": 0}, ValueError, "temperature"),
            ((model, groups), {"tolerance": math.nan}, ValueError, "tolerance"),
        ]:
            with pytest.raises(kind, match=words):
                engine.compare(*args, **options)
        engine.pause("keep")
        with pytest.raises(EngineError, match="resume or wake"):
            engine.compare(model, groups)
