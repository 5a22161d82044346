"""Folders as transformers, PEFT and torch really leave them."""

import contextlib
import json
import os
import shutil
import subprocess

import peft
import pytest
import torch
from chat_models import EOS, save_chat, save_scripted
from commands import assert_refused, assert_succeeded, generate, read_lines, run, write_lines
from harness import BINARY, PATIENCE, serve
from safetensors.torch import save_file
from tiny_models import edit_config, randomize, save_tiny
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from rollick import Engine

SINGLE = "model.safetensors"
SHARDED = {"max_shard_size": "400KB"}


def age(folder):
    """Whatever is saved next is later, however coarse the clock."""
    for path in folder.iterdir():
        os.utime(path, (path.stat().st_mtime - 60,) * 2)


def fingerprint(folder):
    with Engine(folder, threads=1) as engine:
        return engine.fingerprint


@pytest.fixture(scope="module")
def trainee(tmp_path_factory):
    with serve(save_tiny(tmp_path_factory.mktemp("base")), "--enable-rl-control") as server:
        yield server


@pytest.fixture
def folder(tmp_path):
    age(save_tiny(tmp_path / "model"))
    return tmp_path / "model"


@pytest.fixture
def trained(folder):
    return randomize(AutoModelForCausalLM.from_pretrained(folder))


def assert_holds(trainee, folder, model):
    """At start-up and in an update."""
    model.save_pretrained(folder.parent / "clean")
    trainee.ok("/update_weights", {"weight_dir": str(folder)})
    expected = fingerprint(folder.parent / "clean")
    assert fingerprint(folder) == trainee.ok("/weight_info")["fingerprint"] == expected


def assert_unclear(trainee, folder, name):
    before = trainee.ok("/weight_info")
    status, reply = trainee.call("/update_weights", {"weight_dir": str(folder)})
    assert (status, trainee.ok("/weight_info")) == (400, before)
    assert name in reply["error"]["message"] and SINGLE in reply["error"]["message"]
    assert_refused(run("generate", folder, "--prompt", "hi"), name)


def adapted(model):
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("name", ["adapter_model.safetensors", "adapter_model.bin"])
def test_an_adapter_over_a_model_is_refused_until_it_is_merged(trainee, folder, trained, name):
    model = adapted(trained)
    model.save_pretrained(folder, safe_serialization=name.endswith("safetensors"))
    assert_unclear(trainee, folder, name)
    age(folder)
    merged = model.merge_and_unload()
    merged.save_pretrained(folder)
    assert_holds(trainee, folder, merged)
    trainee.wait_for_log(f"and not .{name}.*only if the adapter was merged")


def test_shards_over_a_single_file_are_refused_and_the_reverse_loads(trainee, folder, trained):
    trained.save_pretrained(folder, **SHARDED)
    assert (folder / SINGLE).exists(), "transformers leaves it, and then loads it"
    assert_unclear(trainee, folder, "model-00001-of-")
    age(folder)
    randomize(trained).save_pretrained(folder)
    assert (folder / f"{SINGLE}.index.json").exists()
    assert_holds(trainee, folder, trained)
    trained.save_pretrained(folder, **SHARDED)
    assert_holds(trainee, folder, trained)


def test_half_a_save_over_shards_gets_a_warning(trainee, tmp_path):
    age(old := save_tiny(tmp_path / "old", **SHARDED))
    trainee.ok("/update_weights", {"weight_dir": str(old)})
    min(old.glob("model-*")).touch()
    trainee.ok("/update_weights", {"weight_dir": str(old)})
    trainee.wait_for_log("if a save was cut short")
    assert trainee.log.count("if a save was cut short") == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_later_torch_file_must_have_the_same_weights(trainee, folder, trained, dtype):
    in_f32 = {name: tensor.clone() for name, tensor in trained.state_dict().items()}
    trained.to(dtype).save_pretrained(folder)
    age(folder)
    for weights in trained.state_dict(), in_f32:
        torch.save(weights, folder / "pytorch_model.bin")
        assert_holds(trainee, folder, trained)
    in_f32["model.embed_tokens.weight"][7, 7] += 1
    torch.save(in_f32, folder / "pytorch_model.bin")
    assert_unclear(trainee, folder, "pytorch_model.bin")


def test_an_adapters_later_torch_file_must_have_the_same_weights(folder, trained, tmp_path):
    model, saved = adapted(trained), tmp_path / "adapter"
    model.save_pretrained(saved)
    age(saved)
    with Engine(folder, threads=1, enable_lora=True) as engine:
        digest = engine.load_adapter("a", saved)
        model.save_pretrained(saved, safe_serialization=False)
        assert engine.load_adapter("a", saved) == digest
        randomize(model).save_pretrained(saved, safe_serialization=False)
        with pytest.raises(ValueError, match="or .adapter_model.bin"):
            engine.load_adapter("a", saved)


def test_the_state_dict_of_a_wrapped_model_loads(trainee, folder, trained):
    wrapped = torch.nn.DataParallel(torch.compile(trained))
    assert all(name.startswith("module._orig_mod.") for name in wrapped.state_dict())
    with Engine(folder, threads=1) as engine:
        engine.update_weights(wrapped.state_dict())
        save_file(wrapped.state_dict(), folder / SINGLE)
        assert engine.fingerprint == fingerprint(folder)
    assert_holds(trainee, folder, trained)


@pytest.mark.parametrize("cuts", [True, False], ids=["cp", "in place"])
def test_a_checkpoint_that_is_overwritten_during_the_first_load_is_refused(folder, trained, cuts):
    """The tokenizer is read between the hashing and the packing, and a pipe holds it up there."""
    trained.save_pretrained(folder.parent / "new")
    new = (folder.parent / "new" / SINGLE).read_bytes()
    os.mkfifo(folder / "tokenizer_config.json")
    save_chat(folder.parent / "chat")
    shutil.copy(folder.parent / "chat" / "tokenizer.json", folder)
    command = [BINARY, "generate", folder, "--prompt", "hi", "--max-tokens", "1"]
    with contextlib.ExitStack() as stack:
        process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        stack.callback(process.kill)
        with open(folder / "tokenizer_config.json", "w") as pipe:
            with open(folder / SINGLE, "wb" if cuts else "r+b") as weights:
                weights.write(new[: len(new) // 2])
            pipe.write("{}")
        _, stderr = process.communicate(timeout=PATIENCE)
    assert process.returncode == 2, stderr
    assert f"{SINGLE}: it changed while it was being read" in stderr


def write_json(folder, **files):
    for name, value in files.items():
        (folder / f"{name}.json").write_text(json.dumps(value))


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"eos_token": "<b>"},
        {"additional_special_tokens": ["<a>"]},
        {"added_tokens_decoder": {"261": {"content": "<b>"}}},
    ],
    ids=str,
)
def test_added_tokens_json_gives_the_ids_and_texts_of_transformers(tmp_path, config):
    save_chat(tmp_path)
    added = {"<a>": 262, "<b>": 261, "<s>": 256, "<stale>": 258, "<far>": 270}
    write_json(tmp_path, tokenizer_config=config, added_tokens=added)
    text, theirs = "x<a> <b><s><stale><far>", PreTrainedTokenizerFast.from_pretrained(tmp_path)
    ids = theirs.encode(text)
    assert 261 in ids
    with Engine(tmp_path, threads=1) as engine:
        assert engine.generate([text], max_tokens=1)[0].prompt_token_ids == ids
        for id in set(ids) & {261, 262}:
            [output] = engine.generate([[5]], max_tokens=1, allowed_token_ids=[id], ignore_eos=True)
            assert output.completions[0].text == theirs.decode([id], skip_special_tokens=True)


def without_tokenizer_json(folder):
    """A model that says one token and an EOS that no config names, and its vocabulary."""
    script = save_scripted(folder, [b"one"])
    vocab = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    for name in "tokenizer.json", "generation_config.json":
        (folder / name).unlink()
    edit_config(folder, eos_token_id=None)
    (folder / "merges.txt").write_text("#version: 0.2\n")
    return script, vocab


def sample(folder):
    prompts = write_lines(folder / "in.jsonl", [{"token_ids": [5]}])
    ran = generate(folder, prompts, folder / "out.jsonl", "--temperature", 0)
    assert_succeeded(ran)
    return read_lines(folder / "out.jsonl")[0]["token_ids"], ran.stderr


@pytest.mark.parametrize("place", ["vocab", "added_tokens", "added_tokens_decoder"])
def test_a_folder_without_tokenizer_json_stops_at_the_tokenizers_eos(tmp_path, place):
    script, vocab = without_tokenizer_json(tmp_path)
    config = {"tokenizer_class": "GPT2Tokenizer", "eos_token": "<|end|>"}
    if place != "vocab":
        vocab = {token: id for token, id in vocab.items() if id < EOS}
    if place == "added_tokens":
        write_json(tmp_path, added_tokens={"<|end|>": EOS})
    if place == "added_tokens_decoder":
        config[place] = {EOS: {"content": "<|end|>", "special": True}}
    write_json(tmp_path, tokenizer_config=config, vocab=vocab)
    assert AutoTokenizer.from_pretrained(tmp_path).eos_token_id == script[-1]
    ids, log = sample(tmp_path)
    assert ids == script and "EOS" not in log


@pytest.mark.parametrize(
    ("config", "words"),
    [({"eos_token": "<|end|>"}, 'an id for "<|end|>"'), ({}, "no EOS will stop a sample")],
)
def test_an_eos_that_cannot_be_found_gets_a_warning(tmp_path, config, words):
    without_tokenizer_json(tmp_path)
    write_json(tmp_path, tokenizer_config=config)
    ids, log = sample(tmp_path)
    assert len(ids) == 3 and words in log
