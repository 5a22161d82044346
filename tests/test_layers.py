"""Inside the server and the engine, imports go one way."""

import graphlib
import re

import pytest
from harness import ROOT

PATH = r"\b(?:crate|self|super)(?:::\w+)*(?:::\{(?:[^{}]|\{[^{}]*\})*\})?"


def paths(tree):
    """`a::{b, c::{d, e}}` as a::b, a::c::d and a::c::e."""
    stem, _, rest = tree.partition("{")
    if not rest:
        return [tuple(stem.split(" as ")[0].strip().split("::"))]
    branches = re.findall(r"[^,{}\s][^,{}]*(?:\{[^{}]*\})?", rest)
    return [path for branch in branches for path in paths(stem + branch)]


def imports(sources):
    """For each module, those that define what it names. A re-export is followed to its source."""
    uses, exports = {}, {}
    for module, source in sources.items():
        code = re.sub(
            r"//.*|pub\([^)]*\)(?! use)", "", source.split("#[cfg(test)]\nmod tests {")[0]
        )
        reexport = r"pub(?:\(\w+\))? use (?:self::)?([^;]+);"
        for path in (path for tree in re.findall(reexport, code) for path in paths(tree)):
            exports[(*module, path[-1])] = module, path
        trees = re.findall(PATH, re.sub(reexport, "", code))
        uses[module] = [path for tree in trees if "::" in tree for path in paths(tree)]

    def home(module, path):
        for index, name in enumerate(path):
            if name in ("crate", "super", "self"):
                module = {"crate": (), "super": module[:-1], "self": module}[name]
            elif (*module, name) in sources:
                module = (*module, name)
            elif (*module, name) in exports and index > 0:
                return home(*exports[(*module, name)])
            else:
                break
        return module

    return {own: {home(own, path) for path in named} - {own} for own, named in uses.items()}


def circle(sources):
    try:
        graphlib.TopologicalSorter(imports(sources)).prepare()
    except graphlib.CycleError as error:
        return ["::".join(module) for module in reversed(error.args[1])]


def sources_of(crate):
    src = ROOT / "crates" / crate / "src"
    files = {path.relative_to(src).with_suffix("").parts: path for path in src.rglob("*.rs")}
    return {
        parts[:-1] if parts[-1] in ("mod", "lib") else parts: path.read_text()
        for parts, path in files.items()
    }


def test_a_circle_is_found_through_a_reexport():
    sources = {
        (): "pub use a::{Other, Thing};",
        ("a",): "use crate::b::c::work;",
        ("b",): "",
        ("b", "c"): "use crate::{b::{self}, Thing};",
    }
    assert set(circle(sources)) == {"a", "b::c"}
    assert circle(sources | {("a",): "use crate::b::work;"}) is None


@pytest.mark.parametrize("crate", ["rollick-engine", "rollick-server"])
def test_no_files_import_each_other(crate):
    sources = sources_of(crate)
    assert len(sources) > 10
    assert circle(sources) is None


def test_the_server_knows_no_blocks():
    """Those of vLLM's wire formats pass through it as plain numbers."""
    for module, source in sources_of("rollick-server").items():
        assert not re.search(r"BlockId|BLOCK_SIZE|KvLayout|KvStore|kv_blocks", source), module
