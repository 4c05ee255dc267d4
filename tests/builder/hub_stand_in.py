"""As much of the Hugging Face Hub as reading a dataset uses, on loopback."""

import functools
import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

REPO, TOKEN = "org/corpus", "hf_test_token"
UNAPPROVED = "hf_unapproved"  # a token whose owner has not accepted the terms
CONVERTED = "refs/convert/parquet"


class Hub(ThreadingHTTPServer):
    """One private dataset. `faults` are dealt to coming range requests: a status, or "cut"."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.main, self.faults, self.bytes_sent = {}, None, [], 0
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def commit(self, files):
        self.main = f"{len(self.commits) + 1:040x}"
        self.commits[self.main] = files
        return self.main

    def environment(self, home):
        address = f"http://127.0.0.1:{self.server_port}"
        return os.environ | {
            "HF_ENDPOINT": address,
            "HF_HOME": str(home),
            "HF_TOKEN": TOKEN,
            "no_proxy": "*",
        }


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        pattern = rf"(?:/api)?/datasets/{REPO}(?:/([\w-]+)/({CONVERTED}|\w+)/?(.*))?"
        match = re.fullmatch(pattern, unquote(url.path))
        if self.headers.get("Authorization") == f"Bearer {UNAPPROVED}":
            return self._send(403, b"{}", {"X-Error-Code": "GatedRepo"})
        if not match or self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self._send(401, b"{}", {"X-Error-Code": "RepoNotFound"})
        verb, revision, path = match[1] or "revision", match[2] or "main", match[3] or ""
        commit = self.server.main if revision in ("main", CONVERTED) else revision
        if commit not in self.server.commits:
            return self._send(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        files = self.server.commits[commit]
        if verb == "resolve" and path in files:
            return self._file(files[path], commit)
        entries = _entries(files)
        if verb == "revision":
            reply = {"id": REPO, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        elif verb == "paths-info":
            reply = [entries[name] for name in parse_qs(body)["paths"] if name in entries]
        elif verb == "tree" and (not path or entries.get(path, {}).get("type") == "directory"):
            deep = parse_qs(url.query).get("recursive", [""])[0].lower() == "true"
            inside = f"{re.escape(path + '/' if path else '')}{'.+' if deep else '[^/]+'}"
            reply = [entry for name, entry in entries.items() if re.fullmatch(inside, name)]
        else:
            return self._send(
                404, b"{}", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
            )
        return self._send(200, json.dumps(reply).encode(), {"Content-Type": "application/json"})

    do_HEAD = do_POST = do_GET

    def _file(self, data, commit):
        headers = {"ETag": f'"{_oid(data)}"', "X-Repo-Commit": commit}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not wanted:
            return self._send(200, data, headers)
        fault = self.server.faults.pop(0) if self.server.faults else None
        if isinstance(fault, int):
            return self._send(fault, b"{}", {})
        return self._send(206, data[int(wanted[1]) : int(wanted[2]) + 1], headers, cut=bool(fault))

    def _send(self, status, data, headers, cut=False):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.server.bytes_sent += len(data)
            self.wfile.write(data[: len(data) // 2] if cut else data)


@functools.lru_cache(maxsize=64)
def _oid(data):
    return hashlib.sha1(data).hexdigest()


def _entries(files):
    entries = {}
    for name, data in files.items():
        parts = name.split("/")
        for depth in range(1, len(parts)):
            folder = "/".join(parts[:depth])
            entries[folder] = {"type": "directory", "path": folder, "oid": "0" * 40, "size": 0}
        oid = _oid(data)
        entries[name] = {"type": "file", "path": name, "oid": oid, "size": len(data)}
    return entries
