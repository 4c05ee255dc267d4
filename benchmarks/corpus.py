"""Makes the benchmark corpus: about 170 MB of real prose, code and translated text.

The text comes from Debian 12 packages, which are downloaded and unpacked but not installed.
"""

import gzip
import html
import itertools
import json
import re
import shutil
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

# For each file of the corpus: the packages that it draws on, and which of their files.
_RECIPE = {
    "prose": {
        "linux-doc-6.1": "**/_sources/**/*.txt",
        "python3.11-doc": "**/_sources/**/*.txt",
        "perl-doc": "**/*.pod",
        "postgresql-doc-15": "**/*.html",
        "dict-gcide": "**/*.dict.dz",
    },
    "code": {"golang-1.19-src": "**/*.go"},
    "multi": {"debian-handbook": "**/*.html"},
}
_LARGEST_SOURCE_FILE = 300_000  # larger ones are generated tables


def make_corpus(folder: Path) -> None:
    if not shutil.which("apt-get"):
        sys.exit("Making the corpus needs Debian 12. Elsewhere, use: make bench CORPUS=FOLDER")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch, "corpus")
        draft.mkdir()
        for name, packages in _RECIPE.items():
            with (draft / f"{name}.jsonl").open("w", encoding="utf-8") as out:
                for package, pattern in packages.items():
                    top = _unpack(package, Path(scratch, package))
                    for key, text in _documents(top, pattern):
                        out.write(json.dumps({"id": key, "text": text}, ensure_ascii=False) + "\n")
        draft.rename(folder)


def _unpack(package: str, top: Path) -> Path:
    top.mkdir()
    fetch = subprocess.run(["apt-get", "download", package], cwd=top, capture_output=True)
    if fetch.returncode:
        sys.exit(f"Cannot download {package}. Run `apt-get update`, or use CORPUS=FOLDER.")
    subprocess.run(["dpkg-deb", "--extract", next(top.glob("*.deb")), top], check=True)
    return top


def _documents(top: Path, pattern: str) -> Iterator[tuple[str, str]]:
    for path in sorted(top.glob(pattern)):
        if path.is_symlink() or not path.is_file():
            continue
        data, key = path.read_bytes(), path.relative_to(top).as_posix()
        if path.suffix == ".dz":
            yield from _dictionary_pages(gzip.decompress(data).decode(errors="replace"))
        elif path.suffix != ".go" or len(data) < _LARGEST_SOURCE_FILE:
            text = data.decode(errors="replace")
            text = _without_markup(text) if path.suffix == ".html" else text
            if text.strip():
                yield key, text


def _dictionary_pages(text: str) -> Iterator[tuple[str, str]]:
    """Runs of twenty entries on average, so that lengths vary as web pages' do."""
    entries = [re.sub(" {2,}", " ", entry) for entry in text.split("\n\n") if entry.strip()]
    cuts = [i for i, entry in enumerate(entries) if i and zlib.crc32(entry.encode()) % 20 == 0]
    for first, stop in itertools.pairwise([0, *cuts, len(entries)]):
        yield f"dictionary/{first}", "\n\n".join(entries[first:stop])


def _without_markup(page: str) -> str:
    page = re.sub(r"<(script|style)\b.*?</\1>|<[^>]*>", "", page, flags=re.DOTALL)
    lines = (" ".join(line.split()) for line in html.unescape(page).splitlines())
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip()
