"""Measures what speculation costs on random prompts, where it has little to guess.

On a shared machine, whole runs differ by more than that cost. So two engines draw the same
samples in turns of a tenth of a second, and a busy neighbour slows both alike.
"""

import argparse
import contextlib
import random
import statistics
import time

from compare import models, workloads

from rollick import Engine, RequestHandle

TURN_SECONDS = 0.1


def take_turn(engine: Engine, handles: list[RequestHandle]) -> float:
    start = time.perf_counter()
    engine.resume()
    with contextlib.suppress(TimeoutError):
        for handle in handles:
            handle.result(timeout=max(start + TURN_SECONDS - time.perf_counter(), 0))
    engine.pause("keep", clear_cache=False)
    return time.perf_counter() - start


def submit(engine: Engine, request: workloads.Request, seed: int) -> RequestHandle:
    return engine.submit(
        request.prompt,
        n=request.n,
        seed=seed,
        max_tokens=request.new_tokens,
        temperature=workloads.TEMPERATURE,
        top_p=request.top_p,
        ignore_eos=True,
    )


def seconds(engines: list[Engine], requests: list[workloads.Request]) -> list[float]:
    """The time that each of the paused engines takes for the same samples."""
    seeds = [random.getrandbits(32) for _ in requests]
    handles = [
        [submit(engine, *pair) for pair in zip(requests, seeds, strict=True)] for engine in engines
    ]
    spent = [0.0] * len(engines)
    while going := [i for i, own in enumerate(handles) if not all(h.done() for h in own)]:
        # Whoever is behind goes next, so both are at the same step at about the same time.
        index = min(going, key=lambda i: spent[i])
        spent[index] += take_turn(engines[index], handles[index])
    return spent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=models.DEFAULT)
    parser.add_argument("--precision", choices=["exact", "fast"], default="fast")
    parser.add_argument(
        "--speculation",
        choices=["auto", "lookup", "off"],
        default="auto",
        help="`off` shows the method's own noise",
    )
    names = list(workloads.GROUPS)
    parser.add_argument("--workloads", nargs="+", choices=names, default=["grpo", "ragged"])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    for name in options.workloads:
        ratios = []
        for _ in range(options.rounds):
            with (
                Engine(options.model, precision=options.precision, speculation="off") as off,
                Engine(
                    options.model, precision=options.precision, speculation=options.speculation
                ) as on,
            ):
                engines = random.sample([off, on], 2)
                for engine in engines:
                    engine.pause("keep", clear_cache=False)
                for groups in (workloads.WARM_UP, workloads.GROUPS[name]):
                    requests = workloads.draw(groups, off.info.vocab_size)
                    spent = dict(zip(engines, seconds(engines, requests), strict=True))
                ratios.append(spent[off] / spent[on])
        print(
            f"{name}: {statistics.median(ratios):.3f}x ({min(ratios):.3f} to {max(ratios):.3f})",
            flush=True,
        )


if __name__ == "__main__":
    main()
