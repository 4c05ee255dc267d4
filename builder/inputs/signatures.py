"""Files that are often given in place of data or a tokenizer: what each is, and what to do."""

import re

HEAD_BYTES = 512

_UNPACK = "Unpack it, and build from the files in it"
_CONVERT = (
    "Give the model's tokenizer.json, or make one with transformers: "
    "AutoTokenizer.from_pretrained(MODEL).save_pretrained(DIR)"
)
LFS_POINTER = (
    "a Git LFS pointer, and not the file that it points to. Fetch that with `git lfs pull`"
)
# No text starts as one of these does.
_FILES = {
    rb"version https://git-lfs\.github\.com/spec/v1\r?\n(ext-.*\n)*oid sha256:": LFS_POINTER,
    rb"PK(\x03\x04|\x05\x06)": f"a zip archive. {_UNPACK}",
    rb"(?s:.{257})ustar(\0|  \0)": f"a tar archive. {_UNPACK}",
    rb"7z\xbc\xaf\x27\x1c": f"a 7z archive. {_UNPACK}",
    rb"Rar!\x1a\x07": f"a RAR archive. {_UNPACK}",
    rb"\x04\x22\x4d\x18": "compressed with LZ4. Decompress it, or use gzip, zstd, xz or bz2",
    rb"PAR1\x15": "Parquet. Give it uncompressed, with --format parquet",
    rb"ARROW1\0\0": "Arrow. Give it uncompressed, with --format arrow",
    rb"\x93NUMPY": "a NumPy array. If it holds token ids, use `tokenreel import`",
    rb"SQLite format 3\0": "an SQLite database. Export its table as JSON Lines, CSV or Parquet",
}
_TOKENIZERS = {
    rb"([A-Za-z0-9+/]+=* \d+\r?\n){2}": f"a tiktoken vocabulary. {_CONVERT}",
    rb"(?s)\n.\n.[<\[]": f"a SentencePiece model. {_CONVERT}",
    rb'\s*\{\s*"(?:[^"\\]|\\.)*"\s*:\s*\d+\s*[,}]': (
        f"a vocab.json, which has no rules for cutting text. {_CONVERT}"
    ),
    rb"#version: ": f"a merges.txt, which has no ids. {_CONVERT}",
    rb"\[PAD\]\r?\n": f"a WordPiece vocab.txt. {_CONVERT}",
    rb"GGUF": f"a GGUF model. {_CONVERT}",
}
_ANY_FILE = re.compile(b"|".join(_FILES))


def identify(head: bytes) -> str | None:
    r"""What a file with these first bytes is, and what to do. It follows the words "it is".

    >>> identify(b"PK\x03\x04"), identify(b"PK: a text")
    ('a zip archive. Unpack it, and build from the files in it', None)
    """
    return _look_up(_FILES, head) if _ANY_FILE.match(head) else None


def identify_tokenizer(head: bytes) -> str | None:
    """Likewise, for a file that is known not to be a tokenizer.json."""
    return _look_up(_FILES | _TOKENIZERS, head[:HEAD_BYTES])


def _look_up(table: dict[bytes, str], head: bytes) -> str | None:
    return next((what for pattern, what in table.items() if re.match(pattern, head)), None)
