"""Checkpoints that differ from a tiny model's, as a trainer would write them."""

import shutil

import torch
from safetensors.torch import load_file, save_file

WEIGHTS = "model.safetensors"


def save_changed(source, folder, change):
    """A copy of `source`, whose tensors `change` has edited in place."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    weights = load_file(source / WEIGHTS)
    change(weights)
    save_file(weights, folder / WEIGHTS, {"format": "pt"})
    return folder


def train(weights):
    generator = torch.Generator().manual_seed(1)
    for name, weight in weights.items():
        weights[name] = weight + 0.02 * torch.randn(weight.shape, generator=generator)
