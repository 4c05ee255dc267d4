"""Whether the ids of two datasets mean the same, so that one run may read both."""

from tokenreel.errors import MismatchError
from tokenreel.store.snapshot import Snapshot
from tokenreel.store.token_bytes import tokens_by_id


def check_same_vocabulary(main: Snapshot, other: Snapshot) -> None:
    """The model is sized by `main`, the run's own dataset, so that may have more tokens."""
    if problem := _difference(main, other):
        raise MismatchError(
            f"datasets {main.root.name!r} ({main.info.tokenizer or 'no tokenizer'}) and "
            f"{other.root.name!r} ({other.info.tokenizer or 'no tokenizer'}) were tokenized "
            f"differently, so their ids cannot be mixed: {problem}"
        )


def _difference(main: Snapshot, other: Snapshot) -> str:
    ours, theirs = main.info, other.info
    if bool(ours.tokenizer_sha256) != bool(theirs.tokenizer_sha256):
        return "only one names its tokenizer. Import the other again, with --tokenizer."
    if not ours.tokenizer_sha256 and (ours.eos_id, ours.bos_id) != (theirs.eos_id, theirs.bos_id):
        return "their EOS or BOS differ. If the vocabulary is one, import both with --tokenizer."
    if ours.tokenizer_sha256 == theirs.tokenizer_sha256:
        return ""
    known = tokens_by_id(main.tokenizer_json())
    needed = tokens_by_id(other.tokenizer_json())
    if not (differing := needed.items() - known.items()):
        return ""
    number, token = min(differing)
    if known.items() <= needed.items():
        return (
            f"the second has {len(differing):,} more tokens, such as {token!r}. Make it the run's "
            "own dataset, and name the first in `sources`."
        )
    return (
        f"id {number} is {known.get(number)!r} in the first and {token!r} in the second. Build "
        "them with tokenizers that have one vocabulary."
    )
