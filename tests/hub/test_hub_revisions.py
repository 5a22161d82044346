"""Pinned revisions, and the commits that rollout files record."""

import shutil

import pytest
from commands import assert_refused, assert_succeeded, generate, read_lines, run, write_lines
from hub_commands import files_of, loads, sample
from huggingface_hub import snapshot_download
from mock_hub import NAME

import rollick


def test_a_revision_pins_the_model(hub, folder, other_files):
    expected = loads()
    hub.refs["v1.0"] = hub.first
    hub.push(other_files)
    assert loads() != expected
    assert (
        loads("--revision", "v1.0") == loads("--revision", "v1.0", HF_HUB_OFFLINE="1") == expected
    )
    hub.requests.clear()
    assert loads("--revision", hub.first) == expected
    assert not hub.requests
    del hub.refs["v1.0"]
    assert_refused(sample("--revision", "v1.0"), 'the Hub has no revision "v1.0"')
    assert_refused(run("serve", folder, "--port", 0, "--revision", "main"), "read as a folder")


def test_a_model_that_python_cached_by_commit_loads_by_commit(hub):
    snapshot_download(NAME, revision=hub.first, **hub.python)
    assert_refused(sample(HF_HUB_OFFLINE="1"), f"give a cached commit as the revision: {hub.first}")
    assert loads("--revision", hub.first, HF_HUB_OFFLINE="1") == loads()


def test_python_takes_a_revision(hub, folder, other_files):
    def logprobs(model, **settings):
        with rollick.Engine(model, threads=1, **settings) as engine:
            return engine.generate(["hi"], max_tokens=2, seed=0)[0].completions[0].logprobs

    hub.push(other_files)
    assert logprobs(NAME, revision=hub.first) == logprobs(folder) != logprobs(NAME)
    for weights in None, {}:
        with pytest.raises(ValueError, match="^revision is for a model that loads from the Hub"):
            rollick.Engine(folder, revision="main", weights=weights)


@pytest.fixture
def prompts(tmp_path):
    return write_lines(tmp_path / "prompts.jsonl", [{"prompt": "one"}, {"prompt": "two"}])


def assert_resumes(model, prompts, path, cuts):
    whole = path.read_bytes()
    for cut in cuts:
        path.write_bytes(whole[:cut])
        assert_succeeded(generate(model, prompts, path, "--resume"))
        assert path.read_bytes() == whole


def test_replay_and_resume_outlive_a_push(hub, folder, other_files, prompts, tmp_path):
    old, new, both = (tmp_path / f"{name}.jsonl" for name in ("old", "new", "both"))
    assert_succeeded(generate(NAME, prompts, old))
    second = hub.push(other_files)
    assert_succeeded(generate(NAME, prompts, new))
    both.write_bytes(old.read_bytes() + new.read_bytes())
    assert [line["commit"] for line in read_lines(both)] == [hub.first] * 2 + [second] * 2

    shutil.rmtree(hub.cache)
    assert_succeeded(run("replay", NAME, both))
    assert_succeeded(run("replay", folder, old))
    ran = run("replay", NAME, old, "--revision", "main")
    assert (ran.returncode, "other weights" in ran.stdout) == (1, True)

    whole = old.read_bytes()
    assert_resumes(NAME, prompts, old, [whole.index(b',"fingerprint"'), -9])
    assert_resumes(folder, prompts, old, [-9])
    assert_refused(
        generate(NAME, prompts, old, "--resume", "--revision", "main"), "weights changed"
    )


def test_files_from_python_record_the_commit(hub, other_files, tmp_path):
    path, copy = tmp_path / "rollouts.jsonl", tmp_path / "copy.jsonl"
    with rollick.Engine(NAME, threads=1) as engine:
        rollick.save_rollouts(path, engine.generate(["hi"], max_tokens=2))
    rollick.save_rollouts(copy, list(rollick.read_rollouts(path)))
    assert [line["commit"] for line in read_lines(copy)] == [hub.first]
    hub.push(other_files)
    assert_succeeded(run("replay", NAME, copy))


def test_a_report_needs_only_the_tokenizer(hub, other_files, prompts, tmp_path):
    def report(page, *flags):
        assert_succeeded(ran := run("report", path, "--html", tmp_path / page, *flags))
        assert "shown as ids" not in ran.stderr

    path = tmp_path / "rollouts.jsonl"
    assert_succeeded(generate(NAME, prompts, path, "--revision", hub.first))
    hub.requests.clear()
    report("cached.html")
    assert not hub.requests

    expected = loads()
    snapshot = hub.folder / "snapshots" / hub.push(other_files)
    report("given.html", "--tokenizer", NAME)
    assert list(files_of(snapshot)) == ["tokenizer.json", "tokenizer_config.json"]
    assert loads(HF_HUB_OFFLINE="1") == expected


def test_a_file_without_commits_resumes_without_them(hub, prompts, tmp_path):
    assert_succeeded(generate(NAME, prompts, path := tmp_path / "rollouts.jsonl"))
    whole = path.read_bytes()
    assert_resumes(NAME, prompts, path, [whole.index(b'"commit"') + cut for cut in (1, 2, 20)])
    # As the first release wrote it.
    whole = whole.replace(f'"commit":"{hub.first}",'.encode(), b"")
    path.write_bytes(whole.replace(b'"logit_bias":null', b'"logit_bias":{}'))
    assert_resumes(NAME, prompts, path, [whole.index(b"\n") - 9, -9])
    assert_succeeded(run("replay", NAME, path))


def test_a_folder_has_no_commit_even_in_the_cache(hub, prompts, tmp_path):
    loads()
    assert_succeeded(generate(hub.snapshot, prompts, path := tmp_path / "rollouts.jsonl"))
    assert "commit" not in read_lines(path)[0]
