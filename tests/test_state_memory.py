"""A hybrid's recurrent states stay inside the cache's stated size."""

import random
import re
from pathlib import Path

from harness import serve
from tiny_models import DELTA_NET, VOCAB_SIZE, save_tiny

# Three layers of 1 MiB.
LARGE_STATE = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "head_dim": 128,
    "num_key_value_heads": 3,
}
CACHE_TOKENS = 20_000
# Keys and values in f32, for the one attention layer.
CACHE_BYTES = CACHE_TOKENS * 2 * 3 * 128 * 4
# For activations and replies.
SLACK_BYTES = 24 << 20


def resident_bytes(server, field):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return 1024 * int(re.search(rf"{field}:\s+(\d+) kB", status)[1])


def test_ten_times_the_prompts_take_no_more_memory(tmp_path):
    save_tiny(tmp_path, "qwen3_5_text", **DELTA_NET | LARGE_STATE)
    flags = ["--kv-cache-tokens", str(CACHE_TOKENS), "--max-num-batched-tokens", "128"]
    rng = random.Random(0)
    with serve(tmp_path, "--device", "cpu", "--threads", "1", *flags) as server:
        idle = resident_bytes(server, "VmRSS")
        # The states of 4 groups are twice the cache, and those of 40 twenty times.
        for groups in (4, 40):
            prompts = [rng.choices(range(VOCAB_SIZE), k=20) for _ in range(groups)]
            body = {"prompt": prompts, "n": 8, "max_tokens": 4, "ignore_eos": True}
            assert server.ok("/v1/completions", body)["usage"]["completion_tokens"] == groups * 32
            growth = resident_bytes(server, "VmHWM") - idle
            print(f"{groups} groups: {growth / 1e6:.0f} MB, in a cache of {CACHE_BYTES / 1e6:.0f}")
            assert CACHE_BYTES / 2 < growth < CACHE_BYTES + SLACK_BYTES
