"""Measures what a JSON schema and entropy cost on the `grpo` workload."""

import argparse
from typing import Any

from alternation import Side, speed
from compare import models


def steps(**bounds: int) -> dict[str, Any]:
    """So long a list that no sample gets to its end, after which masks would cost nothing."""
    properties = {
        "thought": {"type": "string", **bounds},
        "confidence": {"type": "integer", "minimum": 0, "maximum": 100},
        "final": {"type": "boolean"},
    }
    step = {"properties": properties, "required": list(properties), "additionalProperties": False}
    schema = {"type": "array", "minItems": 100, "items": {"type": "object", **step}}
    return {"structured_outputs": {"json": schema}}


CASES: dict[str, dict[str, Any]] = {
    "schema": steps(),
    "schema-short-strings": steps(maxLength=40),
    "entropy": {"return_entropy": True},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=models.DEFAULT)
    parser.add_argument("--precision", choices=["exact", "fast"], default="fast")
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    # Drafts would flatter a schema, whose text repeats itself.
    settings = {"precision": options.precision, "speculation": "off"}
    for name in options.cases:
        sides = Side(settings, CASES[name]), Side(settings)
        print(f"{name}: {speed(options.model, 'grpo', *sides, options.rounds)}", flush=True)


if __name__ == "__main__":
    main()
