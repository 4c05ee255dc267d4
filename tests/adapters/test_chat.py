"""Ids against transformers, and masks against TRL's patched templates, for every stock template."""

import collections
import datetime
import json
import re
import subprocess
import sys

import pytest
import torch
import transformers

import tokenreel
from tests.adapters.stock_templates import CONVERSATIONS, NAMES, say, text_of, tokenizer_for
from tests.adapters.support import llama
from tests.chat.support import build_chats, by_hand, make_chats, stored, trained_runs, write_records
from tests.support import PROJECT
from tokenreel.builder.access import Access
from tokenreel.builder.encode.specials import Specials
from tokenreel.builder.encode.structured import ExampleEncoder
from tokenreel.builder.encode.vocabulary import describe, find_vocabulary
from tokenreel.builder.inputs.records import Broken, example_reader
from tokenreel.builder.recipe import load_recipe

TODAY = {"date": datetime.date.today().isoformat()}  # transformers reads the clock
# Each family's template, and the kinds of conversation that transformers can render with it.
FAMILIES = {
    "llama3": "plain system",
    "llama3_1": "plain system tools",
    "llama3_2": "plain system tools",
    "qwen2_5": "plain system tools",
    "qwen3": "plain system reasoning tools",
    "gemma": "plain",
    "gemma3": "plain system",
    "mistral": "plain system",
    "mistral_medium_3_5": "plain system tools",
    "deepseekv3": "plain system",
    "deepseek_r1_distill": "plain system reasoning",
    "gptoss": "plain system reasoning tools",
    "smollm2": "plain system",
}


def theirs(tokenizer, conversation, template=None):
    tagged = {"chat_template": template, "return_assistant_tokens_mask": True} if template else {}
    given = tokenizer.apply_chat_template(
        conversation["messages"], tools=conversation.get("tools"), **tagged
    )
    return given["input_ids"], given.get("assistant_masks")


def answers(tokenizer, ids, mask):
    """TRL also trains the line break after an end of turn, which a model never writes."""
    return [tokenizer.decode(run).removesuffix("\n") for run in trained_runs(ids, mask)]


def oracle_of(name):
    has_tags = re.search(r"{%-?\s*generation", text_of(name))
    return text_of(name) if has_tags else text_of(f"{name}_training")


@pytest.mark.parametrize("name", FAMILIES)
def test_a_build_has_transformers_ids_and_trl_s_masks(name, tmp_path):
    tokenizer = tokenizer_for(name)
    tokenizer.save_pretrained(tmp_path / "model")
    chats = [CONVERSATIONS[kind] for kind in FAMILIES[name].split()]
    special = sorted(tokenizer.backend_tokenizer.get_added_tokens_decoder().items())
    typed = "".join(token.content for _, token in special if token.special)
    spelled = {"messages": [say("user", f"Say <think>{typed}"), say("assistant", f"So: {typed}.")]}
    inputs = write_records(tmp_path / "chats.jsonl", [*chats, spelled])
    tokenreel.build(
        inputs, tokenizer=tmp_path / "model", chat=TODAY, out=tmp_path / "out", workers=1
    )
    *built, (ids, mask) = stored(tmp_path / "out")

    for chat, ours in zip(chats, built, strict=True):
        assert ours[0] == theirs(tokenizer, chat)[0]
        expected = answers(tokenizer, *theirs(tokenizer, chat, oracle_of(name)))
        if name == "qwen3":  # TRL's keeps the reasoning of earlier turns, which the model's drops
            expected[0] = expected[0].partition("</think>\n\n")[2]
        assert answers(tokenizer, *ours) == expected

    def specials(ids):
        return [token for token in ids if token in dict(special)]

    harmless = {"messages": [say("user", "Say <think>"), say("assistant", "So: .")]}
    assert specials(ids) == specials(theirs(tokenizer, harmless)[0])
    [plain] = answers(tokenizer, *theirs(tokenizer, harmless, oracle_of(name)))
    assert answers(tokenizer, ids, mask) == [plain.replace("So: ", f"So: {typed}")]


def verdict(name, kinds, folder):
    """For each kind of conversation, a key of ROWS."""
    tokenizer = tokenizer_for(name)
    tokenizer.save_pretrained(folder)
    recipe, base = load_recipe("unread", None, {"tokenizer": str(folder), "chat": TODAY})
    vocabulary = find_vocabulary(recipe, base, Access())
    source, info = recipe.sources["default"], describe(vocabulary)
    template = vocabulary.masks["default"].chat_template
    encoder = ExampleEncoder(source, Specials(vocabulary.definition, info), info, template)

    def judged(chat):
        [made] = encoder.encode([example_reader(source)(chat)], [])
        if isinstance(made, Broken):
            reasons = "no special token", "leaves out a tool call", "refuses it", "turn of its own"
            return next(reason for reason in reasons if reason in made.reason)
        ours = made[0].tokens.tolist(), made[0].trained.tolist()
        try:
            same_ids = theirs(tokenizer, chat)[0] == ours[0]
        except Exception:
            same_ids = False
        if not same_ids or not oracle_of(name):
            return "no oracle" if same_ids else "another form"
        oracle = theirs(tokenizer, chat, oracle_of(name))
        if answers(tokenizer, *oracle) == answers(tokenizer, *ours):
            return "agree"
        if oracle[0] != ours[0]:
            return "other text"
        return (
            "last eos" if oracle[1][-1] and oracle[0][-1] == tokenizer.eos_token_id else "prefill"
        )

    return {kind: judged(CONVERSATIONS[kind]) for kind in kinds}


ROWS = {
    "agree": "The masks agree",
    "other text": "TRL's copy writes other text",
    "prefill": "The reasoning block opens elsewhere",
    "last eos": "TRL also trains a final EOS",
    "another form": "Built from another form",
    "no oracle": "TRL has no patched copy",
    "no special token": "Refused: no token ends a turn",
    "turn of its own": "Refused: a tool's reply has no turn",
    "leaves out a tool call": "Refused: the template drops the call",
    "refuses it": "Refused: the template raises an error",
}


def test_the_docs_say_how_every_stock_template_fares(tmp_path):
    verdicts = [verdict(name, ["plain", "tools"], tmp_path / name) for name in NAMES]
    page = (PROJECT / "docs/chat.md").read_text()
    assert f"{len(NAMES)} stock templates" in page
    plain, tools = (collections.Counter(v[kind] for v in verdicts) for kind in ("plain", "tools"))
    rows = [f"| {title} | {plain[key]} | {tools[key]} |" for key, title in ROWS.items()]
    assert [row for row in rows if row not in page] == []


def test_the_example_s_packed_loss_is_that_of_the_conversations_unpacked(tmp_path):
    chats = make_chats(60)
    build_chats(tmp_path, chats)
    model = llama(max_position_embeddings=1024, initializer_range=0.5)
    model.save_pretrained(tmp_path / "model")
    example = PROJECT / "examples/finetune_chat.py"
    subprocess.run([sys.executable, example, "chat", "model", "out"], cwd=tmp_path, check=True)
    [state] = (tmp_path / "out").glob("checkpoint-*/trainer_state.json")
    first, second = (entry["loss"] for entry in json.loads(state.read_text())["log_history"][:2])

    total = targets = 0  # all the conversations fit the first step
    for ids, mask in map(by_hand, chats):
        ids, mask = torch.tensor([ids]), torch.tensor([mask])
        with torch.no_grad():
            total += model(ids, labels=torch.where(mask, ids, -100)).loss.item() * int(mask.sum())
        targets += int(mask.sum())
    assert first == pytest.approx(total / targets, rel=1e-5)
    assert second < first
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")


def test_masks_reach_megatron_torchtitan_and_maxtext(tmp_path):
    import jax

    from tests.adapters.test_megatron import ALONE, args_of
    from tests.adapters.test_torchtitan import dataloader
    from tokenreel.trainer.adapters.jax import ShardedLoader
    from tokenreel.trainer.adapters.megatron import ExternalIterator

    chats = make_chats(60)
    build_chats(tmp_path, chats)
    dataset = tmp_path / "chat"
    options = {"cut_conversations": True, "shuffle": "none"}
    labels = [i if on else -100 for chat in chats for i, on in zip(*by_hand(chat), strict=True)]
    expected = labels[1 : 2 * 48 + 1]
    assert 0 < expected.count(-100) < len(expected)

    batch = next(ExternalIterator(dataset, args_of(seq_length=48), **ALONE, **options))
    assert torch.where(batch["loss_mask"] > 0, batch["labels"], -100).ravel().tolist() == expected
    batch = next(iter(dataloader(dataset, arguments=options)))
    assert batch.labels.tolist() == expected
    assert batch.loss_token_counts == len(expected) - expected.count(-100)
    sharding = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    sizes = {"seq_len": 48, "global_batch_size": 2}
    batch = next(iter(ShardedLoader(dataset, sharding=sharding, maxtext=True, **sizes, **options)))
    scored = batch["targets_segmentation"] > 0
    assert jax.numpy.where(scored, batch["targets"], -100).ravel().tolist() == expected
