"""The web page, over plain HTTP. test_browser.py uses it as a person would."""

import base64
import http.client
import json
import os
from urllib.parse import urlencode

import pytest

from tests.browser import Page
from tests.support import Service, build

HOSTILE = "</pre></textarea><script>document.title='ran'</script><img src=//x>\"'&amp;\x1b"
SHOWN = HOSTILE.replace("\x1b", "\\x1b")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    top = tmp_path_factory.mktemp("web")
    records = (json.dumps({"id": HOSTILE + str(i), "text": HOSTILE}) + "\n" for i in range(30))
    (top / "<i>.jsonl").write_text("".join(records))
    build(top / "<i>.jsonl", top / "root" / "odd")
    flags = "--http", "127.0.0.1:0", "--workers", 2
    with Service(
        "serve", top / "root", *flags, env=os.environ | {"TOKENREEL_TOKEN": "t"}
    ) as server:
        server.http, server.top = server.stdout.readline().split()[-1], top
        yield server


def get(address, path, **headers):
    connection = http.client.HTTPConnection(address)
    connection.request("GET", path, headers=headers or {"Authorization": "Bearer t"})
    reply = connection.getresponse()
    return reply.status, Page(reply.read().decode())


def test_every_page_needs_the_token(site):
    def basic(password):
        return {"Authorization": f"Basic {base64.b64encode(password).decode()}"}

    for path in ("/", "/runs", "/step", "/documents?dataset=odd", "/metrics"):
        assert get(site.http, path, **basic(b"anyone:t"))[0] == 200
        for headers in ({"Accept": "*/*"}, basic(b"t:wrong"), {"Authorization": "Basic \xe9"}):
            assert get(site.http, path, **headers)[0] == 401


def test_without_a_token_other_host_names_are_refused(root):
    with Service("serve", root, "--http", "127.0.0.1:0") as server:
        address = server.stdout.readline().split()[-1]
        assert get(address, "/", Host="localhost:1")[0] == 200
        assert get(address, "/", Host="example.test")[0] == 403


def test_links_stay_inside_and_lead_somewhere(site):
    seen, coming = set(), ["/"]
    while coming and len(seen) < 40:
        seen.add(path := coming.pop(0))
        status, page = get(site.http, path)
        assert status == 200
        assert not page.tags & {"script", "img", "link"}
        assert all(link.startswith("/") and not link.startswith("//") for link in page.links)
        coming += [link for link in page.links if link not in seen and link not in coming]
    assert {path.partition("?")[0] for path in seen} >= {"/runs", "/step", "/documents"}


def test_bad_queries_get_a_reason(site):
    for path, query, expected, reason in (
        ("/nothing", {}, 404, "no page"),
        ("/documents", {"dataset": "../odd"}, 400, "cannot name a dataset"),
        ("/documents", {"dataset": "odd", "source": HOSTILE}, 404, "has no source"),
        ("/documents", {"dataset": "odd", "first": "-1"}, 400, "whole number"),
        ("/step", {"dataset": "odd", "settings": HOSTILE}, 400, "“Settings”"),
        (
            "/step",
            {"dataset": "odd", "settings": "{seq_len: 4, global_batch_size: 1}", "step": 10**17},
            400,
            "no step",
        ),
        ("/step", {"dataset": "odd", "settings": "a" * 70_000}, 414, "Upload a long state"),
        ("/step", {"dataset": "odd", "settings": "weights: &a {a: *a}"}, 400, "YAML alias"),
        ("/step", {"dataset": "odd", "run": "gone"}, 404, "no longer knows"),
    ):
        status, page = get(site.http, f"{path}?{urlencode(query)}")
        assert (status, reason in page.text, "script" in page.tags) == (expected, True, False)


@pytest.mark.parametrize(("token", "status"), [("t", 413), ("wrong", 401)])
def test_a_large_upload_that_is_refused_gets_its_reply(site, token, status):
    connection = http.client.HTTPConnection(site.http)
    connection.request("POST", "/step", bytes(2**25), {"Authorization": f"Bearer {token}"})
    assert connection.getresponse().status == status
