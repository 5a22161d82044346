"""What cargo compiles, for the README's first command and for a user of the library."""

import subprocess

import pytest
from harness import ROOT

ONLY_FOR_THE_COMMAND = {"rollick-server", "axum", "hyper", "tokio", "clap", "parquet", "indicatif"}


def crates(*flags):
    """Each version of a crate counts."""
    command = ["cargo", "tree", "--locked", "--package=rollick", "-enormal,build", "--prefix=none"]
    tree = subprocess.check_output([*command, *flags], cwd=ROOT, text=True)
    return {tuple(line.split()[:2]) for line in tree.splitlines()}


def test_the_first_build_is_small():
    default = crates()
    assert {name for name, _ in default} >= ONLY_FOR_THE_COMMAND | {"rollick-hub", "ureq"}
    assert len(default) < 280


@pytest.mark.parametrize("features", ["", "hub"])
def test_the_library_comes_without_the_server_and_the_command_line(features):
    names = {name for name, _ in crates("--no-default-features", "--features", features)}
    assert "rollick-engine" in names
    assert not names & ONLY_FOR_THE_COMMAND
    assert ("ureq" in names) == (features == "hub")
