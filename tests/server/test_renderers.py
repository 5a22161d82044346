"""The unmodified `renderers` client, which checks replies strictly."""

import asyncio

from api import HELLO, logprobs_of
from chat_models import EOS
from openai import AsyncOpenAI
from renderers.client import generate
from renderers.default import DefaultRenderer
from transformers import PreTrainedTokenizerFast


def test_renderers_gets_the_ids_logprobs_and_masks_of_a_chat(server, folder):
    renderer = DefaultRenderer(PreTrainedTokenizerFast.from_pretrained(folder))
    params = {"seed": 5, "top_k": 3, "return_sampling_mask": True, "min_tokens": 4}
    params |= {"allowed_token_ids": [*b"ab", EOS]}

    async def ask():
        async with AsyncOpenAI(base_url=server.url + "/v1", api_key="unused") as client:
            return await generate(
                client=client,
                renderer=renderer,
                messages=HELLO,
                model="tiny",
                sampling_params=params,
                cache_salt="v1",
                priority=1,
            )

    got = asyncio.run(ask())
    prompt = server.ok("/tokenize", {"messages": HELLO})["tokens"]
    (choice,) = server.generate(prompt, logprobs=0, **params)["choices"]
    assert (got["prompt_ids"], got["completion_ids"]) == (prompt, choice["token_ids"])
    assert got["completion_logprobs"] == logprobs_of(choice)
    assert got["sampling_mask"] == choice["sampling_mask"]
    assert (got["content"].encode(), got["finish_reason"]) == (
        bytes(choice["token_ids"][:-1]),
        "stop",
    )
