"""Tiny models with a byte-level tokenizer and a chat template."""

import json

from safetensors.torch import load_file, save_file
from tiny_models import save_tiny
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

# Ids below 256 are bytes. The model's vocabulary is larger than the tokenizer's.
SPECIAL = ["<s>", "<|end|>", "<|eot|>", "<tool_call>", "</tool_call>"]
BOS, EOS, SECOND_EOS = 256, 257, 258
CONTEXT = 100_000

TURNS = """\
{% for message in messages %}[{{ message.role }}]{{ message.content }}\
{% for call in message.tool_calls or [] %}CALL{% endfor %}<|end|>{% endfor %}\
{% if add_generation_prompt %}[assistant]{% if terse %}In short:{% endif %}{% endif %}"""
WITH_TOOLS = "{{ bos_token }}{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}" + TURNS

PLAIN = "{{ bos_token }}" + TURNS.replace("CALL", "")
HERMES = WITH_TOOLS.replace("CALL", "<tool_call>{{ call.function | tojson }}</tool_call>")
QWEN_XML = WITH_TOOLS.replace(
    "CALL", "<tool_call><function={{ call.function.name }}></function></tool_call>"
)
OTHER_TOOLS = WITH_TOOLS.replace("CALL", "[CALL]{{ call.function | tojson }}")


def spell(piece):
    """Bytes as a byte-level vocabulary writes them: those that do not print move past 255."""
    moved = [*range(33), *range(127, 161), 173]
    return "".join(chr(256 + moved.index(byte) if byte in moved else byte) for byte in piece)


def save_chat(folder, template=PLAIN, pieces=(), **overrides):
    """A random model. `pieces` join the vocabulary, and no text is encoded to them."""
    save_tiny(folder, max_position_embeddings=CONTEXT, **overrides)
    names = [spell([byte]) for byte in range(256)] + SPECIAL + [spell(piece) for piece in pieces]
    vocab = {name: id for id, name in enumerate(dict.fromkeys(names))}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", BOS)])
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "<|end|>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    # No route may take these sampling defaults.
    config = {"eos_token_id": [EOS, SECOND_EOS], "do_sample": True, "top_k": 1, "max_new_tokens": 1}
    (folder / "generation_config.json").write_text(json.dumps(config))
    return [vocab[spell(piece)] for piece in pieces]


def save_scripted(folder, pieces, template=PLAIN, **overrides):
    """A model that says `pieces`, one token each, and then EOS. Returns those ids."""
    script = [*save_chat(folder, template, pieces, **overrides), EOS]
    assert len(set(script)) == len(script), "each token has one successor"
    weights = load_file(folder / "model.safetensors")
    # With silent layers, the logits depend on the last token alone.
    for name, weight in weights.items():
        weight.fill_(1.0 if "norm" in name else 0.0)
    embedding, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
    embedding[:, 0] = 1.0
    for place, id in enumerate(script):
        head[id, place] = 4.0
        if id != EOS:
            embedding[id, 0], embedding[id, place + 1] = 0.0, 1.0
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return script
