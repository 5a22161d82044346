"""Reads the LoRA that a live model's forward pass adds to its base, without changing the model."""

import re
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ._live_model import Base, is_a, is_trained_copy, is_tuner_layer, refuse_merged, unwrap, whole

# The others, such as PiSSA, subtract from the base, so their adapters need that other base.
_PLAIN_INITS = ("gaussian", "eva", "orthogonal", "nora")


@dataclass(frozen=True)
class _Target:
    """A parameter, and the adapters that are active on it."""

    module: str
    depth: int
    """PEFT nests its layers where it adapts several parameters of one module."""
    layer: Any
    adapters: list[str]

    @property
    def rank(self) -> int:
        return sum(self.layer.r[adapter] for adapter in self.adapters)

    @property
    def name(self) -> str:
        """What a `rank_pattern` is matched against."""
        parameter = getattr(self.layer, "parameter_name", "weight")
        return f"{self.module}.{parameter}".removesuffix(".weight")


def has_adapters(model: Any) -> bool:
    return any(is_tuner_layer(module) for module in unwrap(model).modules())


def check(model: Any) -> None:
    """Raises what `read` would, and reads no tensor."""
    _targets(model)


def read(model: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The tensors and the config of one adapter that equals all the active ones together.

    The model's own config will not do: a layer's scale can be changed after it is made.
    """
    targets, tensors = _targets(model), {}
    for target in targets:
        prefix = target.module + ".base_layer" * target.depth
        tensors[f"{prefix}.lora_A.weight"], tensors[f"{prefix}.lora_B.weight"] = _factors(target)
    usual, *others = (rank for rank, _ in Counter(one.rank for one in targets).most_common())
    ranks = {
        "|".join(re.escape(one.name) for one in targets if one.rank == rank): rank
        for rank in others
    }
    # B is scaled already, so each alpha is its rank.
    config = {"r": usual, "lora_alpha": usual, "rank_pattern": ranks, "alpha_pattern": ranks}
    # With these, the engine notices a model that has fewer layers than its own.
    config |= {"target_modules": _adapted_everywhere(model, targets), "layers_to_transform": None}
    return tensors, config | {"peft_version": sys.modules["peft"].__version__}


def _modules(module: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Under transformers' names, down to PEFT's layers."""
    for name, child in unwrap(module)._modules.items():
        if child is not None:
            child = unwrap(child)
            yield prefix + name, child
            if not (is_tuner_layer(child) or is_trained_copy(child)):
                yield from _modules(child, f"{prefix}{name}.")


def _targets(model: Any) -> list[_Target]:
    if isinstance(model, Base) or not has_adapters(model):
        raise ValueError("the model has no LoRA adapter")
    targets = []
    for path, layer in _modules(model):
        if is_trained_copy(layer):
            _check_copy(layer, path)
        depth = 0
        while is_tuner_layer(layer):
            if adapters := _active(layer, path):
                targets.append(_Target(path, depth, layer, adapters))
            layer, depth = unwrap(layer.base_layer), depth + 1
    if not targets:
        raise ValueError("the model's adapters are disabled, or none is active")
    active = {adapter for target in targets for adapter in target.adapters}
    for adapter, config in getattr(unwrap(model), "peft_config", {}).items():
        if adapter in active:
            _check_base_is_kept(adapter, config)
    return targets


def _active(layer: Any, path: str) -> list[str]:
    refuse_merged(layer, path)
    if layer.disable_adapters:
        return []
    own = {name for kind in layer.adapter_layer_names for name in getattr(layer, kind)}
    adapters = [adapter for adapter in layer.active_adapters if adapter in own]
    for adapter in adapters:
        if is_a(layer, "peft.tuners.lora.layer", "Embedding"):
            raise _refusal(path, adapter, "adapts the embedding")
        if not any(is_a(layer, "peft.tuners.lora.layer", k) for k in ("Linear", "ParamWrapper")):
            raise _refusal(path, adapter, f"is a {type(layer).__module__}.{type(layer).__name__}")
        if (variant := layer.lora_variant.get(adapter)) is not None:
            raise _refusal(path, adapter, f"is a {type(variant).__name__}")
        if unwrap(layer.lora_B[adapter]).bias is not None:
            raise _refusal(path, adapter, "has lora_bias")
    return adapters


def _check_copy(wrapper: Any, path: str) -> None:
    saves = is_a(wrapper, "peft.utils", "ModulesToSaveWrapper")
    setting = "modules_to_save" if saves else "trainable_token_indices"
    for adapter in [] if wrapper.disable_adapters else wrapper.active_adapters:
        if adapter in wrapper._adapters:
            raise _refusal(path, adapter, f"has {setting}")


def _check_base_is_kept(adapter: str, config: Any) -> None:
    init = config.init_lora_weights
    changes = {
        "init_lora_weights": isinstance(init, str) and init.lower() not in _PLAIN_INITS,
        "bias": config.bias != "none",
        "layer_replication": bool(config.layer_replication),
    }
    for setting in filter(changes.get, changes):
        raise _refusal(f"{setting}={getattr(config, setting)!r}", adapter, "changes the base too")


def _refusal(where: str, adapter: str, problem: str) -> ValueError:
    return ValueError(f"{where}: adapter {adapter!r} {problem}, and cannot be served unmerged")


def _factors(target: _Target) -> tuple[Any, Any]:
    """Adapters add up by joining their ranks, which for fused experts is within each expert."""
    import torch

    layer, experts = target.layer, getattr(target.layer, "num_experts", 1)
    downs, ups = [], []
    for adapter in target.adapters:
        a, b = (whole(unwrap(side[adapter]).weight) for side in (layer.lora_A, layer.lora_B))
        downs.append(a.cpu().float().unflatten(0, (experts, -1)))
        # The product that the engine makes for a saved adapter, so the digests are equal.
        ups.append(b.cpu().float() * layer.scaling[adapter])
    # PEFT stacks experts expert-major in A, and rank-major in B.
    return torch.cat(downs, 1).flatten(0, 1), torch.cat(ups, 1)


def _adapted_everywhere(model: Any, targets: list[_Target]) -> list[str]:
    """The last names of the modules that have an adapter wherever they occur."""
    adapted = {target.module for target in targets}
    plain = {path.rpartition(".")[2] for path, _ in _modules(model) if path not in adapted}
    return sorted({path.rpartition(".")[2] for path in adapted} - plain)
