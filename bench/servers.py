"""A real server, for a benchmark to talk to."""

import contextlib
import json
import re
import subprocess
import threading
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass
class Server:
    url: str
    pid: int

    def post(self, path: str, body: dict[str, Any]) -> Any:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request) as reply:
            return json.load(reply)


@contextlib.contextmanager
def serve(command: list[str]) -> Iterator[Server]:
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            log = ""
            while not (address := re.search(r"listening on (\S+)", log)):
                if not (line := process.stderr.readline()):
                    raise RuntimeError(f"the server did not start: {log}")
                log += line
            # A full pipe would block the server.
            threading.Thread(target=process.stderr.read, daemon=True).start()
            yield Server(address[1], process.pid)
        finally:
            process.kill()
