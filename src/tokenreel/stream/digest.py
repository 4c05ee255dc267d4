"""A digest of what steps deliver: the sum of a hash of each row, so ranks and steps add up."""

import hashlib
import itertools
from typing import Any

from numpy.typing import NDArray

from tokenreel.arrays import Ints, starts_of
from tokenreel.errors import UsageError
from tokenreel.stream.chunks import MAX_STEP_TOKENS, chunks
from tokenreel.stream.plan.plan import Steps
from tokenreel.stream.plan.quarantine import fill
from tokenreel.stream.selection import Selector, Share
from tokenreel.values import Value

MODULUS = 2**64
_BLANK = 2**32 - 1
_TOKENS_A_CALL, _ROW_COST, _CHUNK_BYTES = 2**26, 256, 2**22  # about half a second


class DigestQuery(Value, frozen=True):
    steps: Steps = Steps()


class Digest(Value, frozen=True):
    digest: str
    steps: Steps = Steps()  # the first of those asked for; ask again for the rest


def digest_rows(step: int, tokens: NDArray[Any], lengths: Ints, blanks: Ints) -> int:
    wide, prefix, total = tokens.astype("<u4"), step.to_bytes(8, "little"), 0
    fill(wide, blanks, _BLANK)
    for start, stop in itertools.pairwise(starts_of(lengths).tolist()):
        row = hashlib.sha256(prefix)
        row.update(wide[start:stop].data)
        total += int.from_bytes(row.digest()[:8], "little")
    return total % MODULUS


def digest_steps(selector: Selector, query: DigestQuery) -> Digest:
    steps, settings, timeline = (
        query.steps.range,
        selector.plan.settings,
        selector.ordering.timeline,
    )
    if not steps:
        raise UsageError("`steps` is empty. Give a `stop` above its `start`.")
    selector.ordering.check_steps(steps)
    largest = max(selector.ordering.batch_sizes(steps.start, steps.stop))
    cost = largest * (settings.width + _ROW_COST)
    parts = -(-largest * settings.width // MAX_STEP_TOKENS)
    if parts > 64:
        raise UsageError(f"a digest takes steps of at most {64 * MAX_STEP_TOKENS:,} tokens.")
    first = min(timeline.unskipped(steps.start), steps.stop)
    some, total = range(first, steps.stop)[: max(_TOKENS_A_CALL // cost, 1)], 0
    for part in range(parts):
        for chunk in chunks(
            selector, settings.seed, some, Share(part, parts), lambda: _CHUNK_BYTES
        ):
            total += sum(
                digest_rows(chunk.first_step + i, *chunk.part(first, stop))
                for i, (first, stop) in enumerate(itertools.pairwise(starts_of(chunk.step_rows)))
            )
    return Digest(as_text(total), Steps(steps.start, some.stop))


def as_text(total: int) -> str:
    return f"{total % MODULUS:016x}"
