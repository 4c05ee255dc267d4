"""Importing and exporting other tools' token files."""

import gzip
import hashlib
import json
import os
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

import tokenreel
from tests import reference
from tests.support import EOS, Service, build, make_texts, plainly, run, write_jsonl
from tokenreel import AccessError, DataError, InputError, Loader, MismatchError, UsageError
from tokenreel.builder.importing import Import, run_import
from tokenreel.store.foreign import scan
from tokenreel.store.verify import verify

TEXTS = make_texts(60)
DOCUMENTS = [[*text.encode(), EOS] for text in TEXTS]
TOKENS = np.concatenate(DOCUMENTS)
ENDS = np.cumsum(list(map(len, DOCUMENTS)))
BASE = {"seq_len": 16, "global_batch_size": 4, "device": "numpy"}


def megatron(folder, stored="<u2", code=8, version=1):
    """Each document is two sequences, and there is an empty one after the first."""
    lengths = np.array([[1, len(document) - 1] for document in DOCUMENTS], "<i4").ravel()
    offsets = (np.cumsum(lengths) - lengths).astype("<i8") * np.dtype(stored).itemsize
    firsts = np.insert(np.arange(0, len(lengths) + 1, 2), 1, 2).astype("<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", version, code, len(lengths), len(firsts))
    (folder / "a.idx").write_bytes(
        header + lengths.tobytes() + offsets.tobytes() + firsts.tobytes()
    )
    TOKENS.astype(stored).tofile(folder / "a.bin")
    return {}


def nanogpt(folder):
    TOKENS.astype("<u2").tofile(folder / "a.bin")
    (folder / "meta.pkl").write_bytes(b"never opened")
    return {"dtype": "uint16", "eos": str(EOS)}


def datatrove(folder, metadata=True):
    TOKENS.astype("<u4").tofile(folder / "a.ds")
    ENDS.astype("<u8").tofile(folder / "a.ds.index")
    if metadata:
        (folder / "a.ds.metadata").write_text(f"org/na|me|4\n{len(TOKENS)}\n2 kT")
    return {}


def olmo(folder, header=False):
    np.save(folder / "a.npy", TOKENS) if header else TOKENS.astype("<u2").tofile(folder / "a.npy")
    rows = zip([0, *ENDS], ENDS, strict=False)
    text = "".join(f'{a},{b},"id,{i}",in.json.gz,{i + 1}\r\n' for i, (a, b) in enumerate(rows))
    (folder / "a.csv.gz").write_bytes(gzip.compress(text.encode()))
    return {}


def llmc(path, tokens, magic=20240520, version=1, stored="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(tokens)
    path.write_bytes(header.tobytes() + np.array(tokens, stored).tobytes())


WRITERS = {
    "megatron": megatron,
    "megatron int32": lambda folder: megatron(folder, "<i4", 4),
    "megatron int64": lambda folder: megatron(folder, "<i8", 5),
    "nanogpt": nanogpt,
    "datatrove": datatrove,
    "datatrove without metadata": lambda folder: datatrove(folder, metadata=False),
    "olmo": olmo,
    "olmo with a header": lambda folder: olmo(folder, header=True),
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "SHARD_TOKENS", 500)
    monkeypatch.setattr(scan, "_BLOCK", 64)
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


def imported(folder, *paths, name="data", **options):
    out = folder.parent / "root" / name
    remarks = run_import(Import([str(folder / path) for path in paths or [""]], out, **options))
    verify(out)
    return out, remarks


def documents(dataset, split="train"):
    return [d.tolist() for d in tokenreel.open_dataset(dataset).documents("default", split)]


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_is_read_in_place(folder, name):
    options = WRITERS[name](folder)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    out, _ = imported(folder, tokenizer="bytes", **options)
    assert documents(out) == DOCUMENTS
    assert tokenreel.open_dataset(out).info.sources["default"]["train"].shards > 2
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    assert not list(out.rglob("*.tokens"))

    for layout in ("packed", "documents"):
        loader = Loader(out, **BASE, layout=layout, document_mask=True)
        expected = reference.Run({"default": [DOCUMENTS]}, loader.settings).steps(len(loader))
        for batch, (*_, rows) in zip(plainly(loader), expected, strict=True):
            inputs = reference.model_inputs([row[2] for row in rows], loader.settings)
            assert batch.items() >= inputs.items()
    loader = Loader(out, **BASE | {"seq_len": 256}, layout="bestfit")
    [found] = loader.locate(("default", 40))
    assert found.document.line == 41 + name.startswith("megatron")
    assert found.document.id == ("id,40" if name.startswith("olmo") else None)
    place = found.places[0]
    pieces = loader.explain(place.step).rows[place.row].pieces
    assert f"{TEXTS[40]}<|endoftext|>" in [piece.text for piece in pieces]


@pytest.mark.parametrize("name", [name for name in WRITERS if name != "nanogpt"])
def test_a_cut_file_is_refused_by_name(folder, name):
    WRITERS[name](folder)
    for path in (path for path in folder.iterdir() if path.suffix != ".metadata"):
        whole = path.read_bytes()
        for size in (0, 5, len(whole) // 3, len(whole) - 8, len(whole) - 1):
            path.write_bytes(whole[:size])
            with pytest.raises((InputError, UsageError), match=r"in/a\."):
                imported(folder)
        path.write_bytes(whole)
    assert documents(imported(folder)[0]) == DOCUMENTS


def test_llm_c_documents_start_at_their_separator_and_may_span_files(folder):
    tokens = [token for document in DOCUMENTS for token in [EOS, *document[:-1]]]
    cut = int(ENDS[29]) + 2
    llmc(folder / "train_1.bin", tokens[:cut], 20240801, 7, "<u4")
    llmc(folder / "train_2.bin", tokens[cut:], 20240801, 7, "<u4")
    with pytest.raises(UsageError, match="Give it as --bos"):
        imported(folder, eos=str(EOS))
    out, remarks = imported(folder, bos=str(EOS))
    expected = [[EOS, *document[:-1]] for document in DOCUMENTS]
    expected[30:31] = expected[30][:2], expected[30][2:]
    assert documents(out) == expected
    assert remarks[0].startswith("1 files are cut inside a document")


def test_nothing_is_guessed(folder):
    def refused(kind, message, *paths, **options):
        with pytest.raises(kind, match=message):
            imported(folder, *paths, **options)

    nanogpt(folder)
    refused(UsageError, "Give --dtype")
    refused(InputError, "pairs of small|too large for any vocabulary|whole number", dtype="uint32")
    refused(UsageError, "nowhere in these files", dtype="uint16", eos="999")
    TOKENS.astype("<u4").tofile(folder / "a.bin")
    scan._BLOCK = 1000
    refused(InputError, "look twice as wide", dtype="uint16")
    TOKENS.astype("<u8").tofile(folder / "a.bin")
    refused(InputError, "look twice as wide", dtype="uint32")
    (TOKENS[:900] % 64).astype("<u2").tofile(folder / "a.bin")
    refused(InputError, "pairs of small uint16", dtype="uint32")
    np.save(folder / "c.npy", TOKENS)
    refused(InputError, "NumPy's header", "c.npy", format="nanogpt")
    (folder / "c.npy").unlink()
    (TOKENS + 900).astype("<u2").tofile(folder / "a.bin")
    refused(InputError, "has only 261", format="nanogpt", tokenizer="bytes")
    (folder / "val.bin").write_bytes(bytes(8))
    refused(UsageError, "may be held out", format="nanogpt")
    llmc(folder / "b.bin", [1, 2], magic=20240522)
    refused(InputError, "not one of llm.c's token files", "b.bin")
    refused(InputError, "has llm.c's header", "b.bin", format="nanogpt")
    megatron(folder, version=2)
    refused(InputError, "Fast-LLM", "a")
    megatron(folder, "<i4", 4)
    refused(InputError, "holds uint32 tokens", "a.idx", dtype="uint16")
    refused(UsageError, "not every document", "a.bin", eos="3")
    (-TOKENS).astype("<i4").tofile(folder / "a.bin")
    refused(InputError, "negative", "a.idx")


def test_without_boundaries_only_packed_works(folder):
    nanogpt(folder)
    out, _ = imported(folder, format="nanogpt")
    loader = Loader(out, **BASE, shuffle="none")
    rows = np.concatenate([batch["input_ids"].ravel() for batch in loader])
    assert rows.tolist() == TOKENS[: len(TOKENS) // 16 * 16].tolist()
    told = loader.explain(0)
    assert told.rows[0].pieces[0].text.split() == list(map(str, TOKENS[:16]))
    assert "without a tokenizer" in told.note
    for options in ({"layout": "documents"}, {"layout": "bestfit"}, {"document_mask": True}):
        with pytest.raises(UsageError, match="needs the boundaries"):
            Loader(out, **BASE, **options)
    with pytest.raises(UsageError, match="quarantine needs the boundaries"):
        loader.amend(quarantine=[("default", 0)])


def test_importing_again_adds_files_and_notices_changes(folder):
    options = nanogpt(folder)
    out, _ = imported(folder, **options)
    loader = Loader(out, **BASE)
    os.utime(folder / "a.bin", (1, 1))
    TOKENS[: ENDS[4]].astype("<u2").tofile(folder / "b.bin")
    assert imported(folder, **options)[1] == ["1 files were imported before"]
    TOKENS[: ENDS[1]].astype("<u2").tofile(folder / "val.bin")
    imported(folder, "val.bin", split="validation", dtype="uint16")
    assert (documents(out), documents(out, "validation")) == (
        DOCUMENTS + DOCUMENTS[:5],
        DOCUMENTS[:2],
    )
    assert plainly(Loader(out, state=loader.state_dict(), device="numpy")) == plainly(loader)
    with pytest.raises(MismatchError, match="already in the validation split"):
        imported(folder, "val.bin", **options)
    with pytest.raises(MismatchError, match="tokenreel import"):
        build(write_jsonl(folder / "a.jsonl", TEXTS), out)

    TOKENS[::-1].astype("<u2").tofile(folder / "a.bin")
    with pytest.raises(DataError, match=r"a\.bin is damaged"):
        list(Loader(out, **BASE))
    with pytest.raises(MismatchError, match="has changed since"):
        imported(folder, "a.bin", **options)
    imported(folder, "b.bin", force=True, **options)
    assert documents(out) == DOCUMENTS[:5]


def test_tokens_are_neither_doubled_nor_destroyed(folder, mix):
    options = nanogpt(folder)
    out, _ = imported(folder, **options)
    shutil.copy(folder / "a.bin", folder / "copy.bin")
    assert "the same tokens as one" in imported(folder, "copy.bin", **options)[1][0]
    TOKENS[: ENDS[1]].astype("<u2").tofile(folder / "val.bin")
    with pytest.raises(UsageError, match="may be held out"):
        imported(folder, "val.bin", **options)
    (folder / "a.bin").rename(folder / "train.bin")
    with pytest.raises(DataError, match="If its files have moved"):
        imported(folder, "train.bin", **options)
    imported(folder, "train.bin", force=True, **options)
    imported(folder, "copy.bin", source="other", **options)
    flags = "--format=nanogpt", "--source=other", "--force", "--out", folder
    assert "own tokens" in run("export", out, *flags, ok=False).stderr
    assert documents(out) == DOCUMENTS

    built = shutil.copytree(mix, out.with_name("built"))
    with pytest.raises(UsageError, match="would be deleted"):
        imported(folder, next(built.rglob("*.tokens")), name="built", format="nanogpt", force=True)
    assert "not a folder" in run("import", folder, "--out=s3://data/x", ok=False).stderr


def test_a_server_follows_only_where_allowed_and_mixes_widths(folder):
    megatron(folder, "<i4", 4)
    root = folder.parent / "root"
    run("import", folder / "a.idx", "--out", root / "wide", "--tokenizer=bytes", "--eos=auto")
    build(write_jsonl(folder / "a.jsonl", TEXTS), root / "narrow")
    with Service("serve", root) as server, pytest.raises(AccessError, match="--allow"):
        Loader("wide", server=server.address, **BASE)
    with Service("serve", root, "--allow", folder) as server:
        mixed, plain = (
            Loader("narrow", server=server.address, **BASE, sources={"a": "default", "b": other})
            for other in ("wide:default", "default")
        )
        assert plainly(mixed) == plainly(plain)


def test_exported_files_hold_the_same_documents(mix, tmp_path):
    run("export", mix, "--format=megatron", "--out", tmp_path / "m")
    run("export", mix, "--format=nanogpt", "--source=code", "--out", tmp_path / "n")
    assert (
        "exists already"
        in run("export", mix, "--format=megatron", "--out", tmp_path / "m", ok=False).stderr
    )
    for split, name in (("train", "train"), ("validation", "val")):
        expected = [d.tolist() for d in tokenreel.open_dataset(mix).documents("code", split)]
        assert (
            np.fromfile(tmp_path / f"n/{name}.bin", "<u2").tolist()
            == np.concatenate(expected).tolist()
        )
        assert documents(imported(tmp_path / "m", f"code-{split}", name=split)[0]) == expected


@pytest.mark.skipif(
    "TOKENREEL_TEST_DATA" not in os.environ,
    reason="set TOKENREEL_TEST_DATA to a folder with files that megatron-core and datatrove wrote",
)
def test_files_that_the_real_tools_wrote(tmp_path):
    top = Path(os.environ["TOKENREEL_TEST_DATA"])
    told = json.loads((top / "megatron/expected.json").read_text())["datasets"]
    cases = {f"megatron/{name}.idx": expected for name, expected in told.items()}
    cases["datatrove"] = json.loads((top / "datatrove/expected.json").read_text())
    for number, (path, expected) in enumerate(cases.items()):
        run("import", top / path, "--out", tmp_path / str(number))
        found = documents(tmp_path / str(number))
        sha256 = hashlib.sha256(np.concatenate(found).astype("<u4").tobytes()).hexdigest()
        assert (len(found), sha256) == (expected["documents"], expected["sha256_le_uint32"])
        if path.endswith("uint16.idx"):
            run("export", tmp_path / str(number), "--format=megatron", "--out", tmp_path)
            assert (tmp_path / "default-train.idx").read_bytes() == (top / path).read_bytes()
    run("import", top / "nanogpt/val.bin", "--dtype=uint16", "--out", tmp_path / "n")
    info = tokenreel.open_dataset(tmp_path / "n").info
    assert (info.tokens, info.vocab_size) == (111_540, 65)
