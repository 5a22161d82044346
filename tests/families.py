"""A tiny model of each family, and of each option that changes its arithmetic."""

import torch
from tiny_models import DELTA_NET, EXPERTS, HYBRID, MIXTURE, SHARED_EXPERT

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}

GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.7,
    "attention_multiplier": 0.17,
    "logits_scaling": 1.7,
}
WIDE_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
GEMMA = {
    "model_type": "gemma3_text",
    "head_dim": 24,
    "query_pre_attn_scalar": 90,
    "sliding_window": 29,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    # Its norms add one to their weights, and a tied head would then give huge logits.
    "tie_word_embeddings": False,
}

FAMILIES = {
    "llama": {},
    "llama3 rope, biases, bf16, sharded": {
        "rope_parameters": LLAMA3 | {"rope_theta": 500_000.0},
        "attention_bias": True,
        "mlp_bias": True,
        "dtype": torch.bfloat16,
        "max_shard_size": "100KB",
    },
    "llama, linear rope, no grouping, narrow heads": {
        "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 10_000.0},
        "num_key_value_heads": 6,
        "head_dim": 6,
    },
    "qwen2, tied, f16": {
        "model_type": "qwen2",
        "tie_word_embeddings": True,
        "dtype": torch.float16,
    },
    "qwen2, some layers sliding": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 24,
        "max_window_layers": 1,
    },
    "qwen3": {"model_type": "qwen3", "num_key_value_heads": 1},
    "qwen3, yarn": {
        "model_type": "qwen3",
        "head_dim": 32,
        "attention_bias": True,
        "rope_parameters": YARN | {"rope_theta": 1e6},
    },
    "qwen3, yarn with every option": {
        "model_type": "qwen3",
        "head_dim": 32,
        "rope_parameters": YARN
        | {"rope_theta": 1e4, "beta_fast": 8, "beta_slow": 2, "truncate": False}
        | {"mscale": 1.0, "mscale_all_dim": 0.7},
    },
    "mistral, sliding": {"model_type": "mistral", "sliding_window": 37, "head_dim": 80},
    "mistral, no window": {"model_type": "mistral", "sliding_window": None},
    "qwen3_moe, a dense layer": MIXTURE,
    "qwen3_moe, every other layer, sliding, bf16": MIXTURE
    | {"mlp_only_layers": [], "decoder_sparse_step": 2, "norm_topk_prob": False}
    | {"use_sliding_window": True, "sliding_window": 33, "dtype": torch.bfloat16},
    "qwen2_moe": {"model_type": "qwen2_moe", "use_sliding_window": True, "sliding_window": 33}
    | EXPERTS
    | SHARED_EXPERT,
    "mixtral, sliding, f16": {"model_type": "mixtral", "sliding_window": 50, "dtype": torch.float16}
    | WIDE_EXPERTS,
    "olmoe, clipped": {"model_type": "olmoe", "clip_qkv": 1.5, "num_experts": 19},
    "granitemoe, tied": {"model_type": "granitemoe", "tie_word_embeddings": True}
    | GRANITE
    | WIDE_EXPERTS,
    "granite, biases": {"model_type": "granite", "attention_bias": True, "mlp_bias": True}
    | GRANITE,
    "olmo2": {"model_type": "olmo2"},
    "smollm3, sliding where it has no rope": {"model_type": "smollm3", "no_rope_layer_interval": 2}
    | {"use_sliding_window": True, "sliding_window": 20},
    "gemma3_text": GEMMA,
    "qwen3_5, bf16": {"model_type": "qwen3_5_text", "dtype": torch.bfloat16} | DELTA_NET,
    "qwen3_5, yarn, biases, two taps, keys wider than a tile of KV": {"model_type": "qwen3_5_text"}
    | DELTA_NET
    | {"attention_bias": True, "linear_conv_kernel_dim": 2, "linear_key_head_dim": 100}
    | {"rope_parameters": YARN | {"rope_theta": 1e4, "partial_rotary_factor": 0.5}},
    "qwen3_5_moe": HYBRID,
    "qwen3_next": HYBRID | {"model_type": "qwen3_next", "mlp_only_layers": [2]},
}
