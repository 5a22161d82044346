"""Random models, made and saved by transformers. Only the benchmarks ask for large ones."""

import json

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCAB_SIZE = 301

# Overrides for `save_tiny`, with sizes that are no multiple of a vector.
EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 44}
SHARED_EXPERT = {"shared_expert_intermediate_size": 52}
DELTA_NET = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "head_dim": 40,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 18,
    "linear_value_head_dim": 22,
}
MIXTURE = {"model_type": "qwen3_moe", "mlp_only_layers": [1], "norm_topk_prob": True} | EXPERTS
HYBRID = {"model_type": "qwen3_5_moe_text"} | DELTA_NET | EXPERTS | SHARED_EXPERT


def random_model(fields, device="cpu", dtype=torch.bfloat16, **options):
    """A model whose config has those fields, with transformers' stock weights."""
    # Drawing 8 billion numbers takes a GPU a moment, and a CPU a minute.
    with torch.device(device):
        config = AutoConfig.for_model(**fields)
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, **options)
    return model.eval().requires_grad_(False)


def tiny_fields(model_type="llama", **overrides):
    sizes = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 96,
        "intermediate_size": 136,
        "num_hidden_layers": 3,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
    }
    special = {"pad_token_id": None, "bos_token_id": 1} if model_type == "smollm3" else {}
    return {"model_type": model_type} | sizes | special | overrides


def tiny_config(model_type="llama", **overrides):
    return AutoConfig.for_model(**tiny_fields(model_type, **overrides))


def randomize(model):
    """Stock weights have unit norms, zero biases and flat attention, which hide mistakes."""
    with torch.no_grad():
        for name, weight in model.named_parameters():
            spread = 1.5 / weight.shape[-1] ** 0.5 if weight.ndim > 1 else 0.2
            weight.normal_(1.0 if "norm" in name else 0.0, spread)
            # A state must last for many tokens, or a wrong one would not show.
            if name.endswith("A_log"):
                weight.uniform_(-5.0, 0.0)
    return model


def save_tiny(
    folder, model_type="llama", dtype=torch.float32, max_shard_size="1GB", seed=0, **overrides
):
    torch.manual_seed(seed)
    model = randomize(random_model(tiny_fields(model_type, **overrides), dtype=torch.float32))
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    return folder


def edit_config(folder, remove=(), **changes):
    path = folder / "config.json"
    config = {
        key: value for key, value in json.loads(path.read_text()).items() if key not in remove
    }
    path.write_text(json.dumps(config | changes))
