"""The GPU bundle's bookkeeping: what it concludes, and how it outlives a stage."""

import dataclasses
import json
import re
import sys
import time
from pathlib import Path

import make_bundle
import pytest
from bundle import benchmark, checks, coverage, kernel_times, report, schedule, shape_checks
from bundle import runner as runner_module
from bundle.plan import DEEPSPEED, EMULATOR, GPU, ROLLICK, TRANSFORMERS, Job, Step, counted_tokens
from bundle.results import Limit, Results, Stage, Status
from bundle.runner import Runner
from families import FAMILIES
from harness import BINARY, ROOT
from tiny_models import save_tiny

EIGHT, ONE, _ = ROLLICK
GRAPH, BOTH, CONTINUOUS = DEEPSPEED
KERNELS = ROOT / "crates/rollick-cuda/kernels"


def measured(rates, workload="grpo"):
    results = Results(GPU)
    for engine, rate in rates.items():
        job = Job("8B", engine, workload)
        results.rates[job] = rate
        if engine in ROLLICK:
            results.limits[job] = Limit(1000, 600_000, 2000)
    return results


@pytest.fixture
def runner(tmp_path):
    with Runner(GPU, tmp_path, tmp_path) as runner:
        yield runner


def script(source):
    return [sys.executable, "-c", source]


def test_the_peers_count_the_tokens_that_rollick_counts():
    assert list(map(counted_tokens, GPU.workloads)) == [4096, 3904, 128, 1024, 256, 131_072]


def test_every_peer_figure_is_planned_once_and_the_targets_come_first():
    jobs = GPU.peer_jobs()
    assert len(jobs) == len(set(jobs)) == (2 * 4 + 1) * 6
    assert all(job.engine in DEEPSPEED and job.workload == "grpo" for job in jobs[:6])


@pytest.mark.parametrize(
    ("rates", "cell", "verdict"),
    [
        ({EIGHT: 200, ONE: 300, GRAPH: 100, BOTH: 90, CONTINUOUS: 9}, "3.00x", "holds"),
        ({EIGHT: 299.9, GRAPH: 9, BOTH: 100, CONTINUOUS: 9}, "2.99x", "missed"),
        ({EIGHT: 900, CONTINUOUS: 100}, "9.00x*", "open: a path did not run"),
        ({EIGHT: 200, CONTINUOUS: 100}, "2.00x*", "missed"),
        ({EIGHT: 900, TRANSFORMERS: 100}, "not run", "not measured"),
        ({GRAPH: 100}, "not run", "not measured"),
    ],
)
def test_a_speedup_holds_only_against_every_path(rates, cell, verdict):
    assert f"best sampled path | {cell} | {verdict} |\n| `grpo`, 0.6B" in report.render(
        measured(rates)
    )


def test_the_best_peer_may_be_transformers():
    text = report.render(measured({EIGHT: 600, GRAPH: 100, TRANSFORMERS: 200}))
    assert "DeepSpeed's best** | 6.00x* | not run" in text
    assert "the best peer** | 3.00x* | not run" in text
    assert "share of it** | 60% | not run" in text


def test_a_ceiling_measured_too_low_does_not_meet_the_bandwidth_target():
    results = measured({EIGHT: 750}, "single")
    assert "| 75.0% of 2,000 GB/s | holds |" in report.render(results)
    results.torch_gigabytes_per_second = 3000
    assert "| 50.0% of 3,000 GB/s | missed |" in report.render(results)


@pytest.mark.parametrize(
    ("seconds", "cells"),
    [([3, 0.9996, 0.1], "0.999 s | holds"), ([0.1, 1, 1], "1.000 s | missed"), ([], "not run")],
)
def test_the_median_update_is_judged(seconds, cells):
    assert f"under 1 s | {cells} |" in report.render(Results(GPU, update_seconds=seconds))


def test_an_emulator_run_says_so_first_and_judges_nothing():
    text = report.render(Results(EMULATOR))
    assert text.split("\n\n")[1].startswith("**This was no GPU run.**")
    assert "verdict" not in text


def test_skipped_tests_and_an_early_panic_reach_the_report():
    output = "test a ... SKIPPED a: no digest\nthread 'b' panicked at b.rs\nthe cause\n"
    output += "test c ... ok\n" * 100
    output += "test result: FAILED. 101 passed; 1 failed; 0 ignored; 0 measured; 0 filtered out\n"
    text = report.render(Results(GPU, stages=[Stage("tests", Status.FAILED, 1, output)]))
    for part in ["\nSKIPPED a: no digest\n", "the cause", "| FAILED. 101 passed; 1 failed; 0 ig"]:
        assert part in text


def test_a_failure_is_in_the_report_at_once(runner):
    runner.record(runner.run("absent", [runner.bin / "absent"], 10))
    runner.record(runner.run("broken", script("exit('the cause')"), 10))
    text = runner.report_path.read_text()
    assert runner.results.failed
    for part in ["has not finished", "**Failed:** absent; broken.", "the cause"]:
        assert part in text


def test_a_time_out_keeps_the_output_and_ends_the_grandchild(runner):
    stage = runner.run("hangs", ["sh", "-c", "sleep 60 & echo $!; wait"], 0.5)
    assert stage.status == Status.TIMED_OUT
    stat, deadline = Path(f"/proc/{int(stage.output)}/stat"), time.monotonic() + 10
    try:
        while stat.read_text().split()[2] != "Z":
            assert time.monotonic() < deadline
    except OSError:
        pass


def test_what_the_budget_cuts_is_no_failure(runner, monkeypatch):
    monkeypatch.setattr(runner, "seconds_left", lambda: 0.1)
    assert runner.run("late", ["true"], 60).status == Status.CUT
    monkeypatch.setattr(runner_module, "LEAST_SECONDS", 0)
    runner.record(runner.run("long", ["sleep", "60"], 60))
    assert runner.results.stages[0].status == Status.CUT and not runner.results.failed


def test_the_peers_go_on_past_a_path_that_crashes(runner, monkeypatch, tmp_path):
    source = f"""
import json, sys
for job in json.loads(sys.argv[1]):
    assert job[1] != {BOTH!r}
    print(json.dumps({{"job": job, "rate": 5}}))
"""
    monkeypatch.setattr(benchmark, "python", lambda *_: script(source))
    jobs = [Job("8B", engine, name) for engine in DEEPSPEED for name in ("grpo", "ragged")]
    benchmark.Benchmark(runner, tmp_path, tmp_path).peers("peers", jobs, float("inf"))
    assert [stage.status for stage in runner.results.stages] == [Status.FAILED, Status.PASSED]
    assert list(runner.results.rates) == jobs[:2] + jobs[4:]
    assert f"| {BOTH} | failed | not run |" in runner.report_path.read_text()


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("echo '========= ERROR SUMMARY: 0 errors'", Status.PASSED),
        ("exit 9", Status.FAILED),
        ("echo 'Error: Device not supported'; exit 9", Status.SKIPPED),
        (None, Status.SKIPPED),
    ],
)
def test_the_sanitizer_runs_where_it_can(runner, monkeypatch, tmp_path, body, status):
    if body:
        (tmp_path / "compute-sanitizer").write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / "compute-sanitizer").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    runner.together(*checks.sanitizers(runner))
    assert [stage.status for stage in runner.results.stages] == [status, status]


def test_a_kernel_counts_only_if_its_check_passed(runner, monkeypatch):
    source = """
import json, os, sys
product = {"epilogue": "gelu", "cut": "split", "has_adapters": False}
kernel = "route" if sys.argv[1] == "0.6B" else "matmul_16"
with open(os.environ["ROLLICK_LAUNCH_LOG"], "a") as log:
    print(json.dumps({"kernel": kernel, "product": product}), file=log)
sys.exit(kernel == "route")
"""
    monkeypatch.setattr(shape_checks, "python", lambda *words: [*script(source), words[-1]])
    runner.kernels = KERNELS
    shape_checks.check_shapes(runner)
    missing = runner.results.coverage.missing
    assert {"route", "decode_attention_96", "matmul_16 split adapter"} <= set(missing)
    assert not {"matmul_16", "matmul_16 split gelu", "read_memory"} & set(missing)
    text = runner.report_path.read_text()
    assert "**Failed:** shape: 0.6B; every kernel and tile." in text
    assert "| matmul_16 | split | **no** | **no** | **no** | **no** | ran | **no** |" in text


def test_the_kernels_that_are_timed_are_those_that_were_logged(runner, monkeypatch, tmp_path):
    # Wide enough to be sliced.
    heads = {"num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 64}
    model = save_tiny(tmp_path / "8B", hidden_size=512, num_hidden_layers=2, **heads)
    runner.plan = dataclasses.replace(EMULATOR, steps=[Step(1, 5, 2), Step(1, 20, 1, True)])
    runner.bin = BINARY.parent
    runner._environment["ROLLICK_LAUNCH_LOG"] = str(log := tmp_path / "launches")
    torch_says = """print('{"index": 0, "seconds": 7}')"""
    monkeypatch.setattr(kernel_times, "python", lambda *_: script(torch_says))
    kernel_times.time_kernels(runner, [model])
    assert not runner.results.failed, runner.results.stages

    decode, prefill = (runner.results.kernels["8B", step] for step in runner.plan.steps)
    assert decode[-1].name == "select_tokens" and all(time.seconds > 0 for time in decode)
    rotate = "product 512 to 640, rotate"
    assert [(t.launches, t.way) for t in decode + prefill if t.name == rotate] == [
        (2, "16 split, 10 blocks"),
        (2, "64 split, 10 blocks"),
    ]
    assert "** (7,000,000)<br>1 of" in runner.report_path.read_text()
    ran = coverage.ran(log.read_text().splitlines())
    assert coverage.Route("matmul_16", "whole", "add") in ran <= coverage.required(KERNELS)


def test_the_prefill_of_a_hybrid_is_timed(runner, monkeypatch, tmp_path):
    model = save_tiny(tmp_path / "hybrid", **FAMILIES["qwen3_next"] | {"head_dim": 64})
    runner.plan = dataclasses.replace(EMULATOR, steps=[prefill := Step(1, 20, 1, True)])
    runner.bin = BINARY.parent
    monkeypatch.setattr(kernel_times, "python", lambda *_: script("pass"))
    kernel_times.time_kernels(runner, [model])
    assert not runner.results.failed, runner.results.stages
    assert "delta_recur" in {time.name for time in runner.results.kernels["hybrid", prefill]}


@pytest.mark.parametrize(
    ("parts", "failing", "stages"),
    [
        (["update"], None, {"machine", checks.COMPILE, "random weights", "update, 8B"}),
        (schedule.PARTS, checks.COMPILE, {"machine", checks.COMPILE}),
    ],
)
def test_only_what_is_asked_for_and_can_run_does(runner, tmp_path, parts, failing, stages):
    runner.run = lambda name, *_: Stage(name, Status.FAILED if name == failing else Status.PASSED)
    for shape in GPU.shapes:
        (tmp_path / shape).mkdir()
    schedule.run_parts(runner, tmp_path, parts)
    assert {stage.name for stage in runner.results.stages} == stages


def test_swapped_kernels_reach_every_stage(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLICK_KERNELS", "left over")
    for kernels, seen in [(KERNELS, f"{KERNELS}\n"), (None, "\n")]:
        with Runner(GPU, tmp_path, tmp_path, kernels) as runner:
            assert runner.run("echo", ["printenv", "ROLLICK_KERNELS"], 10).output == seen


def test_the_bundle_carries_what_its_tests_and_checks_import(tmp_path):
    make_bundle.add_scripts(tmp_path)
    sources = "".join(path.read_text() for path in tmp_path.rglob("*.py"))
    imported = set(re.findall(r"^(?:from|import) (\w+)", sources, re.MULTILINE))
    helpers = imported & {path.stem for path in (ROOT / "tests").rglob("*.py")}
    assert "families" in helpers <= {path.stem for path in tmp_path.glob("tests/*.py")}


def test_a_library_is_not_mistaken_for_its_unit_tests():
    def message(name, kind, test):
        files = {"executable": f"{name}-test" if test else None, "filenames": [f"{name}.{kind}"]}
        built = {"target": {"name": name, "kind": [kind]}, "profile": {"test": test}}
        return json.dumps({"reason": "compiler-artifact"} | built | files)

    messages = [message(*key) for key in make_bundle.EXECUTABLES]
    messages += [message("rollick_cuda", "lib", False), '{"reason": "build-finished"}']
    found = make_bundle.executables(messages)
    assert set(found.values()) == {"rollick_native.cdylib", "engine-test", "rollick_cuda-test"}
    with pytest.raises(SystemExit, match="nothing for python/rollick/_native"):
        make_bundle.executables(messages[1:])
