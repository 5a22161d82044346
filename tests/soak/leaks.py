"""What an idle server still holds."""

import os
from statistics import median

from harness import Server, memory_bytes, wait_for

# Fewer readings cannot tell a leak from a warm-up.
MIN_READINGS = 12


def resident_mib(server: Server) -> float:
    """Without the binary's own pages, which come and go with the page cache."""
    return memory_bytes(server.process.pid, "RssAnon") / 2**20


def open_files(server: Server) -> int:
    return len(os.listdir(f"/proc/{server.process.pid}/fd"))


def wait_until_empty(server: Server) -> None:
    """Unclaimed leases take their term to end."""
    gauges = ["vllm:kv_cache_usage_perc", "vllm:num_requests_running", "vllm:num_requests_waiting"]
    wait_for(lambda: not any(map(server.metrics().__getitem__, gauges)))
    wait_for(lambda: server.ok("/load") == {"server_load": 0})


def check_flat(readings: list[float]) -> str:
    """Compares the last quarter with the second, since the first is a warm-up."""
    if len(readings) < MIN_READINGS:
        return f"not judged in under {MIN_READINGS} rounds"
    quarter = len(readings) // 4
    early, late = median(readings[quarter : 2 * quarter]), median(readings[-quarter:])
    verdict = f"{early:.1f} MiB early, {late:.1f} MiB late"
    assert late <= 1.1 * early + 1, f"memory grew: {verdict}"
    return verdict
