"""`rollick export`, read by pyarrow, pandas and datasets."""

import json
import random
import resource

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq
import pytest
from chat_models import save_chat
from commands import assert_refused, assert_succeeded, generate, read_lines, run, write_lines
from harness import ROOT
from tiny_models import MIXTURE

EVERYTHING = [
    *("-n", 2, "--logprobs", 2, "--prompt-logprobs", 1, "--top-k", 3, "--return-sampling-mask"),
    *("--logit-bias", "5=0.5", "--enable-return-routed-experts"),
]


@pytest.fixture(scope="module")
def rollouts(tmp_path_factory):
    """A file with the defaults, and one with every key."""
    folder = tmp_path_factory.mktemp("rollouts")
    save_chat(folder, **MIXTURE)
    prompts = write_lines(folder / "in", [{"prompt": "é", "answer": 4}, {"prompt": "b"}])
    files = {"default": folder / "default.jsonl", "everything": folder / "everything.jsonl"}
    assert_succeeded(generate(folder, prompts, files["default"]))
    assert_succeeded(generate(folder, prompts, files["everything"], *EVERYTHING))
    return files | {"released": ROOT / "crates/rollick/src/cli/rollout/version1.jsonl"}


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.parquet"


def stored(value, type):
    """What a column of this type must give for a line's value."""
    if value is None or isinstance(type, pa.JsonType):
        return value
    if pa.types.is_struct(type):
        assert set(value) <= {field.name for field in type}
        return {field.name: stored(value.get(field.name), field.type) for field in type}
    if pa.types.is_list(type):
        return [stored(item, type.value_type) for item in value]
    return float(np.float32(value)) if type == pa.float32() else value


def decoded(value, type):
    if value is not None and isinstance(type, pa.JsonType):
        return json.loads(value)
    if value is not None and pa.types.is_struct(type):
        return {field.name: decoded(value[field.name], field.type) for field in type}
    if value is not None and pa.types.is_list(type):
        return [decoded(item, type.value_type) for item in value]
    return value


def export(path, output):
    """Checks that the table holds every value of the lines."""
    assert_succeeded(run("export", path, output))
    table = pq.read_table(output)
    type = pa.struct(table.schema)
    expected = [stored(line, type) for line in read_lines(path)]
    assert [decoded(row, type) for row in table.to_pylist()] == expected
    return table, expected


def with_keys(rollouts, output, added):
    line = read_lines(rollouts["default"])[0]
    return write_lines(output.with_suffix(".jsonl"), [line | keys for keys in added])


@pytest.mark.parametrize("name", ["default", "everything", "released"])
def test_pandas_and_datasets_open_an_export(rollouts, output, tmp_path, name):
    table, expected = export(rollouts[name], output)
    assert table.schema.field("logprobs").type.value_type == pa.float32()
    frame = pd.read_parquet(output)
    assert [list(ids) for ids in frame["token_ids"]] == [row["token_ids"] for row in expected]
    assert list(frame["text"]) == [row["text"] for row in expected]
    assert list(datasets.Dataset.from_parquet(str(output), cache_dir=tmp_path)) == expected


def test_shards_that_stopped_in_other_ways_load_together(rollouts, output, tmp_path):
    reasons, parts = [None, 17, "17"], []
    for index, reason in enumerate(reasons):
        parts.append(tmp_path / f"{index}.parquet")
        export(with_keys(rollouts, output, [{"stop_reason": reason, "metadata": {}}]), parts[-1])
    loaded = datasets.Dataset.from_parquet(list(map(str, parts)), cache_dir=tmp_path)
    assert list(loaded["stop_reason"]) == reasons
    assert len(pd.read_parquet(parts)) == 3


def test_added_keys_get_the_narrowest_type_that_loses_nothing(rollouts, output, tmp_path):
    deep = json.loads("[" * 100 + "]" * 100)
    cases = {
        "reward": ([1, 0.1], pa.float64()),
        "passed": ([None, True], pa.bool_()),
        "id": ([2**63 - 1, 0], pa.int64()),
        "nothing": ([None, None], pa.null()),
        "entropy": ([[], [0.1]], pa.list_(pa.float32())),
        "mixed": ([4, "four"], pa.json_()),
        "huge": ([0, 2**64], pa.json_()),
        "inexact": ([2**53 + 1, 0.5], pa.json_()),
        "empty": ([{}, None], pa.json_()),
        "surrogate": (["\ud800", "a"], pa.json_()),
        "wide": ([dict.fromkeys(map(str, range(300)), 0), {}], pa.json_()),
    }
    added = [{key: values[row] for key, (values, _) in cases.items()} for row in range(2)]
    table, _ = export(with_keys(rollouts, output, [*added, {"deep": deep}]), output)
    for key, (_, type) in cases.items():
        assert table.schema.field(key).type == type, key
    assert datasets.Dataset.from_parquet(str(output), cache_dir=tmp_path)["deep"][2] == deep


def test_nested_values_keep_their_nulls_and_empty_lists(rollouts, output):
    rng = random.Random(0)

    def value(layers):
        if rng.random() < 0.15:
            return None
        if not layers:
            return rng.randrange(9)
        if layers[0] == "l":
            return [value(layers[1:]) for _ in range(rng.randrange(3))]
        return {key: value(layers[1:]) for key in "ab" if rng.random() < 0.7}

    added = [{key: value(key) for key in ["lll", "lsl", "sls", "ssl", "llss"]} for _ in range(200)]
    table, _ = export(with_keys(rollouts, output, added), output)
    assert table.schema.field("lll").type == pa.list_(pa.list_(pa.list_(pa.int64())))


def test_a_long_file_is_written_in_groups_and_a_late_key_is_kept(rollouts, output):
    added = [{"text": str(index) * 2**20} for index in range(15)] + [{"reward": 1}]
    export(with_keys(rollouts, output, added), output)
    assert pq.ParquetFile(output).num_row_groups == 2


def test_a_pipe_is_exported_and_an_export_is_a_prompt_file(rollouts, output):
    path = rollouts["default"]
    assert_succeeded(run("export", "-", output, input=path.read_text()))
    again = output.with_suffix(".jsonl")
    assert_succeeded(generate(path.parent, output, again, "--prompt-key", "prompt_token_ids"))
    assert output.stat().st_mode == again.stat().st_mode
    for line in read_lines(again):
        assert line["logprobs"] == line["metadata"]["logprobs"]


def test_a_failed_export_says_why_and_leaves_nothing(rollouts, output, tmp_path):
    path = rollouts["default"]
    whole = path.read_text()
    for text, words in [
        ("", "stdin has no rollouts"),
        (whole[:-9], "line 2: it is cut off"),
        ('{"prompt": "a"}', "line 1: it is not a rollout"),
        (whole.replace('{"version"', '{"a":1,"a":2,"version"'), "it has a key twice"),
    ]:
        assert_refused(run("export", "-", output, input=text), words)
    assert_refused(run("export", path, tmp_path / "out.csv"), "must end in .parquet")

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(whole), len(whole)))

    assert_refused(run("export", path, output, preexec_fn=limit), "File too large")
    assert not list(tmp_path.iterdir())
    output.write_text("mine")
    assert_refused(run("export", path, output), "is never overwritten")
    assert output.read_text() == "mine"


def test_pandas_and_pyarrow_can_save_a_default_rollout_file_as_parquet(rollouts, output):
    path = rollouts["default"]
    pd.read_json(path, lines=True).to_parquet(output)
    assert pq.read_table(output).num_rows == 2
    pq.write_table(pyarrow.json.read_json(path), output)
    assert pq.read_table(output)["token_ids"].to_pylist() == [
        line["token_ids"] for line in read_lines(path)
    ]
