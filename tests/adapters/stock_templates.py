"""The stock templates in TRL's package, each with a small tokenizer that has its special tokens."""

import functools
import importlib.util
import json
import re
from pathlib import Path

import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
_SPECIAL = re.compile(
    r"<[|｜][\w▁/]+[|｜]?>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]"  # noqa: RUF001
)
_ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>"]  # not special, so always parsed

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Gives a city's weather.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "Its name."}},
            "required": ["city"],
        },
    },
}
CALL = {
    "id": "call12345",
    "type": "function",
    "function": {"name": "weather", "arguments": {"city": "Zürich"}},
}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


PLAIN = [
    say("user", "What is 2 + 2?"),
    say("assistant", "It is four."),
    say("user", "Et en français, 日本語で?\n\nBe brief."),
    say("assistant", "Quatre.\n\n四です 🙂"),
]
CONVERSATIONS = {
    "plain": {"messages": PLAIN},
    "system": {"messages": [say("system", "You count well."), *PLAIN]},
    "reasoning": {
        "messages": [
            m | {"reasoning_content": "Let me add."} if m["role"] == "assistant" else m
            for m in PLAIN
        ]
    },
    "tools": {
        "messages": [
            say("user", "Is it raining in Zürich?"),
            say("assistant", "", tool_calls=[CALL]),
            say("tool", "Heavy rain.", name="weather", tool_call_id=CALL["id"]),
            say("assistant", "Yes, take a coat."),
        ],
        "tools": [WEATHER],
    },
}


def text_of(name):
    path = FOLDER / f"{name}.jinja"
    return path.read_text() if path.exists() else None


@functools.cache
def _trained(sentencepiece):
    """Byte-level, as most are; or with a mark for a space and bytes to fall back on."""
    texts = [
        json.dumps(CONVERSATIONS, ensure_ascii=False),
        "assistant user system model \n\n\n",
    ] * 9
    tokenizer = Tokenizer(models.BPE(byte_fallback=sentencepiece))
    if sentencepiece:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        fallbacks = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(fallbacks)
    else:
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
    alphabet = [] if sentencepiece else pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=500, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    fields = json.loads(tokenizer.to_str())
    vocabulary = fields["model"]["vocab"]
    for byte in range(256 * sentencepiece):
        vocabulary[f"<0x{byte:02X}>"] = len(vocabulary)
    return json.dumps(fields)


def tokenizer_for(name):
    backend = Tokenizer.from_str(_trained(name.startswith(("mistral", "gemma", "phi3"))))
    backend.add_tokens(_ADDED)
    backend.add_special_tokens(sorted({"<s>", "</s>", *_SPECIAL.findall(text_of(name))}))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=text_of(name)
    )
