"""The random models, as transformers' configs: real widths for a GPU, and tiny ones."""

from typing import Any, NamedTuple

Config = dict[str, Any]


def shape(model_type: str, *sizes: int, tied: bool) -> Config:
    names = ["num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"]
    names += ["num_key_value_heads", "head_dim", "vocab_size"]
    fixed = {"max_position_embeddings": 2048, "bos_token_id": None, "eos_token_id": None}
    config = {"model_type": model_type, "tie_word_embeddings": tied, **fixed}
    return config | dict(zip(names, sizes, strict=True))


def dense(model_type: str, *sizes: int, tied: bool = False) -> Config:
    return shape(model_type, *sizes, tied=tied) | {"max_position_embeddings": 16_384}


def mixture(*sizes: int, experts: int, top_k: int, width: int) -> Config:
    routed = {"num_experts": experts, "num_experts_per_tok": top_k, "moe_intermediate_size": width}
    return dense("qwen3_moe", *sizes) | routed | {"norm_topk_prob": True}


def hybrid(*sizes: int, key_heads: int, period: int) -> Config:
    """Every `period`th layer has attention."""
    kinds = ["linear_attention"] * (period - 1) + ["full_attention"]
    return dense("qwen3_5_text", *sizes) | {
        "layer_types": kinds * (sizes[0] // period),
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": 2 * key_heads,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    }


def gemma(*sizes: int, window: int) -> Config:
    kinds = ["sliding_attention", "full_attention"][: sizes[0]]
    return dense("gemma3_text", *sizes) | {"sliding_window": window, "layer_types": kinds}


# Layers, hidden size, MLP, heads, KV heads, head size and vocabulary.
SMALL = dense("qwen3", 28, 1024, 3072, 16, 8, 128, 151_936, tied=True)
LARGE = dense("llama", 32, 4096, 14_336, 32, 8, 128, 128_256)
# Qwen3-30B-A3B has 48 such layers, and Qwen3.5-4B has 32.
MIXTURE = mixture(8, 2048, 6144, 32, 4, 128, 151_936, experts=128, top_k=8, width=768)
HYBRID_WIDTHS = (2560, 9216, 16, 4, 256, 248_320)
HYBRID = hybrid(8, *HYBRID_WIDTHS, key_heads=16, period=4)

TINY_SMALL = dense("qwen3", 1, 128, 128, 2, 1, 64, 256, tied=True)
TINY_LARGE = dense("llama", 1, 128, 128, 2, 1, 64, 256)
TINY_MIXTURE = mixture(1, 128, 128, 2, 1, 64, 256, experts=8, top_k=2, width=64)
TINY_HYBRID = hybrid(2, 128, 128, 1, 1, 256, 256, key_heads=1, period=2)


class Checked(NamedTuple):
    """A model to hold to transformers."""

    config: Config
    adapter_rank: int = 0
    # Over the whole long context. That takes transformers gigabytes for each head.
    at_length: bool = False


TWO_LAYERS = {"num_hidden_layers": 2}
# Between them, these give every tile every epilogue on 132 multiprocessors.
CHECKED = {
    "8B": Checked(LARGE | TWO_LAYERS),
    "0.6B": Checked(SMALL | TWO_LAYERS, at_length=True),
    "30B-A3B": Checked(MIXTURE | TWO_LAYERS),
    "Qwen3.5-4B": Checked(hybrid(3, *HYBRID_WIDTHS, key_heads=16, period=3)),
    "8B with an adapter": Checked(LARGE | TWO_LAYERS, adapter_rank=16),
    "Gemma-3-270M": Checked(gemma(2, 640, 2048, 4, 1, 256, 262_144, window=512)),
    "Gemma-3-4B": Checked(gemma(2, 2560, 10_240, 8, 4, 256, 262_144, window=1024)),
    "Qwen2.5-0.5B": Checked(dense("qwen2", 2, 896, 4864, 14, 2, 64, 151_936, tied=True)),
    "heads of 96": Checked(dense("llama", 2, 3072, 8192, 32, 32, 96, 32_064)),
    # Only this much width leaves attention's products whole. The MLP and the head are just wide
    # enough for one row to sum its slices in one block.
    "hidden size 16,384": Checked(dense("llama", 1, 16_384, 7680, 128, 8, 128, 15_000)),
}
# The same for the emulator's 8, where a product of 512 inputs is sliced.
TINY_CHECKED = {
    "sliced": Checked(dense("llama", 1, 512, 256, 4, 1, 128, 256), adapter_rank=8),
    "whole": Checked(dense("qwen3", 1, 384, 128, 2, 1, 64, 256, tied=True), at_length=True),
    "mixture": Checked(TINY_MIXTURE),
    "hybrid": Checked(TINY_HYBRID),
    "Gemma, sliced": Checked(gemma(1, 512, 256, 1, 1, 96, 512, window=100)),
    "Gemma, whole": Checked(gemma(1, 128, 256, 1, 1, 64, 256, window=100)),
}
