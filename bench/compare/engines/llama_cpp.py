"""llama.cpp's server, through HTTP on loopback."""

import contextlib
import functools
import itertools
import json
import re
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ..workloads import TEMPERATURE, WARM_UP, Request, Sample
from . import Generate, Setup

SLOT_TOKENS = 1280
# A proxy from the environment must not get between us and the server.
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def command(setup: Setup, workload: list[Request]) -> list[str]:
    rows = sum(request.n for request in workload)
    slots = max(rows, *(group.rows for group in WARM_UP))
    # A slot that fills up ends its sample early.
    context = max(SLOT_TOKENS, *(len(r.prompt) + r.new_tokens + 1 for r in workload))
    return [
        *[setup.server, "--model", setup.model, "--host", "127.0.0.1", "--port", "0"],
        *["--threads", str(setup.threads), "--threads-http", str(slots + 6)],
        *["--parallel", str(slots), "--ctx-size", str(slots * context)],
        *["--flash-attn", "on", "--cache-ram", "0"],
        # Copies of a recurrent state, which only a later request with the same prefix could use.
        *["--ctx-checkpoints", "0"],
        # One cache for all slots is faster for many rows, and slower for one.
        "--kv-unified" if rows > 1 else "--no-kv-unified",
    ]


def wait_until_ready(server: subprocess.Popen[bytes], log: Path) -> str:
    while server.poll() is None:
        if address := re.search(r"listening on (http://\S+)\s", log.read_text(errors="replace")):
            # It answers 503 while it loads.
            with contextlib.suppress(urllib.error.HTTPError), HTTP.open(f"{address[1]}/health"):
                return address[1]
        time.sleep(0.1)
    last_words = " ".join(log.read_text(errors="replace").splitlines()[-3:])
    raise RuntimeError(f"llama-server ended with status {server.returncode}: {last_words}")


def sample(reply: dict[str, Any]) -> Sample:
    # A token that ends inside a character gets no entry, so later entries are out of step.
    pairs = zip(reply["tokens"], reply.get("completion_probabilities", []), strict=False)
    aligned = itertools.takewhile(lambda pair: pair[0] == pair[1]["id"], pairs)
    return Sample(reply["tokens"], [entry["logprob"] for _, entry in aligned])


def complete(url: str, request: Request) -> list[Sample]:
    body = {
        "prompt": request.prompt,
        "n_cmpl": request.n,
        "n_predict": request.new_tokens,
        # The default chain has top-k and min-p as well.
        "samplers": ["top_p", "temperature"],
        "temperature": TEMPERATURE,
        "top_p": request.top_p,
        "ignore_eos": not request.eos_ids,
        # The least that gives the sampled token's logprob, which comes from the raw logits.
        "n_probs": 1,
        "return_tokens": True,
    }
    headers = {"Content-Type": "application/json"}
    post = urllib.request.Request(f"{url}/completion", json.dumps(body).encode(), headers)
    try:
        with HTTP.open(post) as response:
            reply: Any = json.load(response)
    except urllib.error.HTTPError as error:
        raise RuntimeError(f"{error}: {error.read().decode(errors='replace')}") from error
    return list(map(sample, reply if request.n > 1 else [reply]))


@contextlib.contextmanager
def start(setup: Setup, workload: list[Request]) -> Iterator[Generate]:
    with (
        tempfile.NamedTemporaryFile() as log,
        ThreadPoolExecutor(len(workload)) as clients,
        subprocess.Popen(command(setup, workload), stdout=log, stderr=log) as server,
    ):
        try:
            post = functools.partial(complete, wait_until_ready(server, Path(log.name)))
            yield lambda requests: list(clients.map(post, requests))
        finally:
            server.kill()
