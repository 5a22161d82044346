"""Runs tests/verl_plugin in an interpreter of its own, with the packages that verl needs."""

import os
import subprocess
import sys

import pytest
import tomllib
from harness import PATIENCE, ROOT

VERL = ROOT / ".venv" / "verl"
CHECKS = ROOT / "tests" / "verl_plugin"


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs Python where the package has the entry points that pip would give it."""
    if not VERL.is_dir():
        pytest.skip("`make test` installs verl")
    metadata = tmp_path_factory.mktemp("site") / "rollick-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: rollick\nVersion: 0\n")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    with open(metadata / "entry_points.txt", "w") as file:
        for group, points in project["entry-points"].items():
            print(f"[{group}]", *(f"{a} = {b}" for a, b in points.items()), sep="\n", file=file)
    path = os.pathsep.join(map(str, [VERL, metadata.parent, ROOT / "python", CHECKS]))

    def run(*args, timeout=2 * PATIENCE, **variables):
        env = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"} | variables
        subprocess.run([sys.executable, *args], env=env, cwd=ROOT, timeout=timeout, check=True)

    return run


def test_the_plug_in_loads_no_more_of_verl_and_spares_other_rollouts(python):
    script = """
import sys, verl
assert "rollick.verl" in sys.modules and "verl.workers" not in sys.modules

from verl.workers.rollout import base, replica
names = {"vllm", "sglang", "trtllm", "rollick"}
assert set(replica.RolloutReplicaRegistry._registry) == names
assert {name for name, _ in base._ROLLOUT_REGISTRY} == names
assert "rollick.verl._replica" not in sys.modules

# As under a verl that has moved its private registry.
del base._ROLLOUT_REGISTRY
sys.modules["rollick.verl"].register()
"""
    python("-c", script)


def run_checks(python, *args, **options):
    # The later huggingface-hub declares a plugin that this one lacks.
    options["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    python("-m", "pytest", "-p", "no:cacheprovider", *args, **options)


def test_verl_drives_rollick(python):
    run_checks(python, *sorted(CHECKS.glob("check_*.py")))


@pytest.mark.slow
@pytest.mark.skipif(
    not os.environ.get("ROLLICK_TEST_VERL_TRAINING"), reason="`make test-verl-training` runs it"
)
def test_verl_trains(python):
    run_checks(
        python, "-s", "--disable-warnings", CHECKS / "slow_training.py", timeout=12 * PATIENCE
    )
