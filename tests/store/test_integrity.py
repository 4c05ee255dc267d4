import hashlib
import json
import shutil

import numpy as np
import pytest

import tokenreel
from tests.support import drop_checksums, run, unchecked_record
from tokenreel import DataError, MismatchError, NotFoundError


@pytest.fixture
def copy(mix, tmp_path):
    return shutil.copytree(mix, tmp_path / "copy")


def test_info_and_the_fingerprint_follow_the_format_document(mix):
    def sha256(text):
        return hashlib.sha256(text.encode()).hexdigest()

    manifest, info = (
        json.loads(max(mix.glob("manifest/*.json")).read_text()),
        json.loads(run("info", mix, "--json").stdout),
    )
    chains = []
    for name, source in sorted(manifest["sources"].items()):
        for split, shards in sorted(source["splits"].items()):
            chain = sha256(manifest["dtype"])
            for shard in shards:
                chain = sha256(
                    chain + shard["files"]["tokens"]["sha256"] + shard["files"]["ends"]["sha256"]
                )
            chains.append([name, split, chain])
            for key in ("documents", "tokens"):
                assert info["sources"][name][split][key] == sum(shard[key] for shard in shards)
    text = json.dumps([manifest["tokenizer"]["file"]["sha256"], chains], separators=(",", ":"))
    assert (info["fingerprint"], info["dtype"]) == (sha256(text), "uint16")
    assert info["fingerprint"] in run("info", mix).stdout
    assert "is intact" in run("verify", mix).stdout


@pytest.mark.parametrize("kind", ["tokens", "ends", "origins", "checksums"])
def test_opening_checks_sizes(copy, kind):
    path = max(copy.glob(f"shards/code/*.{kind}"))
    path.write_bytes(path.read_bytes()[:-2])
    with pytest.raises(DataError, match=f"{path.name} has .* bytes and should have"):
        tokenreel.open_dataset(copy)
    path.unlink()
    with pytest.raises(DataError, match=f"cannot read .*{path.name}"):
        tokenreel.open_dataset(copy)


def test_verify_names_every_file_with_a_flipped_bit(copy):
    kinds = (
        "shards/*/*.tokens",
        "shards/*/*.ends",
        "shards/*/*.origins",
        "shards/*/*.checksums",
        "shards/*/*.receipt",
        "*.json",
    )
    damaged = [min(copy.glob(pattern)) for pattern in kinds]
    for path in damaged:
        data = path.read_bytes()
        path.write_bytes(bytes([data[0] ^ 1]) + data[1:])
    said = run("verify", copy, ok=False).stderr.splitlines()
    assert len(said) == len(damaged)
    assert all(any(path.name in line for line in said) for path in damaged)


@pytest.mark.parametrize(("shift", "message"), [(1, "lacks its EOS"), (10**6, "do not rise")])
def test_verify_checks_the_index_even_when_its_hash_is_right(copy, shift, message):
    path = min(copy.glob("shards/prose/train*.ends"))
    before, ends = hashlib.sha256(path.read_bytes()).hexdigest(), np.fromfile(path, "<i8")
    ends[0] += shift
    ends.tofile(path)
    record = unchecked_record(drop_checksums(copy))
    record.write_text(record.read_text().replace(before, hashlib.sha256(ends).hexdigest()))
    said = run("verify", copy, ok=False).stderr
    assert path.name in said
    assert message in said


@pytest.mark.parametrize(
    ("old", "new", "error", "message"),
    [
        ('"format": 1', '"format": 3', MismatchError, "Upgrade tokenreel"),
        ('"uint16"', '"uint32"', DataError, "counts do not match"),
        ('"shards/', '"../shards/', DataError, "damaged"),
        ('"status"', "", DataError, "damaged"),
    ],
)
def test_a_damaged_or_newer_manifest_is_refused(copy, old, new, error, message):
    record = unchecked_record(copy)
    record.write_text(record.read_text().replace(old, new))
    with pytest.raises(error, match=message):
        tokenreel.open_dataset(copy)


def test_a_folder_that_is_no_dataset(tmp_path):
    with pytest.raises(NotFoundError, match="tokenreel build"):
        tokenreel.open_dataset(tmp_path)
