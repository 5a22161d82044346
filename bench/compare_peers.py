"""Installs other CPU engines, and times them and Rollick in turns, and measures their errors.

The exit status is 1 if an engine failed. A missed target, or a peer that does not run the model's
family, shows only in the table.
"""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Collection
from pathlib import Path

from compare import accuracy, machine, models, report, texts, turns, workloads
from compare.cache import Cache
from compare.engines import Setup
from compare.peers import PEERS, Refusal
from compare.process import Command, Failure
from compare.results import REFUSED, Results
from compare.rollouts import Rollick
from compare.variants import USUAL, VARIANTS

ROOT = Path(__file__).resolve().parent.parent


def some_of(choices: Collection[str], optional: bool = False) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = [] if optional and text == "none" else text.split(",")
        if unknown := [name for name in names if name not in choices]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(choices)}")
        return [name for name in choices if name in names]

    return parse


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--model",
        default=models.DEFAULT,
        help="a folder, a name on the Hugging Face Hub, or random weights in the shape of"
        f" SmolLM2-1.7B or Qwen3.5-0.8B: {', '.join(models.RANDOM)} (default: %(default)s)",
    )
    for option, choices in (("--workloads", workloads.NAMES), ("--peers", list(PEERS))):
        add(
            option,
            type=some_of(choices, optional=True),
            default=",".join(choices),
            help="or `none` (default: %(default)s)",
        )
    add(
        "--variants",
        type=some_of(VARIANTS),
        default=",".join(USUAL),
        help=f"Rollick's precision, and its speculation if not auto: {', '.join(VARIANTS)}"
        " (default: %(default)s)",
    )
    add("--no-errors", action="store_true", help="do not measure the error of logprobs")
    add("--rounds", type=positive, default=3, help="(default: %(default)s)")
    add(
        "--threads",
        type=positive,
        default=machine.physical_cores(),
        help="for every engine (default: one for each physical core)",
    )
    add(
        "--binary",
        type=Path,
        default=ROOT / "target" / "release" / "rollick",
        help="Rollick's program (default: the release build)",
    )
    add(
        "--cache",
        type=Path,
        default=ROOT / ".bench",
        metavar="DIR",
        help="for the peers, the converted models and the logs (default: .bench)",
    )
    add(
        "--out",
        type=Path,
        metavar="DIR",
        help="for results.md, results.json and results.svg (default: results/MODEL in the cache)",
    )
    add("--prepare", action="store_true", help="install and convert, but time nothing")
    add(
        "--smoke",
        action="store_true",
        help="check that every engine works: one round, with tiny workloads for the peers and only"
        f" {' and '.join(turns.ROLLICK_SMOKE)} for Rollick",
    )
    args = parser.parse_args()
    if args.no_errors and not args.workloads:
        parser.error("--workloads none with --no-errors leaves nothing to measure")
    if not (args.prepare or args.binary.is_file() and os.access(args.binary, os.X_OK)):
        parser.error(f"{args.binary} is not a program; run `cargo build --release`")
    return args


def install(
    args: argparse.Namespace, cache: Cache, model: models.Model
) -> tuple[dict[str, tuple[Path, Setup]], dict[str, str], dict[str, str]]:
    """Each ready peer's Python and setup, the causes of refusals, and those of failures."""
    ready, refusals, failures = {}, {}, {}
    for name in args.peers:
        peer = PEERS[name]
        try:
            python, converted, server = peer.install(cache, model)
        except Refusal as refusal:
            print(f"{peer.title} {REFUSED}: {refusal}", file=sys.stderr)
            refusals[peer.title] = str(refusal)
            continue
        except Failure as failure:
            print(f"{peer.title} was not set up: {failure}", file=sys.stderr)
            failures[peer.title] = f"not set up: {failure}"
            continue
        module = f"compare.engines.{name}"
        setup = Setup(module, str(converted), model.vocab_size, args.threads, str(server or ""))
        ready[peer.title] = python, setup
    return ready, refusals, failures


def tail_requests(rollick: Rollick, results: Results, cache: Cache) -> list[workloads.Request]:
    if "tail" in results.workloads:
        try:
            return texts.tail(rollick, results.smoke, cache.log("encode-tail"))
        except texts.Unfit as cause:
            results.workloads.remove("tail")
            results.skipped["`tail`"] = str(cause)
    return []


def measure_errors(
    rollick: Rollick, peers: dict[str, tuple[Path, Setup]], results: Results, cache: Cache
) -> None:
    try:
        requests = texts.questions(rollick, results.smoke, cache.log("encode-questions"))
    except texts.Unfit as cause:
        results.skipped["The error of logprobs"] = str(cause)
        return
    samplers = {
        title: accuracy.rollick_sampler(rollick, variant)
        for title, variant in results.variants.items()
    }
    for peer in PEERS.values():
        if peer.gives_logprobs and peer.title in peers:
            samplers[peer.title] = accuracy.peer_sampler(*peers[peer.title])
    accuracy.measure(rollick, samplers, requests, results, cache.root / "logs")


def save(results: Results, out: Path) -> None:
    (out / "results.json").write_text(report.as_json(results))
    (out / "results.md").write_text(report.markdown(results))


def main() -> int:
    args = arguments()
    # Leave by an exception, so that the children end.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    cache = Cache(args.cache)
    model = models.find(args.model, cache)
    peers, refusals, failures = install(args, cache, model)
    tools = cache.programs("tools")
    if args.prepare:
        return int(bool(failures))

    out = args.out or cache.root / "results" / (model.key + "-smoke" * args.smoke)
    out.mkdir(parents=True, exist_ok=True)
    (out / "results.svg").unlink(missing_ok=True)
    variants = {VARIANTS[name].title: VARIANTS[name] for name in args.variants}
    versions = {PEERS[name].title: PEERS[name].version for name in args.peers}
    where = f"{args.threads} thread{'s' * (args.threads > 1)} of {machine.processor()}"
    results = Results(args.model, where, args.workloads, variants, versions, args.smoke, refusals)
    rollick = Rollick(args.binary.resolve(), model.folder, args.threads)
    tail = tail_requests(rollick, results, cache)
    players = {
        **{title: turns.rollick_turn(rollick, how, args.smoke) for title, how in variants.items()},
        **{title: turns.peer_turn(*peer, args.smoke, tail) for title, peer in peers.items()},
        **{title: turns.failed_turn(cause) for title, cause in failures.items()},
    }
    # Installing leaves gigabytes to write, which would disturb the first turns.
    os.sync()
    for number in range(1, 2 if args.smoke else args.rounds + 1):
        turns.play_round(number, players, results, cache.root / "logs")
        # After each round, so that an interrupted run keeps its earlier ones.
        save(results, out)
    if not args.no_errors:
        measure_errors(rollick, peers, results, cache)
        save(results, out)
    print(report.markdown(results), flush=True)
    chart: Command = [
        tools / "python",
        "-m",
        "compare.chart",
        out / "results.json",
        out / "results.svg",
    ]
    cache.run("chart", chart)
    print(f"wrote results.md, results.json and results.svg in {out}", file=sys.stderr)
    return int(bool(failures or results.error_failures) or any(run.failure for run in results.runs))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (Failure, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
