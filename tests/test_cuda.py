"""The CUDA back end as a process: on the emulator, or on `ROLLICK_TEST_DEVICE`."""

import os
import random

import pytest
from families import FAMILIES
from harness import ROOT, serve
from reference import errors_beside_bf16, roll_out
from tiny_models import VOCAB_SIZE, save_tiny
from transformers import PreTrainedTokenizerFast

DEVICE = os.environ.get("ROLLICK_TEST_DEVICE", "cuda-emulator")
CUDA = ["--device", DEVICE, "--kv-cache-tokens", "4096", "--max-num-batched-tokens", "512"]


def assert_as_accurate_as_bf16(model, prompt, new_tokens):
    ids, got, routes = roll_out(model, prompt, new_tokens, [*CUDA, "--max-num-seqs", "4"])
    ours, theirs, (exact, rounded) = errors_beside_bf16(model, ids, got, routes)
    assert ours.mean() <= 1.5 * theirs.mean()
    assert ours.max() <= 1.5 * theirs.max()
    if routes is None:
        return

    def shortfall(choices):
        """How far the chosen experts' exact logits are from the best ones', place by place."""
        return sum(
            (logits.gather(-1, choices(layer)) - logits.gather(-1, best)).abs().sum()
            for layer, (logits, best) in exact.items()
        )

    assert shortfall(lambda layer: routes[:, layer]) <= 1.5 * shortfall(lambda i: rounded[i][1])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tiny_model_of_each_family(tmp_path, family):
    # Each head size serves several families.
    head_dim = [64, 96, 128, 256][list(FAMILIES).index(family) % 4]
    config = FAMILIES[family] | {"head_dim": head_dim}
    if config.get("model_type") in ("olmoe", "granitemoe"):
        # These two have no head size of their own.
        config |= {"hidden_size": 128, "num_attention_heads": 2, "head_dim": 64}
    prompt = random.Random(0).choices(range(VOCAB_SIZE), k=250)
    assert_as_accurate_as_bf16(save_tiny(tmp_path, **config), prompt, 20)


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
