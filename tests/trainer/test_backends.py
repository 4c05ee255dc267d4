"""A folder and a server give the same answer, or the same refusal, to whatever is asked."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import plainly
from tokenreel import Loader, TokenreelError, UsageError

BASE = {"seq_len": 16, "global_batch_size": 4, "max_steps": 30, "device": "numpy"}
# Much of this is what a message cannot tell from a field that is unset.
NAMES = ["", "code", "prose", "nope", ":", "code:", ":code", "\udcff"]
MIXES = [{}, {"code": 0}, {"code": 1}, {"code": 0, "prose": 1}, *({name: 1} for name in NAMES)]
NUMBERS = [0, 1, 8, 2**32, 2**62]
RANGES = [range(0), range(3, 3), range(3), range(2, 5)]
DOCUMENTS = [(name, number) for name in NAMES for number in (0, 999)]
ALIASES = [{}, *({"x": name} for name in NAMES), *({name: "code"} for name in NAMES)]
CALLS = {
    "amend": {
        "weights": MIXES,
        "temperature": [0, 1.0, float("nan")],
        "sources": ALIASES,
        "global_batch_size": NUMBERS,
        "skip": RANGES,
        "quarantine": [[], *([document] for document in DOCUMENTS)],
        "step": NUMBERS,
    },
    "explain": {"step": NUMBERS, "world_size": NUMBERS},
    "locate": {
        "document": DOCUMENTS,
        "id": [0, *NAMES],
        "input": ["code.jsonl", *NAMES],
        "line": NUMBERS,
        "steps": RANGES,
    },
    "digest": {"steps": RANGES},
}
SETTINGS = {
    "split": NAMES,
    "sources": [[], *([name] for name in NAMES), *ALIASES],
    "weights": MIXES,
    "temperature": [0, 1.0],
    "pad_id": [0, 1],
    "row_ids": [[], [0], *([document] for document in DOCUMENTS)],
    "schedule": [[{"step": 2, "weights": mix, "global_batch_size": 8}] for mix in MIXES],
    "max_rows": NUMBERS,
}


def some_of(choices):
    pairs = st.sampled_from([(key, value) for key, values in choices.items() for value in values])
    return st.lists(pairs, min_size=1, max_size=2).map(dict)


def outcomes(mix, server, work, **arguments):
    found = []
    for where in ({"dataset": mix}, {"dataset": "mix", "server": server}):
        try:
            with Loader(**where, **BASE | arguments) as loader:
                found.append((work(loader), loader.state_dict()))
        except TokenreelError as error:
            # A server names a dataset where a folder has a path, so the rest may differ.
            missing = re.search("is not a dataset|has no dataset", str(error))
            found.append((type(error), None if missing else str(error)[:40]))
    return found


@settings(max_examples=300)
@given(call=st.sampled_from(["amend", "amend", "locate", *CALLS]), data=st.data())
def test_calls(mix, server, call, data):
    arguments = {"explain": {"step": 0}}.get(call, {}) | data.draw(some_of(CALLS[call]))
    embedded, remote = outcomes(mix, server, lambda loader: getattr(loader, call)(**arguments))
    assert embedded == remote


@settings(max_examples=200)
@given(arguments=some_of(SETTINGS))
def test_settings(mix, server, arguments):
    embedded, remote = outcomes(mix, server, plainly, **arguments)
    assert embedded == remote


@pytest.mark.parametrize("remote", [False, True])
def test_no_weights_are_refused_beside_another_change(mix, server, remote):
    loader = Loader("mix" if remote else mix, server=server if remote else None, **BASE)
    with pytest.raises(UsageError, match="no source has a weight above zero"):
        loader.amend(weights={}, global_batch_size=8)
