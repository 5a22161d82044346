"""Samples with `rollick generate`."""

import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from . import process


class Rollick(NamedTuple):
    binary: Path
    model: Path
    threads: int

    def command(self, verb: str, *options: str | Path) -> process.Command:
        device = ["--device", "cpu", "--threads", str(self.threads)]
        return [self.binary, verb, self.model, *device, *options]

    def generate(self, rows: list[dict[str, Any]], options: list[str], log: Path) -> list[Any]:
        """The rollout of each row."""
        with tempfile.TemporaryDirectory() as folder:
            source, output = Path(folder, "prompts.jsonl"), Path(folder, "rollouts.jsonl")
            source.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
            files: process.Command = ["--input", source, "--output", output]
            process.run(self.command("generate", *files, *options), log)
            rollouts = map(json.loads, output.read_bytes().splitlines())
            return sorted(rollouts, key=lambda rollout: rollout["record"])
