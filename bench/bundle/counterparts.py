"""Times what torch would do in place of each kernel, on random tensors of the same sizes."""

import json
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from .plan import PLANS, Step
from .shapes import Config
from .timing import Work, as_graph, least_seconds

TOP_P = 0.95


@dataclass
class Site:
    """Each method makes the tensors of one layer, and returns its work. A kernel names it."""

    config: Config
    step: Step
    product: Any
    device: str

    def random(self, *sizes: int, dtype: Any = torch.bfloat16) -> Any:
        return torch.randn(sizes, dtype=dtype, device=self.device)

    def sizes(self, *names: str) -> list[int]:
        return [self.config[name] for name in names]

    def matmul(self) -> Work:
        inputs, outputs = self.product["inputs"], self.product["outputs"]
        if self.product["cut"] != "routed":
            # Only the rows that sample reach the head.
            is_head = 0 <= outputs - self.config["vocab_size"] < 128
            is_head &= self.product["epilogue"] == "store"
            x = self.random(self.step.samples if is_head else self.step.rows, inputs)
            weight = self.random(outputs, inputs)
            return lambda: functional.linear(x, weight)
        experts, top_k = self.sizes("num_experts", "num_experts_per_tok")
        chosen = self.random(self.step.rows, experts, dtype=torch.float32).topk(top_k).indices
        ends = chosen.flatten().bincount(minlength=experts).cumsum(0).int()
        x, weights = self.random(chosen.numel(), inputs), self.random(experts, outputs, inputs)
        return lambda: functional.grouped_mm(x, weights.transpose(1, 2), offs=ends)

    def attention(self) -> Work:
        heads, kv_heads, size = self.sizes("num_attention_heads", "num_key_value_heads", "head_dim")
        step = self.step
        query = self.random(step.samples, heads, step.rows // step.samples, size)
        key, value = self.random(2, step.samples, kv_heads, step.prompt_tokens, size)
        return lambda: functional.scaled_dot_product_attention(
            query, key, value, is_causal=step.prefill, enable_gqa=True
        )

    def select_tokens(self) -> Work:
        logits = self.random(self.step.samples, self.config["vocab_size"], dtype=torch.float32)

        def draw() -> Any:
            ranked, order = logits.softmax(-1).sort(descending=True)
            kept = ranked.masked_fill(ranked.cumsum(-1) - ranked >= TOP_P, 0)
            place = (kept / torch.empty_like(kept).exponential_()).argmax(-1, keepdim=True)
            return order.gather(-1, place), ranked.gather(-1, place).log()

        return draw

    def embed(self) -> Work:
        table = self.random(*self.sizes("vocab_size", "hidden_size"))
        ids = torch.randint(len(table), (self.step.rows,), device=self.device)
        return lambda: norm(functional.embedding(ids, table))

    def route(self) -> Work:
        experts, top_k = self.sizes("num_experts", "num_experts_per_tok")
        logits = self.random(self.step.rows, experts, dtype=torch.float32)
        return lambda: logits.softmax(-1).topk(top_k).indices.flatten().argsort()

    def add_to_stream(self) -> Work:
        rows, (top_k, size) = self.step.rows, self.sizes("num_experts_per_tok", "hidden_size")
        stream, terms = self.random(rows, size), self.random(rows, top_k, size)
        weights = self.random(rows, top_k, 1)
        return lambda: norm(stream + (terms * weights).sum(1))

    def rope_and_store(self) -> Work:
        heads, kv_heads, size = self.sizes("num_attention_heads", "num_key_value_heads", "head_dim")
        x = self.random(self.step.rows, heads + kv_heads, size)
        cos, sin = self.random(2, self.step.rows, 1, size)

        def rotate() -> Any:
            normed = norm(x)
            low, high = normed.chunk(2, -1)
            return normed * cos + torch.cat([-high, low], -1) * sin

        return rotate

    def delta_sizes(self) -> list[int]:
        heads = self.sizes("linear_num_key_heads", "linear_num_value_heads")
        return heads + self.sizes("linear_key_head_dim", "linear_value_head_dim")

    def delta_prepare(self) -> Work:
        key_heads, heads, key_size, size = self.delta_sizes()
        channels, step = 2 * key_heads * key_size + heads * size, self.step
        taps = self.config["linear_conv_kernel_dim"]
        x = self.random(step.samples, channels, step.rows // step.samples + taps - 1)
        weight = self.random(channels, 1, taps)
        return lambda: functional.silu(functional.conv1d(x, weight, groups=channels))

    def delta_recur(self) -> Work | None:
        """torch has no scan for a prefill."""
        if self.step.prefill:
            return None
        _, heads, key_size, size = self.delta_sizes()
        state, query, key, value, decay = (
            self.random(self.step.rows, heads, *sizes, dtype=torch.float32)
            for sizes in [(key_size, size), (1, key_size), (1, key_size), (1, size), (1, 1)]
        )

        def step() -> Any:
            faded = state * decay
            return query @ faded.addcmul_(key.transpose(2, 3), value - key @ faded)

        return step

    def delta_gate(self) -> Work:
        _, heads, _, size = self.delta_sizes()
        x, gate = self.random(2, self.step.rows, heads, size)
        return lambda: norm(x) * functional.silu(gate)


def norm(x: Any) -> Any:
    return functional.rms_norm(x, x.shape[-1:], eps=1e-6)


def seconds(config: Config, step: Step, kernel: Any, device: str) -> float | None:
    name = next((part for part in ("matmul", "attention") if part in kernel["kernel"]), None)
    site = Site(config, step, kernel["product"], device)
    make: Callable[[], Work | None] | None = getattr(site, name or kernel["kernel"], None)
    # The selector's launches are passes of one draw, and the others' are layers.
    count = 1 if kernel["kernel"] == "select_tokens" else kernel["launches"]
    if not make or not (layers := list(filter(None, (make() for _ in range(count))))):
        return None

    def work() -> None:
        for layer in layers:
            layer()

    return least_seconds(as_graph(work, device), device)


def main(device: str, path: str) -> None:
    """The file lists a shape, a step and a kernel as `rollick kernels` gave it, for each time."""
    plan, failed = PLANS[device], False
    for index, (shape, step, kernel) in enumerate(json.loads(Path(path).read_text())):
        try:
            time = seconds(plan.shapes[shape], Step(*step), kernel, plan.torch_device)
            print(json.dumps({"index": index, "seconds": time}))
        except RuntimeError:
            # One operation that this torch lacks should not cost the others their figures.
            print(f"for {shape}, {step}, {kernel}:\n{traceback.format_exc()}")
            failed = True
    sys.exit(failed)


if __name__ == "__main__":
    main(*sys.argv[1:])
