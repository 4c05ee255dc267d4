"""A slow reference for amended runs. It keeps queues and counters, where the real one has none."""

import copy
import itertools
import math
from fractions import Fraction

from msgspec.structs import replace

from tests.reference import MASK, cut_rows, derive, permute, root_key, shuffled, source_at
from tokenreel.stream.settings import scheduled_weights


class Token(int):
    """Knows its document, wherever a layout puts it."""

    document = None


def tagged(shards):
    number = 0
    for shard in shards:
        documents = [[Token(token) for token in document] for document in shard]
        for document in documents:
            for token in document:
                token.document = number
            number += 1
        yield documents


class Steered:
    """`data` maps each source to its shards, as they are at the time of the call."""

    def __init__(self, data, settings):
        self.s = s = settings
        self.rows, self.queue, self.passes, self.found = {}, {}, {}, {}
        self.step = self.position = self.epoch = self.offset = 0
        self.most = s.max_passes or (math.inf if s.on_exhausted == "repeat" else 1)
        for weights in (s.weights or data, *scheduled_weights(s)):
            self._take_in(data, weights)
        self._mix(s.weights or {name: len(rows) for name, rows in self.rows.items()})
        self.length, self.size = self._total(), s.global_batch_size
        self.group, self.waiting, self.skipped, self.quarantined = [], [], set(), set()
        self.mixes, self.sizes, self.cuts = {}, {}, []
        endless = self._copy()
        endless.most = math.inf
        for change in s.schedule:
            while endless.step < change.step:
                endless._plain_step()
                endless.step += 1
            endless._drop_tail()
            self.cuts.append(endless.position)
            if change.weights:
                self.mixes[endless.position] = change.weights
            if change.global_batch_size:
                self.sizes[endless.position] = endless.size = change.global_batch_size

    def amend(self, data, weights=None, global_batch_size=None, skip=(), quarantine=()):
        self.quarantined |= set(quarantine)
        if weights or global_batch_size:
            self.waiting.append((data, weights, global_batch_size))
        self._apply_waiting()
        self.skipped |= set(skip)

    def pass_skipped(self):
        while self.step in self.skipped and self.next():
            pass

    def next(self):
        """The next step, skipped or not, as (epoch, offset, rows); or None at the end."""
        if not self.group:
            self._fill_group()
        if not self.group:
            return None
        epoch, offset, rows = self.group.pop(0)
        self.step += 1
        self._apply_waiting()
        return epoch, offset, rows

    def _apply_waiting(self):
        while self.waiting and not self.group:
            data, weights, size = self.waiting.pop(0)
            if weights:
                self._take_in(data, weights)
                self.mixes[self.position] = weights
                self.length = self.length if self.offset else self._total()
            if size:
                self.sizes[self.position] = size
            self._drop_tail()

    def _fill_group(self):
        for _ in range(self.s.bucket_steps or 1):
            if step := self._plain_step():
                self.group.append(step)
            crossed = [cut for cut in self.cuts if cut <= self.position]
            self.cuts = self.cuts[len(crossed) :]
            if not step or crossed or (self.s.epoch_end != "carry" and self.epoch != step[0]):
                break
        if self.s.bucket_steps and self.group:
            rows = sorted((r for *_, rows in self.group for r in rows), key=lambda r: len(r[2][0]))
            size = self.group_size
            key, full = derive(root_key(self.s.seed, "bucket"), self.step), len(rows) // size
            for slot, (epoch, offset, _) in enumerate(self.group):
                first = (permute(slot, full, key) if slot < full else slot) * size
                self.group[slot] = epoch, offset, rows[first : first + size]

    def _plain_step(self):
        self._drop_tail()
        before, size = self._copy(), self.size
        if self.s.epoch_end != "carry":
            size = min(size, self.length - self.offset)
        rows = []
        while len(rows) < size and (row := self._draw()):
            rows.append(row)
        if not rows or (self.s.epoch_end == "drop" and len(rows) < self.size):
            vars(self).update(vars(before))
            return None
        self.group_size = self.size
        self._drop_tail()
        return before.epoch, before.offset, rows

    def _drop_tail(self):
        for _ in range(2):
            for position in sorted(self.sizes):
                if position <= self.position:
                    self.size = self.sizes.pop(position)
            while self.s.epoch_end == "drop" and 0 < self.length - self.offset < self.size:
                if not self.offset or not self._draw():
                    break

    def _draw(self):
        if self.position in self.mixes:
            self._mix(self.mixes.pop(self.position))
        while True:
            spent = {n for n in self.rows if not self.queue[n] and self.passes[n] >= self.most}
            if self.live is None:
                gone = spent if self.s.on_exhausted != "stop" else ()
                weights = sorted(self.weights.items())
                self.live = [(n, Fraction(str(w))) for n, w in weights if w and n not in gone]
                self.since = self.position
            if not self.live:
                return None
            name, _ = source_at(self.position - self.since, self.live)
            if name not in spent:
                break
            if self.s.on_exhausted == "stop":
                return None
            self.live = None
        if not self.queue[name]:
            self.passes[name] += 1
            self.queue[name] = self._shuffled(name, 0)
        row_id = self.queue[name].pop(0)
        self.position, self.offset = self.position + 1, self.offset + 1
        if self.offset == self.length:
            self.epoch, self.offset, self.length = self.epoch + 1, 0, self._total()
        return name, row_id, self.rows[name][row_id]

    def _take_in(self, data, weights):
        s = self.s
        for name in weights:
            begun, queue = self.passes.setdefault(name, 0), self.queue.setdefault(name, [])
            now = len(self.rows.get(name, ())), list(queue)  # two changes at one step are one
            had, queue[:] = self.found.setdefault((self.position, name), now)
            self.rows[name] = cut_rows(list(tagged(data[name])), s.layout, s.seq_len, s.shift)
            if len(self.rows[name]) > had and (queue or begun == self.most):
                queue += self._shuffled(name, had)

    def _shuffled(self, name, low):
        key = derive(root_key(self.s.seed, "shuffle", name), self.passes[name] - 1)
        key = derive(key ^ MASK, low) if low else key
        rows = shuffled(
            len(self.rows[name]) - low, key, self.s.shuffle, self.s.block_rows, self.s.mix_blocks
        )
        return [low + row for row in rows]

    def _mix(self, weights):
        self.weights, self.live = weights, None

    def _total(self):
        return sum(map(len, self.rows.values()))

    def _copy(self):
        other = copy.copy(self)
        other.queue = {name: list(queue) for name, queue in self.queue.items()}
        for name in ("passes", "mixes", "sizes"):
            setattr(other, name, dict(getattr(self, name)))
        return other


class InPieces:
    """A run with `max_seq_len`: a `Steered` run of whole rows, each step of which is a group.

    `changes` are a schedule's entries, without ramps. It looks at them before every group.
    """

    def __init__(self, data, settings, changes=()):
        self.data, self.s, self.changes = data, settings, list(changes)
        self.whole = Steered(data, replace(settings, seq_len=settings.max_seq_len, schedule=()))
        self.seq_len, self.left = settings.seq_len, []
        self.step = self.tokens = 0
        self.epoch_of = []  # for each row so far, counting each piece as one

    def next(self):
        """As `Steered.next`."""
        if not self.left:
            self._apply_changes()
            self._fill_group()
        if not self.left:
            return None
        self.step += 1
        self.tokens += len(self.left[0][2]) * self.seq_len
        return self.left.pop(0)

    def _apply_changes(self):
        def is_due(change):
            return change.step <= self.step if change.step else change.tokens <= self.tokens

        while self.changes and is_due(self.changes[0]):
            change = self.changes.pop(0)
            self.whole.amend(self.data, change.weights, change.global_batch_size)
            self.seq_len = change.seq_len or self.seq_len

    def _fill_group(self):
        if not (group := self.whole.next()):
            return
        epoch, offset, rows = group
        pieces, before = self.s.max_seq_len // self.seq_len, len(self.epoch_of)
        for place in range(offset, offset + len(rows)):  # with `carry`, an epoch may end among them
            self.epoch_of += [epoch + place // self.whole.length] * pieces
        for j in range(pieces):
            first = before + j * len(rows)
            epoch = self.epoch_of[first]
            own = [(name, i * pieces + j, self._piece(row, j)) for name, i, row in rows]
            self.left.append((epoch, first - self.epoch_of.index(epoch), own))

    def _piece(self, segments, j):
        tokens = [token for segment in segments for token in segment]
        tokens = tokens[j * self.seq_len :][: self.seq_len + self.s.shift]
        return [list(run) for _, run in itertools.groupby(tokens, lambda token: token.document)]
