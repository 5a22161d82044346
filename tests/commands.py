"""Runs the binary's commands for files."""

import json
import subprocess

from harness import BINARY, PATIENCE


def run(*args, **options):
    command = [BINARY, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)


def generate(model, prompts, output, *flags, **options):
    usual = ["--seed", 1, "--max-tokens", 3, "--threads", 1]
    return run("generate", model, "--input", prompts, "--output", output, *usual, *flags, **options)


def assert_succeeded(ran):
    assert ran.returncode == 0, ran.stderr


def assert_refused(ran, words):
    assert ran.returncode == 2, ran.stderr
    assert ran.stderr.count("\n") == 1, ran.stderr
    assert words in ran.stderr


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
