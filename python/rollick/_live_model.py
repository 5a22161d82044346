"""Reads a model that is being trained, through its wrappers, adapters and shards.

Nothing here changes the model. Torch, PEFT and DeepSpeed are imported only when the model shows
that they are in use.
"""

import copy
import os
import sys
from collections.abc import Iterator
from typing import Any

# Where DDP and DeepSpeed, torch.compile, and activation checkpointing keep what they wrap.
_WRAPPED = ("module", "_orig_mod", "_checkpoint_wrapped_module")
# PEFT's LoRA layers. The last adapts a bare parameter, such as a router or fused experts.
_MERGEABLE = ("Linear", "Embedding", "ParamWrapper")

Named = Iterator[tuple[str, Any]]


def named_weights(model: Any) -> dict[str, Any]:
    """The weights that the model's forward pass amounts to, as tensors under transformers' names.

    Plain parameters share the model's memory. LoRA is merged into new tensors. ZeRO-3 and FSDP2
    shards are gathered to the CPU, so with those every rank must make this call. A tied head is
    left out, unless an adapter can make it differ from the embedding.
    """
    return dict(iter_weights(model))


def iter_weights(model: Any) -> Named:
    """`named_weights` one at a time, so that a GPU never holds all the merged matrices."""
    model = unwrap(model)
    if not _is(model, "torch.nn", "Module"):
        raise TypeError(f"expected a torch model, not {type(model).__name__}")
    tied = _is_tied(model)
    for name, child in model._modules.items():
        if child is not None and not (tied and name == "lm_head"):
            yield from _walk(child, name)


def is_model(value: Any) -> bool:
    return _is(unwrap(value), "torch.nn", "Module")


def save_configs(model: Any, tokenizer: Any, folder: str) -> None:
    """Writes the files that go with `named_weights(model)`. The tokenizer may be None."""
    model = unwrap(model)
    if not hasattr(getattr(model, "config", None), "to_json_file"):
        raise TypeError(f"expected a transformers model, not {type(model).__name__}")
    config = copy.deepcopy(model.config)
    # A new adapter on either matrix leaves the two equal, but only until the first step.
    config.tie_word_embeddings = _is_tied(model)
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
        elif _is(module, "peft", "PeftModel"):
            if (kind := module.active_peft_config.peft_type) != "LORA":
                raise ValueError(f"only LoRA adapters can be merged, not {kind.value}")
            module = module.base_model
        elif _is(module, "peft", "PeftMixedModel"):
            module = module.base_model
        elif _is(module, "peft.tuners.tuners_utils", "BaseTuner"):
            module = module.model
        else:
            return module


def _is(value: Any, package: str, name: str) -> bool:
    """`isinstance` without an import: no value is of a class that was never loaded."""
    return isinstance(value, getattr(sys.modules.get(package), name, ()))


def _is_tied(model: Any) -> bool:
    if not getattr(getattr(model, "config", None), "tie_word_embeddings", False):
        return False
    head, embedding = (
        getattr(unwrap(layer), "_parameters", {}).get("weight")
        for layer in (model.get_output_embeddings(), model.get_input_embeddings())
    )
    return head is not None and head is embedding


def _walk(module: Any, path: str) -> Named:
    module = unwrap(module)
    if _is(module, "peft.utils", "ModulesToSaveWrapper"):
        yield from _walk(_saved_module(module), path)
    elif any(_is(module, "peft.tuners.lora.layer", kind) for kind in _MERGEABLE):
        yield from _merged(module, path)
    elif _is(module, "peft.tuners.tuners_utils", "BaseTunerLayer") or _is(
        module, "peft.utils.other", "AuxiliaryTrainingWrapper"
    ):
        kind = type(module)
        raise ValueError(f"{path}: cannot merge a {kind.__module__}.{kind.__name__}")
    else:
        for name, parameter in module.named_parameters(path, recurse=False):
            yield name, _whole(parameter)
        for name, child in module._modules.items():
            if child is not None:
                yield from _walk(child, f"{path}.{name}")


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
        a, b = _whole(a).float(), _whole(b).float()
        with torch.autocast(a.device.type, enabled=False):
            delta = _product(b.to(a.device), a, getattr(layer, "num_experts", 1))
        kind = getattr(layer, "parameter_name", "weight")
        add(kind, delta if adapter in layer.lora_A else delta.T, adapter)
        if bias is not None:
            add("bias", _whole(bias).float(), adapter)
    for name, weight in base.items():
        yield name, sums[name].to(weight.dtype).contiguous() if name in sums else weight


def _product(b: Any, a: Any, experts: int) -> Any:
    """For fused experts, one for each. PEFT stacks them expert-major in A, and rank-major in B."""
    if experts == 1:
        return b @ a
    return b.unflatten(1, (-1, experts)).permute(2, 0, 1) @ a.unflatten(0, (experts, -1))


def _whole(parameter: Any) -> Any:
    if hasattr(parameter, "ds_id"):
        import deepspeed

        # Leaving the context would partition a parameter that someone else has gathered.
        absent = parameter.ds_status.name != "AVAILABLE"
        with deepspeed.zero.GatheredParameters([parameter], enabled=absent):
            return parameter.detach().to("cpu", copy=True)
    if hasattr(parameter, "full_tensor"):
        return parameter.detach().full_tensor().cpu()
    return parameter.detach()
