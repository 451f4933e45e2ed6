"""Makes the obstore client for a URL."""

from __future__ import annotations

import os
import re
from typing import Any

from tpose.core.errors import TposeError, UsageError
from tpose.storage.locations import Location

WEB, _BUCKETS = ("http", "https"), ("s3", "gs")


def scheme_of(location: Location) -> str:
    """The kind of a URL, such as s3."""
    return location.path.partition("://")[0].lower()


def connect(location: Location, retry: dict[str, Any] | None) -> Any:
    """A new obstore client, with credentials that are loaded anew. `retry` is its retry_config."""
    scheme, rest = scheme_of(location), location.path.partition("://")[2]
    if scheme not in (*WEB, *_BUCKETS):
        raise UsageError(
            f"{location} is not a kind of URL that tpose knows.", "Use s3, gs or https."
        )
    try:
        from obstore import store
    except ImportError:
        raise TposeError(
            f"{location} is in an object store, and that needs obstore.",
            "Install tpose's cloud extra: pip install '.[cloud]' in a clone.",
        ) from None
    options: dict[str, Any] = {"retry_config": retry} if retry else {}
    if scheme in WEB:
        url = f"{scheme}://{rest}"
        return store.HTTPStore.from_url(url, client_options={"allow_http": True}, **options)
    if location.file_label != location.path:
        raise UsageError(
            f"{location} is given with credentials or a query in it.",
            "Put credentials and settings in the environment.",
        )
    # As for the providers' own tools, the rest is a key and no URL: # and % stand for themselves.
    bucket, _, prefix = rest.partition("/")
    if not re.fullmatch(r"[\w.-]+", bucket, re.ASCII) or (
        prefix and {"", ".", ".."} & set(prefix.split("/"))
    ):
        raise UsageError(
            f"{location} is not a bucket and a path in it.",
            f"Write it like {scheme}://bucket/a.zarr.",
        )
    if scheme == "gs":
        return store.GCSStore(bucket, prefix=prefix or None, **options)
    # Allow an http:// endpoint. Within `client_options`, this would override the environment's.
    options["allow_http"] = True
    return store.S3Store(bucket, prefix=prefix or None, **options, **_aws_profile())


def _aws_profile() -> dict[str, Any]:
    """Options for the user's AWS profile, since obstore itself reads only the environment."""
    files = (
        os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
        os.environ.get("AWS_CONFIG_FILE", "~/.aws/config"),
    )
    has_files = any(os.path.exists(os.path.expanduser(path)) for path in files)
    in_environment = os.environ.keys() & {"AWS_ACCESS_KEY_ID", "AWS_SKIP_SIGNATURE"}
    if in_environment or not (has_files or "AWS_PROFILE" in os.environ):
        return {}
    import boto3
    from obstore.auth.boto3 import Boto3CredentialProvider

    session = boto3.Session()
    options: dict[str, Any] = {"credential_provider": Boto3CredentialProvider(session)}
    endpoint = session.client("s3").meta.endpoint_url
    if not endpoint.endswith(".amazonaws.com"):
        options["endpoint"] = endpoint
    return options
