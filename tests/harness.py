"""Runs the real binary as a server, and the stock routers in front of it.

The benchmarks use it too, some of them with no package installed.
"""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

ROOT = Path(__file__).parent.parent
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))
BINARY = Path(os.environ.get("ROLLICK_BINARY", TARGET / "debug" / "rollick"))
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GENERATE = "/inference/v1/generate"
# Only a hang takes this many seconds.
PATIENCE = 300
# A benchmark may wait for a download, or for the prefill of a large model.
LONG_PATIENCE = 86_400

T = TypeVar("T")


def wait_for(condition: Callable[[], T | None], patience: float = PATIENCE) -> T:
    """The first true value of `condition`."""
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)
    return value


def memory_bytes(pid: int, field: str) -> int:
    """One of the sizes in the status of a process, such as VmRSS."""
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s+(\d+) kB", status)[0])


def events(reply: http.client.HTTPResponse) -> Iterator[Any]:
    """The chunks of a stream, which must end with `[DONE]`."""
    assert reply.status == 200, reply.read()
    assert reply.headers["Content-Type"] == "text/event-stream"
    for line in reply:
        if line == b"data: [DONE]\n":
            return
        if line != b"\n":
            yield json.loads(line.removeprefix(b"data: "))
    raise EOFError("the stream broke off")


class Client:
    def __init__(self, url: str, patience: float = PATIENCE) -> None:
        self.url, self.patience = url, patience

    def send(
        self, path: str, body: Any = None, headers: dict[str, str] | None = None
    ) -> contextlib.closing[http.client.HTTPConnection]:
        """Sends bytes or JSON, or with no body a GET. The caller reads the reply, or leaves."""
        if not isinstance(body, bytes | None):
            body = json.dumps(body).encode()
        address = self.url.removeprefix("http://")
        connection = http.client.HTTPConnection(address, timeout=self.patience)
        headers = {"Content-Type": "application/json"} | (headers or {})
        connection.request("GET" if body is None else "POST", path, body, headers)
        return contextlib.closing(connection)

    def call(
        self, path: str, body: Any = None, headers: dict[str, str] | None = None
    ) -> tuple[int, Any]:
        """The status, and the parsed reply if there is one."""
        with self.send(path, body, headers) as connection:
            reply = connection.getresponse()
            return reply.status, json.loads(reply.read() or "null")

    def ok(self, path: str, body: Any = None, headers: dict[str, str] | None = None) -> Any:
        status, reply = self.call(path, body, headers)
        assert status == 200, reply
        return reply

    def stream(self, path: str, body: dict[str, Any]) -> list[Any]:
        with self.send(path, body | {"stream": True}) as connection:
            return list(events(connection.getresponse()))

    def metrics(self) -> dict[str, float]:
        """By name, followed by any labels but the two that all metrics have."""
        with self.send("/metrics") as connection:
            text = connection.getresponse().read().decode()
        text = re.sub(r'model_name="(\\.|[^"\\])*",engine="0",?', "", text).replace("{}", "")
        samples = (line.rsplit(" ", 1) for line in text.splitlines() if line[0] != "#")
        return {name: float(value) for name, value in samples}

    def post(self, body: dict[str, Any]) -> tuple[int, Any]:
        return self.call(GENERATE, body)

    def generate(self, token_ids: list[int], **sampling_params: Any) -> Any:
        return self.ok(GENERATE, {"token_ids": token_ids, "sampling_params": sampling_params})

    def score(self, token_ids: list[int], model: str | None = None) -> list[float]:
        """The logprob of each token from the second on."""
        params = {"max_tokens": 1, "prompt_logprobs": 0}
        body = {"model": model, "token_ids": token_ids, "sampling_params": params}
        entries = self.ok(GENERATE, body)["prompt_logprobs"]
        pairs = zip(entries[1:], token_ids[1:], strict=True)
        return [entry[str(token)]["logprob"] for entry, token in pairs]


class Server(Client):
    def __init__(self, process: subprocess.Popen[str], patience: float = PATIENCE) -> None:
        self.process, self.patience = process, patience
        self.log = ""
        # A full pipe would block the server.
        self.reader = threading.Thread(target=self._drain, daemon=True)
        self.reader.start()
        super().__init__(self.wait_for_log(r"listening on (http://\S+)")[1], patience)

    def _drain(self) -> None:
        for line in self.process.stderr or ():
            self.log += line

    def wait_for_log(self, pattern: str) -> re.Match[str]:
        """Raises with the log if the process ends first."""
        wait_for(lambda: not self.reader.is_alive() or re.search(pattern, self.log), self.patience)
        if match := re.search(pattern, self.log):
            return match
        raise RuntimeError(self.log)


@contextlib.contextmanager
def serve(
    model: str | Path,
    *flags: str,
    program: Sequence[str] = (str(BINARY),),
    patience: float = PATIENCE,
) -> Iterator[Server]:
    command = [*program, "serve", str(model), "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            server = Server(process, patience)
            yield server
        finally:
            process.kill()
        server.reader.join()


def free_ports() -> list[str]:
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        return [str(listener.getsockname()[1]) for listener in (a, b)]


def vllm_router(*flags: str) -> contextlib.AbstractContextManager[Client]:
    return _router([str(Path(sys.executable).with_name("vllm-router"))], "/v1/models", flags)


def sglang_router(*flags: str) -> contextlib.AbstractContextManager[Client]:
    return _router([sys.executable, "-m", "sglang_router.launch_router"], "/workers", flags)


@contextlib.contextmanager
def _router(program: list[str], probe: str, flags: Sequence[str]) -> Iterator[Client]:
    port, metrics_port = free_ports()
    command = [*program, "--policy", "round_robin"]
    command += ["--host", "127.0.0.1", "--port", port, "--worker-startup-check-interval", "1"]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", metrics_port, *flags]
    router = Client(f"http://127.0.0.1:{port}")

    def is_up() -> bool:
        assert process.poll() is None, "the router ended"
        try:
            return router.call(probe)[0] == 200
        except ConnectionError:
            return False

    with subprocess.Popen(command) as process:
        try:
            wait_for(is_up)
            yield router
        finally:
            process.kill()
