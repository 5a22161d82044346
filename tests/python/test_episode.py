"""Episodes, with the chat templates of real models as TRL ships them."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest
from chat_models import save_chat
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from rollick import Completion, Engine, Episode

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
# By template: the tokens that end a message, and whether it knows tools.
FORMS = {
    "qwen3": (["<|im_end|>"], True),
    "qwen3_5_think": (["<|im_end|>"], True),
    "qwen2_5": (["<|im_end|>"], True),
    "llama3_1": (["<|eot_id|>", "<|eom_id|>"], True),
    "gemma3": (["<end_of_turn>"], False),
}
ASK = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Rain?"}]
TOOLS = [{"type": "function", "function": {"name": "sky", "description": "", "parameters": {}}}]
RESULTS = [{"role": "tool", "content": "grey"}, {"role": "tool", "content": "wet"}]
MORE = [{"role": "user", "content": "Sure?"}]


@pytest.fixture(scope="module", params=FORMS)
def chat(request, tmp_path_factory):
    folder, (ends, has_tools) = tmp_path_factory.mktemp("episode"), FORMS[request.param]
    # The model can sample these pieces, and no text is encoded to them.
    save_chat(folder, (TEMPLATES / f"{request.param}.jinja").read_text(), [b"ab", b"</think>"])
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(ends)
    tokenizer.save(str(folder / "tokenizer.json"))
    eos = {"eos_token_id": [tokenizer.token_to_id(end) for end in ends]}
    (folder / "generation_config.json").write_text(json.dumps(eos))
    with Engine(folder, threads=1) as engine:
        yield engine, AutoTokenizer.from_pretrained(folder), TOOLS if has_tools else None


def said(token_ids):
    return Completion(token_ids, [-1.0] * len(token_ids), None, "stop", None, 0, None, None, [])


@pytest.mark.parametrize("ending", ["cut", "eos", "other eos"])
def test_a_turn_is_in_the_templates_form(chat, ending):
    engine, tokenizer, tools = chat
    eos = engine.info.eos_token_ids
    end = {"cut": [], "eos": eos[:1], "other eos": eos[-1:]}[ending]
    for turn in [MORE, RESULTS] if tools else [MORE]:
        episode = Episode(engine, ASK, tools=tools)
        prompt = list(episode.token_ids)
        episode.add_sample(said([*b"Z", *end]))
        episode.add_messages(turn)

        options = {"tools": tools, "add_generation_prompt": True, "return_dict": False}
        assert prompt == tokenizer.apply_chat_template(ASK, **options)
        whole = tokenizer.apply_chat_template(
            [*ASK, {"role": "assistant", "content": "Z"}, *turn], **options
        )
        added = whole[whole.index(ord("Z")) + 1 + len(end) :]
        assert episode.token_ids == [*prompt, *b"Z", *end, *added]
        assert episode.loss_mask == [0] * len(prompt) + [1] * (1 + len(end)) + [0] * len(added)


def test_scoring_an_episode_afresh_gives_its_logprobs_bit_for_bit(chat):
    engine, tokenizer, tools = chat
    episode, pieces = Episode(engine, ASK, tools=tools), [261, 262]
    start = episode.copy()
    for turn in [RESULTS if tools else MORE, MORE, None, MORE]:
        allowed = [*pieces, *b"a\n "]
        [sample] = engine.submit(
            episode.token_ids, seed=0, max_tokens=12, allowed_token_ids=allowed
        )
        episode.add_sample(sample)
        if turn:
            episode.add_messages(turn)
    assert not any(start.loss_mask) and sum(episode.loss_mask) == 48
    # So rendering the text again would have drifted.
    text = tokenizer.decode(episode.token_ids)
    assert tokenizer.encode(text, add_special_tokens=False) != episode.token_ids

    engine.reset_prefix_cache()
    scores = [0.0, *engine.score([episode.token_ids])[0].logprobs]
    assert episode.logprobs == [s * m for s, m in zip(scores, episode.loss_mask, strict=True)]
    spanned = [at for span in episode.weight_versions for at in range(span.start, span.end)]
    assert spanned == [at for at, sampled in enumerate(episode.loss_mask) if sampled]


def test_an_unfinished_message_is_rendered_as_by_transformers(chat):
    engine, tokenizer, _ = chat
    for text in ["Well, ", "<think>\nSo", "<think>\nSo\n</think>\n\nYes"]:
        messages = [*ASK, {"role": "assistant", "content": text}]
        options = {"continue_final_message": True}
        expected = tokenizer.apply_chat_template(messages, return_dict=False, **options)
        assert engine.encode([messages], **options) == [expected]


def test_a_turn_that_cannot_be_added_is_refused_and_changes_nothing(tmp_path):
    save_chat(tmp_path, (TEMPLATES / "qwen3.jinja").read_text())
    with Engine(tmp_path, threads=1) as engine:
        episode = Episode(engine, ASK)
        with pytest.raises(ValueError, match="a sample must come first"):
            episode.add_messages(MORE)
        episode.add_sample(said([5]))
        before = list(episode.token_ids)
        with pytest.raises(ValueError, match="leaves out the message"):
            episode.add_messages([{"role": "observation", "content": "grey"}])
        with pytest.raises(TypeError, match="a list of one or more"):
            episode.add_messages(MORE[0])
        assert episode.token_ids == before
