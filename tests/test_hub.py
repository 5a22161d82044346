"""Downloads from the real Hub."""

import pytest
from harness import REAL_MODEL, serve
from huggingface_hub import snapshot_download


def test_a_model_loads_by_name_and_then_offline(tmp_path, monkeypatch):
    try:
        snapshot_download(REAL_MODEL, allow_patterns="config.json", cache_dir=tmp_path / "python")
    except OSError as error:
        pytest.skip(f"Python's client gets no snapshot of {REAL_MODEL} either: {error}")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "rollick"))
    choices = []
    for offline in "01":
        monkeypatch.setenv("HF_HUB_OFFLINE", offline)
        with serve(REAL_MODEL, "--device", "cpu") as server:
            choices.append(server.generate([1], max_tokens=2, logprobs=0, seed=0)["choices"])
    assert choices[0] == choices[1]
    assert list((tmp_path / "rollick").glob("*/snapshots/*/model.safetensors"))
