"""What object stores and network mounts do, by their own documentation."""

import contextlib
import datetime
import errno
import fcntl
import json
import os
import ssl
import stat
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
import trustme

from tests.buckets import put
from tests.support import build, content, jsonl, make_texts, plainly, run, texts_of, write_jsonl
from tokenreel import AccessError, Loader, NotFoundError, UnavailableError
from tokenreel.builder.inputs.remote import list_objects
from tokenreel.store.remote.bucket import Bucket
from tokenreel.store.remote.cache import Cache
from tokenreel.store.remote.places import open_place
from tokenreel.store.remote.stores import forget_stores
from tokenreel.store.remote.transfer import copy_dataset


def test_a_store_that_asks_for_less_is_given_minutes(s3, monkeypatch, caplog):
    """The library's own quick retries run for real, and the pauses after them on a fast clock."""
    put(s3, "a", b"text")
    paused = []

    class Clock:
        sleep = paused.append

        @staticmethod
        def monotonic():
            return 60 * len(paused)

    monkeypatch.setattr("tokenreel.store.remote.bucket.time", Clock)
    s3.fault = lambda method, path: "refuse" if len(paused) < 4 else None
    assert Bucket(s3.top).read("a", 0, 4) == b"text"
    assert "trying for 120 s more" in caplog.text
    assert paused[3] > paused[0]
    s3.fault = lambda method, path: "refuse"
    with pytest.raises(UnavailableError, match="SlowDown"):
        Bucket(s3.top, patience=60).read("a", 0, 4)


@pytest.mark.parametrize("failing", ["GET", "PUT"])
def test_a_unit_that_outlasts_its_retries_is_run_again(s3, tmp_path, monkeypatch, capfd, failing):
    texts = make_texts(300)
    put(s3, "in/a.jsonl", jsonl(texts))
    monkeypatch.setenv("TOKENREEL_RETRY_SECONDS", "0")
    refusals = iter(range(5))  # as many as the library makes by itself

    def fault(method, path):
        working = any("tokenizer" in seen and how == "GET" for how, seen in s3.seen)
        of_unit = working and method == failing and path.endswith((".jsonl", ".tokens"))
        return "refuse" if of_unit and next(refusals, None) is not None else None

    s3.fault = fault
    build(f"{s3.top}/in", f"{s3.top}/out")
    assert "is run again" in capfd.readouterr().err
    assert texts_of(f"{s3.top}/out") == texts


def names(s3, pattern):
    return [url.removeprefix(f"{s3.top}/") for url, _ in list_objects(f"{s3.top}/{pattern}")]


def test_folder_markers_are_not_inputs(s3):
    for marker in ("in/", "in/a.parquet/", "in/empty.parquet/", "in/a.parquet_$folder$"):
        put(s3, marker, b"")
    put(s3, "in/a.parquet/part-0.parquet", b"1")
    put(s3, "in/blank.txt", b"")
    assert names(s3, "in") == ["in/a.parquet/part-0.parquet", "in/blank.txt"]
    for pattern in ("in/*.parquet", "in/a*", "in/a.parquet", "**/*.parquet"):
        assert names(s3, pattern) == ["in/a.parquet/part-0.parquet"]


def test_a_glob_lists_only_what_it_may_match_and_is_not_asked_for_as_a_key(s3):
    for (
        key
    ) in "a.txt b-1.txt b-2.csv b-3/x.txt c.txt de/1/x.txt de/2/y.txt en/1/x.txt w*.txt".split():  # noqa: SIM905
        put(s3, key, b"1")
    s3.fault = lambda method, path: (403, "AccessDenied") if "*" in unquote(path) else None
    for pattern, expected in {
        "b-*.txt": ["b-1.txt"],
        "b-?": ["b-3/x.txt"],
        "?.txt": ["a.txt", "c.txt"],
        "*/1/x.txt": ["de/1/x.txt", "en/1/x.txt"],
        "*/*/y.*": ["de/2/y.txt"],
        "[d]e/**/x.txt": ["de/1/x.txt"],
        "w*.txt": ["w*.txt"],
    }.items():
        assert names(s3, pattern) == expected, pattern
    for pattern, sign in (("b-*.txt", f"start-after={s3.prefix}/b"), ("*.txt", "delimiter=/")):
        s3.seen.clear()
        names(s3, pattern)
        [(method, path)] = s3.seen
        assert (method, sign in unquote(path)) == ("GET", True)
    with pytest.raises(NotFoundError, match="no input at"):
        names(s3, "z*")


def test_a_folder_is_listed_though_its_name_may_not_be_asked_for_as_a_key(s3):
    put(s3, "in/a.txt", b"1")
    s3.fault = lambda method, path: (403, "AccessDenied") if method == "HEAD" else None
    assert names(s3, "in") == ["in/a.txt"]
    with pytest.raises(AccessError, match="refused access"):
        names(s3, "in/a.txt")


def test_saves_of_a_growing_build_list_its_objects_once(s3, tmp_path):
    corpus = write_jsonl(tmp_path / "a.jsonl", make_texts(100))
    present = {}
    for good in (30, 60, 90):
        corpus.write_bytes(jsonl(make_texts(100)[:good]) + b"{broken\n")
        with pytest.raises(Exception, match="not valid JSON"):
            build(corpus, tmp_path / "out", unit_bytes=512)
        assert copy_dataset(open_place(tmp_path / "out"), Bucket(s3.top), present=present).files
    listings = [unquote(path) for _, path in s3.seen if "list-type" in path]
    assert sum("/manifest/" not in path for path in listings) == 1
    copy_dataset(Bucket(s3.top), open_place(tmp_path / "copy"))
    assert content(tmp_path / "copy/shards") == content(tmp_path / "out/shards")


class _Website(BaseHTTPRequestHandler):
    """A proxy that is itself the far end of every tunnel, and has one file for anyone."""

    protocol_version = "HTTP/1.1"

    def do_CONNECT(self):
        self.send_response(200)
        self.end_headers()
        self.request = self.server.tls.wrap_socket(self.request, server_side=True)
        self.setup()

    def do_GET(self):
        data = self.server.data
        self.server.signed.append("Authorization" in self.headers)
        first, last = map(int, self.headers.get("Range", f"bytes=0-{len(data) - 1}")[6:].split("-"))
        private = "private" in self.path and "Authorization" not in self.headers
        self.send_response(403 if private else 206 if "Range" in self.headers else 200)
        self.send_header("Content-Range", f"bytes {first}-{last}/{len(data)}")
        self.send_header("Content-Length", last + 1 - first)
        self.send_header("ETag", '"1"')
        self.send_header("Last-Modified", "Mon, 01 Jan 2024 00:00:00 GMT")
        self.end_headers()
        self.wfile.write(data[first : last + 1] * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.mark.skipif(sys.platform != "linux", reason="sets the trusted authority by a variable")
def test_web_urls_at_cloud_hosts_need_credentials_only_if_they_are_private(tmp_path, monkeypatch):
    hosts = "b.s3.us-east-1.amazonaws.com", "a.blob.core.windows.net", "a.r2.cloudflarestorage.com"
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with ThreadingHTTPServer(("127.0.0.1", 0), _Website) as site:
        site.tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert(*hosts, "s3.us-east-1.amazonaws.com").configure_cert(site.tls)
        site.data, site.signed = jsonl(make_texts(5)), []
        site.handle_error = lambda *_: None
        threading.Thread(target=site.serve_forever, daemon=True).start()
        variables = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        variables["HTTPS_PROXY"] = f"http://127.0.0.1:{site.server_port}"
        variables["SSL_CERT_FILE"] = str(tmp_path / "ca.pem")
        del variables["AWS_ENDPOINT_URL"]
        flags = "--tokenizer=bytes", "--workers=1", "--out"
        urls = [f"https://{host}/c/a.jsonl" for host in hosts]
        run("build", *urls, *flags, tmp_path / "public", env=variables)
        assert not any(site.signed)
        run("build", f"https://{hosts[0]}/private.jsonl", *flags, tmp_path / "own", env=variables)
        site.shutdown()
    assert texts_of(tmp_path / "public") == 3 * make_texts(5)
    assert texts_of(tmp_path / "own") == make_texts(5)


@pytest.fixture
def aws(s3, tmp_path, monkeypatch, request):
    """A folder in place of ~/.aws, with no keys in the environment."""
    if request.node.get_closest_marker("s3"):
        pytest.skip("SeaweedFS refuses keys that it does not know")
    put(s3, "a", b"text")
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "REGION"):
        monkeypatch.delenv(f"AWS_{name}")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    forget_stores()
    yield tmp_path
    forget_stores()


def test_a_profile_gives_keys_that_renew_themselves_and_a_region(s3, aws, monkeypatch):
    soon = datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=5)
    keys = {
        "Version": 1,
        "SecretAccessKey": "s",
        "SessionToken": "t",
        "Expiration": soon.isoformat(),
    }
    (aws / "keys").write_text(json.dumps(keys | {"AccessKeyId": "FIRST"}))
    profile = f"[profile lab]\nregion = eu-north-1\ncredential_process = cat {aws / 'keys'}\n"
    (aws / "config").write_text(profile)
    monkeypatch.setenv("AWS_PROFILE", "lab")
    monkeypatch.setattr("tokenreel.store.remote.stores._KEY_SECONDS", 0.5)
    assert Bucket(s3.top).read("a", 0, 4) == b"text"
    assert "Credential=FIRST/" in s3.signed[-1]
    assert "/eu-north-1/" in s3.signed[-1]
    (aws / "keys").write_text(json.dumps(keys | {"AccessKeyId": "SECOND"}))
    time.sleep(0.6)
    assert Bucket(s3.top).read("a", 0, 4) == b"text"
    assert "Credential=SECOND/" in s3.signed[-1]


def test_expired_keys_are_read_again_and_otherwise_named_as_the_cause(s3, aws):
    with pytest.raises(AccessError, match="found no AWS credentials"):
        Bucket(s3.top).find("a")
    entry = "[default]\naws_secret_access_key = s\naws_access_key_id = {}\n"
    (aws / "credentials").write_text(entry.format("OLD"))
    s3.fault = lambda method, path: (400, "ExpiredToken") if "OLD" in s3.signed[-1] else None
    for call in (lambda bucket: bucket.find("a"), lambda bucket: bucket.read("a", 0, 4)):
        with pytest.raises(AccessError, match="have probably expired"):
            call(Bucket(s3.top))
    (aws / "credentials").write_text(entry.format("NEW"))
    assert Bucket(s3.top).read("a", 0, 4) == b"text"


@pytest.fixture(params=["nfs", "no locks"])
def mount(request, monkeypatch):
    """This process sees the errors that flock(2), fsync(2) and link(2) give on such mounts."""
    flock, fsync, link = fcntl.flock, os.fsync, os.link

    def lock(file, operation):
        if request.param == "no locks":
            raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
        if fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        flock(file, operation)

    def sync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        fsync(descriptor)

    monkeypatch.setattr(fcntl, "flock", lock)
    monkeypatch.setattr(os, "fsync", sync)
    monkeypatch.setattr(os, "link", lambda *paths: (link(*paths), link(*paths)))  # sent twice


def test_building_copying_and_caching_work_on_network_mounts(s3, mount, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENREEL_CACHE", str(tmp_path / "cache"))
    build(write_jsonl(tmp_path / "a.jsonl", make_texts(200)), tmp_path / "data", unit_bytes=4096)
    assert texts_of(tmp_path / "data") == make_texts(200)
    for target in (tmp_path / "copy", s3.top):
        copy_dataset(open_place(tmp_path / "data"), open_place(target))
    assert content(tmp_path / "copy") == content(tmp_path / "data")
    options = {"seq_len": 32, "global_batch_size": 64, "device": "numpy"}
    assert plainly(Loader(s3.top, **options)) == plainly(Loader(tmp_path / "data", **options))
    assert list(tmp_path.glob("cache/buckets/files/*-0"))


def test_a_cache_tells_a_live_download_from_a_dead_one_on_network_mounts(mount, tmp_path):
    cache, (first, second, dead) = Cache(tmp_path, 10), (letter * 64 for letter in "abc")
    (tmp_path / f"{dead}.part").write_bytes(bytes(8))
    os.utime(tmp_path / f"{dead}.part", (0, 0))

    def blocks():
        assert cache.add(first, 6, [b"wrong!"]) is None
        assert cache.add(second, 6, [b"no room"]) is None
        yield b"tokens"

    cache.add(first, 6, blocks()).close()
    with contextlib.closing(cache.open(first, 6)) as file:
        assert file.read() == b"tokens"
    assert sorted(path.name for path in tmp_path.iterdir()) == [first, "lock"]
