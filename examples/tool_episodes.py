"""Teaches a tiny model to use a tool, with multi-turn episodes and dynamic sampling.

The user names a key. The model has to say that key to the tool, and then repeat the tool's reply.
The first word of each turn counts. A group teaches only if its rewards differ, so each step samples
until it has enough such groups. It then aborts the rest, which go on after the update.

Real rollouts have a long tail, but a tiny model ends its turns at once. So one episode, the
straggler, is made to run on through the first updates.
"""

import argparse
import asyncio
import itertools
import random
from collections.abc import Iterator
from statistics import fmean
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from rollick import Engine, Episode, RequestHandle

KEYS, VALUES = ["a", "b", "c", "d"], ["1", "2", "3", "4"]
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
TURN_TOKENS, GROUP = 16, 8
# Groups: those that run at once, that a step trains on, and after which it takes what it has.
RUNNING, BATCH, PATIENCE = 12, 16, 32
# The steps that the straggler's first turn outlasts.
LONG_STEPS = 2


class Tool:
    """Like a pool of sandboxes, it serves a few calls at a time, so episodes drift apart."""

    def __init__(self) -> None:
        self._sandboxes = asyncio.Semaphore(GROUP)

    async def look_up(self, table: dict[str, str], word: str) -> str:
        async with self._sandboxes:
            await asyncio.sleep(0.001)
            return table.get(word, "?")


class Attempt:
    """One episode of two turns, which an abort may interrupt at any token."""

    def __init__(self, episode: Episode, key: str, table: dict[str, str], seed: int) -> None:
        self.episode, self.key, self.table, self.seed = episode, key, table, seed
        self.first_words: list[str] = []
        self.handle: RequestHandle | None = None
        self.turn_tokens, self.ignore_eos = TURN_TOKENS, False
        # Of the turn in progress.
        self.text, self.tokens = "", 0

    @property
    def is_done(self) -> bool:
        return len(self.first_words) == 2

    @property
    def reward(self) -> float:
        call, answer = self.first_words
        return (call == self.key) / 2 + (answer == self.table[self.key]) / 2

    async def play(self, engine: Engine, tool: Tool, stopping: asyncio.Event) -> None:
        while not (self.is_done or stopping.is_set()):
            self.handle = engine.submit(
                self.episode.token_ids,
                max_tokens=self.turn_tokens - self.tokens,
                ignore_eos=self.ignore_eos,
                seed=self.seed,
                logprobs_mode="scaled",
            )
            [sample] = (await self.handle).completions
            self.episode.add_sample(sample)
            self.text += sample.text or ""
            self.tokens += len(sample.token_ids)
            if sample.finish_reason != "abort":
                await self._end_turn(tool)

    async def _end_turn(self, tool: Tool) -> None:
        word = self.text.strip().partition(" ")[0]
        self.first_words.append(word)
        self.text, self.tokens = "", 0
        if not self.is_done:
            reply = await tool.look_up(self.table, word)
            self.episode.add_messages([{"role": "tool", "content": reply}])


Group = list[Attempt]


def new_groups(engine: Engine, rng: random.Random) -> Iterator[Group]:
    while True:
        key, table = rng.choice(KEYS), dict(zip(KEYS, rng.sample(VALUES, 4), strict=True))
        start = Episode(engine, [{"role": "user", "content": key}])
        yield [Attempt(start.copy(), key, table, rng.getrandbits(32)) for _ in range(GROUP)]


def is_varied(group: Group) -> bool:
    return len({attempt.reward for attempt in group}) > 1


def sampled_tokens(groups: list[Group]) -> int:
    return sum(sum(attempt.episode.loss_mask) for attempt in itertools.chain(*groups))


async def collect(engine: Engine, groups: Iterator[Group]) -> tuple[list[Group], list[Group]]:
    """The groups that finished, and those that were aborted."""
    tool, stopping = Tool(), asyncio.Event()
    finished: list[Group] = []
    running: list[Group] = []

    async def work() -> None:
        while not stopping.is_set():
            running.append(group := next(groups))
            await asyncio.gather(*(attempt.play(engine, tool, stopping) for attempt in group))
            if all(attempt.is_done for attempt in group):
                running.remove(group)
                finished.append(group)
            if sum(map(is_varied, finished)) >= BATCH or len(finished) >= PATIENCE:
                stopping.set()
                for attempt in itertools.chain(*running):
                    if attempt.handle:
                        attempt.handle.abort()

    await asyncio.gather(*(work() for _ in range(RUNNING)))
    return finished, running


def loss(model: Any, groups: list[Group]) -> torch.Tensor:
    """PPO's clipped loss. Its ratio allows for the tokens that older weights sampled."""

    def padded(field: str) -> torch.Tensor:
        rows = [torch.tensor(getattr(a.episode, field)) for a in itertools.chain(*groups)]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)

    ids, mask, sampled = padded("token_ids"), padded("loss_mask")[:, 1:], padded("logprobs")[:, 1:]
    rewards = torch.tensor([[attempt.reward for attempt in group] for group in groups])
    advantages = (rewards - rewards.mean(1, keepdim=True)).reshape(-1, 1)
    logprobs = model(ids[:, :-1]).logits.log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]
    ratio = (logprobs - sampled).exp()
    gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
    return -(gain * mask).sum() / mask.sum()


def new_model() -> tuple[Any, Any]:
    special = ["<end>", "<user>", "<assistant>", "<tool>", "?"]
    words = [*special, *KEYS, *VALUES]
    tokenizer = Tokenizer(models.WordLevel({word: id for id, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.decoder = decoders.WordPiece(cleanup=False)
    config = LlamaConfig(
        vocab_size=len(words),
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        eos_token_id=0,
        max_position_embeddings=1 << 17,
        # From the default, which is smaller, attention learns to copy much later.
        initializer_range=0.08,
    )
    return LlamaForCausalLM(config), PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", chat_template=TEMPLATE
    )


async def train(steps: int, seed: int) -> list[float]:
    """The mean reward of the episodes that finished in each step."""
    torch.manual_seed(seed)
    model, tokenizer = new_model()
    optimizer, rewards = torch.optim.Adam(model.parameters(), lr=3e-3), []
    settings = {"device": "cpu", "threads": 1, "max_num_seqs": 16, "weight_version": 0}
    with Engine.from_transformers(model, tokenizer, **settings) as engine:
        fresh = new_groups(engine, random.Random(seed))
        straggler = next(fresh)[0]
        straggler.turn_tokens, straggler.ignore_eos = 100_000, True
        # It goes first, so it has tokens by the time that another sample ends. Alone in its group,
        # it has no advantage, and is not trained on.
        aborted, finished_tokens = [[straggler]], 0
        for step in range(1, steps + 1):
            finished, aborted = await collect(engine, itertools.chain(aborted, fresh))
            finished_tokens += sampled_tokens(finished)
            if varied := list(filter(is_varied, finished)):
                optimizer.zero_grad()
                loss(model, varied).backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
            await engine.update_weights_async(model, version=step)
            rewards.append(fmean(attempt.reward for attempt in itertools.chain(*finished)))
            cut = sum(attempt.tokens > 0 for attempt in itertools.chain(*aborted))
            print(f"step {step}: reward {rewards[-1]:.2f}; {cut} samples go on in mid-turn")
            # Every token that the engine made is in an episode that has ended or will go on.
            assert finished_tokens + sampled_tokens(aborted) == engine.stats.generated_tokens
            assert cut or step > LONG_STEPS
            if step == LONG_STEPS:
                straggler.turn_tokens, straggler.ignore_eos = straggler.tokens + TURN_TOKENS, False
    return rewards


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--seed", type=int, default=0)
    asyncio.run(train(**vars(parser.parse_args())))
