"""What a trainer gains from the routed experts of a rollout."""

import random

import torch
from reference import logprobs, roll_out
from safetensors.torch import load_file, save_file
from tiny_models import MIXTURE, VOCAB_SIZE, save_tiny
from transformers import AutoModelForCausalLM

PROMPT = random.Random(0).choices(range(VOCAB_SIZE), k=300)


def test_a_trainer_in_bf16_flips_experts_unless_it_is_given_ours(tmp_path):
    ids, ours, routes = roll_out(save_tiny(tmp_path, dtype=torch.bfloat16, **MIXTURE), PROMPT, 100)
    # torch's grouped product refuses these odd widths in bf16.
    trainer = AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=torch.bfloat16, experts_implementation="eager"
    )
    free, forced = ((logprobs(trainer, ids, given)[0] - ours).abs() for given in (None, routes))
    print(f"worst error: {free.max():.2f} with its own routers, {forced.max():.2f} with ours")
    assert forced.max() < free.max() / 2


def test_a_tie_goes_to_the_lowest_ids(tmp_path):
    path = save_tiny(tmp_path, **MIXTURE) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    router = tensors["model.layers.2.mlp.gate.weight"]
    router[:] = router[0].clone()
    save_file(tensors, path, {"format": "pt"})
    _, _, routes = roll_out(tmp_path, PROMPT[:20], 5)
    assert routes[:, 2].tolist() == [[0, 1, 2]] * 24
