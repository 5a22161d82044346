"""Reads a model that is being trained, through its wrappers, adapters and shards.

Nothing here changes the model. Torch, PEFT and DeepSpeed are imported only when the model shows
that they are in use.
"""

import copy
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

# Where DDP and DeepSpeed, torch.compile, and activation checkpointing keep what they wrap.
_WRAPPED = ("module", "_orig_mod", "_checkpoint_wrapped_module")
# PEFT's LoRA layers. The last adapts a bare parameter, such as a router or fused experts.
_MERGEABLE = ("Linear", "Embedding", "ParamWrapper")

Named = Iterator[tuple[str, Any]]


@dataclass(frozen=True)
class Base:
    """A model without its adapters. `unwrap` sees through it, as through any wrapper."""

    module: Any


def base_of(model: Any) -> Base:
    """Stands for a PEFT model's base, wherever a model gives weights. Nothing is copied.

    That is the model as `disable_adapter` leaves it, for `load_adapter` to add to.
    """
    if not is_model(model):
        raise TypeError(f"expected a torch model, not {type(model).__name__}")
    return Base(model)


@dataclass(frozen=True)
class GatheredBase(Base):
    """Holds its weights, so one rank may use it without the others."""

    weights: dict[str, Any]


def gather_base(model: Any) -> GatheredBase:
    """A head that a merge would untie comes untied, so the engine can take merged weights too."""
    inner, weights = unwrap(model), named_weights(base_of(model))
    if _is_tied(inner, bare=True) and not _is_tied(inner, bare=False):
        weights.update(_walk(inner.lm_head, "lm_head", bare=True))
    return GatheredBase(model, weights)


def named_weights(model: Any) -> dict[str, Any]:
    """The weights that the model's forward pass amounts to, as tensors under transformers' names.

    Plain parameters share the model's memory. LoRA is merged into new tensors. ZeRO-3 and FSDP2
    shards are gathered to the CPU, so with those every rank must make this call. A tied head is
    left out, unless an adapter can make it differ from the embedding.
    """
    return dict(iter_weights(model))


def iter_weights(model: Any, *, on_gpu: bool = False) -> Named:
    """`named_weights` one at a time, so that a GPU never holds all the merged matrices.

    With `on_gpu`, shards that no adapter is merged into are gathered on their own device.
    """
    if isinstance(model, GatheredBase):
        yield from model.weights.items()
        return
    model, bare = unwrap(model), isinstance(model, Base)
    if not is_a(model, "torch.nn", "Module"):
        raise TypeError(f"expected a torch model, not {type(model).__name__}")
    tied = _is_tied(model, bare)
    for name, child in model._modules.items():
        if child is not None and not (tied and name == "lm_head"):
            yield from _walk(child, name, bare, on_gpu)


def parameter_addresses(model: Any) -> set[int]:
    """What `iter_weights` gives from anywhere else is a copy."""
    parameters = unwrap(model).parameters()
    return {one.data_ptr() for one in parameters if not hasattr(one, "full_tensor")}


def is_model(value: Any) -> bool:
    return is_a(unwrap(value), "torch.nn", "Module")


def save_configs(model: Any, tokenizer: Any, folder: str) -> None:
    """Writes the files that go with `named_weights(model)`. The tokenizer may be None."""
    # A gathered base is tied only if the merged model is.
    model, bare = unwrap(model), isinstance(model, Base) and not isinstance(model, GatheredBase)
    if not hasattr(getattr(model, "config", None), "to_json_file"):
        raise TypeError(f"expected a transformers model, not {type(model).__name__}")
    config = copy.deepcopy(model.config)
    # A new adapter on either matrix leaves the two equal, but only until the first step.
    config.tie_word_embeddings = _is_tied(model, bare)
    if text_config := getattr(config, "text_config", None):
        text_config.tie_word_embeddings = config.tie_word_embeddings
    # Not `save_pretrained`, which refuses sampling settings that the engine does not even read.
    config.to_json_file(f"{folder}/config.json", use_diff=False)
    if generation := getattr(model, "generation_config", None):
        generation.to_json_file(f"{folder}/generation_config.json")
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
        if not os.path.exists(f"{folder}/tokenizer.json"):
            raise ValueError("the tokenizer must be a fast one, with a tokenizer.json")


def name_of(model: Any) -> str:
    inner = unwrap(model)
    return str(inner.config.name_or_path or type(inner).__name__)


def unwrap(module: Any) -> Any:
    """What is inside any wrappers that compute just what it does."""
    while True:
        # Not getattr: wrappers forward it, which would skip the ones in between.
        own = getattr(module, "__dict__", {})
        own = own | own.get("_modules", {})
        if "_fsdp_wrapped_module" in own:
            raise ValueError("FSDP1 flattens parameters, and is not supported; use fully_shard")
        if name := next((name for name in _WRAPPED if own.get(name) is not None), None):
            module = own[name]
        elif is_a(module, "peft", "PeftModel"):
            if (kind := module.active_peft_config.peft_type) != "LORA":
                raise ValueError(f"only LoRA adapters are supported, not {kind.value}")
            module = module.base_model
        elif is_a(module, "peft", "PeftMixedModel"):
            module = module.base_model
        elif is_a(module, "peft.tuners.tuners_utils", "BaseTuner"):
            module = module.model
        else:
            return module


def is_a(value: Any, package: str, name: str) -> bool:
    """`isinstance` without an import: no value is of a class that was never loaded."""
    return isinstance(value, getattr(sys.modules.get(package), name, ()))


def is_tuner_layer(module: Any) -> bool:
    return is_a(module, "peft.tuners.tuners_utils", "BaseTunerLayer")


def is_trained_copy(module: Any) -> bool:
    """What `modules_to_save` and `trainable_token_indices` put in a module's place."""
    return is_a(module, "peft.utils.other", "AuxiliaryTrainingWrapper")


def refuse_merged(layer: Any, path: str) -> None:
    """Subtracting the adapter again would not give the base's bits back."""
    if merged := layer.merged_adapters:
        raise ValueError(
            f"{path}: adapter {merged[0]!r} is merged into the base; call unmerge_adapter() first"
        )


def _inner(module: Any, path: str, bare: bool) -> Any:
    """`unwrap`, and if `bare`, through PEFT's layers too."""
    module = unwrap(module)
    if bare and is_trained_copy(module):
        return _inner(module.original_module, path, bare)
    if bare and is_tuner_layer(module):
        refuse_merged(module, path)
        return _inner(module.base_layer, path, bare)
    return module


def _is_tied(model: Any, bare: bool) -> bool:
    if not getattr(getattr(model, "config", None), "tie_word_embeddings", False):
        return False
    head, embedding = (
        getattr(_inner(layer, path, bare), "_parameters", {}).get("weight")
        for path, layer in [
            ("lm_head", model.get_output_embeddings()),
            ("embed_tokens", model.get_input_embeddings()),
        ]
    )
    return head is not None and head is embedding


def _walk(module: Any, path: str, bare: bool = False, on_gpu: bool = False) -> Named:
    module = _inner(module, path, bare)
    if is_a(module, "peft.utils", "ModulesToSaveWrapper"):
        yield from _walk(_saved_module(module), path, on_gpu=on_gpu)
    elif any(is_a(module, "peft.tuners.lora.layer", kind) for kind in _MERGEABLE):
        yield from _merged(module, path)
    elif is_tuner_layer(module) or is_trained_copy(module):
        kind = type(module)
        raise ValueError(f"{path}: cannot merge a {kind.__module__}.{kind.__name__}")
    else:
        for name, parameter in module.named_parameters(path, recurse=False):
            yield name, whole(parameter, on_gpu)
        for name, child in module._modules.items():
            if child is not None:
                yield from _walk(child, f"{path}.{name}", bare, on_gpu)


def _saved_module(wrapper: Any) -> Any:
    active, saved = wrapper.active_adapters, wrapper.modules_to_save
    if wrapper.disable_adapters or not active or any(name not in saved for name in active):
        return wrapper.original_module
    return saved[active[0]]


def _merged(layer: Any, path: str) -> Named:
    import torch

    # As in PEFT's forward pass: disabling undoes a merge, and a merged layer adds nothing more.
    if layer.disable_adapters:
        sign, adapters = -1, layer.merged_adapters
    else:
        sign, adapters = 1, [] if layer.merged else layer.active_adapters
    base = dict(_walk(layer.base_layer, path))
    sums: dict[str, Any] = {}

    def add(kind: str, delta: Any, adapter: str) -> None:
        name = f"{path}.{kind}"
        if name not in base or base[name].shape != delta.shape:
            raise ValueError(f"{path}: adapter {adapter!r} changes a {kind} that the layer lacks")
        start = sums.get(name, base[name])
        sums[name] = start.float() + delta.to(start.device) * (sign * layer.scaling[adapter])

    for adapter in adapters:
        if adapter in layer.lora_A:
            up = unwrap(layer.lora_B[adapter])
            a, b, bias = unwrap(layer.lora_A[adapter]).weight, up.weight, up.bias
        elif adapter in layer.lora_embedding_A:
            a, b, bias = layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter], None
        else:
            continue
        if (variant := layer.lora_variant.get(adapter)) is not None:
            raise ValueError(f"{path}: cannot merge adapter {adapter!r}: {type(variant).__name__}")
        a, b = whole(a).float(), whole(b).float()
        with torch.autocast(a.device.type, enabled=False):
            delta = _product(b.to(a.device), a, getattr(layer, "num_experts", 1))
        kind = getattr(layer, "parameter_name", "weight")
        add(kind, delta if adapter in layer.lora_A else delta.T, adapter)
        if bias is not None:
            add("bias", whole(bias).float(), adapter)
    for name, weight in base.items():
        yield name, sums[name].to(weight.dtype).contiguous() if name in sums else weight


def _product(b: Any, a: Any, experts: int) -> Any:
    """For fused experts, one for each. PEFT stacks them expert-major in A, and rank-major in B."""
    if experts == 1:
        return b @ a
    return b.unflatten(1, (-1, experts)).permute(2, 0, 1) @ a.unflatten(0, (experts, -1))


def whole(parameter: Any, on_gpu: bool = False) -> Any:
    if hasattr(parameter, "ds_id"):
        import deepspeed

        # Leaving the context would partition a parameter that someone else has gathered.
        absent = parameter.ds_status.name != "AVAILABLE"
        with deepspeed.zero.GatheredParameters([parameter], enabled=absent):
            return parameter.detach().to(parameter.device if on_gpu else "cpu", copy=True)
    if hasattr(parameter, "full_tensor"):
        full = parameter.detach().full_tensor()
        return full if on_gpu else full.cpu()
    return parameter.detach()
