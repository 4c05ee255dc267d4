"""One shard as the manifest has it, in a quarter of the room."""

from pathlib import Path

import msgspec

from tokenreel.errors import DataError
from tokenreel.store.checksums import checksums_size
from tokenreel.store.files import REPAIR
from tokenreel.store.manifest import Dtype, File, Outside, Shard
from tokenreel.store.shard import CHECKED, DTYPES, END, KINDS


class _File(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """A `File`, in less room."""

    path: str  # with "*" for the usual ending: part of the hash, and the kind
    size: int
    sha256: bytes
    outside: Outside | None = None

    @classmethod
    def of(cls, file: File, kind: str) -> "_File":
        path = file.path.replace(f"{file.sha256[:16]}.{kind}", "*")
        return cls(path, file.size, bytes.fromhex(file.sha256), file.outside)

    def whole(self, kind: str) -> File:
        sha256 = self.sha256.hex()
        return File(
            self.path.replace("*", f"{sha256[:16]}.{kind}"), self.size, sha256, self.outside
        )


class Entry(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """A shard's files."""

    line_offset: int
    tokens: _File
    ends: _File
    origins: _File
    checksums: _File | None = None


_encode = msgspec.msgpack.Encoder().encode
decode_entry = msgspec.msgpack.Decoder(Entry).decode


def encode_entry(root: Path, dtype: Dtype, shard: Shard) -> bytes:
    files = shard.files
    if (
        not files.keys() >= set(KINDS)
        or not 0 < shard.documents <= shard.tokens
        or files["tokens"].size != shard.tokens * DTYPES[dtype].itemsize
        or files["ends"].size != shard.documents * END.itemsize
        or (
            "checksums" in files
            and files["checksums"].size != sum(checksums_size(files[k].size) for k in CHECKED)
        )
    ):
        raise DataError(
            f"the manifest of {root} is damaged: a shard's counts do not match its files. {REPAIR}"
        )
    try:
        known = {k: _File.of(files[k], k) for k in (*KINDS, "checksums") if k in files}
    except ValueError:
        raise DataError(f"the manifest of {root} is damaged: a hash is not hex. {REPAIR}") from None
    return _encode(Entry(shard.line_offset, **known))
