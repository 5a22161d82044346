"""Runs the command on the model of the mock Hub."""

import contextlib
import os
import subprocess

from commands import assert_succeeded, run
from harness import BINARY, wait_for
from mock_hub import NAME, etag

WEIGHTS = "model.safetensors"
SAMPLE = ["generate", NAME, "--prompt", "hi", "--seed", "1", "--max-tokens", "4", "--threads", "1"]
FELL_BACK = "Using the cached copy"


def files_of(folder):
    return {path.name: path.read_bytes() for path in sorted(folder.iterdir())}


def sample(*flags, **variables):
    return run(*SAMPLE, *flags, env=os.environ | variables)


def loads(*flags, **variables):
    """The sample, which tells one model from another."""
    assert_succeeded(ran := sample(*flags, **variables))
    assert FELL_BACK not in ran.stderr
    return ran.stdout


def assert_fell_back(ran, expected, cause):
    assert_succeeded(ran)
    assert ran.stdout == expected
    assert FELL_BACK in ran.stderr
    assert cause in ran.stderr


def assert_failed(ran, words):
    """As `assert_refused`, after a download has been announced."""
    assert ran.returncode == 2, ran.stderr
    assert words in ran.stderr.splitlines()[-1]


@contextlib.contextmanager
def started():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([BINARY, *SAMPLE], **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_half_of_the_weights(hub, files):
    partial = hub.folder / "blobs" / f"{etag(WEIGHTS, files[WEIGHTS])}.incomplete"
    wait_for(lambda: partial.exists() and partial.stat().st_size == len(files[WEIGHTS]) // 2)


def lock_of_the_weights(hub, files):
    path = hub.cache / ".locks" / hub.folder.name / f"{etag(WEIGHTS, files[WEIGHTS])}.lock"
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
