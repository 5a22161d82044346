"""The TRL adapter, under the real GRPOTrainer."""

import asyncio
import copy
import json
from types import SimpleNamespace
from xml.etree import ElementTree

import grpo
import plot_grpo
import pytest
import torch
from chat_models import EOS, HERMES, SECOND_EOS, save_chat, save_scripted
from datasets import Dataset
from lora_models import IDS, adapted, scores, train
from peft import LoraConfig
from reference import assert_close, logprobs
from tiny_models import HYBRID, MIXTURE, save_tiny
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

import rollick
from rollick import _live_adapter, _live_model
from rollick.trl import GAP_MAX, GAP_MEAN, Rollout
from rollick.trl._policy import Policy

pytestmark = pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")

TOLERANCE = 1e-4
GROUP = 4
TEXTS = ["one", "two and", "three and more", "4"]
CHATS = [[{"role": "user", "content": text}] for text in TEXTS]


@pytest.fixture(autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def calls(monkeypatch):
    """What the engines were asked to sample, and what they gave."""
    calls, generate = [], rollick.Engine.generate

    def watched(engine, prompts, params):
        outputs = generate(engine, prompts, params)
        # A copy, since TRL's tool loop extends the lists.
        samples = [list(c.token_ids) for output in outputs for c in output.completions]
        version = engine.weight_version
        calls.append(SimpleNamespace(ids=prompts, params=params, samples=samples, version=version))
        return outputs

    monkeypatch.setattr(rollick.Engine, "generate", watched)
    return calls


@pytest.fixture
def pushes(monkeypatch):
    """The label of each update."""
    pushes, update = [], rollick.Engine.update_weights

    def watched(engine, weights, version):
        pushes.append(version)
        update(engine, weights, version=version)

    monkeypatch.setattr(rollick.Engine, "update_weights", watched)
    return pushes


@pytest.fixture
def loads(monkeypatch):
    """The digest of each adapter that was sent."""
    loads, load = [], rollick.Engine.load_adapter
    monkeypatch.setattr(rollick.Engine, "load_adapter", lambda *args: loads.append(load(*args)))
    return loads


def mean_id(completion_ids, **_):
    """It differs within each group, so every step moves the weights."""
    return [sum(ids) / len(ids) / 300 for ids in completion_ids]


@pytest.fixture
def make(folder, tmp_path):
    rollouts = []

    def make(prompts=TEXTS, folder=folder, sleep=None, rollout=None, extras=None, **config):
        defaults = {
            "max_steps": 3,
            "learning_rate": 1e-3,
            "max_completion_length": 6,
            "num_generations": GROUP,
            "per_device_train_batch_size": 2 * GROUP,
            "per_device_eval_batch_size": 2 * GROUP,
            "logging_steps": 1,
            "use_cpu": True,
            "bf16": False,
            "activation_checkpointing": False,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        rollouts.append(rollout or Rollout(sleep=sleep, threads=1))
        dataset = Dataset.from_dict({"prompt": prompts})
        return GRPOTrainer(
            AutoModelForCausalLM.from_pretrained(folder),
            mean_id,
            GRPOConfig(str(tmp_path), **defaults | config),
            train_dataset=dataset,
            eval_dataset=dataset,
            rollout_func=rollouts[-1],
            **{"processing_class": AutoTokenizer.from_pretrained(folder)} | (extras or {}),
        )

    yield make
    for rollout in rollouts:
        rollout.close()


def logged(trainer, key):
    return [log[key] for log in trainer.state.log_history if key in log]


def assert_no_gap(trainer, count, prefix=""):
    means, largest = logged(trainer, prefix + GAP_MEAN), logged(trainer, prefix + GAP_MAX)
    assert len(means) == count
    assert all(mean <= most < TOLERANCE for mean, most in zip(means, largest, strict=True))


def roll(trainer, prompts):
    return trainer.rollout_func(prompts, trainer)


LORA = {"peft_config": LoraConfig(r=4, target_modules="all-linear")}
SETUPS = {
    "plain": {},
    "truncated": {"temperature": 0.7, "top_p": 0.8, "repetition_penalty": 1.3},
    "lora": {"extras": LORA, "learning_rate": 1e-2, "temperature": 0.7, "top_p": 0.8, "beta": 0.1},
    "reused batches": {"num_iterations": 2, "prompts": CHATS},
    "accumulation": {"gradient_accumulation_steps": 2, "steps_per_generation": 1},
}


@pytest.mark.parametrize("setup", SETUPS)
def test_logprobs_match_the_trainers_at_every_step(make, setup):
    trainer = make(**SETUPS[setup])
    trainer.train()
    assert_no_gap(trainer, 3)


@pytest.mark.parametrize("setup", ["plain", "lora"])
@pytest.mark.parametrize("overrides", [MIXTURE, HYBRID], ids=["mixture", "hybrid"])
def test_so_do_those_of_mixtures_and_hybrids(make, tmp_path, pushes, overrides, setup):
    save_chat(tmp_path / "model", HERMES, **overrides)
    # PEFT rewrites a config's targets for fused experts.
    trainer = make(folder=tmp_path / "model", max_steps=2, **copy.deepcopy(SETUPS[setup]))
    trainer.train()
    assert_no_gap(trainer, 2)
    assert pushes == ([] if setup == "lora" else ["1"])


def test_routed_experts_are_refused_since_trl_would_drop_them():
    with pytest.raises(ValueError, match="enable_return_routed_experts"):
        Rollout(enable_return_routed_experts=True)


@pytest.mark.parametrize("setup", ["plain", "lora", "reused batches"])
def test_the_gap_shows_stale_weights(make, monkeypatch, setup):
    load = rollick.Engine.load_adapter
    monkeypatch.setattr(rollick.Engine, "update_weights", lambda *_, **__: None)
    monkeypatch.setattr(rollick.Engine, "load_adapter", lambda e, *a: e.adapters or load(e, *a))
    trainer = make(**SETUPS[setup])
    trainer.train()
    gaps = logged(trainer, GAP_MEAN)
    assert gaps[0] < TOLERANCE and gaps[-1] > 100 * TOLERANCE


def test_the_gap_costs_no_forward_pass(make):
    trainer, passes = make(), []
    trainer.model.model.register_forward_hook(lambda *_: passes.append(1))
    trainer.train()
    assert len(passes) == len(logged(trainer, GAP_MEAN)) == 3


def test_the_largest_gap_is_not_averaged_over_batches(make):
    trainer = make(logging_steps=3)
    rollout = trainer.rollout_func

    def wrong_once(prompts, trainer):
        result = rollout(prompts, trainer)
        result["logprobs"][0][0] += 1.0 if trainer.state.global_step == 1 else 0.0
        return result

    trainer.rollout_func = wrong_once
    trainer.train()
    assert logged(trainer, GAP_MAX) == [pytest.approx(1.0, abs=TOLERANCE)]


def test_weights_go_once_for_each_step_and_each_evaluation(make, calls, pushes):
    trainer = make(eval_strategy="steps", eval_steps=3)
    trainer.train()
    assert [call.version for call in calls] == ["0", "1", "2", "3", "3"]
    assert pushes == ["1", "2", "3"]
    assert not trainer.rollout_func.engine.is_sleeping
    assert_no_gap(trainer, 1, "eval_")


def lora(**settings):
    return {"extras": {"peft_config": LoraConfig(**{"r": 4} | settings)}, "learning_rate": 1e-2}


def reasons(caplog):
    return [one.getMessage() for one in caplog.records if one.name == "rollick"]


def test_only_the_adapter_goes_while_the_base_is_unchanged(make, calls, pushes, loads, caplog):
    # Above an engine's default limit.
    trainer = make(eval_strategy="steps", eval_steps=3, beta=0.1, **lora(r=130))
    trainer.train()
    assert [call.version for call in calls] == ["0", "1", "2", "3", "3"]
    assert pushes == [] and len(set(loads)) == len(loads) == 4
    assert_no_gap(trainer, 3)
    trainer.model.get_output_embeddings().weight.data.neg_()
    for _ in range(2):
        trainer.evaluate()
    assert pushes == ["3"] and reasons(caplog) == []
    assert_no_gap(trainer, 3, "eval_")


def test_a_base_that_a_sleep_dropped_goes_again(make, pushes, loads):
    trainer = make(sleep=True, **lora())
    trainer.train()
    assert pushes == ["1", "2"] and len(set(loads)) == 3
    assert_no_gap(trainer, 3)


def test_a_completion_names_the_step_of_its_adapter(make):
    trainer = make(max_steps=2, **lora())
    trainer.train()
    engine = trainer.rollout_func.engine

    async def streamed():
        return [output async for output in engine.generate_async([[3, 4]], n=2, max_tokens=2)]

    def versions():
        outputs = engine.generate([[3, 4]], n=2, max_tokens=2) + asyncio.run(streamed())
        outputs.append(engine.submit([3, 4], max_tokens=2).result())
        samples = [sample for output in outputs for sample in output.completions]
        return {span.version for sample in samples for span in sample.weight_versions}

    assert versions() == {engine.weight_version} == {"1"}
    engine.update_weights(trainer.model, version="mine")
    assert versions() == {engine.weight_version} == {"mine"}


def test_the_rollouts_engine_is_the_policy_to_its_other_users(make):
    trainer, ids = make(max_steps=2, **lora()), list(range(3, 20))
    trainer.train()
    trainer.evaluate()
    engine, expected = trainer.rollout_func.engine, logprobs(trainer.model, ids)[0]
    assert_close(torch.tensor(engine.score([ids])[0].logprobs), expected)
    engine.update_weights(trainer.model, version="mine")
    assert engine.weight_version == "mine"
    assert_close(torch.tensor(engine.score([ids])[0].logprobs), expected)
    trainer.evaluate()
    assert engine.weight_version == "2"
    assert_no_gap(trainer, 2, "eval_")


@pytest.mark.parametrize(
    ("adapter", "settings", "reason"),
    [
        ({"modules_to_save": ["norm"]}, {}, "modules_to_save"),
        ({"target_modules": ["embed_tokens"]}, {}, "adapts the embedding"),
        ({"init_lora_weights": "pissa"}, {}, "pissa"),
        ({}, {"enable_lora": False}, "enable_lora is off"),
        ({}, {"max_lora_rank": 2}, "max_lora_rank is 2"),
    ],
)
def test_other_lora_is_merged_with_one_warning(make, pushes, caplog, adapter, settings, reason):
    trainer = make(rollout=Rollout(threads=1, **settings), **lora(**adapter))
    trainer.train()
    [said] = reasons(caplog)
    assert reason in said and pushes[-2:] == ["1", "2"]
    assert trainer.rollout_func.engine.adapters == {}
    assert_no_gap(trainer, 3)


def test_lora_is_merged_for_as_long_as_the_base_is_trained(make, pushes, loads, caplog):
    trainer = make(**lora())
    trainer.train()
    head = trainer.model.get_output_embeddings()
    for trained in True, True, False, False:
        head.requires_grad_(trained)
        trainer.evaluate()
    [said] = reasons(caplog)
    assert "base is trained" in said and "lm_head.weight" in said
    # Twice merged, and then the base once.
    assert len(pushes) == 3 and len(loads) == 3 + 2
    assert_no_gap(trainer, 4, "eval_")


@pytest.mark.parametrize("settings", [{}, {"max_lora_rank": 2}], ids=["unmerged", "merged"])
def test_a_rank_gathers_the_same_whatever_its_engines_state(make, monkeypatch, settings):
    trainer = make(rollout=Rollout(threads=1, **settings), **lora())
    rollout, gathered = trainer.rollout_func, []
    for module in _live_model, _live_adapter:
        monkeypatch.setattr(module, "whole", lambda p, *_: gathered.append(id(p)) or p.detach())

    def gathers():
        gathered.clear()
        roll(trainer, TEXTS[:1])
        return list(gathered)

    at_the_start = gathers()
    assert set(at_the_start) == set(map(id, trainer.model.parameters()))
    for touch in (
        lambda: None,
        lambda: rollout.engine.update_weights({"model.norm.weight": torch.ones(96)}),
        lambda: rollout.engine.sleep(2),
        rollout.close,
    ):
        touch()
        assert gathers() == at_the_start


def test_a_rank_joins_in_when_another_restarts_within_an_evaluation(make, monkeypatch, loads):
    trainer = make(**lora())
    trainer.evaluate()
    assert len(loads) == 1
    for other_is_closed, expected in (0, 1), (1, 2):
        other = torch.tensor([other_is_closed])
        monkeypatch.setattr(trainer.accelerator, "gather", lambda a, b=other: torch.cat([a, b]))
        trainer.callback_handler.on_prediction_step(trainer.args, trainer.state, trainer.control)
        roll(trainer, TEXTS[:1])
        assert len(loads) == expected


def test_a_rank_with_no_room_for_the_adapter_does_not_merge_alone(make):
    trainer = make(rollout=Rollout(threads=1, max_loras=1), **lora())
    roll(trainer, TEXTS[:1])
    trainer.rollout_func.engine.unload_adapter("policy")
    trainer.rollout_func.engine.load_adapter("mine", trainer.model)
    with pytest.raises(rollick.AdaptersFullError, match="max_loras"):
        roll(trainer, TEXTS[:1])


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize(
    ("settings", "trained"),
    [({}, [False, True, False]), ({}, [True, False]), ({"max_lora_rank": 2}, [False, False])],
    ids=["trained later", "trained first", "rank"],
)
def test_lora_on_a_tied_head_can_be_merged(tmp_path, settings, trained):
    # GRPOTrainer would refuse to start from this model, so its part is played here.
    base = AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path, tie_word_embeddings=True))
    model, said = adapted(base, target_modules=["q_proj", "lm_head"]), []
    base.model.norm.requires_grad_(trained[0])
    policy = Policy(model, None, {"device": "cpu", "threads": 1} | settings, "0", said.append)
    with policy.engine as engine:
        for is_trained in trained:
            base.model.norm.requires_grad_(is_trained)
            said.clear()
            policy.push(train(model), "1")
            assert bool(said) == bool(is_trained or settings)
            assert_close(scores(engine), logprobs(model, IDS)[0])


def test_an_engine_on_a_gpu_takes_the_adapter_unmerged(make, monkeypatch, caplog):
    asked, start = {}, rollick.Engine.from_transformers

    def start_on_the_cpu(model, tokenizer, **settings):
        asked.update(settings)
        return start(model, tokenizer, **settings | {"device": "cpu", "threads": 1})

    monkeypatch.setattr(rollick.Engine, "from_transformers", start_on_the_cpu)
    trainer = make(rollout=Rollout(device="cuda"), **lora())
    trainer.train()
    assert not reasons(caplog) and asked["device"] == "cuda" and asked["enable_lora"]
    assert_no_gap(trainer, 3)


def test_dora_can_be_neither_served_nor_merged(make):
    with pytest.raises(ValueError, match="cannot merge.*Dora"):
        roll(make(**lora(use_dora=True)), TEXTS)


def test_weights_changed_between_evaluations_are_pushed(make):
    trainer = make()
    trainer.evaluate()
    trainer.model.lm_head.weight.data.mul_(2)
    trainer.evaluate()
    assert_no_gap(trainer, 2, "eval_")


def test_evaluation_after_training_samples_from_the_best_model(make, calls):
    # This metric only grows, so the first checkpoint is the best.
    trainer = make(
        eval_strategy="steps",
        eval_steps=1,
        save_strategy="steps",
        save_steps=1,
        load_best_model_at_end=True,
        metric_for_best_model="eval_num_tokens",
        greater_is_better=False,
    )
    trainer.train()
    trainer.evaluate()
    assert calls[-1].version == "1"
    assert_no_gap(trainer, 4, "eval_")


def test_a_resumed_run_samples_what_the_whole_run_did(make, calls, tmp_path):
    make(max_steps=2, save_strategy="steps", save_steps=1).train()
    trainer = make(max_steps=2)
    # The engine starts before the checkpoint is loaded.
    trainer.evaluate()
    trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert calls[4:] == [calls[1]]


def test_sleeping_changes_no_sample(make, calls, monkeypatch):
    levels, sleep = [], rollick.Engine.sleep

    def watched(engine, level):
        levels.append(level)
        sleep(engine, level)

    monkeypatch.setattr(rollick.Engine, "sleep", watched)
    for sleeps in (False, True):
        trainer = make(sleep=sleeps, eval_strategy="steps", eval_steps=2)
        trainer.train()
        assert trainer.rollout_func.engine.is_sleeping == sleeps
    assert calls[:7] == calls[7:]
    # Only an evaluation's weights may serve again.
    assert levels == [2, 2, 1, 1, 2, 1, 1]


@pytest.mark.parametrize(
    ("trainers", "settings", "shared"),
    [
        ("cuda:1", {}, True),
        ("cuda", {"device": "cuda:0"}, True),
        ("cuda:1", {"device": "auto"}, True),
        ("cuda:0", {"device": "cuda:1"}, False),
        ("cuda:0", {"device": "cpu"}, False),
        ("cpu", {"device": "cuda"}, False),
    ],
)
def test_only_a_shared_gpu_is_rationed_and_given_back(
    make, monkeypatch, trainers, settings, shared
):
    asked, start = {}, rollick.Engine.from_transformers

    def start_on_the_cpu(model, tokenizer, **settings):
        asked.update(settings)
        return start(model, tokenizer, threads=1)

    monkeypatch.setattr(rollick.Engine, "from_transformers", start_on_the_cpu)
    trainer = make(rollout=Rollout(**settings))
    trainer.accelerator = SimpleNamespace(device=torch.device(trainers), process_index=0)
    roll(trainer, TEXTS)
    assert asked["device"] == settings.get("device", "auto").replace("auto", trainers)
    assert trainer.rollout_func.engine.is_sleeping == ("gpu_memory_utilization" in asked) == shared


def test_equal_neighbours_become_one_request_and_rows_keep_their_order(make, calls):
    trainer, prompts = make(), ["a", "a", "a", "b", "a", "a"]
    result = roll(trainer, prompts)
    assert [params.n for params in calls[0].params] == [3, 1, 2]
    assert result["prompt_ids"] == trainer.processing_class(prompts)["input_ids"]
    assert len({tuple(ids) for ids in result["completion_ids"]}) == 6


def test_chats_get_the_template_kwargs(make, calls):
    trainer = make(CHATS, chat_template_kwargs={"terse": True})
    roll(trainer, CHATS[:1])
    text = trainer.processing_class.decode(calls[0].ids[0])
    assert text == "<s>[user]one<|end|>[assistant]In short:"


def test_samples_follow_the_seed_call_step_and_rank(make):
    def samples(seed=0, call=0, step=0, rank=0):
        trainer = make(seed=seed)
        trainer.state.global_step = step
        trainer.accelerator = SimpleNamespace(device=torch.device("cpu"), process_index=rank)
        results = [roll(trainer, ["a"] * GROUP) for _ in range(call + 1)]
        return {tuple(ids) for ids in results[-1]["completion_ids"]}

    runs = [samples(), samples(seed=1), samples(call=1), samples(step=1), samples(rank=1)]
    assert samples() == runs[0]
    assert len(set().union(*runs)) == len(runs) * GROUP


def test_the_configs_sampling_settings_reach_the_engine(make, calls):
    same = {"temperature": 0.7, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.1}
    over = {"top_k": 7, "min_new_tokens": 2, "presence_penalty": 0.5, "logit_bias": {"5": 1.0}}
    roll(make(**same, top_k=50, generation_kwargs=over | {"temperature": 0.7}), TEXTS)
    rest = {"top_k": 7, "min_tokens": 2, "max_tokens": 6, "presence_penalty": 0.5}
    assert (same | rest | {"logit_bias": {5: 1.0}}).items() <= vars(calls[0].params[0]).items()


@pytest.mark.parametrize(
    "extra", [{}, {"suppress_tokens": list(range(200))}, {"max_new_tokens": 3}], ids=list
)
def test_greedy_samples_are_those_of_trls_own_generation(make, extra):
    kwargs = {"do_sample": False} | extra
    trainer = make(temperature=0.7, repetition_penalty=1.3, generation_kwargs=kwargs)
    for text in TEXTS[:2]:
        result = roll(trainer, [text])
        expected, _, _ = trainer._generate_single_turn(result["prompt_ids"], None, {}, 1)
        assert result["completion_ids"] == expected
    trainer.evaluate()
    assert_no_gap(trainer, 1, "eval_")


def test_a_stop_string_ends_a_sample(make):
    kwargs = {"stop_strings": ["ab"], "allowed_token_ids": [ord("a"), ord("b")]}
    result = roll(make(max_completion_length=200, generation_kwargs=kwargs), TEXTS)
    for ids in result["completion_ids"]:
        assert bytes(ids).index(b"ab") == len(ids) - 2


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"generation_kwargs": {"stop": "a", "include_stop_str_in_output": True}}, []),
        ({"generation_kwargs": {"stop": "a"}, "mask_truncated_completions": True}, ["truncated"]),
        ({"top_p": 0.9}, ["whole vocabulary"]),
        ({"top_k": 5}, ["whole vocabulary"]),
    ],
)
def test_settings_that_change_the_loss_get_one_warning(make, caplog, config, words):
    trainer = make(**config)
    roll(trainer, TEXTS), roll(trainer, TEXTS)
    said = [record.getMessage() for record in caplog.records if record.name == "rollick"]
    assert all(word in message for word, message in zip(words, said, strict=True))


def test_a_sample_ended_by_the_second_eos_is_not_truncated(make, calls):
    kwargs = {"min_new_tokens": 2, "logit_bias": {SECOND_EOS: 50.0}}
    trainer = make(max_steps=1, mask_truncated_completions=True, generation_kwargs=kwargs)
    trainer.train()
    assert {tuple(ids[2:]) for ids in calls[0].samples} == {(SECOND_EOS,)}
    assert logged(trainer, "completions/clipped_ratio") == [0]
    assert_no_gap(trainer, 1)


def test_turns_after_a_tool_call_come_from_the_engine(make, calls, tmp_path):
    def ping() -> str:
        """Answers."""
        return "pong"

    call = [b"<tool_call>", b'{"name": "ping", "arguments": {}}', b"</tool_call>"]
    script = save_scripted(tmp_path / "model", call, HERMES)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    tokenizer.response_template = {
        "defaults": {"role": "assistant"},
        "start_anchor": "[assistant]",
        "fields": {
            "tool_calls": {
                "open": "<tool_call>",
                "close": "</tool_call>",
                "repeats": True,
                "content": "json",
                "transform": {"type": "function", "function": "{content}"},
            },
            "content": {"close": "<|end|>", "content": "text"},
        },
    }
    trainer = make(
        CHATS,
        tmp_path / "model",
        sleep=True,
        extras={"tools": [ping], "processing_class": tokenizer},
        max_steps=2,
        max_completion_length=64,
        max_tool_calling_iterations=1,
        # It flattens the script's logits, so that a misplaced logprob would show.
        temperature=8.0,
        top_k=1,
    )
    trainer.train()
    first, second = (tokenizer.decode(call.ids[0]) for call in calls[:2])
    assert '"name": "ping"' in first and second.endswith("[tool]pong<|end|>[assistant]")
    assert len(calls) == 4 and calls[1].samples[0] == script and script[-1] == EOS
    assert trainer.rollout_func.engine.is_sleeping
    assert_no_gap(trainer, 2)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"generation_kwargs": {"num_beams": 2}}, "num_beams"),
        ({"generation_kwargs": {"temperature": 0.5}}, "GRPOConfig.temperature"),
        ({"generation_kwargs": {"eos_token_id": 10}}, "eos_token_id.*truncated"),
        ({"generation_kwargs": {"max_new_tokens": 2, "max_tokens": 3}}, "both max_new_tokens"),
        ({"cache_implementation": "static"}, "cache_implementation"),
        ({"vllm_structured_outputs_regex": "a+"}, "vllm_structured_outputs_regex"),
        ({"temperature": 0.0}, "temperature must be above 0"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(make, config, message):
    with pytest.raises(ValueError, match=message):
        roll(make(**config), TEXTS)


def test_what_the_trainer_provides_cannot_be_set():
    with pytest.raises(ValueError, match="weight_version"):
        Rollout(weight_version="mine")


def test_a_rollout_serves_one_trainer_and_outlives_its_engine(make):
    trainer = make()
    before = trainer.evaluate()["eval_reward"]
    trainer.rollout_func.close()
    with pytest.raises(rollick.EngineError, match="next rollout"):
        _ = trainer.rollout_func.engine
    assert trainer.evaluate()["eval_reward"] == before
    with pytest.raises(ValueError, match="another trainer"):
        roll(make(rollout=trainer.rollout_func), TEXTS)


def test_the_example_trains_and_its_curve_can_be_drawn(folder, tmp_path):
    flags = ["--steps", "2", "--held-out", "4", "--threads", "1"]
    grpo.main(["--model", str(folder), "--output", str(tmp_path), *flags])
    curve = json.loads((tmp_path / "curve.json").read_text())
    assert [point["step"] for point in curve["train"]] == [1, 2]
    assert [point["step"] for point in curve["held_out"]] == [0, 1, 2]
    assert max(point["gap_mean"] for point in curve["train"] + curve["held_out"]) < TOLERANCE
    drawing = ElementTree.fromstring(plot_grpo.draw(curve))
    assert len(drawing.findall(".//{*}circle")) == 3 * 2 + 3


def test_the_example_holds_questions_out_and_rewards_only_the_answer():
    train, held_out = grpo.split(128, seed=0)
    assert len(held_out) == 128 and not set(train["prompt"]) & set(held_out["prompt"])
    texts = [" 124", "124.\n", " 1245", " 124.5", " 123 124", ""]
    assert grpo.correct(texts, [124] * 6) == [1, 1, 0, 0, 0, 0]
