"""Turns rows of narrow tokens into a model's inputs. Every array returned is newly allocated."""

import itertools
import operator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenreel.arrays import Ints
from tokenreel.stream.plan.quarantine import fill
from tokenreel.stream.settings import Settings

IGNORED = -100  # the target that cross-entropy skips


class Collated(NamedTuple):
    inputs: dict[str, Any]
    loss_tokens: int


def collate(
    tokens: NDArray[Any], lengths: Ints, breaks: Ints, blanks: Ints, settings: Settings
) -> Collated:
    """Rows lie end to end in `tokens`, and segments start at `breaks`. No rows give a filler.

    The tokens in `blanks` become padding, with no loss.
    """
    if not len(blanks):
        return _shaped(tokens, lengths, breaks, settings)
    marked = tokens.astype(np.int64)
    fill(marked, blanks, IGNORED)
    inputs, _ = _shaped(marked, lengths, breaks, settings)
    inputs["input_ids"][inputs["input_ids"] == IGNORED] = settings.pad_id
    targets = inputs["targets"] if settings.shift else inputs["labels"][:, 1:]
    return Collated(inputs, int((targets != IGNORED).sum()))


def _shaped(tokens: NDArray[Any], lengths: Ints, breaks: Ints, settings: Settings) -> Collated:
    """Whole arrays are written once. What is done for each row is done in plain Python, since a
    numpy call on a few dozen numbers costs more.
    """
    shift, rows = int(settings.shift), len(lengths)
    if settings.layout == "packed" and rows and not settings.document_mask:
        return Collated(_widened(tokens.reshape(rows, -1), shift), tokens.size - rows)

    sizes = lengths.tolist() or [0]
    # A filler has two tokens to attend to: none would give NaN.
    visible = [max(size - shift, 1) for size in sizes] if rows else [min(2, settings.seq_len)]
    width = int(padded_width(max(visible), settings))
    short = [row for row, size in enumerate(sizes) if size < width + shift]
    starts = [0, *itertools.accumulate(sizes)]
    inputs = _widened(_grid(tokens, starts, short, width + shift), shift)
    input_ids, targets = inputs.values()
    for row in short:
        input_ids[row, min(visible[row], sizes[row]) :] = settings.pad_id
        targets[row, max(sizes[row] - shift, 0) :] = IGNORED
    if not settings.document_mask:
        if settings.layout != "packed":
            mask = inputs["attention_mask"] = np.ones_like(input_ids)
            for row in short:
                mask[row, visible[row] :] = 0
        return Collated(inputs, tokens.size - rows)

    return Collated(
        _kept_apart(inputs, starts, visible, breaks, settings), tokens.size - len(breaks)
    )


def _kept_apart(
    inputs: dict[str, Any], starts: list[int], visible: list[int], breaks: Ints, settings: Settings
) -> dict[str, Any]:
    """With positions that restart, and no loss, at each break."""
    (_, targets), shift = inputs.values(), int(settings.shift)
    width = targets.shape[1]
    # Each segment's start in the inputs. A row's padding is a segment of its own.
    offsets = [0, *itertools.accumulate(visible if settings.flatten else [width] * len(visible))]
    found, row = {*offsets, *map(operator.add, offsets, visible)}, 0
    for start in breaks.tolist():
        while start >= starts[row + 1]:
            row += 1
        if (column := start - starts[row]) >= shift:
            targets[row, column - shift] = IGNORED
        if column < visible[row]:
            found.add(offsets[row] + column)
    edges = sorted(found)
    if settings.flatten:
        inputs = {
            key: np.concatenate([line[:size] for line, size in zip(array, visible, strict=True)])[
                None
            ]
            for key, array in inputs.items()
        }
    segments, ramp = list(map(operator.sub, edges[1:], edges)), np.arange(width)
    positions = np.concatenate([ramp[:size] for size in segments])
    inputs["position_ids"] = positions.reshape(inputs["input_ids"].shape)
    if settings.flatten:
        inputs |= {f"cu_seq_lens_{side}": np.array(edges, np.int32) for side in "qk"}
        inputs |= dict.fromkeys(["max_length_q", "max_length_k"], max(segments))
    return inputs


def input_lengths(lengths: Ints, settings: Settings) -> Ints:
    """How much of each row a model attends to."""
    return np.maximum(lengths - settings.shift, 1)


def padded_width(longest: Any, settings: Settings) -> Any:
    """The width of a batch, or of each of several, from its longest row."""
    multiple = settings.pad_multiple if settings.layout == "documents" else settings.seq_len
    return np.minimum(-(-longest // multiple) * multiple, settings.seq_len)


def _widened(grid: NDArray[Any], shift: int) -> dict[str, Any]:
    """Widening twice beats a copy, which on some processors takes ten times as long."""
    if shift:
        return {"input_ids": grid[:, :-1].astype(np.int64), "targets": grid[:, 1:].astype(np.int64)}
    return {"input_ids": grid.astype(np.int64), "labels": grid.astype(np.int64)}


def _grid(tokens: NDArray[Any], starts: list[int], short: list[int], width: int) -> NDArray[Any]:
    """The rows, with zeros after the `short` ones."""
    if short:
        parts: list[NDArray[Any]] = []
        done, zeros = 0, np.zeros(width, tokens.dtype)
        for row in short:
            parts += tokens[done : starts[row + 1]], zeros[starts[row + 1] - starts[row] :]
            done = starts[row + 1]
        tokens = np.concatenate([*parts, tokens[done:]])
    return tokens.reshape(-1, width)
