"""A slow, obvious tokenreel, written from docs/order.md in plain Python integers.

It runs a whole stream from the start, one row at a time, where the real one seeks.
"""

import hashlib
import itertools
import math
from collections import Counter
from fractions import Fraction

MASK = 2**64 - 1


def root_key(seed, purpose, name=""):
    return int.from_bytes(
        hashlib.sha256(f"{seed}/{purpose}/{name}".encode()).digest()[:8], "little"
    )


def mix(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & MASK
    return x ^ x >> 31


def derive(key, value):
    return mix(key ^ mix((value + 1) * 0x9E3779B97F4A7C15 & MASK))


ROUND_KEYS = [derive(0, number) for number in range(8)]


def permute(index, size, key):
    base = max(math.isqrt(size - 1) + 1, 4)
    while True:
        high, low = divmod(index, base)
        for round_key in ROUND_KEYS:
            noise = (mix(low + (key ^ round_key) & MASK) >> 32) * base >> 32
            high, low = low, (high + noise) % base
        index = high * base + low
        if index < size:
            return index


def shuffled(size, key, shuffle, block, mixed=1):
    """One whole pass."""
    rows = list(range(size))
    if shuffle == "none":
        return rows
    if shuffle == "rotate":
        return rows[key % size :] + rows[: key % size]
    if shuffle == "full":
        return [permute(row, size, key) for row in rows]
    blocks = [rows[first : first + block] for first in range(0, size, block)]
    blocks = [
        [rows[permute(i, len(rows), derive(key, number))] for i in range(len(rows))]
        for number, rows in enumerate(blocks)
    ]
    if shuffle == "block":
        blocks = [blocks[permute(slot, len(blocks), key)] for slot in range(len(blocks))]
    if mixed > 1:
        groups = [sum(blocks[at : at + mixed], []) for at in range(0, len(blocks), mixed)]  # noqa: RUF017
        blocks = [
            [rows[permute(i, len(rows), derive(key, 2**62 + number))] for i in range(len(rows))]
            for number, rows in enumerate(groups)
        ]
    return [row for rows in blocks for row in rows]


def source_at(position, weights):
    """`weights` is a sorted list of (name, weight). Gives the name, and its earlier rows."""
    if len(weights) == 1:
        return weights[0][0], position
    left, right = weights[: (len(weights) + 1) // 2], weights[(len(weights) + 1) // 2 :]
    share = Fraction(sum(w for _, w in left)) / sum(w for _, w in weights)
    before, after = (math.floor(p * share + Fraction(1, 2)) for p in (position, position + 1))
    return source_at(before, left) if after > before else source_at(position - before, right)


def cut_rows(shards, layout, seq_len, shift):
    """Each row as a list of segments, each a list of tokens from one document."""
    width = seq_len + shift
    documents = [document for shard in shards for document in shard]
    if layout == "packed":
        tokens = [
            (number, token) for number, document in enumerate(documents) for token in document
        ]
        rows = [tokens[first : first + width] for first in range(0, len(tokens), seq_len)]
        return [
            [[token for _, token in run] for _, run in itertools.groupby(row, lambda pair: pair[0])]
            for row in rows
            if len(row) == width
        ]
    if layout == "documents":
        return [
            [document[first : first + width]]
            for document in documents
            for first in range(0, max(len(document) - 1, 1), width - 1)
        ]
    return [row for shard in shards for row in best_fit(shard, width)]


def best_fit(documents, width):
    pieces = [d[first : first + width] for d in documents for first in range(0, len(d), width)]
    rows, touched = [], []
    for turn, piece in enumerate(sorted(pieces, key=len, reverse=True)):
        fits = [i for i, row in enumerate(rows) if sum(map(len, row)) + len(piece) <= width]
        if not fits:
            fits = [len(rows)]
            rows.append([])
            touched.append(turn)
        best = max(fits, key=lambda i: (sum(map(len, rows[i])), touched[i]))
        rows[best].append(piece)
        touched[best] = turn
    return rows


class Run:
    """`sources` maps each name to its shards, each a list of documents."""

    def __init__(self, sources, settings):
        self.s = s = settings
        mixes = [s.weights or dict.fromkeys(sources, 1), *(c.weights for c in s.schedule)]
        names = {name for weights in mixes for name, weight in weights.items() if weight}
        self.rows = {name: cut_rows(sources[name], s.layout, s.seq_len, s.shift) for name in names}
        self.epoch_rows = sum(map(len, self.rows.values()))

    def steps(self, count):
        """The first steps, each as (epoch, offset, rows). A row is (source, id, segments)."""
        s, size = self.s, self.s.bucket_steps or 1
        spans = list(
            itertools.islice(self._spans(), count + size + max([0, *(c.step for c in s.schedule)]))
        )
        phases = {spans[change.step].start: change.weights for change in s.schedule}
        drawn = list(itertools.islice(self._draws(phases), spans[-1].stop))
        steps = [(span, drawn[span.start : span.stop]) for span in spans]
        least = s.global_batch_size if s.epoch_end == "drop" else 1
        steps = [(span, rows) for span, rows in steps if len(rows) >= least]
        if s.bucket_steps:
            steps = self._bucketed(steps, phases)
        return [(*divmod(span.start, self.epoch_rows), rows) for span, rows in steps[:count]]

    def _spans(self):
        size, total = self.s.global_batch_size, self.epoch_rows
        if self.s.epoch_end == "carry":
            yield from (range(first, first + size) for first in itertools.count(0, size))
        for start in itertools.count(0, total):
            for first in range(start, start + total, size):
                span = range(first, min(first + size, start + total))
                if len(span) == size or self.s.epoch_end == "partial":
                    yield span

    def _draws(self, phases):
        s, given, passes = self.s, Counter(), {}
        most = s.max_passes or (math.inf if s.on_exhausted == "repeat" else 1)
        weights, live, since = s.weights or {n: len(r) for n, r in self.rows.items()}, None, 0
        for position in itertools.count():
            if position in phases:
                weights, live = phases[position], None
            while True:
                spent = {
                    name for name, rows in self.rows.items() if given[name] >= most * len(rows)
                }
                if live is None:
                    gone = spent if s.on_exhausted != "stop" else ()
                    live = [
                        (n, Fraction(str(w)))
                        for n, w in sorted(weights.items())
                        if w and n not in gone
                    ]
                    since = position
                if not live:
                    return
                name, _ = source_at(position - since, live)
                if name not in spent:
                    break
                if s.on_exhausted == "stop":
                    return
                live = None
            number, place = divmod(given[name], len(self.rows[name]))
            given[name] += 1
            if place == 0:
                key = derive(root_key(s.seed, "shuffle", name), number)
                passes[name] = shuffled(
                    len(self.rows[name]), key, s.shuffle, s.block_rows, s.mix_blocks
                )
            row_id = passes[name][place]
            yield name, row_id, self._cropped(name, row_id, position // self.epoch_rows)

    def _cropped(self, name, row_id, epoch):
        segments = self.rows[name][row_id]
        if not self.s.crop:
            return segments
        key = derive(derive(root_key(self.s.seed, "crop", name), epoch), row_id)
        return [segments[0][key % (min(max(len(segments[0]) - 2, 0), self.s.crop) + 1) :]]

    def _bucketed(self, steps, phases):
        size, batch, result = self.s.bucket_steps, self.s.global_batch_size, []

        def stretch(step):
            epoch = 0 if self.s.epoch_end == "carry" else step[0].start // self.epoch_rows
            return epoch, sum(start <= step[0].start for start in phases)

        for _, within in itertools.groupby(steps, stretch):
            while group := list(itertools.islice(within, size)):
                rows = sorted((r for _, rows in group for r in rows), key=lambda r: len(r[2][0]))
                key, full = derive(root_key(self.s.seed, "bucket"), len(result)), len(rows) // batch
                for slot, (span, _) in enumerate(group):
                    first = (permute(slot, full, key) if slot < full else slot) * batch
                    result.append((span, rows[first : first + batch]))
        return result


def model_inputs(rows, s):
    """The batch for some rows, each a list of segments."""
    columns = {"input_ids": [], "targets": [], "position_ids": [], "attention_mask": []}
    for segments in rows:
        tokens = [token for segment in segments for token in segment]
        positions = [place for segment in segments for place in range(len(segment))]
        targets = [
            -100 if s.document_mask and not p else t for t, p in zip(tokens, positions, strict=True)
        ]
        seen = max(len(tokens) - s.shift, 1)
        columns["input_ids"].append(tokens[:seen])
        columns["targets"].append([*targets[s.shift :], -100][:seen])
        columns["position_ids"].append(positions[:seen])
        columns["attention_mask"].append([1] * seen)

    if s.flatten:
        batch = {key: [[item for row in lists for item in row]] for key, lists in columns.items()}
        [positions] = batch["position_ids"]
        edges = [i for i, position in enumerate(positions) if position == 0] + [len(positions)]
        for side in "qk":
            batch |= {f"cu_seq_lens_{side}": edges, f"max_length_{side}": max(positions) + 1}
    else:
        width = s.seq_len
        if s.layout == "documents":
            longest = max(map(len, columns["input_ids"]))
            width = min(math.ceil(longest / s.pad_multiple) * s.pad_multiple, width)
        padding = {
            "input_ids": [s.pad_id] * width,
            "targets": [-100] * width,
            "position_ids": list(range(width)),
            "attention_mask": [0] * width,
        }
        batch = {k: [(row + padding[k])[:width] for row in lists] for k, lists in columns.items()}
    if not s.shift:
        batch["labels"] = batch.pop("targets")
    if s.document_mask or s.layout == "packed":
        del batch["attention_mask"]
    if not s.document_mask:
        del batch["position_ids"]
    return batch
