"""Saves results as a rollout file, and reads one. The native module writes and parses each line."""

import array
import contextlib
import dataclasses
import hashlib
import itertools
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from . import _native
from ._origin import Origin
from ._outputs import Completion, RequestOutput, RoutedExperts, WeightSpan

# The fields of results that are keys of a line under the same names.
_OF_SAMPLE = [one.name for one in dataclasses.fields(Completion) if one.name != "origin"]
_OF_GROUP = [
    one.name
    for one in dataclasses.fields(RequestOutput)
    if one.name not in ("index", "completions", "cached_tokens")
]
# A line keeps these in step with the prompt, and has this for a token that was not scored.
_OF_PROMPT: dict[str, Any] = {
    "prompt_logprobs": None,
    "prompt_entropy": None,
    "prompt_top_logprobs": [],
    "prompt_token_id_logprobs": [],
}


def save_rollouts(
    path: str | os.PathLike[str],
    outputs: Iterable[RequestOutput],
    *,
    append: bool = False,
    metadata: Mapping[str, Any] | Iterable[Mapping[str, Any]] | None = None,
    extra: Mapping[str, Iterable[Any]] | None = None,
) -> None:
    """Writes a line for each sample, or on an error none. The file must be new, unless `append`.

    `metadata` serves all groups or has one item for each. `extra` adds keys to the lines, each with
    one value for each sample, in order: `extra={"reward": rewards}`.
    """
    groups = groups_with_origins(outputs)
    added = _by_sample(extra or {}, sum(len(group.completions) for group in groups))
    run, lines = _run(groups), []
    for record, (group, own) in enumerate(zip(groups, _by_group(metadata, groups), strict=True)):
        for index, sample in enumerate(group.completions):
            assert sample.origin
            fields = {"run": run, "record": record, "sample": index} | _fields(group, sample)
            fields["metadata"] = {**sample.origin.metadata, **own}
            keys = {**sample.origin.extra, **next(added)}
            if taken := keys.keys() & {"version", *fields, *_OF_SAMPLE, *_OF_GROUP}:
                raise ValueError(f"extra cannot have {min(taken)!r}, which is a key of the format")
            try:
                lines.append(_native.rollout_line(_json(fields), _json(keys)))
            except (TypeError, ValueError) as error:
                kind = TypeError if isinstance(error, TypeError) else ValueError
                raise kind(f"group {record}, sample {index}: {error}") from None
    _write(path, lines, append)


def read_rollouts(path: str | os.PathLike[str]) -> Iterator[RequestOutput]:
    """The groups of a rollout file, one at a time. Neighbouring lines of one prompt make a group.

    Each sample's `origin` has its line's `metadata`, and in `extra` any keys that were added.
    """
    # The native module would read stdin for "-", and raise no OSError.
    os.stat(path)
    return _groups(_native.RolloutReader(os.path.abspath(path)))


def groups_with_origins(outputs: Iterable[RequestOutput]) -> list[RequestOutput]:
    """Checks that they are an engine's results."""
    groups = list(outputs)
    for place, group in enumerate(groups):
        if not isinstance(group, RequestOutput):
            raise TypeError(f"outputs must be RequestOutputs, not {type(group).__name__}s")
        if not all(sample.origin for sample in group.completions):
            raise ValueError(
                f"group {place} has a sample with no origin, as when it was built by hand or "
                "pickled by an earlier release"
            )
    return groups


def _by_group(metadata: Any, groups: Sequence[RequestOutput]) -> list[Mapping[str, Any]]:
    if metadata is None or isinstance(metadata, Mapping):
        return [metadata or {}] * len(groups)
    each = list(metadata)
    if not all(isinstance(one, Mapping) for one in each):
        raise TypeError("metadata must be a mapping, or one mapping for each group")
    if len(each) != len(groups):
        raise ValueError(f"metadata has {len(each)} items for {len(groups)} groups")
    return each


def _by_sample(extra: Mapping[str, Any], count: int) -> Iterator[dict[str, Any]]:
    columns = {}
    for key, values in extra.items():
        if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
            raise TypeError(f"extra[{key!r}] must list one value for each sample")
        columns[key] = values.tolist() if hasattr(values, "tolist") else list(values)
        if len(columns[key]) != count:
            raise ValueError(
                f"extra[{key!r}] has {len(columns[key])} values for {count} samples; give one flat "
                "list, group after group"
            )
    return ({key: values[at] for key, values in columns.items()} for at in range(count))


def _run(groups: Sequence[RequestOutput]) -> dict[str, Any]:
    """Each call is a run of its own, so the groups of two training steps are never taken as one."""

    def digest(values: Iterable[Any]) -> str:
        hasher = hashlib.blake2b(digest_size=8)
        for value in values:
            hasher.update(repr(value).encode())
        return hasher.hexdigest()

    samples = [sample for group in groups for sample in group.completions]
    prompts = digest(group.prompt_token_ids for group in groups)
    drawn = digest([prompts, *((one.seed, one.token_ids, one.origin) for one in samples)])
    limits = digest(one.origin and one.origin.token_limit for one in samples)
    digests = {"input": drawn, "prompts": prompts, "limits": limits}
    return {"seed": str(int(drawn, 16)), "digests": digests}


def _fields(group: RequestOutput, sample: Completion) -> dict[str, Any]:
    origin = sample.origin
    assert origin
    params = json.loads(origin.params_json)
    params.pop("seed", None)
    params |= {"enable_return_routed_experts": origin.records_experts, "adapter": origin.adapter}
    fields = {
        "model": origin.model,
        "fingerprint": origin.fingerprint or "",
        "numerics": origin.numerics,
        "params": params,
        "token_limit": origin.token_limit,
        "eos_token_ids": origin.eos_token_ids,
    }
    fields |= {name: getattr(group, name) for name in _OF_GROUP}
    fields |= {name: getattr(sample, name) for name in _OF_SAMPLE}
    fields["weight_versions"] = [vars(span) for span in sample.weight_versions]
    if origin.records_experts:
        fields["routed_experts"] = sample.routed_experts or []
    if sample.top_logprobs is not None:
        fields["top_logprobs"] = _entries(sample.top_logprobs)
    if group.prompt_top_logprobs is not None:
        fields["prompt_top_logprobs"] = _entries(group.prompt_top_logprobs)
    _respell(fields, -math.inf, None)
    for name, blank in _OF_PROMPT.items():
        if fields[name] is not None:
            fields[name] = [blank] * _unscored(params) + fields[name]
    return fields


def _unscored(params: Mapping[str, Any]) -> int:
    return 1 + int(params.get("prompt_logprob_start", 0))


def _respell(fields: dict[str, Any], old: float | None, new: float | None) -> None:
    """JSON has no infinity, so a line has null for an id that could not be drawn."""
    for name in ("token_id_logprobs", "prompt_token_id_logprobs"):
        if fields.get(name) is not None:
            fields[name] = [[new if own == old else own for own in row] for row in fields[name]]


def _entries(tops: list[dict[int, float]]) -> list[list[dict[str, Any]]]:
    return [[{"id": id, "logprob": logprob} for id, logprob in top.items()] for top in tops]


def _json(fields: dict[str, Any]) -> str:
    def plain(value: Any) -> Any:
        if hasattr(value, "tolist"):
            return value.tolist()
        raise TypeError(f"a {type(value).__name__} is not JSON")

    encode = json.JSONEncoder(
        ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=plain
    ).encode

    def item(key: str, value: Any) -> str:
        try:
            return encode({key: value})[1:-1]
        except (TypeError, ValueError) as error:
            raise type(error)(f"`{key}`: {error}") from None

    return "{" + ",".join(itertools.starmap(item, fields.items())) + "}"


def _write(path: str | os.PathLike[str], lines: list[bytes], append: bool) -> None:
    import fcntl

    if not append and os.path.exists(path):
        raise FileExistsError(f"{os.fspath(path)} exists; to add to it, pass append=True")
    with open(path, "a+b" if append else "x+b", buffering=0) as file:
        # Several ranks may share a file. Some cluster file systems have no locks.
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
        if size := file.seek(0, os.SEEK_END):
            if os.pread(file.fileno(), 1, size - 1) != b"\n":
                raise ValueError(
                    f"{os.fspath(path)} does not end with a newline, as when its writer was "
                    "killed; finish or remove its last line"
                )
            # Refuses a file of another kind.
            _native.RolloutReader(os.path.abspath(path)).take()
        try:
            for line in lines:
                while line:
                    line = line[file.write(line) :]
        except BaseException:
            file.truncate(size)
            if not append:
                os.remove(path)
            raise


def _groups(reader: _native.RolloutReader) -> Iterator[RequestOutput]:
    group, last = None, None
    for place, *parts in iter(reader.take, None):
        origin, sample, extra = map(json.loads, parts)
        try:
            output = _output(origin | sample, extra)
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
        whose = origin["run"], origin["record"], [getattr(output, name) for name in _OF_GROUP]
        if group and last and whose == last[0] and origin["sample"] > last[1]:
            group.completions.extend(output.completions)
        else:
            if group:
                yield group
            group = output
        last = whose, origin["sample"]
    if group:
        yield group


def _output(line: dict[str, Any], extra: dict[str, Any]) -> RequestOutput:
    """A group of one sample."""
    params = line["params"]
    origin = Origin(
        model=line["model"],
        fingerprint=line["fingerprint"] or None,
        numerics=line["numerics"],
        adapter=params.pop("adapter", None),
        records_experts=params.pop("enable_return_routed_experts", False),
        params_json=json.dumps(params),
        token_limit=line["token_limit"],
        eos_token_ids=line["eos_token_ids"],
        metadata=line["metadata"] or {},
        # What is left of the format's own keys is null.
        extra={key: extra[key] for key in extra if key not in _OF_SAMPLE + _OF_GROUP},
    )
    _respell(line, None, -math.inf)
    line |= {name: line[name][_unscored(params) :] for name in _OF_PROMPT if name in line}
    group: dict[str, Any] = {name: line.get(name) for name in _OF_GROUP}
    sample: dict[str, Any] = {name: line.get(name) for name in _OF_SAMPLE}
    sample["weight_versions"] = [WeightSpan(**span) for span in line.get("weight_versions", [])]
    if "top_logprobs" in line:
        sample["top_logprobs"] = _tops(line["top_logprobs"])
    if "routed_experts" in line:
        start = params.get("routed_experts_prompt_start", 0)
        sample["routed_experts"] = _experts(line["routed_experts"], start)
    if "prompt_top_logprobs" in line:
        group["prompt_top_logprobs"] = _tops(line["prompt_top_logprobs"])
    completions = [Completion(**sample, origin=origin)]
    return RequestOutput(index=line["record"], completions=completions, cached_tokens=0, **group)


def _tops(entries: list[list[dict[str, Any]]]) -> list[dict[int, float]]:
    return [{entry["id"]: entry["logprob"] for entry in top} for top in entries]


def _experts(rows: list[list[list[int]]], start: int) -> RoutedExperts | None:
    """A line does not say how many experts the model has, so the type is the least that fits."""
    if not rows:
        return None
    layers = [layer for row in rows for layer in row]
    if len({len(row) for row in rows}) != 1 or len({len(layer) for layer in layers}) != 1:
        raise ValueError("`routed_experts` has lists of unequal lengths")
    ids = [id for layer in layers for id in layer]
    shape = len(rows), len(rows[0]), len(layers[0])
    if max(ids, default=0) < 256:
        return RoutedExperts(bytes(ids), shape, "uint8", start)
    return RoutedExperts(array.array("H", ids).tobytes(), shape, "uint16", start)
