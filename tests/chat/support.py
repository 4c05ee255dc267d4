"""Conversations for the `bytes` tokenizer, and what they must become, worked out by hand."""

import itertools
import json
import random

import tokenreel
from tests.support import EOS, build

BOS, TURN = 257, 258
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|fim_prefix|>{{ m.role }}\n\n{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}<|fim_prefix|>assistant\n\n{% endif %}"
)


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def exchange(*texts):
    return [say(("user", "assistant")[i % 2], text) for i, text in enumerate(texts)]


def make_chats(count, most_rounds=2):
    rng = random.Random(count)

    def text(number):
        return f"{number} " + "".join(rng.choices("abc é語", k=rng.randint(1, 9)))

    rounds = (rng.randint(1, most_rounds) for _ in range(count))
    return [exchange(*(text(i) for _ in range(2 * n))) for i, n in enumerate(rounds)]


def by_hand(messages, trained=None):
    """The ids under TEMPLATE, and their mask. `trained` has indexes of messages."""
    tokens = [(BOS, False)]
    for index, message in enumerate(messages):
        on = message["role"] == "assistant" if trained is None else index in trained
        calls = (
            json.dumps(c["function"], ensure_ascii=False) for c in message.get("tool_calls", ())
        )
        said = message.get("content", "") + "".join(calls)
        tokens += [(token, False) for token in (TURN, *f"{message['role']}\n\n".encode())]
        tokens += [(token, on) for token in (*said.encode(), EOS)]
        tokens += [(ord("\n"), False)]
    return tuple(map(list, zip(*tokens, strict=True)))


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_template(folder, text=TEMPLATE):
    (folder / "template.jinja").write_text(text)
    return str(folder / "template.jinja")


def build_chats(folder, chats, template=TEMPLATE, out="chat", **options):
    """Each is a list of messages, or a whole record. Gives the report."""
    records = [chat if isinstance(chat, dict) else {"messages": chat} for chat in chats]
    inputs = write_records(folder / f"{out}.jsonl", records)
    chat = {} if "prompt_key" in options else {"chat": "messages"}
    chat["chat_template"] = write_template(folder, template)
    return build(inputs, folder / out, **chat | options)


def stored(path, source="default", split="train"):
    """Each document's ids and mask."""
    dataset = tokenreel.open_dataset(path)
    return [
        (tokens.tolist(), dataset.loss_mask(source, split, number).tolist())
        for number, tokens in enumerate(dataset.documents(source, split))
    ]


def trained_texts(path):
    """For each document, the text of each run of trained tokens."""
    decode = tokenreel.open_dataset(path).decode
    return [list(map(decode, trained_runs(*document))) for document in stored(path)]


def trained_runs(ids, mask):
    runs = itertools.groupby(zip(ids, mask, strict=True), lambda pair: pair[1])
    return [[token for token, _ in run] for trained, run in runs if trained]
