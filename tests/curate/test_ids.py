"""`locate` and `quarantine` take many ids."""

import json

import pytest

import tokenreel
from tests.curate.support import ids_in, write_records
from tests.support import SMALL, build, run
from tokenreel import Loader


def test_several_ids_or_a_file_of_them(web, tmp_path, caplog):
    names = [*ids_in(web, "code")[:2], ids_in(web)[4]]
    (tmp_path / "ids.txt").write_text("\r\n".join([*names[1:], "", "nowhere"]))
    loader = Loader(web, **SMALL)
    each = [location for name in names for location in loader.locate(id=name)]
    assert (
        loader.locate(id=names) == loader.locate(id=names[0], id_file=tmp_path / "ids.txt") == each
    )
    assert "1 of the 4 listed are not in this run" in caplog.text
    with pytest.raises(tokenreel.NotFoundError, match="'no', or match the other 1"):
        loader.locate(id=["no", "none"])
    (tmp_path / "state.json").write_text(json.dumps(loader.state_dict()))
    about = web, "--state", tmp_path / "state.json"
    said = run("locate", *about, "--id", names[0], "--id", names[1], "--json").stdout
    assert [location["document"]["id"] for location in json.loads(said)] == names[:2]
    run("amend", *about, "--quarantine", tmp_path / "ids.txt", "--quarantine", names[0])
    loader.amend(quarantine=each)
    assert json.loads((tmp_path / "state.json").read_text()) == loader.state_dict()


@pytest.mark.parametrize(
    "settings", [{"shift": True}, {"layout": "bestfit"}, {"layout": "documents", "crop": 2}]
)
def test_each_place_has_the_tokens_that_explain_shows_there(web, settings):
    loader = Loader(web, **SMALL, **settings)
    locations = loader.locate(id=ids_in(web)[:12], steps=range(4))
    explained = [loader.explain(step).rows for step in range(4)]
    assert max(len(location.places) for location in locations) > 2
    for location in locations:
        assert [(p.step, p.row, p.start, p.tokens) for p in location.places] == [
            (step, row.row, piece.start, piece.tokens)
            for step, rows in enumerate(explained)
            for row in rows
            for piece in row.pieces
            if piece.document == location.document
        ]


def test_ids_are_found_through_the_cache_and_a_damaged_one_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENREEL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("tokenreel.trainer.paging.MOST_WANTED", 700)
    records = [{"id": f"document-{i}", "text": "a"} for i in range(3000)]
    build(write_records(tmp_path / "a.jsonl", records), tmp_path / "out")
    loader = Loader(tmp_path / "out", **SMALL)
    for _ in range(3):
        found = loader.locate(id=[record["id"] for record in records[::2]], steps=range(0))
        assert [location.document.number for location in found] == list(range(0, 3000, 2))
        [kept] = (tmp_path / "cache").rglob("*.ids")
        kept.write_bytes(kept.read_bytes()[::-1] if _ else kept.read_bytes())


def test_an_input_that_is_named_exactly_stands_for_no_other(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("d.jsonl", "more/d.jsonl", "more/e.jsonl"):
        write_records(tmp_path / name, [{"text": name}])
    build(["d.jsonl", "more"], "out")
    loader = Loader("out", seq_len=2, global_batch_size=1)
    for name, number in (("d.jsonl", 0), ("more/d.jsonl", 1), ("e.jsonl", 2)):
        assert [one.document.number for one in loader.locate(input=name, line=1)] == [number]


def test_a_list_that_is_a_table_or_matches_nothing_is_noticed(web, tmp_path):
    (tmp_path / "two.csv").write_text("id,score\ncode-1,3\n")
    with pytest.raises(tokenreel.InputError, match="several columns"):
        tokenreel.select(web, exclude_ids=tmp_path / "two.csv", out=tmp_path / "out")
    [warning] = tokenreel.select(web, exclude_ids=["no"], out=tmp_path / "out").warnings
    assert "nothing is excluded" in warning
