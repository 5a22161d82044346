"""What needs an interpreter of its own: transformers 4, no DeepSpeed, and two ZeRO-3 ranks."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import PATIENCE, ROOT

HERE = Path(__file__).parent
TRANSFORMERS_4 = ROOT / ".venv" / "transformers4"


def python(*args, path=(), **variables):
    path = os.pathsep.join(map(str, [*path, ROOT / "python", HERE]))
    env = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"} | variables
    return subprocess.Popen([sys.executable, *args], env=env, cwd=ROOT)


def assert_succeed(*processes):
    with contextlib.ExitStack() as stack:
        for process in processes:
            stack.enter_context(process)
            stack.callback(process.kill)
        for process in processes:
            assert process.wait(PATIENCE) == 0


@pytest.mark.skipif(not TRANSFORMERS_4.is_dir(), reason="`make test` installs transformers 4")
def test_parity_under_transformers_4():
    script = f"""
import sys, deepspeed, pytest, transformers
assert transformers.__version__.startswith("4.57.")
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", {str(HERE / "test_deepspeed_parity.py")!r}]))
"""
    # The later huggingface-hub declares a plugin that this one lacks.
    variables = {"DS_ACCELERATOR": "cpu", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert_succeed(python("-c", script, path=[TRANSFORMERS_4], **variables))


def test_it_samples_where_deepspeed_is_not_installed():
    script = """
import sys
sys.modules["deepspeed"] = None
from rollout_models import *
from rollick.deepspeed import *
rollout = build_rollout(RolloutConfig(), wrapped(small_model()), tokenizer(), threads=1)
assert rollout.generate(RolloutRequest(*prompts()), SamplingConfig(1)).seq_len == 7
"""
    assert_succeed(python("-c", script))


@pytest.mark.parametrize("name", ["zero3_rank.py", "zero3_lora_rank.py"])
def test_two_zero3_ranks_sample_from_the_trained_weights(tmp_path, name):
    shared = {"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu"}
    script, store = HERE / name, tmp_path / "store"
    assert_succeed(*(python(script, store, RANK=r, LOCAL_RANK=r, **shared) for r in "01"))
