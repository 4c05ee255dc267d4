"""One shard as the manifest has it, in a quarter of the room."""

from pathlib import Path

import msgspec

from tokenreel.errors import DataError
from tokenreel.store.checksums import checksums_size
from tokenreel.store.files import REPAIR
from tokenreel.store.manifest import File, Manifest, Outside, Shard
from tokenreel.store.masks import mask_size
from tokenreel.store.shard import DTYPES, END, KINDS, VIEW_KINDS, pinned_kinds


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
    """A shard's files. Those after `length` are named for their kinds."""

    line_offset: int
    length: int  # in tokens
    ends: _File
    tokens: _File | None = None
    origins: _File | None = None
    checksums: _File | None = None
    fields: _File | None = None
    picks: _File | None = None
    mask: _File | None = None

    def file(self, kind: str) -> File | None:
        packed: _File | None = getattr(self, kind)
        return packed.whole(kind) if packed else None


_KNOWN_KINDS = Entry.__struct_fields__[2:]
_encode = msgspec.msgpack.Encoder().encode
decode_entry = msgspec.msgpack.Decoder(Entry).decode


def encode_entry(root: Path, header: Manifest, shard: Shard) -> bytes:
    if not _is_consistent(header, shard):
        raise DataError(
            f"the manifest of {root} is damaged: a shard's counts do not match its files. {REPAIR}"
        )
    files = shard.files
    try:
        known = {kind: _File.of(files[kind], kind) for kind in _KNOWN_KINDS if kind in files}
    except ValueError:
        raise DataError(f"the manifest of {root} is damaged: a hash is not hex. {REPAIR}") from None
    return _encode(Entry(shard.line_offset, shard.tokens, **known))


def _is_consistent(header: Manifest, shard: Shard) -> bool:
    files = shard.files
    needed, unwanted = (VIEW_KINDS, {"tokens", "mask"}) if header.parent else (KINDS, {"picks"})
    sizes = {
        "tokens": shard.tokens * DTYPES[header.dtype].itemsize,
        "picks": shard.documents * END.itemsize,
        "ends": shard.documents * END.itemsize,
        "mask": mask_size(shard.tokens),
    }
    sizes["checksums"] = sum(checksums_size(sizes[kind]) for kind in pinned_kinds(files))
    return (
        files.keys() >= set(needed)
        and unwanted.isdisjoint(files)
        and ("mask" not in files or bool(header.masked and "checksums" in files))
        and 0 < shard.documents <= shard.tokens
        and all(files[kind].size == size for kind, size in sizes.items() if kind in files)
    )
