"""Measures what a throughput table does not show: start-up, updates, memory and sharing.

It needs the release build of the package (`pip install .`), torch, transformers and Linux.
"""

import argparse
import ctypes
import multiprocessing
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import tests_path  # noqa: F401
from harness import LONG_PATIENCE, memory_bytes, serve

import rollick

GRPO = {"n": 8, "max_tokens": 64, "top_p": 0.95, "ignore_eos": True}
PROGRAM = [sys.executable, "-m", "rollick"]


class Subject(NamedTuple):
    model: str
    precision: str

    def command(self, verb: str, *options: str) -> list[str]:
        return [*PROGRAM, verb, self.model, "--precision", self.precision, *options]


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def in_turns(rounds: int, first: Callable[[], float], second: Callable[[], float]) -> list[float]:
    """`first() / second()`. Each leads in turn, so that a drifting machine favours neither."""
    ratios = []
    for index in range(rounds):
        results = {run: run() for run in ((second, first) if index % 2 else (first, second))}
        ratios.append(results[first] / results[second])
    return ratios


def prompts(count: int, length: int) -> list[list[int]]:
    return [random.choices(range(1000, 20_000), k=length) for _ in range(count)]


def warm_engine(subject: Subject, **settings: Any) -> rollick.Engine:
    settings["precision"] = subject.precision
    engine = rollick.Engine(subject.model, **settings)
    engine.generate(prompts(1, 8), n=2, max_tokens=4)
    return engine


def grpo_rate(engine: rollick.Engine, count: int = 8, **overrides: Any) -> float:
    engine.reset_prefix_cache()
    params: dict[str, Any] = GRPO | overrides
    return count * 8 * 64 / timed(lambda: engine.generate(prompts(count, 256), **params))


def megabytes(field: str) -> float:
    return memory_bytes(os.getpid(), field) / 1e6


def peak_growth(work: Callable[[], float]) -> tuple[float, float]:
    """The result, and how many MB the process grew by at most."""
    Path("/proc/self/clear_refs").write_text("5")
    before = megabytes("VmRSS")
    return work(), megabytes("VmHWM") - before


def sampler(subject: Subject, rounds: int) -> str:
    with warm_engine(subject) as engine:
        ratios = in_turns(
            rounds, lambda: grpo_rate(engine), lambda: grpo_rate(engine, temperature=0)
        )
    return f"rate with top-p and logprobs / greedy: {spread(ratios)}"


def scale(subject: Subject, rounds: int) -> str:
    """The cache holds a fifth of what all the large run's samples would fill."""
    with warm_engine(subject, kv_cache_tokens=13_312) as engine:
        small = grpo_rate(engine)
        large, _ = peak_growth(lambda: grpo_rate(engine, 80))
        peak = megabytes("VmHWM")
        small = (small + grpo_rate(engine)) / 2
        preemptions = engine.stats.preemptions
    return (
        f"rate with 80 prompts / with 8: {large / small:.2f}; peak {peak:.0f} MB with a cache of "
        f"13,312 tokens; {preemptions} preemptions"
    )


def scoring(subject: Subject, rounds: int) -> str:
    with warm_engine(subject) as engine:
        seconds, growth = peak_growth(lambda: timed(lambda: engine.score(prompts(1, 8000))))
        logits = 8000 * engine.info.vocab_size * 4 / 1e6
    return f"8,000 tokens in {seconds:.1f} s took {growth:.0f} MB; all logits are {logits:.0f} MB"


def start(subject: Subject, rounds: int) -> str:
    command = subject.command("generate", "--prompt", "Why is the sky blue?", "--max-tokens", "1")
    runs = [
        timed(lambda: subprocess.run(command, check=True, capture_output=True))
        for _ in range(2 * rounds + 1)
    ]
    return f"seconds from launch to exit, for one token: {spread(runs)}"


def idle(subject: Subject, rounds: int) -> str:
    def cpu_seconds(pid: int) -> float:
        """By the process's own clock, which keeps the time of threads that have ended."""
        clock = ctypes.c_int()
        if error := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
            raise OSError(error, os.strerror(error))
        return time.clock_gettime(clock.value)

    flags = ["--precision", subject.precision, "--kv-port", "0"]
    with serve(subject.model, *flags, program=PROGRAM, patience=LONG_PATIENCE) as server:
        server.generate([1], max_tokens=4)
        time.sleep(1)
        before = cpu_seconds(server.process.pid)
        time.sleep(10)
        spent = cpu_seconds(server.process.pid) - before
    return f"CPU time of an idle server in 10 s: {1e3 * spent:.2f} ms"


def rate_in_process(subject: Subject, barrier: Any) -> float:
    with warm_engine(subject) as engine:
        barrier.wait()
        return grpo_rate(engine)


def sharing(subject: Subject, rounds: int) -> str:
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(2, context) as pool:

        def slowest(count: int) -> float:
            barrier = manager.Barrier(count)
            return min(pool.map(rate_in_process, [subject] * count, [barrier] * count))

        ratios = in_turns(rounds, lambda: slowest(2), lambda: slowest(1))
    return f"rate of the slower of two engines on the same cores / of one alone: {spread(ratios)}"


def update(subject: Subject, rounds: int) -> str:
    import torch
    from transformers import AutoModelForCausalLM

    def ratios(dtype: Any) -> list[float]:
        live = AutoModelForCausalLM.from_pretrained(subject.model, dtype=dtype)
        size = sum(weight.nbytes for weight in live.parameters())
        source, target = torch.ones(2, size, dtype=torch.uint8)
        with rollick.Engine.from_transformers(live, precision=subject.precision) as engine:
            return in_turns(
                4 * rounds,
                lambda: timed(lambda: engine.update_weights(live)),
                lambda: timed(lambda: ctypes.memmove(target.data_ptr(), source.data_ptr(), size)),
            )

    bf16, f32 = ratios(torch.bfloat16), ratios(torch.float32)
    return (
        f"time of a whole update / of one thread's memcpy: bf16 {spread(bf16)}, f32 {spread(f32)}"
    )


def main() -> None:
    scenarios = {
        run.__name__: run for run in (start, idle, sampler, scale, scoring, sharing, update)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--precision", choices=["exact", "fast"], default="exact")
    parser.add_argument("--only", nargs="+", choices=scenarios, default=list(scenarios))
    parser.add_argument("--rounds", type=int, default=3, help="not for idle, scale or scoring")
    args = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    subject = Subject(args.model, args.precision)
    for name in args.only:
        print(f"{name}: {scenarios[name](subject, args.rounds)}", flush=True)


if __name__ == "__main__":
    main()
