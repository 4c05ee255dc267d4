"""The .bin files of llm.c and modded-nanogpt: a header of 256 int32, then tokens."""

import struct
from pathlib import Path

from tokenreel.errors import InputError
from tokenreel.store.foreign.base import TokenFile, head, inconsistent, token_file
from tokenreel.store.manifest import Dtype

_HEADER_BYTES = 1024
_KINDS: dict[tuple[int, int], Dtype] = {(20240520, 1): "uint16", (20240801, 7): "uint32"}
_MAGICS = {struct.pack("<i", magic) for magic in (20240520, 20240801, 20240522)}


def matches(path: Path) -> bool:
    return path.suffix == ".bin" and head(path, 4) in _MAGICS


def read(path: Path, dtype: Dtype | None) -> TokenFile:
    if len(header := head(path, _HEADER_BYTES)) < _HEADER_BYTES:
        raise inconsistent(path, "it is shorter than llm.c's header")
    magic, version, tokens = struct.unpack_from("<3I", header)
    if (magic, version) not in _KINDS:
        raise InputError(
            f"{path} has the magic number {magic} and version {version}, so it is not one of "
            "llm.c's token files. Leave it out."
        )
    return token_file(path, _HEADER_BYTES, _KINDS[magic, version], dtype, tokens)
