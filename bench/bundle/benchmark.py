"""Times the workloads, on Rollick and on its peers, and a weight update."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

from .plan import BENCHMARKED, DEEPSPEED, LARGE, ROLLICK, SPEEDUP_WORKLOAD, Job
from .results import Limit, Stage, Status
from .runner import Runner, json_lines, python

WEIGHTS_SECONDS, UNPACK_SECONDS = 110, 60
ROLLICK_SECONDS, ROLLICK_LARGE_SECONDS, UPDATE_SECONDS = 40, 75, 60
TARGET_PEERS_SECONDS = 110


@dataclass
class Benchmark:
    runner: Runner
    weights: Path
    packages: Path

    def make_weights(self, shapes: list[str]) -> None:
        plan = self.runner.plan
        configs = json.dumps({shape: plan.shapes[shape] for shape in shapes})
        command = python("bundle.weights", plan.torch_device, self.weights, configs)
        self.runner.record(self.runner.run("random weights", command, WEIGHTS_SECONDS))

    def unpack_deepspeed(self) -> None:
        command = python("pip", "install", "--quiet", "--no-index", "--no-deps", "--no-compile")
        command += ["--find-links=wheels", f"--target={self.packages}", "-rrequirements.txt"]
        self.runner.record(self.runner.run("unpack DeepSpeed", command, UNPACK_SECONDS))

    def made(self, shapes: list[str]) -> list[str]:
        return [shape for shape in shapes if (self.weights / shape).is_dir()]

    def workloads(self, engines: list[str]) -> None:
        for shape in self.made(BENCHMARKED):
            for engine in engines:
                self.rollick(shape, engine)

    def update(self) -> None:
        for shape in self.made([LARGE]):
            command = python("bundle.update", self.runner.plan.device, self.weights / shape)
            stage = self.runner.run(f"update, {shape}", command, UPDATE_SECONDS)
            if stage.status == Status.PASSED:
                self.runner.results.update_seconds = [line["seconds"] for line in json_lines(stage)]
            self.runner.record(stage)

    def peers_for_the_target(self) -> None:
        jobs = [j for j in self.jobs() if j.engine in DEEPSPEED and j.workload == SPEEDUP_WORKLOAD]
        self.peers("peers, for the target", jobs, TARGET_PEERS_SECONDS)

    def other_peers(self) -> None:
        self.peers("peers, the rest", self.jobs(), math.inf)

    def jobs(self) -> list[Job]:
        shapes = self.made(BENCHMARKED)
        return [job for job in self.runner.plan.peer_jobs() if job.shape in shapes]

    def rollick(self, shape: str, engine: str) -> None:
        plan, results = self.runner.plan, self.runner.results
        command: list[str | Path] = [self.runner.bin / "rollick", "bench", self.weights / shape]
        command += ["--device", plan.device, "--json", "--workload", ",".join(plan.workloads)]
        limit = ROLLICK_LARGE_SECONDS if shape == LARGE else ROLLICK_SECONDS
        stage = self.runner.run(f"{engine}, {shape}", command + list(ROLLICK[engine]), limit)
        for run in json_lines(stage):
            for row in run["workloads"]:
                job = Job(shape, engine, row["workload"])
                results.rates[job] = row["rate"]
                results.limits[job] = Limit(
                    row["limit"], run["gflops"], run["gigabytes_per_second"]
                )
        if stage.failed:
            results.excuses |= {Job(shape, engine, name): "failed" for name in plan.workloads}
        self.runner.record(stage)

    def peers(self, name: str, jobs: list[Job], seconds: float) -> None:
        """One process takes the jobs in turn. A fault can spoil its GPU context, so it ends it."""
        runner = self.runner
        end = runner.seconds_left() - seconds
        while jobs := self.pending(jobs):
            command = python("bundle.peers", runner.plan.torch_device, self.weights)
            limit = max(runner.seconds_left() - end, 1)
            env = {"PYTHONPATH": str(self.packages), "DS_ACCELERATOR": runner.plan.torch_device}
            stage = runner.run(name, [*command, json.dumps(jobs)], limit, env)
            self.read_peers(stage, jobs)
            runner.record(stage)
            if stage.status != Status.FAILED:
                return

    def pending(self, jobs: list[Job]) -> list[Job]:
        results = self.runner.results
        return [job for job in jobs if job not in results.rates and job not in results.excuses]

    def read_peers(self, stage: Stage, jobs: list[Job]) -> None:
        results = self.runner.results
        for line in json_lines(stage):
            if "rate" in line:
                results.rates[Job(*line["job"])] = line["rate"]
            elif "excuse" in line:
                results.excuses[Job(*line["job"])] = line["excuse"]
        left = self.pending(jobs)
        if stage.status == Status.FAILED and left:
            shape, engine, workload = left[0]
            stage.note += f" in {engine}, {shape}, `{workload}`"
            # The path's other workloads would most likely fail too, at a start-up each.
            same = [Job(shape, engine, name) for name in self.runner.plan.workloads]
            results.excuses |= dict.fromkeys(self.pending(same), "not run")
            results.excuses[left[0]] = "failed"
        elif stage.status in (Status.TIMED_OUT, Status.CUT):
            # They get more work than fits, so running out of time is no fault.
            stage.status, stage.note = Status.CUT, f"{len(left)} of {len(jobs)} figures were left"
