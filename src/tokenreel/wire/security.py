"""Tokens and certificates, for both ends of a connection."""

import hmac
import ipaddress
import os
import re
import socket
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from tokenreel.errors import UsageError

_File = str | os.PathLike[str] | None


@dataclass(frozen=True, kw_only=True)
class Tls:
    """PEM files. `ca` vouches for the other end; `cert` and `key` identify this one.

    A client with no `ca` trusts the usual public authorities. A server with one requires a client
    certificate.
    """

    ca: _File = None
    cert: _File = None
    key: _File = None


def load_tls(tls: Tls) -> ssl.SSLContext:
    """Loading the files also checks them, which gRPC does without saying what is wrong."""
    if bool(tls.cert) != bool(tls.key):
        raise UsageError("TLS needs a certificate and its key together. Give both.")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        if tls.cert:
            context.load_cert_chain(tls.cert, tls.key, password="")
        if tls.ca:
            context.load_verify_locations(tls.ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except OSError as error:
        files = ", ".join(os.fspath(file) for file in (tls.ca, tls.cert, tls.key) if file)
        raise UsageError(
            f"cannot load the TLS files {files}: {error.strerror}. They must be PEM, and the "
            "key must be the certificate's, without a passphrase."
        ) from None
    return context


def read_tls(tls: Tls) -> tuple[bytes | None, bytes | None, bytes | None]:
    """The contents of `ca`, `key` and `cert`."""
    load_tls(tls)
    ca, key, cert = (Path(f).read_bytes() if f else None for f in (tls.ca, tls.key, tls.cert))
    return ca, key, cert


@dataclass(frozen=True)
class Security:
    """The token and the certificates of one end of a connection."""

    token: str | None = field(default=None, repr=False)
    tls: Tls | None = None

    @classmethod
    def find(
        cls, token: str | None = None, tls: Tls | None = None, token_file: _File = None
    ) -> "Security":
        """What is not given comes from the TOKENREEL_TOKEN and TOKENREEL_TLS variables."""
        if not token and not token_file:
            token, token_file = (
                os.environ.get("TOKENREEL_TOKEN"),
                os.environ.get("TOKENREEL_TOKEN_FILE"),
            )
        if token_file and not token:
            try:
                token = Path(token_file).read_text("utf-8-sig", "replace").strip()
            except OSError as error:
                raise UsageError(
                    f"cannot read the token in {token_file}: {error.strerror}."
                ) from None
            if not token:
                raise UsageError(f"the token file {token_file} is empty. Put the token in it.")
        if token and not (isinstance(token, str) and re.fullmatch(r"[!-~]{1,4096}", token)):
            raise UsageError(
                "a token must be printable ASCII with no spaces. Try `openssl rand -hex 32`."
            )
        if tls is None:
            files = {
                name: os.environ.get(f"TOKENREEL_TLS_{name.upper()}")
                for name in ("ca", "cert", "key")
            }
            tls = Tls(**files) if any(files.values()) else None
        elif not isinstance(tls, Tls):
            raise UsageError("`tls` takes a tokenreel.Tls, such as Tls(ca='ca.pem').")
        if tls:
            load_tls(tls)
        return cls(token or None, tls)

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return (("authorization", f"Bearer {self.token}"),) if self.token else ()

    def admits(self, authorization: str | bytes) -> bool:
        scheme, _, offered = os.fsencode(authorization).partition(b" ")
        return not self.token or (
            hmac.compare_digest(offered, self.token.encode()) and scheme.lower() == b"bearer"
        )

    def check_server(self, host: str, insecure: bool) -> None:
        if self.tls and not self.tls.cert:
            raise UsageError("a server needs its own certificate. Give --tls-cert and --tls-key.")
        if not (self.token or self.tls or insecure or _is_loopback(host)):
            raise UsageError(
                f"listening on {host} would let anyone who can reach it in. Set TOKENREEL_TOKEN, "
                "or use --tls-cert and --tls-key; on a network that you trust, pass --insecure."
            )


def _is_loopback(host: str) -> bool:
    found = socket.getaddrinfo(host.strip("[]"), None)
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)
