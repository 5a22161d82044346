"""Times the `grpo` workload through HTTP against `rollick bench`, in turns."""

import argparse
import json
import random
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import tests_path  # noqa: F401
from harness import LONG_PATIENCE, Server, serve

PROMPTS, PROMPT_TOKENS, SAMPLES, NEW_TOKENS = 8, 256, 8, 64


def direct(binary: str, model: str) -> float:
    command = [binary, "bench", model, "--workload", "grpo", "--json"]
    return float(json.loads(subprocess.check_output(command))["workloads"][0]["rate"])


def generate(server: Server, prompt_tokens: int, n: int, new_tokens: int) -> int:
    params = {"n": n, "max_tokens": new_tokens, "top_p": 0.95, "ignore_eos": True, "logprobs": 0}
    token_ids = random.choices(range(1000, 20_000), k=prompt_tokens)
    reply = server.generate(token_ids, **params)
    return sum(len(choice["token_ids"]) for choice in reply["choices"])


def served(binary: str, model: str) -> float:
    """A fresh process and one small warm-up, as the direct run has."""
    with serve(model, program=[binary], patience=LONG_PATIENCE) as server:
        generate(server, 8, 2, 4)
        with ThreadPoolExecutor(PROMPTS) as clients:
            start = time.perf_counter()
            shape = server, PROMPT_TOKENS, SAMPLES, NEW_TOKENS
            replies = [clients.submit(generate, *shape) for _ in range(PROMPTS)]
            tokens = sum(reply.result() for reply in replies)
            seconds = time.perf_counter() - start
    if tokens != PROMPTS * SAMPLES * NEW_TOKENS:
        raise RuntimeError(f"the server made {tokens} tokens")
    return tokens / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--binary", default="target/release/rollick")
    parser.add_argument("--pairs", type=int, default=8)
    args = parser.parse_args()
    ratios = []
    for pair in range(args.pairs):
        # Each goes first in turn, so that a drifting machine favours neither.
        order = (direct, served) if pair % 2 else (served, direct)
        rates = {run: run(args.binary, args.model) for run in order}
        ratios.append(rates[served] / rates[direct])
        print(f"HTTP {rates[served]:.1f}, direct {rates[direct]:.1f} tokens/s", flush=True)
    low, high = min(ratios), max(ratios)
    print(f"HTTP / direct: median {statistics.median(ratios):.3f}, from {low:.3f} to {high:.3f}")


if __name__ == "__main__":
    main()
