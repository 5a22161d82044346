"""Imports, signals, forks and exits, each in a process of its own."""

import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from harness import BINARY, PATIENCE, Server, wait_for

import rollick

COMMAND = [sys.executable, "-m", "rollick"]
PRELUDE = """
import os, signal, sys, threading, time
import rollick
engine = rollick.Engine(sys.argv[1], threads=1)

def until(condition):
    while not condition():
        time.sleep(0.01)

def endless():
    engine.generate([[5]], ignore_eos=True)
"""


def run(folder, script):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script), folder]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.strip()


def test_no_heavy_imports_and_no_libpython(folder):
    script = """
        engine.generate(["hi"], max_tokens=1)
        print([name for name in ("numpy", "torch", "transformers") if name in sys.modules])
    """
    assert run(folder, script) == "[]"
    assert "libpython" not in subprocess.check_output(["ldd", rollick._native.__file__], text=True)


def test_ctrl_c_aborts_and_leaves_the_engine_usable(folder):
    script = """
        def interrupt():
            until(lambda: engine.stats.running)
            os.kill(os.getpid(), signal.SIGINT)

        threading.Thread(target=interrupt).start()
        try:
            endless()
        except KeyboardInterrupt:
            until(lambda: not engine.stats.running)
            [output] = engine.generate([[5]], max_tokens=1, ignore_eos=True)
            print(output.completions[0].finish_reason)
    """
    assert run(folder, script) == "length"


def test_ctrl_c_ends_a_wait_for_the_engine(folder):
    script = """
        import numpy as np

        def interrupt():
            main = threading.main_thread().ident
            until(lambda: sys._current_frames()[main].f_code.co_name == "update_weights")
            os.kill(os.getpid(), signal.SIGINT)

        def tensors():
            yield "model.norm.weight", np.ones(96, np.float32)
            # With the tensors taken, all that is left of the call is to wait.
            threading.Thread(target=interrupt).start()

        worker = threading.Thread(target=endless)
        worker.start()
        until(lambda: engine.stats.running)
        before = engine.fingerprint
        try:
            engine.update_weights(tensors())
        except KeyboardInterrupt:
            engine.pause("abort")
            worker.join()
            engine.resume()
            print(len(engine.generate([[5]], max_tokens=1)), engine.fingerprint == before)
    """
    assert run(folder, script) == "1 True"


def test_a_forked_child_is_refused_and_may_start_its_own(folder):
    script = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        if os.fork() == 0:
            try:
                endless()
            except rollick.EngineError as error:
                print(error)
            engine = rollick.Engine(sys.argv[1])
        else:
            assert os.wait()[1] == 0
        print(len(engine.generate([[5]], max_tokens=1)))
    """
    refusal, *counts = run(folder, script).splitlines()
    assert "fork" in refusal and counts == ["1", "1"]


def test_exit_with_work_in_flight(folder):
    script = """
        import contextlib
        def background():
            with contextlib.suppress(rollick.EngineError):
                endless()
        threading.Thread(target=background, daemon=True).start()
        until(lambda: engine.stats.running)
        print("done")
    """
    assert run(folder, script) == "done"


@pytest.mark.parametrize("flags", [["--prompt", "hi", "--seed", "1", "--max-tokens", "8"], ["-z"]])
def test_the_command_equals_the_binary(folder, flags):
    ours, theirs = (
        subprocess.run([*program, "generate", folder, *flags], capture_output=True)
        for program in (COMMAND, [BINARY])
    )
    assert (ours.returncode, ours.stdout) == (theirs.returncode, theirs.stdout)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signals_end_the_command(folder, number):
    def start(*words):
        return subprocess.Popen(
            [*COMMAND, *words],
            stderr=subprocess.PIPE,
            text=True,
            # A background job inherits an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    with start("serve", folder, "--port", "0") as process:
        server = Server(process)
        process.send_signal(number)
        assert process.wait(PATIENCE) == 0
        server.reader.join()
    assert "Traceback" not in server.log

    with start("generate", folder, "--prompt", "hi", "--ignore-eos") as process:
        tasks = Path(f"/proc/{process.pid}/task")
        wait_for(lambda: len(list(tasks.iterdir())) > 1)
        process.send_signal(number)
        assert process.wait(PATIENCE) == -number


def test_ten_thousand_waits_need_few_files_and_leave_the_loop_free(folder):
    script = """
        import asyncio, resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))

        # 10,000 handles, and 2,500 iterators beside them.
        async def one(seed):
            if seed % 5:
                return await engine.submit([5], seed=seed, max_tokens=1)
            return await anext(engine.generate_async([[5]], seed=seed, max_tokens=1))

        async def main():
            # The pause keeps every request open until the loop has had another turn.
            engine.pause("keep")
            everyone = asyncio.gather(*map(one, range(12_500)))
            await asyncio.sleep(0)
            engine.resume()
            return [output.completions[0].seed for output in await everyone]

        files = len(os.listdir("/proc/self/fd"))
        seeds = asyncio.run(main())
        print(seeds == [*range(12_500)], len(os.listdir("/proc/self/fd")) - files)
    """
    assert run(folder, script) == "True 0"
