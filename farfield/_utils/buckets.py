"""Reaching S3, for stores and for data sets alike. obstore finds the credentials."""

import contextlib
import os
import re
from collections.abc import Iterator
from datetime import timedelta

from obstore.exceptions import BaseError, PermissionDeniedError, UnauthenticatedError
from obstore.store import S3Store

from farfield.errors import FarfieldError, StoreError, TransientError

RETRY_TIMEOUT = timedelta(seconds=60)
"""How long a request is retried. S3 answers 503 while it scales up, which takes tens of seconds."""

_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_REFUSED = "access was refused. Check the AWS_* variables, and that they allow this."
_RENEW = "Renew the credentials in the AWS_* variables, and run again: finished work is kept."
_PERMANENT_ERRORS = {
    "NoSuchBucket": "the bucket does not exist. Create it first.",
    "ExpiredToken": f"the session token has expired. {_RENEW}",
    "TokenRefreshRequired": f"the session token has expired. {_RENEW}",
    "InvalidToken": f"the session token is not valid. {_RENEW}",
    "AuthorizationHeaderMalformed": "the bucket is in another region. Set AWS_REGION to its own.",
    "RequestTimeTooSkewed": "this machine's clock is too far from the service's. Set it right.",
    "EntityTooLarge": "the object is larger than the service accepts.",
}


def open_bucket(address: str) -> tuple[S3Store, str]:
    """Open the bucket of `s3://bucket/prefix`, and return it with the prefix."""
    bucket, _, prefix = address.removeprefix("s3://").partition("/")
    endpoint = next((os.environ[name] for name in _ENDPOINT_VARIABLES if os.environ.get(name)), None)
    store = S3Store(
        bucket,
        config={"endpoint": endpoint} if endpoint else None,
        client_options={"allow_http": bool(endpoint and endpoint.startswith("http://")), "timeout": "300s"},
        retry_config={
            "max_retries": 1000,  # so that only the time limits them
            "retry_timeout": RETRY_TIMEOUT,
            "backoff": {"init_backoff": RETRY_TIMEOUT / 600, "max_backoff": RETRY_TIMEOUT / 10, "base": 3},
        },
    )
    return store, prefix.strip("/")


@contextlib.contextmanager
def explained(action: str) -> Iterator[None]:
    """Turn obstore's errors into farfield's. `action` completes "Cannot ..."."""
    try:
        yield
    except (BaseError, FileNotFoundError) as error:
        raise _translate(error, action) from None


def _translate(error: Exception, action: str) -> FarfieldError:
    """Build a `StoreError` for a permanent failure, or else a `TransientError`, without any secret."""
    text = str(error).partition("\n\nDebug source")[0]
    tag = re.search(r"<Code>(\w+)</Code>", text)
    code = tag[1] if tag else ""
    if code in _PERMANENT_ERRORS:
        return StoreError(f"Cannot {action}: {_PERMANENT_ERRORS[code]}")
    # For a listing, obstore leaves the status in the text of a generic error.
    if isinstance(error, PermissionDeniedError | UnauthenticatedError) or "403 Forbidden" in text:
        return StoreError(f"Cannot {action}: {_REFUSED}")
    if "400 Bad Request" in text and not code:  # the reply to a HEAD request has no body
        return StoreError(
            f"Cannot {action}: the service refused the request without a reason, as S3 does when a session "
            f"token has expired or AWS_REGION is wrong. {_RENEW}"
        )
    if "503 Service Unavailable" in text:
        return TransientError(
            f"Cannot {action}: the service was still busy (503 {code or 'Service Unavailable'}) after "
            f"{RETRY_TIMEOUT.total_seconds():.0f} s. Try again later, or with fewer workers."
        )
    cause = re.split(r"<\?xml|<Error>", text)[0] + code  # services echo access keys in the rest
    for name in _SECRET_VARIABLES:
        if secret := os.environ.get(name):
            cause = cause.replace(secret, "***")
    return TransientError(f"Cannot {action}: {cause}")
