"""Connects to a bucket through obstore, and gives the library's errors their meaning."""

import contextlib
import datetime
import functools
import os
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from tokenreel.errors import (
    AccessError,
    DataError,
    NotFoundError,
    Outage,
    TokenreelError,
    UnavailableError,
    UsageError,
    require,
)
from tokenreel.extras import needs

_OPTIONS: Any = {
    "allow_http": True,  # only if the URL or the endpoint asks for it
    "timeout": "300s",
    "read_timeout": "60s",
}
_QUICK_RETRIES: Any = {"max_retries": 4, "retry_timeout": datetime.timedelta(seconds=10)}
_KEY_SECONDS = 60.0  # by default a key is used for 30 minutes, however soon it expires
_STATUS = re.compile(r"status code: (\d{3})")
_CHECK = "Check the network, AWS_ENDPOINT_URL and AWS_REGION; the same command then carries on."


class Faltering(Outage):
    """The store is there, but asks for less, has failed inside, or broke off a reply."""


class Expired(AccessError):
    """The credentials were good once."""


def split_url(url: str) -> tuple[str, str]:
    """The bucket or host, and the path in it."""
    scheme, _, rest = url.partition("://")
    host, _, path = rest.partition("/")
    return f"{scheme}://{host}", path


def is_cloud_website(url: str) -> bool:
    """Whether it is a web URL at a cloud store's own host, which may or may not be public."""
    return url.startswith("https:") and _obstore().parse_scheme(split_url(url)[0]) != "http"


def store_at(url: str, public: bool = False) -> Any:
    """With `public`, it is read as any web server is, with no credentials."""
    check_process()
    return _store(url, public)


def check_process() -> None:
    """The library's threads do not survive a fork, and using it then would hang."""
    require(
        _first_process() == os.getpid(),
        "a bucket cannot be read after a fork. Give the DataLoader "
        "multiprocessing_context='spawn', or read a local copy.",
    )


@functools.cache
def _first_process() -> int:
    return os.getpid()


def forget_stores() -> None:
    """Look for credentials and endpoints afresh."""
    _store.cache_clear()
    _aws_settings.cache_clear()


@functools.lru_cache(maxsize=256)
def _store(url: str, public: bool) -> Any:
    obstore = _obstore()
    top, path = split_url(url)
    make = obstore.store.HTTPStore.from_url if public else obstore.store.from_url
    signed = os.environ.get("AWS_SKIP_SIGNATURE", "").lower() not in ("1", "true", "on", "yes", "y")
    on_aws = not public and obstore.parse_scheme(top) == "s3"
    settings = _aws_settings() if on_aws and signed else {}
    return make(
        f"{top}/{quote(path)}", client_options=_OPTIONS, retry_config=_QUICK_RETRIES, **settings
    )


@functools.lru_cache(maxsize=1)
def _aws_settings() -> dict[str, Any]:
    """From the usual chain: variables, profiles, SSO, and the machine's role."""
    with needs("cloud"):
        import botocore.exceptions
        import botocore.session
        from obstore.auth.boto3 import Boto3CredentialProvider
    session = botocore.session.Session()
    try:
        if not (credentials := session.get_credentials()):
            raise botocore.exceptions.NoCredentialsError
        credentials.get_frozen_credentials()
        profile = session.get_scoped_config()
    except Exception as error:  # botocore has no one base for these
        raise _no_credentials(error) from None
    provider: Any = Boto3CredentialProvider(session, ttl=datetime.timedelta(seconds=_KEY_SECONDS))
    provider.refresh_threshold = provider.ttl / 6
    for key, own_key, variables in (
        ("region", "region", ("AWS_REGION", "AWS_DEFAULT_REGION")),
        ("endpoint_url", "endpoint", ("AWS_ENDPOINT_URL", "AWS_ENDPOINT", "AWS_ENDPOINT_URL_S3")),
    ):
        if key in profile and not any(map(os.environ.get, variables)):
            provider.config[own_key] = profile[key]
    return {"credential_provider": provider}


def _no_credentials(reason: object) -> AccessError:
    return AccessError(
        f"found no AWS credentials that work: {str(reason).rstrip('.')}. Set AWS_PROFILE, or "
        "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY; or for a public bucket, "
        "AWS_SKIP_SIGNATURE=true."
    )


@functools.cache
def _obstore() -> Any:
    with needs("cloud"):
        import obstore.exceptions
        import obstore.store
    return obstore


@contextlib.contextmanager
def translating(what: str) -> Iterator[None]:
    """`what` is the URL that is asked for."""
    exceptions = _obstore().exceptions
    try:
        yield
    except TokenreelError:
        raise
    except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
        raise FileExistsError(what) from None
    except (exceptions.BaseError, OSError, ValueError) as error:
        denied = exceptions.PermissionDeniedError, exceptions.UnauthenticatedError
        raise _meaning(what, error, isinstance(error, denied)) from None


def _meaning(what: str, error: Exception, denied: bool) -> TokenreelError:
    said = " ".join(str(error).partition("Debug source")[0].split())
    status = int(match[1]) if (match := _STATUS.search(said)) else 0
    if isinstance(error, FileNotFoundError) or "NoSuchBucket" in said:
        return NotFoundError(f"there is no {what}. Check the bucket and the path.")
    if "empty path segment" in said:
        return UsageError(f"a name at or under {what} has // in it. Rename it.")
    # A reply to HEAD has no body to say why.
    if re.search("ExpiredToken|TokenRefreshRequired", said) or (status == 400 and "HEAD" in said):
        return Expired(
            f"the store refused the credentials for {what}, which have probably expired. Renew "
            "them, or set AWS_PROFILE to a profile that renews itself; the same command then "
            "carries on."
        )
    if "External AWS credential provider" in said:
        return _no_credentials(said[:300])
    if denied or status in (401, 403):
        return AccessError(
            f"the store refused access to {what}. Check the credentials, such as AWS_PROFILE, or "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    if status == 416:
        return DataError(f"{what} is shorter than it should be. Push a good copy with --force.")
    message = f"cannot reach {what}: {said[:300]}. {_CHECK}"
    if status >= 500 or status in (408, 429) or re.search("RequestTimeout|(?i:body)", said):
        return Faltering(message)
    return Outage(message) if "HTTP error" in said else UnavailableError(message)
