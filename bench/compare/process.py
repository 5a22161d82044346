"""Runs child processes with telemetry off, and says why one failed."""

import contextlib
import json
import os
import re
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

Command = Sequence[str | Path]

# Long enough for llama.cpp's build on one core.
LIMIT_SECONDS = 3600
ENVIRONMENT = {
    "PYTHONPATH": str(Path(__file__).resolve().parent.parent),
    # OpenVINO's `opt_in_out --opt_out` would itself send an event. This sends nothing.
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    # Without bytecode, each import of torch and transformers takes 20 s.
    "PYTHONDONTWRITEBYTECODE": "",
    "CUDA_VISIBLE_DEVICES": "",
    "DS_ACCELERATOR": "cpu",
    "DS_BUILD_OPS": "0",
}


class Failure(Exception):
    """Its message is the cause, in one line."""


def log_of(logs: Path, step: str, engine: str) -> Path:
    return logs / f"{step}-{'-'.join(engine.lower().replace(',', '').split())}.log"


def json_lines(log: Path, first_key: str) -> list[Any]:
    lines = log.read_text(errors="replace").splitlines()
    return [json.loads(line) for line in lines if line.startswith(f'{{"{first_key}"')]


def last_words(output: str) -> str:
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    # Warnings and hints often follow the error.
    errors = [line for line in lines if re.match(r"[\w.]*(error|exception)\b", line, re.IGNORECASE)]
    return (errors or lines or ["no output"])[-1][:300]


def run(command: Command, log: Path, env: Mapping[str, str] | None = None) -> None:
    """Writes the output to `log`, or raises `Failure`."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("wb") as output:
        try:
            child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env={**os.environ, **ENVIRONMENT, **(env or {})},
                process_group=0,
            )
        except OSError as error:
            raise Failure(str(error)) from error
    try:
        status = child.wait(LIMIT_SECONDS)
    except subprocess.TimeoutExpired:
        raise Failure(f"still running after {LIMIT_SECONDS} s; see {log}") from None
    finally:
        # The group is the child's own. A server that it left behind would slow the next engine.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
    if status:
        ending = f"exit status {status}" if status > 0 else f"signal {-status}"
        raise Failure(f"{last_words(log.read_text(errors='replace'))} ({ending}; see {log})")
