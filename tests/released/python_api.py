"""A program that uses the whole released package. The adapters show only their signatures."""

import asyncio
import dataclasses
import importlib
import inspect
import pickle

import numpy as np
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

import rollick
from released import MODELS

MODEL = MODELS / "llama"
MESSAGES = [{"role": "user", "content": "Hi"}]
CHAT = {"tools": [{"name": "add"}], "chat_template_kwargs": {"terse": True}}
EVERY_PARAMETER = rollick.SamplingParams(
    n=2,
    seed=7,
    max_tokens=8,
    min_tokens=1,
    temperature=2.5,
    top_k=6,
    top_p=0.95,
    min_p=0.01,
    repetition_penalty=1.2,
    presence_penalty=0.1,
    frequency_penalty=0.2,
    stop="ba",
    stop_token_ids=[99],
    ignore_eos=True,
    logit_bias={257: 1.5},
    allowed_token_ids=[97, 98, 99, 100, 257, 261, 262],
    logprobs=2,
    prompt_logprobs=1,
    logprobs_mode="processed",
    return_sampling_mask=True,
    skip_special_tokens=False,
    include_stop_str_in_output=True,
)


def plain(outputs):
    """Without `cached_tokens`, which depends on timing when prompts share a prefix."""
    return [dataclasses.asdict(output) | {"cached_tokens": None} for output in outputs]


def sample(engine):
    return plain(engine.generate([[5, 6, 7]], seed=1, max_tokens=3))


def raised(call, *arguments, **keywords):
    """Which of the documented exceptions a caller would catch."""
    try:
        call(*arguments, **keywords)
    except Exception as error:
        kinds = rollick.EngineError, RuntimeError, TypeError, ValueError
        return [kind.__name__ for kind in kinds if isinstance(error, kind)]


def sampling(engine):
    yield "info", dataclasses.asdict(engine.info) | {"model": engine.info.model == str(MODEL)}
    yield "defaults", dataclasses.asdict(rollick.SamplingParams())
    prompts = ["café", [5, 6], np.array([7, 8]), MESSAGES]
    yield "encode", engine.encode(prompts) + engine.encode([MESSAGES], **CHAT)
    groups = engine.generate(prompts, seed=rollick.derive_seed(0, 1), max_tokens=4)
    yield "generate", plain(groups)
    stats = engine.stats
    yield "stats", [stats.prompt_tokens, stats.generated_tokens, stats.preemptions]
    yield (
        "pickle",
        pickle.loads(pickle.dumps([groups, EVERY_PARAMETER])) == [groups, EVERY_PARAMETER],
    )
    yield "hash", hash(EVERY_PARAMETER) == hash(dataclasses.replace(EVERY_PARAMETER))
    yield "every parameter", plain(engine.generate(["a"], EVERY_PARAMETER, n=4))
    each = [rollick.SamplingParams(seed=1, temperature=0), rollick.SamplingParams(seed=2)]
    options = {"priority": -1, "cache_salt": "s", "max_tokens": 3, **CHAT}
    yield "params for each", plain(engine.generate([MESSAGES] * 2, each, **options))

    async def gather():
        return [group async for group in engine.generate_async([MESSAGES] * 2, each, **options)]

    yield "generate_async", plain(sorted(asyncio.run(gather()), key=lambda group: group.index))
    yield "score", plain(engine.score([[5, 6, 7]]) + engine.score([[5, 6, 7]], top_k=2))
    [drawn] = engine.generate(["a"], max_tokens=4)[0].completions
    yield (
        "drawn seed",
        engine.generate(["a"], max_tokens=4, seed=drawn.seed)[0].completions == [drawn],
    )
    yield "random_seed", 0 <= rollick.random_seed() < 2**53
    yield "bad value", raised(engine.generate, ["a"], top_p=2)
    yield "bad name", raised(engine.generate, ["a"], top_q=2)
    yield "bad prompts", [raised(engine.generate, "a"), raised(engine.generate, [[999]])]


def control(engine, model):
    def state():
        return [engine.weight_version, engine.fingerprint, engine.is_paused, engine.is_sleeping]

    yield "first state", state()
    engine.update_weights({"model.norm.weight": np.full(32, 0.5, np.float32)})
    yield "update from a mapping", [state(), sample(engine)]
    engine.pause()
    yield "paused", [state(), raised(sample, engine)]
    engine.resume()
    engine.pause("keep", False)
    engine.update_weights(iter([("model.norm.weight", np.ones(32, np.float16))]), version="ones")
    engine.resume()
    yield "update from an iterator", [state(), sample(engine)]
    yield "bad update", raised(engine.update_weights, {"nothing": np.ones(1, np.float32)})
    engine.sleep()
    yield "asleep", [state(), raised(sample, engine)]
    engine.wake_up()
    engine.sleep(2, "abort")
    engine.wake_up()
    yield "without weights", raised(sample, engine)
    engine.update_weights(model, version="back")
    yield "update from a model", [state(), sample(engine)]
    cached = [engine.generate(["x" * 40], max_tokens=1)[0].cached_tokens for _ in range(2)]
    engine.reset_prefix_cache()
    yield "cache", [*cached, engine.generate(["x" * 40], max_tokens=1)[0].cached_tokens]


def other_starts(model):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(MODEL)
    with rollick.Engine.from_transformers(model, tokenizer, threads=1) as engine:
        yield "from_transformers", [engine.fingerprint, engine.encode([MESSAGES]), sample(engine)]
        yield "default settings", [engine.info.max_num_seqs, engine.info.max_model_len]
    weights = rollick.named_weights(model)
    yield "named_weights", {name: list(tensor.shape) for name, tensor in weights.items()}
    engine = rollick.Engine(str(MODEL), weights=weights, threads=1)
    yield "weights from memory", [engine.weight_version, sample(engine)]
    engine.close()
    yield "closed", raised(sample, engine)
    yield "no model", raised(rollick.Engine, MODELS / "nothing")


def signature(function):
    """What a call depends on: each parameter's default, and the place of a positional one."""
    found = {"REQUIRED": []}
    for place, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            found[parameter.kind.name] = {}
            continue
        found[name] = {} if parameter.kind == parameter.KEYWORD_ONLY else {"place": place}
        if parameter.default is not parameter.empty:
            found[name]["default"] = repr(parameter.default)
        else:
            found["REQUIRED"].append(name)
    return found


def shape(value):
    if isinstance(value, str):
        return value
    if inspect.isfunction(value) or inspect.ismethod(value) or inspect.isbuiltin(value):
        return signature(value)
    if not inspect.isclass(value) or issubclass(value, Exception):
        return {}
    names = [name for name in dir(value) if name[0] != "_"] + ["__init__"]
    members = {name: getattr(value, name) for name in names}
    return {name: signature(one) if callable(one) else {} for name, one in members.items()}


def results():
    settings = {
        "device": "cpu:portable",
        "threads": 1,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 32,
        "max_model_len": 128,
        "kv_cache_tokens": 1024,
        "idle_cache_tokens": 512,
        "weight_version": "first",
    }
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="bfloat16")
    with rollick.Engine(MODEL, **settings) as engine:
        yield from sampling(engine)
        yield from control(engine, model)
    yield from other_starts(model)
    yield "__version__", rollick.__version__.count(".")
    for name in "rollick", "rollick.deepspeed", "rollick.ray", "rollick.trl":
        module = importlib.import_module(name)
        yield name, {public: shape(getattr(module, public)) for public in module.__all__}
