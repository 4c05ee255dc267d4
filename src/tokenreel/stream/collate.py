"""Turns rows of narrow tokens into a model's inputs. Every array returned is newly allocated."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenreel.store.array import Ints, starts_of
from tokenreel.stream.quarantine import fill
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
    shift, rows = int(settings.shift), len(lengths)
    target_key = "targets" if shift else "labels"
    if settings.layout == "packed" and rows and not settings.document_mask:
        grid = tokens.reshape(rows, -1)
        input_ids = (grid[:, :-1] if shift else grid).astype(np.int64)
        targets = grid[:, 1:].astype(np.int64) if shift else input_ids.copy()
        return Collated({"input_ids": input_ids, target_key: targets}, tokens.size - rows)

    visible = input_lengths(lengths, settings)
    width = int(padded_width(visible.max(), settings))
    input_ids, targets = _padded(tokens, lengths, visible, width, settings)
    inputs = {"input_ids": input_ids, target_key: targets}
    if not settings.document_mask:
        if settings.layout != "packed":
            inputs["attention_mask"] = (np.arange(width) < visible[:, None]).astype(np.int64)
        return Collated(inputs, tokens.size - rows)

    row_starts = starts_of(lengths)
    row = row_starts.searchsorted(breaks, "right") - 1
    column = breaks - row_starts[row]
    targets[row[column >= shift], column[column >= shift] - shift] = IGNORED
    row, column = row[column < visible[row]], column[column < visible[row]]
    if settings.flatten:
        real = np.arange(width) < visible[:, None]
        inputs = {key: array[real][None] for key, array in inputs.items()}
        offsets = starts_of(visible)
        edges = np.union1d(offsets, offsets[row] + column)
    else:
        offsets = np.arange(len(visible) + 1) * width
        padding = offsets[:-1] + visible  # a segment of its own
        edges = np.unique(np.concatenate([offsets, offsets[row] + column, padding]))
    sizes = np.diff(edges)
    positions = np.arange(edges[-1]) - np.repeat(edges[:-1], sizes)
    inputs["position_ids"] = positions.reshape(inputs["input_ids"].shape)
    if settings.flatten:
        inputs |= {f"cu_seq_lens_{side}": edges.astype(np.int32) for side in "qk"}
        inputs |= dict.fromkeys(["max_length_q", "max_length_k"], int(sizes.max()))  # type: ignore[arg-type]
    return Collated(inputs, tokens.size - len(breaks))


def input_lengths(lengths: Ints, settings: Settings) -> Ints:
    """How much of each row a model attends to. A filler has two tokens: none would give NaN."""
    if not len(lengths):
        return np.array([min(2, settings.seq_len)])
    return np.maximum(lengths - settings.shift, 1)


def padded_width(longest: Any, settings: Settings) -> Any:
    """The width of a batch, or of each of several, from its longest row."""
    multiple = settings.pad_multiple if settings.layout == "documents" else settings.seq_len
    return np.minimum(-(-longest // multiple) * multiple, settings.seq_len)


def _padded(
    tokens: NDArray[Any], lengths: Ints, visible: Ints, width: int, settings: Settings
) -> tuple[Ints, Ints]:
    shift = int(settings.shift)
    if tokens.size == len(visible) * (width + shift):
        grid = tokens.reshape(len(visible), -1)
        return grid[:, :width].astype(np.int64), grid[:, shift:].astype(np.int64)
    input_ids = np.full((len(visible), width), settings.pad_id, np.int64)
    targets = np.full_like(input_ids, IGNORED)
    start = 0
    for row, (length, seen) in enumerate(zip(lengths.tolist(), visible.tolist(), strict=False)):
        input_ids[row, :seen] = tokens[start : start + seen]
        targets[row, : length - shift] = tokens[start + shift : start + length]
        start += length
    return input_ids, targets
