"""The web page in a real browser, used as a person would use it."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import trustme

import tokenreel
from tests.browser import CHROMIUM, Browser
from tests.dataserver.test_web import HOSTILE, SHOWN
from tests.support import (
    Process,
    Service,
    build,
    faulty,
    make_texts,
    marks,
    shell,
    wait_until,
    write_jsonl,
)
from tokenreel import Loader
from tokenreel.builder.importing import Import, run_import
from tokenreel.store.remote.places import open_place
from tokenreel.store.remote.transfer import copy_dataset

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium")

ARABIC = "مرحبا بالعالم"
SETTINGS = {"seq_len": 15, "global_batch_size": 20, "epoch_end": "carry", "device": "numpy"}


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    browser = Browser(tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture(scope="module")
def site(tmp_path_factory, mix):
    top = tmp_path_factory.mktemp("site")
    records = [{"id": "twin", "text": f"{HOSTILE} {n}", "score": n} for n in range(30)]
    records += {"id": "ar", "text": ARABIC * 9}, {"id": "long", "text": "語" * 20_000 + "the end"}
    (top / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    (top / "v.jsonl").write_text(json.dumps({"id": "held", "text": "held out"}))
    held_out = {"validation_inputs": top / "v.jsonl", "fields": "score"}
    build(top / "a.jsonl", top / "root/odd", **held_out)
    shutil.copytree(mix, top / "root/mix")
    with Service("serve", top / "root", "--http", "127.0.0.1:0", stderr=subprocess.DEVNULL) as one:
        one.url, one.top = f"http://{one.http}", top
        yield one


# The command, with the patch of `last_report_arrives`.
_PATIENT_COMMAND = """
from tokenreel.cli import main
from tokenreel.trainer import reporting
reporting._LAST_SECONDS = 30
main()
"""


def test_the_live_page_agrees_with_a_real_run_s_metrics(browser, site, tmp_path):
    flags = "--dim", 32, "--layers", 1, "--seq-len", 16, "--device", "cpu", "--validate-every", 5
    command = "train", "mix", "--server", site.address, "--out", tmp_path, "--max-steps", 10**6

    def trained():
        path = tmp_path / "metrics.jsonl"
        return path.read_text().count("\n") if path.exists() else 0

    def shown():
        text = browser.visit(f"{site.url}/runs")
        found = re.search(r"step ([\d,]+) of 1,000,000", text)
        return int(found[1].replace(",", "")) if found else 0

    with Process(
        sys.executable, "-c", _PATIENT_COMMAND, *command, *flags, stderr=subprocess.DEVNULL
    ) as trainer:
        early = wait_until(lambda: (steps := trained()) > 10 and steps)
        step = wait_until(lambda: (step := shown()) >= early and step)
        assert step <= trained() + 1
        trainer.send_signal(signal.SIGINT)
        trainer.wait()
    wait_until(lambda: abs(shown() - trained()) <= 1)
    text = browser.evaluate("document.body.innerText")
    assert (text.count("mix (train)"), text.count("mix (validation)")) == (1, 0)
    assert all(words in text for words in ("ended", "validation: step", "Mix: prose"))
    assert "of 16 ·" in browser.click("step ")  # the run's own batch size


def test_a_spike_is_traced_from_an_uploaded_state_and_quarantined(browser, site, tmp_path):
    state = tmp_path / "loader.json"
    with Loader(site.top / "root/mix", **SETTINGS) as loader:
        marks(loader.forever(), 2)
        loader.amend(weights={"code": 1}, skip=range(9, 11))
        marks(loader.forever(), 2)
        state.write_text(json.dumps({"padding": "x" * 10**5, "loader": loader.state_dict()}))
        expected = loader.explain(3).rows

    assert "loader.json" in browser.visit(f"{site.url}/step")
    assert "choose a “Run”" in browser.click("Show")
    browser.upload("State file", state)
    browser.fill(Dataset="odd")
    assert "“Dataset” is odd, and this run read mix" in browser.click("Show")
    browser.fill(Dataset="mix")
    text = browser.click("Show")
    assert all(words in text for words in ("Step 3 of", "weights code 100.0%", "skip steps 9:11"))
    assert re.findall(r"row id (\d+)", text + browser.click("Later rows")) == [
        str(row.row_id) for row in expected
    ]
    assert "�" not in text
    text = browser.click("Step →")
    assert ("Step 4 of" in text, "not reached" in text, "rank 0" in text) == (True, True, False)

    command = re.search(r"tokenreel amend .*", text)[0]
    shell(command.replace("HOST:PORT", site.address).replace("RUN", "loader.json"), tmp_path)
    browser.upload("State file", state)
    browser.fill(Step=4)
    assert "quarantined: blanked" in browser.click("Show")


def test_a_mistake_keeps_what_was_typed_and_names_its_field(browser, site):
    browser.visit(f"{site.url}/step?dataset=mix")
    assert browser.value("Settings") == ""
    right = {"Settings": "{seq_len: 8, global_batch_size: 2}", "Step": "1", "World_size": "2"}
    for label, typed, said in (
        ("Step", "1,5", "“Step” is '1,5'"),
        ("World_size", "0", "“World size” is '0'"),
        ("Settings", "{seq_len: 8, global_batch_size: 2, weights: a}", "a mapping such as"),
        ("Settings", "", "choose a “Run”"),
    ):
        browser.fill(**right | {label: typed})
        text = browser.click("Show")
        assert (said in text, "Row 0" in text, browser.value(label)) == (True, False, typed)

    browser.visit(f"{site.url}/documents?dataset=mix&source=code")
    browser.fill(From_number="abc")
    assert "“From number” is 'abc'" in browser.click("Show")
    assert browser.value("From number") == "abc"
    browser.fill(From_number="prose:20")
    assert re.findall(r"^prose:\d+", browser.click("Show"), re.MULTILINE)[0] == "prose:20"


def test_documents_by_id_with_their_fields_and_whole_text(browser, site):
    def find(wanted):
        browser.fill(With_the_id=wanted)
        return browser.click("Find")

    assert "9 tokens" in browser.visit(site.url)  # held out
    browser.visit(f"{site.url}/documents?dataset=odd")
    text = find("twin ")
    assert all(words in text for words in ("Matches 1 to 20 of 30", "score: 19", SHOWN))
    assert "Matches 21 to 30 of 30" in browser.click("Later")
    assert "validation" in find("held")
    browser.fill(From_number=30)
    assert "�" not in browser.click("Show")
    assert browser.evaluate("getComputedStyle(document.querySelector('pre')).direction") == "rtl"
    find("long")
    pages = browser.click("All of it") + browser.click("The rest")
    assert (pages.count("語"), "the end" in pages, "�" in pages) == (20_000, True, False)


@pytest.mark.usefixtures("last_report_arrives")
def test_a_followed_build_and_then_a_killed_one(browser, site, tmp_path):
    corpus, out = write_jsonl(tmp_path / "a.jsonl", make_texts(3000)), site.top / "root/new"
    recipe = {"tokenizer": "bytes", "unit_bytes": 4096, "sources": {"a": {"inputs": str(corpus)}}}
    (tmp_path / "r.json").write_text(json.dumps(recipe))
    command = "build", "--recipe", tmp_path / "r.json", "--out", out, "--workers", 1
    with faulty(out, "slow", "link:1", *command, stderr=subprocess.DEVNULL) as builder:
        wait_until(lambda: "tokens built, of about" in browser.visit(site.url))
        builder.send_signal(signal.SIGSTOP)
        settings = {"seq_len": 8, "global_batch_size": 2, "follow": True, "shuffle": "none"}
        with Loader("new", server=site.address, **settings, device="numpy") as loader:
            marks(loader.forever(), 3)
        wait_until(lambda: "step 3" in browser.visit(f"{site.url}/runs").partition("new (")[2])
        section = "[...document.querySelectorAll('section')].find(s => /new \\(/.test(s.innerText))"
        assert "Step 2 of run" in browser.visit(
            browser.evaluate(f"{section}.querySelector('a').href")
        )
        assert "building" in browser.visit(site.url)
    text = browser.visit(site.url)
    assert ("building" in text, "stopped" in text, "To carry on: cd" in text) == (False, True, True)


def test_other_kinds_of_data_from_a_bucket_with_tls_and_a_token(browser, s3, gpt2, tmp_path):
    pairs = [{"q": f"😀 {n}?", "a": " 語語", "n": n} for n in range(9)]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    keys = {"prompt_key": "q", "completion_key": "a", "fields": "n"}
    build(tmp_path / "a.jsonl", tmp_path / "pairs", tokenizer=gpt2, **keys)
    tokenreel.select(tmp_path / "pairs", out=tmp_path / "view", where="n > 6")
    np.save(tmp_path / "ids.npy", np.arange(1, 100, dtype=np.uint16))
    run_import(Import([str(tmp_path / "ids.npy")], tmp_path / "ids"))
    for name in ("pairs", "view", "ids"):
        copy_dataset(open_place(tmp_path / name), open_place(f"{s3.top}/{name}"))

    both = tmp_path / "server.pem"
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(both)
    tls = "--tls-cert", both, "--tls-key", both
    flags = "--cache", tmp_path / "cache", "--http", "127.0.0.1:0", *tls
    with Service("serve", s3.top, *flags, env=os.environ | {"TOKENREEL_TOKEN": "t"}) as server:
        url = f"https://anyone:t@{server.http}"
        text = browser.visit(url)
        assert all(w in text for w in ("A view of ../pairs", "n > 6", "n (integer)", "loss masks"))
        browser.visit(f"{url}/step")
        common = "seq_len: 5, global_batch_size: 2, shuffle: none, cut_conversations: true"
        browser.fill(Dataset="view", Settings=f"{{{common}}}", World_size=2)
        text = browser.click("Show")
        assert all(words in text for words in ("😀 7?", "n: 7", "tokens trained", "rank 1"))
        assert "�" not in text
        browser.fill(Dataset="ids")
        text = browser.click("Show")
        assert ("1 2 3 4 5" in text, "quarantine" in text) == (True, False)
