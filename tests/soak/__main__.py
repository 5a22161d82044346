"""The command behind `make soak`."""

import argparse
import os
import tempfile
from pathlib import Path

from transformers.utils import logging

import soak
from soak import leaks, run
from soak.model import KINDS, Model

parser = argparse.ArgumentParser(prog="soak", description=soak.__doc__)
parser.add_argument("--minutes", type=float, default=20, help="how long to run (default: 20)")
parser.add_argument("--seed", type=int, default=0, help="of the requests and faults (default: 0)")
parser.add_argument("--cores", type=int, default=1, help="for all its processes (default: 1)")
parser.add_argument("--precision", choices=["exact", "fast"], default="exact")
parser.add_argument(
    "--models",
    nargs="+",
    choices=KINDS,
    default=list(KINDS),
    help="the kinds of model, which share the time equally (default: all)",
)
args = parser.parse_args()
# The servers inherit both. With glibc's arena for each thread, a server that leaks nothing still
# grows by megabytes whenever a thread moves to another, and that would hide a slow leak.
os.environ["MALLOC_ARENA_MAX"] = "1"
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-args.cores :])
logging.disable_progress_bar()
seconds, rounds = 60 * args.minutes / len(args.models), []
for kind in args.models:
    print(f"{kind} model:", flush=True)
    with tempfile.TemporaryDirectory() as root:
        model = Model(kind, Path(root))
        rounds.append(run.soak(model, seconds, args.seed, args.precision)["rounds"])
if min(rounds) < leaks.MIN_READINGS:
    raise SystemExit("the run was too short to judge the memory")
