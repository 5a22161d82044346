import os
import re

import pytest
from chat_models import save_chat
from hub_commands import files_of
from mock_hub import MockHub


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_chat(folder := tmp_path_factory.mktemp("model"), num_hidden_layers=1)
    return folder


@pytest.fixture(scope="module")
def files(folder):
    return files_of(folder)


@pytest.fixture(scope="module")
def other_files(tmp_path_factory):
    save_chat(folder := tmp_path_factory.mktemp("other"), num_hidden_layers=2)
    return files_of(folder)


@pytest.fixture
def hub(files, tmp_path, monkeypatch):
    """Has the model at `main`. Rollick's environment leads to it and to an empty cache."""
    for name in list(os.environ):
        if re.search("^(HF|HUGGING|TRANSFORMERS|XDG|SSL)|_PROXY$", name.upper()):
            monkeypatch.delenv(name)
    with MockHub() as hub:
        hub.first = hub.push(files | {"README.md": b"# A model", "pytorch_model.bin": b"unused"})
        hub.cache = tmp_path / "home" / "hub"
        hub.folder = hub.cache / "models--owner--name"
        hub.snapshot = hub.folder / "snapshots" / hub.first
        hub.python = {"endpoint": hub.url, "cache_dir": hub.cache, "token": False}
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(hub.cache.parent))
        yield hub
