"""What worked with the first release gives the same results today."""

import importlib
import json

import pytest
from commands import assert_succeeded, read_lines, run
from released import HERE
from released.command_line import RUNS, generate


def differences(recorded, now, place):
    """Objects may gain keys, and parameters a default. Nothing else may change."""
    if isinstance(recorded, dict) and isinstance(now, dict):
        for key, value in recorded.items():
            if key == "REQUIRED":
                yield from (f"{place} now needs {name!r}" for name in now[key] if name not in value)
            elif key in now:
                yield from differences(value, now[key], f"{place}[{key!r}]")
            else:
                yield f"{place} has lost {key!r}"
    elif isinstance(recorded, list) and isinstance(now, list) and len(recorded) == len(now):
        for index, pair in enumerate(zip(recorded, now, strict=True)):
            yield from differences(*pair, f"{place}[{index}]")
    elif repr(recorded) != repr(now):
        yield f"{place} was {recorded!r}, and is {now!r}"


@pytest.mark.parametrize("program", ["command_line", "http_api", "python_api"])
def test_a_released_program_gets_the_released_results(program):
    recorded = dict(read_lines(HERE / "recorded" / f"{program}.jsonl"))
    results = dict(importlib.import_module(f"released.{program}").results())
    assert results.keys() == recorded.keys()
    found = list(differences(recorded, json.loads(json.dumps(results)), program))
    assert not found, "\n".join(found)


@pytest.fixture(params=RUNS)
def rollouts(request):
    return HERE / "rollouts" / f"{request.param}.jsonl"


def as_written_today(text):
    return text.replace(b'"logit_bias":{}', b'"logit_bias":null')


def test_a_released_file_replays(rollouts):
    assert_succeeded(run("replay", read_lines(rollouts)[0]["model"], rollouts, cwd=HERE))


def test_a_released_file_resumes_from_any_cut(rollouts, tmp_path):
    whole, output = rollouts.read_bytes(), tmp_path / "out.jsonl"
    first = whole.index(b"\n") + 1
    for cut in first - 20, first, first + 40, len(whole) - 20, len(whole) - 1, len(whole):
        output.write_bytes(whole[:cut])
        generate(rollouts.stem, output, "--resume")
        assert output.read_bytes() == whole, cut


def test_a_released_file_opens_whole_in_later_tools(rollouts, tmp_path):
    import pyarrow.parquet as pq

    from rollick import read_rollouts, save_rollouts

    saved, table = tmp_path / "saved.jsonl", tmp_path / "table.parquet"
    lines = [json.loads(line) for line in as_written_today(rollouts.read_bytes()).splitlines()]
    save_rollouts(saved, read_rollouts(rollouts))
    assert read_lines(saved) == lines
    assert_succeeded(run("export", rollouts, table))
    assert pq.read_table(table)["token_ids"].to_pylist() == [line["token_ids"] for line in lines]
