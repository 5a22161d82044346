"""Turns each kind of prompt into token ids."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

from . import _native
from ._log import logger


class Array(Protocol):
    def tolist(self) -> Any: ...


TokenIds: TypeAlias = Sequence[int] | Array
Prompt: TypeAlias = TokenIds | str | Sequence[Mapping[str, Any]]
# Tools, the template's other variables, and whether the final message goes on.
Chat: TypeAlias = tuple[Sequence[Mapping[str, Any]] | None, Mapping[str, Any] | None, bool]


def listed(prompts: Iterable[Prompt]) -> list[Any]:
    """With arrays and tensors as lists."""
    if isinstance(prompts, str | bytes | Mapping):
        raise TypeError(f"prompts must be a list of prompts, not a {type(prompts).__name__}")
    return [prompt.tolist() if hasattr(prompt, "tolist") else prompt for prompt in prompts]


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


def messages_as_json(messages: Sequence[Mapping[str, Any]]) -> str:
    if not (is_chat(messages) and all(isinstance(message, Mapping) for message in messages)):
        raise TypeError("messages must be a list of one or more mappings")
    return json.dumps([dict(message) for message in messages], allow_nan=False)


def chat_as_json(
    messages: Sequence[Mapping[str, Any]],
    tools: Sequence[Mapping[str, Any]] | None,
    template_kwargs: Mapping[str, Any] | None,
) -> str:
    rest = (json.dumps(part, allow_nan=False) for part in (tools, dict(template_kwargs or {})))
    return f"[{messages_as_json(messages)}, {', '.join(rest)}]"


def encode_prompts(
    engine: _native.Engine,
    prompts: Iterable[Prompt],
    tools: Sequence[Mapping[str, Any]] | None,
    template_kwargs: Mapping[str, Any] | None,
    continues: bool,
) -> list[Sequence[int]]:
    given = listed(prompts)
    encoded = encode_each(engine, given, (tools, template_kwargs, continues))
    warn_of_finished_chats(given, continues)
    return encoded


def encode_each(
    engine: _native.Engine, given: list[Any], chat: Chat, first: int = 0
) -> list[Sequence[int]]:
    """Errors number the prompts from `first`."""
    tools, template_kwargs, continues = chat
    if tools is not None and not isinstance(tools, list | tuple):
        raise TypeError(f"tools must be a list, not a {type(tools).__name__}")
    if template_kwargs is not None and not isinstance(template_kwargs, Mapping):
        raise TypeError("chat_template_kwargs must be a mapping")

    def encode(prompt: Any) -> Sequence[int]:
        if isinstance(prompt, bytes | bytearray) or not isinstance(prompt, Sequence):
            raise TypeError(
                f"expected token ids, a string or chat messages, not {type(prompt).__name__}; "
                "a lone prompt goes in a list too"
            )
        if is_chat(prompt):
            return engine.encode_chat(chat_as_json(prompt, tools, template_kwargs), continues)
        if tools or template_kwargs or continues:
            raise ValueError(
                "tools, chat_template_kwargs and continue_final_message apply only to chat messages"
            )
        return engine.encode_text(prompt) if isinstance(prompt, str) else prompt

    encoded = []
    for index, prompt in enumerate(given, first):
        try:
            encoded.append(encode(prompt))
        except TypeError as error:
            raise TypeError(f"prompt {index}: {error}") from None
        except ValueError as error:
            raise ValueError(f"prompt {index}: {error}") from None
    return encoded


def warn_of_finished_chats(prompts: list[Any], continues: bool) -> None:
    def is_finished(prompt: Any) -> bool:
        last = next(reversed(prompt), None) if isinstance(prompt, Sequence) else None
        return isinstance(last, Mapping) and last.get("role") == "assistant"

    ended = (index for index, prompt in enumerate(prompts) if is_finished(prompt))
    if not continues and (first := next(ended, None)) is not None:
        logger.warning(
            "prompt %d: its last message is the assistant's, so samples are a new turn after it; "
            "pass continue_final_message=True to go on with it",
            first,
        )
