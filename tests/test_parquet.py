"""Prompts in Parquet, as pyarrow, pandas and datasets write it."""

import datetime as dt
import gzip
import json
import random
import uuid
from decimal import Decimal

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chat_models import HERMES, save_chat
from commands import assert_refused, assert_succeeded, generate, read_lines, write_lines

VERL = [
    {
        "data_source": "sums",
        "prompt": [
            {"role": "system", "content": "Add."},
            {"role": "user", "content": f"{index} + é"},
        ][index % 2 :],
        "reward_model": {"style": "rule", "ground_truth": str(index)},
        "extra_info": {"index": index, "hint": None if index else "none"},
    }
    for index in range(5)
]


def tool(name, **properties):
    return {"type": "function", "function": {"name": name, "properties": properties}}


def exchange(name, **arguments):
    call = {"function": {"name": name, "arguments": arguments}}
    return [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "Done.", "name": name},
    ]


AGENTS = [
    {"messages": exchange("add", a=1), "tools": [tool("add", a={"type": "integer"})]},
    {"messages": exchange("say", text="hi"), "tools": [tool("say", text={"type": "string"})]},
]


def with_pyarrow(**options):
    return lambda rows, path: pq.write_table(pa.Table.from_pylist(rows), path, **options)


WRITERS = {
    "snappy": with_pyarrow(),
    "zstd": with_pyarrow(compression="zstd", row_group_size=2, data_page_version="2.0"),
    "gzip": with_pyarrow(compression="gzip", use_compliant_nested_type=False, version="1.0"),
    "plain": with_pyarrow(compression="none", use_dictionary=False, write_page_checksum=True),
    "pandas": lambda rows, path: pd.DataFrame(rows).to_parquet(path),
    "datasets": lambda rows, path: datasets.Dataset.from_list(rows).to_parquet(path),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_chat(folder, HERMES)
    return folder


@pytest.fixture
def path(tmp_path):
    return tmp_path / "in.parquet"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def samples(model, output):
    def samples(prompts, *flags):
        """Without `run`, whose digest is of the rows as they are spelt."""
        assert_succeeded(generate(model, prompts, output, *flags))
        lines = [line | {"run": None} for line in read_lines(output)]
        output.unlink()
        return lines

    return samples


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("rows", [VERL, AGENTS], ids=["verl", "agents"])
def test_parquet_gives_the_samples_of_json_lines(samples, path, writer, rows):
    WRITERS[writer](rows, path)
    assert samples(path) == samples(write_lines(path.with_suffix(".jsonl"), rows))


def test_the_json_columns_of_datasets_keep_their_own_nulls(samples, path):
    rows = [*AGENTS, {"messages": exchange("add", a=None), "tools": [tool("add", a=None)]}]
    datasets.Dataset.from_list(rows, on_mixed_types="use_json").to_parquet(path)
    assert "(JSON)" in str(pq.ParquetFile(path).schema)
    assert samples(path) == samples(write_lines(path.with_suffix(".jsonl"), rows))


def test_the_text_formats_of_pandas_read_alike(samples, path):
    questions = ['Say "a, b"', "Two\nlines; one\ttab", " é "]
    table = pd.DataFrame({"question": questions, "answer": ["1,5", "007", ""]})
    table.to_parquet(path)
    clean = samples(path, "--prompt-key", "question")
    assert [line["metadata"] for line in clean] == table[["answer"]].to_dict("records")
    for name, save, options in [
        ("in.csv.gz", table.to_csv, {"index": False}),
        ("in.tsv", table.to_csv, {"index": False, "sep": "\t", "encoding": "utf-16"}),
        ("in.json", table.to_json, {"orient": "records", "indent": 2}),
    ]:
        save(path.with_name(name), **options)
        assert samples(path.with_name(name), "--prompt-key", "question") == clean


def test_every_type_reaches_metadata(samples, path):
    moment = dt.datetime(1969, 12, 31, 23, 59, 58, 250_000)
    id = uuid.UUID("00112233-4455-6677-8899-aabbccddeeff")
    cases = [
        (pa.null(), None, None),
        (pa.bool_(), True, True),
        (pa.int8(), -128, -128),
        (pa.uint32(), 2**32 - 1, 2**32 - 1),
        (pa.int64(), -(2**63), -(2**63)),
        (pa.uint64(), 2**64 - 1, 2**64 - 1),
        (pa.float16(), 1.5, 1.5),
        (pa.float32(), 0.1, 0.1),
        (pa.float64(), 0.1 + 0.2, 0.1 + 0.2),
        (pa.float64(), float("nan"), None),
        (pa.float32(), float("inf"), "Infinity"),
        (pa.float64(), -float("inf"), "-Infinity"),
        (pa.decimal128(5, 3), Decimal("-0.050"), "-0.050"),
        (pa.decimal128(38, 0), Decimal(10**37), str(10**37)),
        (pa.decimal256(60, 2), Decimal("9" * 58 + ".10"), "9" * 58 + ".10"),
        (pa.large_string(), 'a\0"\n', 'a\0"\n'),
        (pa.dictionary(pa.int8(), pa.string()), "a", "a"),
        (pa.binary(), b"\xff\x00a", "/wBh"),
        (pa.binary(2), b"ab", "YWI="),
        (pa.uuid(), id.bytes, str(id)),
        (pa.json_(), '{\n"a b": [1, null]}', {"a b": [1, None]}),
        (pa.date32(), dt.date(1900, 2, 28), "1900-02-28"),
        (pa.time32("ms"), moment.time(), "23:59:58.25"),
        (pa.time64("us"), dt.time(10, 0), "10:00:00"),
        (pa.time64("ns"), 1, "00:00:00.000000001"),
        (pa.timestamp("ms"), moment, "1969-12-31T23:59:58.25"),
        (pa.timestamp("us", "UTC"), moment, "1969-12-31T23:59:58.25Z"),
        (pa.timestamp("ns", "Asia/Tokyo"), 1, "1970-01-01T00:00:00.000000001Z"),
        (pa.timestamp("s"), dt.datetime(9999, 12, 31), "9999-12-31T00:00:00"),
        (pa.duration("ms"), dt.timedelta(seconds=2), 2000),
        (pa.map_(pa.string(), pa.int8()), [("a", None), ("b", 1)], {"a": None, "b": 1}),
        (pa.map_(pa.int8(), pa.date32()), [(1, 0)], {"1": "1970-01-01"}),
        (pa.list_(pa.list_(pa.int8())), [[1, None], [], None], [[1, None], [], None]),
        (pa.list_(pa.list_(pa.int8())), [[1]], [[1]]),
        (
            pa.list_(pa.struct({"at": pa.timestamp("ns")})),
            [{"at": 0}],
            [{"at": "1970-01-01T00:00:00"}],
        ),
        (pa.struct({"a": pa.int8()}), {"a": None}, {"a": None}),
    ]
    names = [f"{index} {type}" for index, (type, _, _) in enumerate(cases)]
    columns = [pa.array([value, None], type) for type, value, _ in cases]
    pq.write_table(pa.table([pa.array(["a", "b"]), *columns], ["prompt", *names]), path)
    full, empty = (line["metadata"] for line in samples(path))
    assert json.dumps(full) == json.dumps({n: c[2] for n, c in zip(names, cases, strict=True)})
    assert empty == dict.fromkeys(names)


def test_a_binary_prompt_is_read_as_text_or_refused(model, samples, path, output):
    pq.write_table(pa.table({"prompt": ["é".encode(), b"\xff"]}), path)
    text = write_lines(path.with_suffix(".jsonl"), [{"prompt": "é"}])
    assert samples(path, "--limit", 1) == samples(text)
    assert_refused(generate(model, path, output), "in.parquet, row 2: `prompt`: it is binary")


def test_parquet_resumes_and_shards(model, samples, path, output):
    WRITERS["zstd"](VERL, path)
    assert samples(path, "--shard", "1/2", "--limit", 4) == samples(path)[1:4:2]
    assert_succeeded(generate(model, path, output))
    whole = output.read_bytes()
    output.write_bytes(whole[: len(whole) // 2])
    WRITERS["pandas"](VERL, path)
    assert_succeeded(generate(model, path, output, "--resume"))
    assert output.read_bytes() == whole


def test_a_file_that_cannot_be_read_is_refused_before_the_model_loads(path, output):
    def refused(words, prompts=path, **options):
        assert_refused(generate(path.parent, prompts, output, **options), words)
        assert not output.exists()

    with_pyarrow()([{"question": "a", "answer": "b"}], path)
    refused("with --prompt-key (it has `question`, `answer`)")
    for codec in ["Brotli", "LZ4"]:
        with_pyarrow(compression=codec)(VERL, path)
        refused(f"compressed with {codec}")
    with_pyarrow()(VERL, path)
    whole = path.read_bytes()
    with path.open("rb") as stdin:
        refused("cannot be piped", "-", stdin=stdin)
    path.write_bytes(gzip.compress(whole))
    refused("piped or gzipped")
    for cut in [4, 100, len(whole) - 1]:
        path.write_bytes(whole[:cut])
        refused("it is cut off")
    with pa.ipc.new_stream(str(path), pa.schema({"prompt": pa.string()})):
        pass
    refused("is an Arrow stream")


@pytest.mark.parametrize("checksums", [False, True])
def test_a_corrupt_file_gets_one_line_and_nothing_is_written(model, path, output, checksums):
    with_pyarrow(write_page_checksum=checksums, store_schema=False)(VERL, path)
    whole, rng, corrupt = path.read_bytes(), random.Random(0), 0
    for _ in range(60):
        damaged = bytearray(whole)
        damaged[rng.randrange(8, len(whole) - 4)] ^= 1 << rng.randrange(8)
        path.write_bytes(damaged)
        ran = generate(model, path, output, "--skip-bad-rows")
        # Some bytes are never read, and without checksums a value may just be another.
        if ran.returncode == 0:
            output.unlink()
        else:
            assert_refused(ran, "in.parquet")
            assert not output.exists()
            corrupt += "its Parquet data is corrupt" in ran.stderr
    assert corrupt >= 10
