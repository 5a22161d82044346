"""Runs stages as child processes within the run's time, and keeps the report up to date."""

import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any, Self

from . import report
from .plan import Plan
from .results import Results, Stage, Status

BUNDLE = Path(__file__).resolve().parent.parent
# Eight minutes, less the time to end a child and remove the weights.
BUDGET_SECONDS = 465
# A stage that has less can only be cut.
LEAST_SECONDS = 8


def python(module: str, *arguments: str | Path) -> list[str | Path]:
    return [sys.executable, "-m", module, *arguments]


def json_lines(stage: Stage) -> Iterator[Any]:
    """The objects among a child's lines of output."""
    for line in stage.output.splitlines():
        if line.startswith('{"'):
            with contextlib.suppress(json.JSONDecodeError):
                yield json.loads(line)


def bytecode_cache(scratch: Path) -> dict[str, str]:
    """Where packages come without bytecode, each import of transformers spends 20 s on it."""
    spec = importlib.util.find_spec("transformers")
    if spec and spec.cached and Path(spec.cached).exists():
        return {}
    return {"PYTHONPYCACHEPREFIX": str(scratch / "bytecode"), "PYTHONDONTWRITEBYTECODE": ""}


def environment() -> dict[str, str]:
    # Rollick loads NVRTC by name, and pip puts it where the loader does not look.
    libraries = [str(path) for root in sys.path for path in Path(root).glob("nvidia/*/lib")]
    libraries += filter(None, [os.environ.get("LD_LIBRARY_PATH")])
    return os.environ | {
        "LD_LIBRARY_PATH": os.pathsep.join(libraries),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "PYTHONUNBUFFERED": "1",
    }


class Runner:
    def __init__(self, plan: Plan, out: Path, scratch: Path, kernels: Path | None = None) -> None:
        """`kernels` stands in for the sources that the executables were built with."""
        out.mkdir(parents=True, exist_ok=True)
        self.plan, self.results = plan, Results(plan)
        self.scratch, self.bin = scratch, scratch / "bin"
        self.kernels = kernels or BUNDLE / "kernels"
        self.report_path = out / "gpu-report.md"
        self._log = (out / "gpu-report.log").open("w", encoding="utf-8")
        self._environment = environment() | bytecode_cache(scratch)
        self._environment |= {
            "PYTHONPATH": os.pathsep.join(map(str, [self.bin / "python", BUNDLE / "tests"])),
            "ROLLICK_KERNELS": str(kernels or ""),
        }
        self._start = time.monotonic()
        self._stopping = threading.Event()
        self._lock = threading.RLock()

    def __enter__(self) -> Self:
        self.save()
        return self

    def __exit__(self, *_: object) -> None:
        self.save()
        self._log.close()

    def seconds_left(self) -> float:
        """In the unit of time limits, which the plan's patience stretches."""
        return BUDGET_SECONDS - (time.monotonic() - self._start) / self.plan.patience

    def run(
        self,
        name: str,
        command: Sequence[str | Path],
        limit: float,
        env: Mapping[str, str] | None = None,
    ) -> Stage:
        """Pass the stage to `record` once its output has been read."""
        allowed = min(limit, self.seconds_left())
        if allowed < min(limit, LEAST_SECONDS):
            return Stage(name, Status.CUT, note="no time was left to start it")
        start = time.monotonic()
        # A file, because a grandchild could hold a pipe open for ever.
        with tempfile.TemporaryFile() as output:
            try:
                child = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    cwd=BUNDLE,
                    env=self._environment | dict(env or {}),
                    process_group=0,
                )
            except OSError as error:
                return Stage(name, Status.FAILED, output=str(error))
            code = self._wait(child, start + allowed * self.plan.patience)
            output.seek(0)
            text = output.read().decode(errors="replace")
        stage = Stage(name, Status.PASSED, time.monotonic() - start, text)
        if code is None:
            stage.status = Status.CUT if allowed < limit else Status.TIMED_OUT
        elif code:
            stage.status, stage.note = Status.FAILED, f"exit status {code}"
        return stage

    def _wait(self, child: subprocess.Popen[bytes], deadline: float) -> int | None:
        try:
            while child.poll() is None and time.monotonic() < deadline:
                if self._stopping.wait(0.05):
                    raise SystemExit
            return child.returncode
        finally:
            if child.returncode is None:
                # The group is the child's own, and holds only what it started.
                os.killpg(child.pid, signal.SIGKILL)
                # A process that hangs in the GPU's driver may never end.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(5)

    def together(self, *tasks: Callable[[], None], at_once: int | None = None) -> None:
        """Starts them in their order."""
        with ThreadPoolExecutor(at_once or max(len(tasks), 1)) as pool:
            try:
                for done in as_completed([pool.submit(task) for task in tasks]):
                    done.result()
            except BaseException:
                self._stopping.set()
                pool.shutdown(wait=False, cancel_futures=True)
                raise

    @contextlib.contextmanager
    def editing(self) -> Iterator[Results]:
        """For a stage that runs beside others, any of which may be writing the report."""
        with self._lock:
            yield self.results

    def record(self, stage: Stage) -> None:
        with self._lock:
            self.results.stages.append(stage)
            headline = f"{stage.name}: {stage.status} ({stage.seconds:.0f} s)"
            print(headline, flush=True)
            print(f"==== {headline}\n{stage.output}", file=self._log, flush=True)
            self.save()

    def save(self) -> None:
        with self._lock:
            self.results.seconds = time.monotonic() - self._start
            draft = self.report_path.with_suffix(".tmp")
            draft.write_text(report.render(self.results), encoding="utf-8")
            draft.replace(self.report_path)
