"""Under `CI`, a test that cannot run fails."""

import os
import shutil
import subprocess
import sys

import pytest
from harness import PATIENCE, ROOT

SKIPS = {
    "import": "pytest.importorskip('no_such_package')\ndef test(): pass",
    "mark": "@pytest.mark.skipif(True, reason='no')\ndef test(): pass",
    "fixture": "@pytest.fixture\ndef model(): pytest.skip('no')\ndef test(model): pass",
    "body": "def test(): pytest.skip('no')",
}


@pytest.mark.parametrize(("ci", "summary"), [("", "4 skipped"), ("true", "1 failed, 3 errors")])
def test_every_kind_of_skip_fails_under_ci_alone(tmp_path, ci, summary):
    for helper in "conftest.py", "harness.py":
        shutil.copy(ROOT / "tests" / helper, tmp_path)
    for name, source in SKIPS.items():
        (tmp_path / f"test_{name}.py").write_text(f"import pytest\n{source}\n")
    command = [sys.executable, "-m", "pytest", "-q", "--continue-on-collection-errors"]
    env = os.environ | {"CI": ci, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    ran = subprocess.run(
        command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=PATIENCE
    )
    assert ran.stdout.splitlines()[-1].startswith(summary), ran.stdout
    assert bool(ran.returncode) == bool(ci)
