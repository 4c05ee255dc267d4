"""The .npy files of OLMo and Dolma: usually bare tokens, with an optional .csv.gz of documents.

open-instruct writes token_ids_part_0000.npy, with its loss mask in labels_mask_part_0000.npy.
"""

import csv
import gzip
import math
import tokenize
import zlib
from pathlib import Path

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from tokenreel.errors import InputError
from tokenreel.store.foreign.base import (
    BY_WIDTH,
    TokenFile,
    dtype_from_count,
    head,
    inconsistent,
    token_file,
)
from tokenreel.store.manifest import Dtype
from tokenreel.store.origins import Origin

TOKEN_IDS = "token_ids"
LABELS_MASK = "labels_mask"


def matches(path: Path) -> bool:
    return path.suffix == ".npy"


def read(path: Path, dtype: Dtype | None) -> TokenFile:
    index = path.with_suffix(".csv.gz")
    ends, origins = _documents(index, path) if index.exists() else ([], None)
    if head(path, 6) == npy.MAGIC_PREFIX:
        found = _with_header(path, dtype)
    else:
        found = token_file(
            path, 0, dtype or (dtype_from_count(path, 0, ends[-1]) if ends else None), dtype
        )
    mask = path.with_name(path.name.replace(TOKEN_IDS, LABELS_MASK))
    if mask != path and mask.exists() and found.tokens:
        found = found._replace(mask=_mask(mask, found))
    if origins is None:
        return found
    if (last := ends[-1] if ends else 0) != found.tokens:
        raise inconsistent(path, f"it has {found.tokens:,} tokens, and {index.name} has {last:,}")
    return found._replace(ends=np.array(ends, np.int64), origins=origins)


def _with_header(path: Path, dtype: Dtype | None) -> TokenFile:
    with path.open("rb") as file:
        try:
            first = npy.read_magic(file) == (1, 0)
            read_header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
            shape, by_column, stored = read_header(file)
        except (ValueError, SyntaxError, tokenize.TokenError) as error:
            raise inconsistent(path, f"its NumPy header is damaged ({error})") from None
        if stored.kind not in "ui" or stored.byteorder == ">" or not shape:
            raise InputError(
                f"{path} holds {stored} in the shape {shape}. Only an array of little-endian "
                "integers can be read in place."
            )
        if by_column and sum(length > 1 for length in shape) > 1:
            raise InputError(
                f"{path} is stored column by column, so a row's tokens are not together. Save it "
                "again from numpy.ascontiguousarray."
            )
        found = token_file(path, file.tell(), BY_WIDTH[stored.itemsize], dtype, math.prod(shape))
    return found._replace(signed=stored.kind == "i")


def _mask(path: Path, file: TokenFile) -> NDArray[np.uint8]:
    if (size := path.stat().st_size) != file.tokens:
        raise inconsistent(
            path, f"it should have a byte for each of {file.tokens:,} tokens, and has {size:,}"
        )
    mask = np.asarray(np.memmap(path, np.uint8, "r"))
    if mask.max() > 1:
        raise inconsistent(path, "it has bytes other than 0 and 1")
    return mask


def _documents(index: Path, tokens: Path) -> tuple[list[int], list[Origin]]:
    ends, origins = [0], []
    try:
        with gzip.open(index, "rt", encoding="utf-8-sig", errors="replace", newline="") as file:
            for start, end, *origin in filter(None, csv.reader(file)):
                name, input, line = origin or ("", str(tokens), str(len(ends)))
                if not ends[-1] == int(start) <= int(end) < 2**60 or not 0 <= int(line) < 2**60:
                    raise ValueError("its documents do not lie end to end")
                ends.append(int(end))
                origins.append(Origin(input, int(line), name or None))
    except (ValueError, EOFError, gzip.BadGzipFile, zlib.error, csv.Error) as error:
        raise inconsistent(index, f"at row {len(ends)}, {error}") from None
    return ends[1:], origins
