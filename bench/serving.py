"""Times the `grpo` workload through HTTP against `rollick bench`, in turns."""

import argparse
import json
import random
import re
import statistics
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

PROMPTS, PROMPT_TOKENS, SAMPLES, NEW_TOKENS = 8, 256, 8, 64


def direct(binary: str, model: str) -> float:
    command = [binary, "bench", model, "--workload", "grpo", "--json"]
    return float(json.loads(subprocess.check_output(command))["workloads"][0]["rate"])


def generate(url: str, prompt_tokens: int, n: int, new_tokens: int) -> int:
    params = {"n": n, "max_tokens": new_tokens, "top_p": 0.95, "ignore_eos": True, "logprobs": 0}
    token_ids = random.choices(range(1000, 20_000), k=prompt_tokens)
    body = json.dumps({"token_ids": token_ids, "sampling_params": params}).encode()
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/inference/v1/generate", body, headers)
    with urllib.request.urlopen(request) as reply:
        return sum(len(choice["token_ids"]) for choice in json.load(reply)["choices"])


def served(binary: str, model: str) -> float:
    """A fresh process and one small warm-up, as the direct run has."""
    command = [binary, "serve", model, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            while not (address := re.search(r"listening on (\S+)", log)):
                if not (server.stderr and (line := server.stderr.readline())):
                    raise RuntimeError(f"the server did not start: {log}")
                log += line
            generate(address[1], 8, 2, 4)
            with ThreadPoolExecutor(PROMPTS) as clients:
                start = time.perf_counter()
                shape = address[1], PROMPT_TOKENS, SAMPLES, NEW_TOKENS
                replies = [clients.submit(generate, *shape) for _ in range(PROMPTS)]
                tokens = sum(reply.result() for reply in replies)
                seconds = time.perf_counter() - start
        finally:
            server.terminate()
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
