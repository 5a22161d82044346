"""Routing replay in the package."""

import pickle

import numpy as np
import pytest
import torch
from tiny_models import MIXTURE, save_tiny
from transformers import AutoModelForCausalLM

from rollick import Engine

PROMPT = list(range(3, 30))


@pytest.mark.parametrize(("count", "dtype"), [(256, "uint8"), (300, "uint16")])
def test_they_are_the_choices_of_transformers_as_a_plain_value(tmp_path, count, dtype):
    save_tiny(tmp_path, **MIXTURE | {"num_experts": count, "moe_intermediate_size": 4})
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    with Engine.from_transformers(model, threads=1, enable_return_routed_experts=True) as engine:
        [output] = engine.generate(
            [PROMPT], n=2, seed=1, max_tokens=5, ignore_eos=True, routed_experts_prompt_start=4
        )
        [empty] = engine.generate([[5]], max_tokens=1, routed_experts_prompt_start=1)
        with pytest.raises(ValueError, match="prompt 1: routed_experts_prompt_start .* 2 tokens"):
            engine.generate([PROMPT, [5, 6]], routed_experts_prompt_start=4)
    for completion in output.completions:
        ids = torch.tensor([PROMPT + completion.token_ids[:-1]])
        logits = model(ids, output_router_logits=True).router_logits
        first, last = (one.topk(3).indices.numpy()[4:] for one in logits)
        expected = np.stack([first, 0 * first, last], axis=1).astype(dtype)
        experts = completion.routed_experts
        np.testing.assert_array_equal(np.asarray(experts), expected, strict=True)
        assert (experts.tolist(), experts.start) == (expected.tolist(), 4)
    assert pickle.loads(pickle.dumps(output)) == output
    experts = empty.completions[0].routed_experts
    assert (np.asarray(experts).shape, experts.tolist()) == ((0, 3, 3), [])


def test_they_need_the_setting_and_a_mixture(engine, folder):
    assert engine.generate([PROMPT], max_tokens=1)[0].completions[0].routed_experts is None
    with pytest.raises(ValueError, match="needs an engine with enable_return_routed_experts"):
        engine.generate([PROMPT], routed_experts_prompt_start=1)
    with pytest.raises(ValueError, match="^enable_return_routed_experts needs a mixture"):
        Engine(folder, enable_return_routed_experts=True)
