"""The requests that are text. Rollick encodes them, so that every engine gets the same ids."""

import json
from pathlib import Path

from .rollouts import Rollick
from .workloads import Request

PROBLEMS = Path(__file__).resolve().parents[2] / "crates/rollick/src/cli/bench/tail.json"
QUESTIONS = [
    "Why is the sky blue? Explain it in detail.",
    "Write a short story about a lighthouse keeper.",
    "Write a Python function that tests whether a number is prime.",
    "What is 17 times 24? Work it out step by step.",
]


class Unfit(Exception):
    """The model lacks something, which the message names."""


def has_chat_template(folder: Path) -> bool:
    config = folder / "tokenizer_config.json"
    inline = config.exists() and json.loads(config.read_bytes()).get("chat_template")
    return bool(inline) or (folder / "chat_template.jinja").exists()


def encode(rollick: Rollick, texts: list[str], new_tokens: int, log: Path) -> list[Request]:
    if not (rollick.model / "tokenizer.json").exists():
        raise Unfit("the model has no tokenizer.json")
    options = ["--max-tokens", "1", *["--raw"] * (not has_chat_template(rollick.model))]
    return [
        Request(rollout["prompt_token_ids"], 1, new_tokens, eos_ids=rollout["eos_token_ids"])
        for rollout in rollick.generate([{"prompt": text} for text in texts], options, log)
    ]


def tail(rollick: Rollick, smoke: bool, log: Path) -> list[Request]:
    if not has_chat_template(rollick.model):
        raise Unfit("the model has no chat template")
    problems = json.loads(PROBLEMS.read_bytes())
    requests = encode(rollick, problems[:2] if smoke else problems, 8 if smoke else 512, log)
    if not requests[0].eos_ids:
        raise Unfit("the model has no EOS token")
    return requests


def questions(rollick: Rollick, smoke: bool, log: Path) -> list[Request]:
    """Without top-p, the logprobs from before and after truncation are the same."""
    requests = encode(rollick, QUESTIONS, 8 if smoke else 64, log)
    return [request._replace(top_p=1.0) for request in requests]
