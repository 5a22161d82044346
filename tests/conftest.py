import os
import signal
from pathlib import Path

import pytest
from harness import REAL_MODEL

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

# A shell's background job ignores SIGINT, and so would the processes that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def real_model():
    """The folder of a pretrained model, as transformers downloads it."""
    # Not at the top: the Hub's client reads the variables above when it is imported.
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
    from transformers.utils import cached_file

    try:
        PreTrainedTokenizerFast.from_pretrained(REAL_MODEL)
        AutoModelForCausalLM.from_pretrained(REAL_MODEL)
    except OSError as error:
        pytest.skip(f"{REAL_MODEL} cannot be downloaded: {error}")
    return Path(cached_file(REAL_MODEL, "config.json", local_files_only=True)).parent


def pytest_configure(config):
    for marker in [
        "gpu: needs a GPU; `make test-gpu` and the GPU bundle run it",
        "slow: needs large models or whole training runs, and has a target of its own",
    ]:
        config.addinivalue_line("markers", marker)


def without_skips(report):
    """In CI a skip would hide a failed download or a missing package."""
    if os.environ.get("CI") and report.skipped:
        report.outcome, report.longrepr = "failed", f"CI allows no skip: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return without_skips((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return without_skips((yield))
