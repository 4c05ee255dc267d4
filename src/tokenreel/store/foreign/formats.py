"""The table of foreign formats, and which files a path stands for."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from tokenreel.errors import InputError, NotFoundError, UsageError
from tokenreel.store.foreign import datatrove, llmc, megatron, nanogpt, olmo
from tokenreel.store.foreign.base import TokenFile, head
from tokenreel.store.manifest import Dtype
from tokenreel.wording import suggest

# In the order of detection: any .bin that is nothing else is bare tokens.
FORMATS = {
    "megatron": megatron,
    "llm.c": llmc,
    "datatrove": datatrove,
    "olmo": olmo,
    "nanogpt": nanogpt,
}
_TOKENS = (".bin", ".ds", ".npy")
_BESIDE = {".idx": ".bin", ".ds.index": ".ds", ".ds.metadata": ".ds", ".csv.gz": ".npy"}


def find_files(patterns: Sequence[str]) -> list[Path]:
    """Token files, each once: in the order given, and by name in a folder or a glob."""
    found: list[Path] = []
    for pattern in map(os.path.expanduser, patterns):
        if "://" in pattern:
            raise UsageError(f"files are imported in place, so {pattern} must be on a disk.")
        literal = [path for path in (pattern, f"{pattern}.bin") if os.path.exists(path)][:1]
        matches = literal or sorted(glob.glob(pattern, recursive=True))
        files = [file for match in matches for file in _token_files(Path(match), bool(literal))]
        if not files:
            raise NotFoundError(f"there is no .bin, .ds or .npy file at {pattern}. Check the path.")
        found += files
    return list({path.resolve(): path for path in found}.values())


def read_file(path: Path, format: str | None, dtype: Dtype | None) -> tuple[str, TokenFile]:
    if format and format not in FORMATS:
        raise UsageError(f"there is no format {format!r}. {suggest(format, FORMATS)}")
    try:
        detected = next((name for name, module in FORMATS.items() if module.matches(path)), None)
        if not (name := format or detected):
            raise UsageError(f"cannot tell the format of {path} from its name. Give --format.")
        if detected == "llm.c" != name:
            raise InputError(f"{path} has llm.c's header, which is not tokens. Leave out --format.")
        if name != "olmo" and head(path, 6) == b"\x93NUMPY":
            raise InputError(f"{path} has NumPy's header, which is not tokens. Give --format olmo.")
        found: TokenFile = FORMATS[name].read(
            path, dtype or ("uint16" if format == "nanogpt" else None)
        )
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}.") from None
    return name, found


def looks_held_out(path: Path) -> bool:
    return bool(re.search(r"(?<![a-z])(val|valid|validation|test)(?![a-z])", path.stem.lower()))


def _token_files(path: Path, named: bool) -> Iterator[Path]:
    if path.is_dir():
        for child in sorted(path.iterdir()):
            if not child.name.startswith("."):
                yield from _token_files(child, named=False)
    elif (tokens := _described_by(path)) != path:
        if not tokens.exists():
            raise NotFoundError(f"{path} has no {tokens.name} beside it. Copy that too.")
        yield tokens
    elif named or path.suffix in _TOKENS:
        yield path


def _described_by(path: Path) -> Path:
    """The token file that an index or a mask belongs to. Any other file stands for itself."""
    name = path.name
    if suffix := next(filter(name.endswith, _BESIDE), None):
        name = name.removesuffix(suffix) + _BESIDE[suffix]
    if olmo.matches(path):
        name = name.replace(olmo.LABELS_MASK, olmo.TOKEN_IDS)
    return path.with_name(name)
