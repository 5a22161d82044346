"""The command behind `make soak`."""

import argparse
import os

import soak
from soak import leaks, run

parser = argparse.ArgumentParser(prog="soak", description=soak.__doc__)
parser.add_argument("--minutes", type=float, default=20, help="how long to run (default: 20)")
parser.add_argument("--seed", type=int, default=0, help="of the requests and faults (default: 0)")
parser.add_argument("--cores", type=int, default=1, help="for all its processes (default: 1)")
parser.add_argument("--precision", choices=["exact", "fast"], default="exact")
args = parser.parse_args()
# The servers inherit this.
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-args.cores :])
if run.soak(60 * args.minutes, args.seed, args.precision)["rounds"] < leaks.MIN_READINGS:
    raise SystemExit("the run was too short to judge the memory")
