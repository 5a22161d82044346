"""Turns each kind of prompt into token ids."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

from . import _native


class Array(Protocol):
    def tolist(self) -> Any: ...


TokenIds: TypeAlias = Sequence[int] | Array
Prompt: TypeAlias = TokenIds | str | Sequence[Mapping[str, Any]]


def encode_prompts(
    engine: _native.Engine,
    prompts: Iterable[Prompt],
    tools: Sequence[Mapping[str, Any]] | None,
    template_kwargs: Mapping[str, Any] | None,
) -> list[Sequence[int]]:
    if isinstance(prompts, str | bytes | Mapping):
        raise TypeError(f"prompts must be a list of prompts, not a {type(prompts).__name__}")
    if tools is not None and not isinstance(tools, list | tuple):
        raise TypeError(f"tools must be a list, not a {type(tools).__name__}")
    if template_kwargs is not None and not isinstance(template_kwargs, Mapping):
        raise TypeError("chat_template_kwargs must be a mapping")

    def encode(prompt: Any) -> Sequence[int]:
        if hasattr(prompt, "tolist"):
            prompt = prompt.tolist()
        if isinstance(prompt, bytes | bytearray) or not isinstance(prompt, Sequence):
            raise TypeError(
                f"expected token ids, a string or chat messages, not {type(prompt).__name__}; "
                "a lone prompt goes in a list too"
            )
        if prompt and isinstance(prompt[0], Mapping):
            chat = [[dict(message) for message in prompt], tools, dict(template_kwargs or {})]
            return engine.encode_chat(json.dumps(chat, allow_nan=False))
        if tools or template_kwargs:
            raise ValueError("tools and chat_template_kwargs apply only to chat messages")
        return engine.encode_text(prompt) if isinstance(prompt, str) else prompt

    encoded = []
    for index, prompt in enumerate(prompts):
        try:
            encoded.append(encode(prompt))
        except TypeError as error:
            raise TypeError(f"prompt {index}: {error}") from None
        except ValueError as error:
            raise ValueError(f"prompt {index}: {error}") from None
    return encoded
