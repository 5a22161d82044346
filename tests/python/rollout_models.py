"""What the tests of the DeepSpeed adapter sample from."""

from types import SimpleNamespace

import torch
from transformers import LlamaConfig, LlamaForCausalLM

# Few enough that every id, the pad and EOS ids too, is often sampled.
VOCAB_SIZE = 16
PAD, EOS = 5, 2


def small_model(**overrides):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 64}
    sizes |= {"num_attention_heads": 1, "vocab_size": VOCAB_SIZE, "max_position_embeddings": 256}
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**sizes | overrides))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.normal_(1.0 if "norm" in name else 0.0, 0.2)
    model.generation_config.eos_token_id = None
    return model.eval()


def tokenizer(pad=PAD, eos=EOS):
    return SimpleNamespace(pad_token_id=pad, eos_token_id=eos)


def wrapped(model):
    return SimpleNamespace(module=model)


def prompts(lengths=(6, 1, 4, 3, 6, 2, 5, 3), pad=PAD, seed=0):
    """Ids and their mask, padded on the left."""
    width, generator = max(lengths), torch.Generator().manual_seed(seed)
    ids = torch.randint(VOCAB_SIZE, [len(lengths), width], generator=generator)
    mask = torch.arange(width) >= width - torch.tensor(lengths)[:, None]
    return ids.masked_fill(~mask, pad), mask.long()


def assert_same_batch(actual, expected):
    for name in ("input_ids", "attention_mask", "response_start_idx"):
        torch.testing.assert_close(getattr(actual, name), getattr(expected, name), rtol=0, atol=0)
