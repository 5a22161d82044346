"""Runs the real binary as a server."""

import contextlib
import json
import os
import re
import subprocess
import urllib.error
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))
BINARY = Path(os.environ.get("ROLLICK_BINARY", TARGET / "debug" / "rollick"))
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Server:
    def __init__(self, url: str) -> None:
        self.url = url

    def call(self, path: str, body: bytes | None = None) -> tuple[int, Any]:
        """The status, and the parsed reply if there is one."""
        request = urllib.request.Request(
            self.url + path, body, {"Content-Type": "application/json"}
        )
        try:
            reply = urllib.request.urlopen(request, timeout=300)
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            return reply.status, json.loads(reply.read() or "null")

    def metrics(self) -> dict[str, float]:
        with urllib.request.urlopen(self.url + "/metrics") as reply:
            lines = [line for line in reply.read().decode().splitlines() if line[0] != "#"]
        return {name: float(value) for name, value in (line.rsplit(" ", 1) for line in lines)}

    def post(self, body: dict[str, Any]) -> tuple[int, Any]:
        return self.call("/inference/v1/generate", json.dumps(body).encode())

    def generate(self, token_ids: list[int], **sampling_params: Any) -> Any:
        status, reply = self.post({"token_ids": token_ids, "sampling_params": sampling_params})
        assert status == 200, reply
        return reply

    def score(self, token_ids: list[int]) -> list[float]:
        """The logprob of each token from the second on."""
        entries = self.generate(token_ids, max_tokens=1, prompt_logprobs=0)["prompt_logprobs"]
        pairs = zip(entries[1:], token_ids[1:], strict=True)
        return [entry[str(token)]["logprob"] for entry, token in pairs]


@contextlib.contextmanager
def serve(model: str | Path, *flags: str) -> Iterator[Server]:
    command = [str(BINARY), "serve", str(model), "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            log = ""
            for line in process.stderr:
                log += line
                if address := re.search(r"listening on (http://\S+)", line):
                    yield Server(address[1])
                    return
            raise RuntimeError(log)
        finally:
            process.kill()
