"""Random grammars, and a judge of their samples that does not ask the server."""

import json
import random
import re
from typing import Any

import jsonschema
from chat_models import EOS, SECOND_EOS

from soak.model import SPELLINGS

KEY = "structured_outputs"
KINDS = ("json", "regex", "choice")
WORDS = ["yes", "no", "nobody", "ab", "abab", "12", "café", "null", "-1 €"]


def draw(rng: random.Random) -> dict[str, Any]:
    """Short enough that most samples finish, and of more forms than a server keeps compiled."""
    most = rng.randint(1, 6)
    values = [
        {"type": "string", "maxLength": most},
        {"type": "integer", "minimum": -most, "maximum": 20 * most},
        {"type": "array", "items": {"type": ["boolean", "null"]}, "maxItems": most},
        {"enum": rng.sample(WORDS, 3)},
    ]
    properties = dict(zip(["a", "ab"], rng.sample(values, 2), strict=True))
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    parts = [f"[a-f]{{1,{most}}}", f"-?[0-9]{{{most}}}", f"(ab|é){{0,{3 * most}}}", "(true|null) "]
    kind = rng.choice(KINDS)
    grammars = {
        "json": schema | {"required": rng.sample(list(properties), rng.randint(1, 2))},
        "regex": "".join(rng.sample(parts, 3)),
        "choice": rng.sample(WORDS, 4),
    }
    return {kind: grammars[kind]}


def matches(structure: dict[str, Any], ids: list[int]) -> bool:
    """Whether the ids are a whole match and then EOS."""
    *spelt, last = ids
    if last not in (EOS, SECOND_EOS) or not SPELLINGS.keys() >= set(spelt):
        return False
    try:
        text = b"".join(SPELLINGS[id] for id in spelt).decode()
        if "json" in structure:
            return jsonschema.Draft202012Validator(structure["json"]).is_valid(json.loads(text))
    except (UnicodeDecodeError, json.JSONDecodeError):
        return False
    if "regex" in structure:
        return re.fullmatch(structure["regex"], text) is not None
    return text in structure["choice"]
