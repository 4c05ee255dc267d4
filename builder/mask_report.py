"""Shows what a source's loss masks train, so that a mistake is seen before a run starts."""

import re
import textwrap

import numpy as np
from msgspec.structs import replace

from tokenreel.store.array import TokenArray, concatenate
from tokenreel.store.manifest import SPLITS
from tokenreel.store.parts import LEGEND, Part, marked, parts_of
from tokenreel.store.ranges.inflight import in_flight
from tokenreel.store.snapshot import Snapshot
from tokenreel.store.tokenizer import load_tokenizer
from tokenreel.values import Value
from tokenreel.wording import listed, printable

_MOST_PARTS = 40
_MOST_CHARACTERS = 300  # of a part
_LIKE_A_SPECIAL = re.compile(r"<[|｜][^<>\s]+[|｜]>|<(?:start|end)_of_\w+>")  # noqa: RUF001


class MaskReport(Value, frozen=True):
    """One source's loss masks, over all its splits."""

    trained_share: float
    lengths: dict[str, int]  # of its documents: the shortest, median, 99th percentile and longest
    origin: str  # of its first document
    sample: tuple[Part, ...]  # that document

    def __str__(self) -> str:
        lengths = ", ".join(f"{name} {tokens:,}" for name, tokens in self.lengths.items())
        text = marked(list(map(_shortened, self.sample[:_MOST_PARTS])))
        more = " …" if len(self.sample) > _MOST_PARTS else ""
        lines = [
            f"  {self.trained_share:.1%} of its tokens are trained",
            f"  lengths in tokens: {lengths}",
            f"  {self.origin} ({LEGEND}):",
            textwrap.indent(text.rstrip("\n") + more, "    | ", lambda _: True),
        ]
        return printable("\n".join(lines))


def report_masks(snapshot: Snapshot, source: str) -> MaskReport:
    array = concatenate([TokenArray.of(snapshot.split(source, split)) for split in SPLITS])
    ends = in_flight(lambda shard: shard.read_ends(), list(array.shards))
    lengths = np.concatenate([np.diff(own, prepend=0) for own in ends])
    shares = {"shortest": 0, "median": 0.5, "99th percentile": 0.99, "longest": 1}
    quantiles = np.quantile(lengths, list(shares.values()), method="higher").tolist()
    first = np.zeros(1, np.int64)
    [origin] = array.origins(first)
    span = first, lengths[:1]
    decode = load_tokenizer(snapshot.tokenizer_json()).decode
    specials = snapshot.info.special_ids.values()
    return MaskReport(
        trained_share=snapshot.header.sources[source].counts["trained_tokens"] / array.tokens,
        lengths=dict(zip(shares, quantiles, strict=True)),
        origin=f"{origin.input}, line {origin.line}",
        sample=parts_of(array.read(*span), array.trained(*span), specials, decode),
    )


def template_warnings(snapshot: Snapshot, source: str, report: MaskReport) -> list[str]:
    """A template that is another model's writes tokens which this tokenizer can only spell out."""
    if not (template := snapshot.header.masked[source].chat_template):
        return []
    written = _LIKE_A_SPECIAL.findall("".join(template.texts.values()))
    sample = "".join(part.text for part in report.sample)
    known = load_tokenizer(snapshot.tokenizer_json()).vocabulary()
    if not (names := sorted({name for name in written if name in sample and name not in known})):
        return []
    return [
        f"the chat template of source {source} writes {listed(names)}, which this tokenizer spells "
        "out as ordinary text. Check that the two belong to one model."
    ]


def _shortened(part: Part) -> Part:
    if len(part.text) <= _MOST_CHARACTERS:
        return part
    half = _MOST_CHARACTERS // 2
    return replace(part, text=f"{part.text[:half]} … {part.text[-half:]}")
