"""Importing this lets a benchmark import the tests' helpers for servers and models."""

import sys
from pathlib import Path

TESTS = Path(__file__).resolve().parent.parent / "tests"
sys.path.append(str(TESTS))
