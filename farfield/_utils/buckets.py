"""Reaching S3, for stores and for data sets alike. Credentials come only from the environment."""

import contextlib
import os
import re
from collections.abc import Iterator
from datetime import timedelta

from obstore.exceptions import BaseError, PermissionDeniedError, UnauthenticatedError
from obstore.store import S3Store

from farfield.errors import StoreError, TransientError

_SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")


def open_bucket(address: str) -> tuple[S3Store, str]:
    """The bucket of `s3://bucket/prefix`, and the prefix."""
    bucket, _, prefix = address.removeprefix("s3://").partition("/")
    endpoint = next(
        filter(None, map(os.environ.get, ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"))), None
    )
    store = S3Store(
        bucket,
        config={"endpoint": endpoint} if endpoint else None,
        client_options={"allow_http": bool(endpoint and endpoint.startswith("http://")), "timeout": "300s"},
        retry_config={"max_retries": 5, "retry_timeout": timedelta(seconds=60)},
    )
    return store, prefix.strip("/")


@contextlib.contextmanager
def explained(action: str) -> Iterator[None]:
    """Turn obstore's errors into ours. Services echo access keys in their replies, so those are removed."""
    try:
        yield
    except (PermissionDeniedError, UnauthenticatedError):
        raise StoreError(
            f"Cannot {action}: access was refused. Check the AWS_* variables, and that they allow this."
        ) from None
    except (BaseError, FileNotFoundError) as error:
        if "NoSuchBucket" in str(error):
            raise StoreError(f"Cannot {action}: the bucket does not exist. Create it first.") from None
        cause = re.split(r"\n\nDebug source|<\?xml", str(error))[0]
        for secret in filter(None, map(os.environ.get, _SECRET_VARIABLES)):
            cause = cause.replace(secret, "***")
        raise TransientError(f"Cannot {action}: {cause}") from None
