"""A service's HTTP port, for metrics and pages. It has the gRPC port's token and TLS."""

import base64
import contextlib
import ipaddress
import os
import re
import socket
import socketserver
import threading
import time
from collections.abc import Callable
from email import policy
from email.parser import BytesParser
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlsplit

from tokenreel.wire.logs import log
from tokenreel.wire.security import Security, load_tls

_HEADERS = {
    # No script runs and nothing else is fetched, whatever a corpus holds.
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; form-action 'self'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_LINGER_SECONDS = 1
_LARGEST_FORM = 2**24
_TOO_LARGE = "That is over 16 MiB. Upload the loader's state as JSON, and not a whole checkpoint."
_TOO_LONG = "URI Too Long", "Upload a long state as a file, in the step viewer"


class Reply(NamedTuple):
    """The answer to an HTTP request."""

    body: str
    status: int = 200
    kind: str = "text/plain"


class PageRequest(NamedTuple):
    """A GET or a POST. Neither changes anything."""

    path: str
    fields: dict[str, str]  # of the query and the form; a file's name is under "FIELD.name"


Pages = Callable[[PageRequest], Reply]


def serve_http(listener: socket.socket, security: Security, pages: Pages) -> None:
    """Answer requests from threads."""
    context = load_tls(security.tls) if security.tls else None
    # Without a check, a web site could point its own name at loopback, and read the corpus.
    # In a container, the listener is on every address even if its port is published on loopback.
    listens_locally = _is_local(listener.getsockname()[0])
    on_loopback = listens_locally or os.environ.get("TOKENREEL_LOCAL_PAGE")
    local_only = not (security.token or context) and on_loopback

    class Handler(BaseHTTPRequestHandler):
        timeout = 10
        responses = {**BaseHTTPRequestHandler.responses, HTTPStatus.REQUEST_URI_TOO_LONG: _TOO_LONG}

        def do_GET(self) -> None:
            try:
                body, status, kind = self._reply()
            except Exception:
                log.exception("bug", extra={"fields": {"method": self.command}})
                body, status, kind = Reply("The server met a bug. See its log.", 500)
            data = body.encode(errors="replace")
            self.send_response(status)
            headers = {"Content-Type": f"{kind}; charset=utf-8", "Content-Length": str(len(data))}
            if status == 401:
                headers["WWW-Authenticate"] = 'Basic realm="tokenreel"'
            for name, value in (_HEADERS | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

        def do_POST(self) -> None:
            """Closing with a refused form unread would reset the connection, and lose the reply."""
            self.do_GET()
            self.connection.settimeout(_LINGER_SECONDS)
            deadline = time.monotonic() + self.timeout
            while time.monotonic() < deadline and self.connection.recv(2**16):
                pass

        def _reply(self) -> Reply:
            if not security.admits(_as_bearer(self.headers.get("Authorization", ""))):
                return Reply("Give the token as a password, or as Authorization: Bearer TOKEN", 401)
            scraped = self.path == "/metrics" and not listens_locally
            if local_only and not scraped and not _is_local(self.headers.get("Host", "localhost")):
                return Reply("Without a token, ask for localhost or its address.", 403)
            url = urlsplit(self.path)
            length = self.headers.get("Content-Length", "0")
            if not re.fullmatch(r"[0-9]{1,12}", length) or int(length) > _LARGEST_FORM:
                return Reply(_TOO_LARGE, 413)
            form = _form(self.headers.get("Content-Type", ""), self.rfile.read(int(length)))
            return pages(PageRequest(url.path, dict(parse_qsl(url.query)) | form))

        def log_message(self, *_: Any) -> None:
            """Requests are not worth a line each."""

    class Server(socketserver.ThreadingTCPServer):
        daemon_threads = True

        def finish_request(self, request: Any, address: Any) -> None:
            with contextlib.suppress(OSError):  # the client left, or failed the handshake
                request.settimeout(Handler.timeout)
                with context.wrap_socket(request, server_side=True) if context else request as peer:
                    Handler(peer, address, self)

    server = Server(("", 0), Handler, bind_and_activate=False)
    server.socket.close()
    server.socket = listener
    threading.Thread(target=server.serve_forever, daemon=True).start()


def _form(kind: str, body: bytes) -> dict[str, str]:
    if not kind.startswith("multipart/form-data"):
        return dict(parse_qsl(body.decode(errors="replace")))
    head = f"Content-Type: {kind}\r\n\r\n".encode(errors="replace")
    fields = {}
    for part in BytesParser(policy=policy.HTTP).parsebytes(head + body).iter_parts():
        name = str(part.get_param("name", "", "content-disposition"))
        data = part.get_payload(decode=True)
        fields[name] = data.decode("utf-8-sig", "replace") if isinstance(data, bytes) else ""
        fields[f"{name}.name"] = part.get_filename("")
    return fields


def _as_bearer(authorization: str) -> str | bytes:
    """A browser sends the token as the password of any user."""
    scheme, _, encoded = authorization.partition(" ")
    with contextlib.suppress(ValueError):
        if scheme.lower() == "basic":
            return b"Bearer " + base64.b64decode(encoded).partition(b":")[2]
    return authorization


def _is_local(host: str) -> bool:
    try:
        name = host if host == "::1" else urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
