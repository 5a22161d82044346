"""The CUDA back end as a process: on the emulator, or on `ROLLICK_TEST_DEVICE`."""

import os
import random

import pytest
import torch
from harness import ROOT, serve
from tiny_models import VOCAB_SIZE, save_tiny
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

DEVICE = os.environ.get("ROLLICK_TEST_DEVICE", "cuda-emulator")
CUDA = ["--device", DEVICE, "--kv-cache-tokens", "2048", "--max-num-batched-tokens", "512"]


def assert_as_accurate_as_bf16(model, prompt, new_tokens):
    with serve(model, *CUDA, "--max-num-seqs", "4") as server:
        params = {"ignore_eos": True, "logprobs": 0, "prompt_logprobs": 0, "seed": 0}
        reply = server.generate(prompt, max_tokens=new_tokens, **params)
    choice = reply["choices"][0]
    got = [next(iter(entry.values()))["logprob"] for entry in reply["prompt_logprobs"][1:]]
    got += [entry["logprob"] for entry in choice["logprobs"]["content"]]

    ids = torch.tensor([prompt + choice["token_ids"]])

    @torch.no_grad()
    def logprobs(dtype):
        logits = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)(ids).logits
        return logits[0, :-1].float().log_softmax(-1).gather(-1, ids[0, 1:, None])[:, 0]

    exact = logprobs(torch.float32)
    ours, theirs = (torch.tensor(got) - exact).abs(), (logprobs(torch.bfloat16) - exact).abs()
    print(
        f"{len(got)} logprobs: mean error {ours.mean():.1e} against {theirs.mean():.1e} in bf16, "
        f"worst {ours.max():.1e} against {theirs.max():.1e}"
    )
    assert ours.mean() <= 1.5 * theirs.mean()
    assert ours.max() <= 1.5 * theirs.max()


FAMILIES = {
    "llama": {"head_dim": 64, "attention_bias": True, "mlp_bias": True, "dtype": torch.bfloat16},
    "qwen2": {"model_type": "qwen2", "hidden_size": 384, "dtype": torch.float16},
    "qwen3": {"model_type": "qwen3", "tie_word_embeddings": True, "dtype": torch.bfloat16},
    "mistral": {"model_type": "mistral", "head_dim": 128, "sliding_window": 37},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tiny_model_of_each_family(tmp_path, family):
    prompt = random.Random(0).choices(range(VOCAB_SIZE), k=300)
    assert_as_accurate_as_bf16(save_tiny(tmp_path, **FAMILIES[family]), prompt, 40)


def test_a_real_model(real_model):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(real_model)
    prompt = tokenizer.encode((ROOT / "LICENSE").read_text())[:126]
    assert_as_accurate_as_bf16(real_model, prompt, 3)


@pytest.mark.parametrize(("flags", "graph", "eager"), [([], 9, 1), (["--no-graphs"], 0, 10)])
def test_metrics_count_both_kinds_of_step(tmp_path, flags, graph, eager):
    with serve(save_tiny(tmp_path, head_dim=64), *CUDA, *flags) as server:
        server.generate([1, 2, 3], max_tokens=10, ignore_eos=True, top_p=0.9)
        metrics = server.metrics()
    assert metrics["rollick:graph_steps_total"] == graph
    assert metrics["rollick:eager_steps_total"] == eager


def test_another_head_size_is_refused_by_name(tmp_path):
    with pytest.raises(RuntimeError, match="head_dim 16"), serve(save_tiny(tmp_path), *CUDA):
        pass
