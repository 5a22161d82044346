"""Downloads that meet other processes, broken replies, or no access."""

import contextlib
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path

import pytest
from commands import assert_refused, assert_succeeded
from harness import BINARY, PATIENCE
from hub_commands import (
    SAMPLE,
    WEIGHTS,
    assert_failed,
    assert_fell_back,
    files_of,
    loads,
    lock_of_the_weights,
    sample,
    started,
    wait_for_half_of_the_weights,
)
from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.utils import WeakFileLock
from mock_hub import NAME

# Several processes


def test_processes_wait_for_one_download(hub, files):
    hub.faults["/cdn/"] = iter(["stall"])
    with contextlib.ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("HF_HUB_DOWNLOAD_TIMEOUT", "300")
        first = stack.enter_context(started())
        wait_for_half_of_the_weights(hub, files)
        others = [stack.enter_context(started()) for _ in range(3)]
        for process in others:
            assert any(f"another download of {WEIGHTS}" in line for line in process.stderr)
        with (
            pytest.raises(TimeoutError),
            WeakFileLock(lock_of_the_weights(hub, files), timeout=0.1),
        ):
            pass
        python = stack.enter_context(ThreadPoolExecutor())
        path = python.submit(hf_hub_download, NAME, WEIGHTS, **hub.python)
        hub.released.set()
        assert Path(path.result()).read_bytes() == files[WEIGHTS]
        outputs = {process.communicate(timeout=PATIENCE)[0] for process in [first, *others]}
    assert outputs == {loads()}
    assert len(hub.headers_of("/cdn/")) == 1


def test_rollick_waits_for_pythons_lock_however_long(hub, files):
    with contextlib.ExitStack() as stack:
        with WeakFileLock(lock_of_the_weights(hub, files)):
            process = stack.enter_context(started())
            with pytest.raises(subprocess.TimeoutExpired):
                # Past the default of every timeout.
                process.wait(11)
            assert not hub.headers_of("/cdn/")
        assert process.wait(PATIENCE) == 0


def test_a_killed_download_is_taken_up_where_it_ended(hub, files):
    hub.faults["/cdn/"] = repeat("stall")
    with started():
        wait_for_half_of_the_weights(hub, files)
    assert_refused(sample(HF_HUB_OFFLINE="1"), "it is not cached")
    hub.faults.clear()
    loads()
    assert hub.headers_of("/cdn/")[-1]["Range"] == f"bytes={len(files[WEIGHTS]) // 2}-"
    assert files_of(hub.snapshot) == files
    assert not list(hub.folder.glob("blobs/*.incomplete"))


# Stalls and broken replies


@pytest.mark.parametrize(
    ("part", "faults"),
    [
        ("/api/", ["silence", "cut", 503, "html"]),
        ("/tree/", ["stall", 429]),
        ("/cdn/", ["stall", "silence", 502]),
        ("/cdn/", ["cut"] * 8),
        ("/cdn/", ["cut", "corrupt"]),
        ("/small/", ["cut", "html"]),
    ],
)
def test_a_faulty_reply_is_asked_for_again(hub, files, part, faults):
    hub.faults[part] = left = iter(faults)
    loads(HF_HUB_ETAG_TIMEOUT="1", HF_HUB_DOWNLOAD_TIMEOUT="1")
    assert list(left) == []
    assert files_of(hub.snapshot) == files


def test_a_server_without_ranges_sends_the_file_again(hub, files):
    hub.honours_ranges, hub.faults["/cdn/"] = False, iter(["cut", "cut"])
    loads()
    assert files_of(hub.snapshot) == files


@pytest.mark.parametrize(("fault", "cause"), [("silence", "timeout"), ("html", "not the Hub's")])
def test_an_outage_gives_the_cached_copy(hub, fault, cause):
    expected = loads()
    hub.faults["/"] = repeat(fault)
    assert_fell_back(sample(HF_HUB_ETAG_TIMEOUT="1"), expected, cause)


def test_a_failed_update_leaves_the_earlier_copy_in_use(hub, other_files):
    expected = loads()
    hub.push(other_files)
    hub.faults["/cdn/"] = repeat("corrupt")
    assert_fell_back(
        sample(), expected, f"{WEIGHTS}: what arrived does not have the Hub's checksum"
    )
    assert loads(HF_HUB_OFFLINE="1") == expected
    hub.faults.clear()
    assert loads() != expected


def test_a_full_disk_is_an_error_and_no_reason_to_load_older_weights(hub, other_files):
    loads()
    hub.push(other_files)
    limited = ["prlimit", "--fsize=100000", BINARY, *SAMPLE]
    ran = subprocess.run(limited, capture_output=True, text=True, timeout=PATIENCE)
    assert_failed(ran, "the cache cannot be written")


# Access


def test_a_read_only_cache_serves(hub, files, other_files):
    def sample_read_only():
        # Root writes anywhere, unless it gives that up.
        humble = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
        command = [*humble * (os.geteuid() == 0), BINARY, *SAMPLE]
        return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)

    for name in files:
        hf_hub_download(NAME, name, **hub.python)
    expected = loads(HF_HUB_OFFLINE="1")
    subprocess.run(["chmod", "-R", "a-w", hub.cache], check=True)
    assert_succeeded(ran := sample_read_only())
    assert ran.stdout == expected
    assert "WARN" not in ran.stderr
    hub.push(other_files)
    assert_fell_back(sample_read_only(), expected, "Permission denied")


@pytest.mark.parametrize("access", ["gated", "private"])
def test_a_token_is_needed_only_to_download(hub, other_files, access):
    hub.access = access
    assert_refused(sample(), "set HF_TOKEN if it is gated")
    expected = loads(HF_TOKEN="secret")
    assert [headers["Authorization"] for headers in hub.headers_of("/cdn/")] == [None]
    hub.push(other_files)
    assert_fell_back(sample(), expected, "set HF_TOKEN")


def test_a_gated_model_whose_listing_is_cached_asks_for_a_token(hub):
    snapshot_download(NAME, allow_patterns="README.md", **hub.python)
    hub.access = "gated"
    assert_failed(sample(), "set HF_TOKEN if it is gated")
