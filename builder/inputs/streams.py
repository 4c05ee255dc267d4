"""Opens any input as UTF-8 bytes: local or remote, compressed or not, in any encoding."""

import bz2
import codecs
import contextlib
import functools
import io
import lzma
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from isal import igzip

from tokenreel.builder.inputs.records import MAX_DOCUMENT_BYTES, Blank, Input
from tokenreel.builder.inputs.signatures import HEAD_BYTES, identify
from tokenreel.errors import InputError

_BUFFER = 2**20
_MOST_BLANK = 2**16  # lines in one run
_BOMS = {  # UTF-32 first, since its little-endian mark starts with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}


def _gzip(file: Any) -> Any:
    return igzip.IGzipFile(fileobj=file)


def _zstd(file: Any) -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    long_window = {int(zstd.DecompressionParameter.window_log_max): 31}  # as `zstd --long=31`
    return zstd.ZstdFile(file, options=long_window)


class _Concatenated:
    """Reads xz or bzip2. Their own readers take a damaged later stream for the end of the file."""

    def __init__(self, decompressor: Callable[[], Any], file: Any) -> None:
        self._new, self._file, self._stream = decompressor, file, decompressor()

    def read(self, size: int) -> bytes:
        while True:
            if self._stream.eof:
                data = self._stream.unused_data.lstrip(b"\0")  # xz allows padding
                while not data and (more := self._file.read(2**16)):
                    data = more.lstrip(b"\0")
                if not data:
                    return b""
                self._stream = self._new()
            elif not self._stream.needs_input:
                data = b""
            elif not (data := self._file.read(2**16)):
                raise EOFError("it ends inside a stream")
            if text := self._stream.decompress(data, size):
                return bytes(text)


class _Compression(NamedTuple):
    suffixes: tuple[str, ...]
    magic: re.Pattern[bytes]
    open: Callable[[Any], Any]


# Each of these reads every member or frame, and raises on a cut file.
_COMPRESSIONS = (
    _Compression((".gz", ".gzip"), re.compile(rb"\x1f\x8b"), _gzip),
    _Compression(
        (".zst", ".zstd"), re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"), _zstd
    ),
    _Compression(
        (".xz",),
        re.compile(rb"\xfd7zXZ\x00"),
        functools.partial(_Concatenated, lzma.LZMADecompressor),
    ),
    _Compression(
        (".bz2",),
        re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
        functools.partial(_Concatenated, bz2.BZ2Decompressor),
    ),
)
COMPRESSED_SUFFIXES = tuple(suffix for kind in _COMPRESSIONS for suffix in kind.suffixes)


Line = bytes | Blank | None  # None stands for one that is too long to be a document


class NotData(InputError):
    """The file is one of the kinds in signatures.py."""

    def __init__(self, message: str, what: str = "") -> None:
        super().__init__(message)
        self.what = what


def check_signature(name: str, head: bytes) -> None:
    if what := identify(head):
        raise NotData(f"{name} is {what}.", what)


class Stream(NamedTuple):
    text: io.BufferedReader  # UTF-8, after any byte order mark
    stored: io.BufferedReader  # the file itself; the same object unless it needed converting


@contextlib.contextmanager
def open_stored(input: Input) -> Iterator[io.BufferedReader]:
    if input.remote:
        from tokenreel.builder.inputs.remote import RemoteFile

        remote: io.BufferedReader = io.BufferedReader(RemoteFile(input))
        with remote:
            yield remote
        return
    try:
        raw = io.FileIO(input.path)
    except OSError as error:
        raise InputError(f"cannot read {input.name}: {error.strerror}.") from None
    file: io.BufferedReader = io.BufferedReader(raw, min(input.size + 64, _BUFFER))
    with file:
        check_unchanged(input, file)
        yield file
        check_unchanged(input, file)


def check_unchanged(input: Input, file: io.BufferedReader) -> None:
    stat = os.fstat(file.fileno())
    if (stat.st_size, str(stat.st_mtime_ns)) != (input.size, input.stamp):
        raise InputError(
            f"{input.name} changed during the build. Run the build again once it is complete."
        )


@contextlib.contextmanager
def open_text(input: Input, encoding: str | None) -> Iterator[Stream]:
    with open_stored(input) as stored:
        head = stored.peek(16)[:16]
        kind = next((kind for kind in _COMPRESSIONS if kind.magic.match(head)), None)
        text = stored
        if kind:
            text = _converted(input, kind.open(stored).read)
        head = text.peek(HEAD_BYTES)[:HEAD_BYTES]
        check_signature(input.name, head)
        if not kind and input.name.lower().endswith(COMPRESSED_SUFFIXES):
            raise InputError(
                f"{input.name} does not start as a compressed file does. If it is cut or empty, "
                "fetch it again; if it is plain, rename it."
            )
        if mark := next((mark for mark in _BOMS if head.startswith(mark)), None):
            text.read(len(mark))
            encoding = _BOMS[mark]
        elif not encoding and b"\0" in head[:4]:
            raise InputError(
                f"{input.name} starts with NUL bytes, so it is binary, or UTF-16 with no byte "
                "order mark. Leave it out, or set --encoding utf-16-le or utf-16-be."
            )
        if encoding not in (None, "utf-8", "utf-8-sig"):
            text = _converted(input, _transcoder(text, str(encoding)))
        yield Stream(text, stored)


def read_lines(text: io.BufferedReader, size: float = float("inf")) -> Iterator[tuple[int, Line]]:
    """The lines in the next `size` bytes, each with its number from 1."""
    number = 1
    blank = 0  # lines from `number` on, not yet given
    while size > 0 and (line := text.readline(MAX_DOCUMENT_BYTES + 2)):
        length = len(line)
        size -= length
        fits = length <= MAX_DOCUMENT_BYTES + 1
        if fits and line.isspace() and blank < _MOST_BLANK:
            blank += 1
            continue
        if blank:
            yield number, Blank(blank)
            number += blank
            blank = 0
        yield number, (Blank() if line.isspace() else line) if fits else None
        number += 1
        while not fits and size > 0 and line[-1:] != b"\n" and (line := text.readline(_BUFFER)):
            size -= len(line)
    if blank:
        yield number, Blank(blank)


def _transcoder(text: io.BufferedReader, encoding: str) -> Callable[[int], bytes]:
    decoder = codecs.getincrementaldecoder(encoding)()

    def read(size: int) -> bytes:
        while True:
            data = text.read(size)
            if (decoded := decoder.decode(data, final=not data)) or not data:
                return decoded.encode(errors="surrogatepass")

    return read


def _converted(input: Input, read: Callable[[int], bytes]) -> io.BufferedReader:
    return io.BufferedReader(_Converted(input, read), 2**16)


class _Converted(io.RawIOBase):
    """Makes a stream of a function, and one kind of error of its many."""

    def __init__(self, input: Input, read: Callable[[int], bytes]) -> None:
        self._name, self._read = input.name, read
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            self._rest = self._rest or memoryview(self._read(len(buffer)))
        except InputError:
            raise
        except UnicodeError as error:
            raise InputError(
                f"{self._name} is cut, or is not in the encoding given ({error}). Check --encoding."
            ) from None
        except Exception as error:  # each decompressor has its own
            raise InputError(
                f"{self._name} is cut or damaged ({error}). Fetch it again; the same command then "
                "carries on."
            ) from None
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count
