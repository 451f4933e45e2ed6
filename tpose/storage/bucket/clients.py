"""Makes the client for a URL: obstore's for a bucket, and a `WebClient` for a web server."""

from __future__ import annotations

import functools
import os
import re
from typing import Any

from tpose.core import extras
from tpose.core.errors import TposeError, UsageError
from tpose.storage.locations import Location

WEB, _BUCKETS = ("http", "https"), ("s3", "gs")


def scheme_of(location: Location) -> str:
    """The kind of a URL, such as s3."""
    return location.path.partition("://")[0].lower()


def root_of(location: Location) -> tuple[Location, str]:
    """The bucket and the key of a URL; or the web server, and the path with its query."""
    if scheme_of(location) not in WEB:
        _check_key(location)
    scheme, _, rest = location.path.partition("://")
    host, key = re.fullmatch(r"([^/?]*)/?(.*)", rest, re.DOTALL).groups()  # type: ignore[union-attr]
    return Location(f"{scheme}://{host}"), key


def _check_key(location: Location) -> None:
    if location.file_label != location.path:
        raise UsageError(
            f"{location} is given with credentials or a query in it.",
            "Put credentials and settings in the environment.",
        )
    # As for the providers' own tools, the rest is a key and no URL: # and % stand for themselves.
    bucket, _, prefix = location.path.partition("://")[2].partition("/")
    if not re.fullmatch(r"[\w.-]+", bucket, re.ASCII) or (
        prefix and {"", ".", ".."} & set(prefix.split("/"))
    ):
        raise UsageError(
            f"{location} is not a bucket and a path in it.",
            f"Write it like {scheme_of(location)}://bucket/a.zarr.",
        )


def connect(location: Location, retry: dict[str, Any] | None) -> Any:
    """A new client, with credentials that are loaded anew. `retry` is obstore's retry_config."""
    scheme, rest = scheme_of(location), location.path.partition("://")[2]
    if scheme not in (*WEB, *_BUCKETS):
        raise UsageError(
            f"{location} is not a kind of URL that tpose knows.", "Use s3, gs or https."
        )
    if scheme in WEB:
        extras.require("urllib3", str(location))
        from tpose.storage.bucket.web import WebClient

        return WebClient(f"{scheme}://{rest}", outlasts_outages=bool(retry))
    extras.require("obstore", str(location))
    from obstore import store

    options: dict[str, Any] = {"retry_config": retry} if retry else {}
    _check_key(location)
    bucket, _, prefix = rest.partition("/")
    if scheme == "gs":
        return store.GCSStore(bucket, prefix=prefix or None, **options)
    # Allow an http:// endpoint. Within `client_options`, this would override the environment's.
    options["allow_http"] = True
    extras.require("botocore", str(location))
    return store.S3Store(bucket, prefix=prefix or None, **options, **_s3_settings(location))


def _session() -> tuple[Any, str]:
    """A new session of botocore, and its region."""
    import botocore.session

    session = botocore.session.Session()
    session.register_component("data_loader", _service_descriptions())
    # botocore reads only AWS_DEFAULT_REGION. Amazon's other tools put AWS_REGION before it.
    region = os.environ.get("AWS_REGION") or session.get_config_variable("region") or "us-east-1"
    return session, region


def _skips_signature() -> bool:
    return os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in ("1", "true", "on", "yes", "y")


def boto_client(location: Location) -> Any:
    """botocore's client for the endpoint that obstore uses."""
    import botocore.config

    session, region = _session()
    config = botocore.config.Config(
        signature_version=botocore.UNSIGNED if _skips_signature() else None,
        retries={"mode": "standard", "max_attempts": 10},
        request_checksum_calculation="when_required",  # many servers besides Amazon's know none
    )
    endpoint = _s3_settings(location).get("endpoint") or os.environ.get("AWS_ENDPOINT")
    return session.create_client("s3", region, endpoint_url=endpoint, config=config)


def _s3_settings(location: Location) -> dict[str, Any]:
    """The region, endpoint and credentials that boto3 would use. obstore knows no profiles."""
    import botocore.config
    from obstore.auth.boto3 import Boto3CredentialProvider

    session, region = _session()
    unsigned = botocore.config.Config(signature_version=botocore.UNSIGNED)
    endpoint = session.create_client("s3", region, config=unsigned).meta.endpoint_url
    settings: dict[str, Any] = {"region": region}
    if endpoint not in ("https://s3.amazonaws.com", f"https://s3.{region}.amazonaws.com"):
        settings["endpoint"] = endpoint
    if _skips_signature():
        return settings
    if (credentials := session.get_credentials()) is None:
        raise TposeError(
            f"there are no credentials for {location}.",
            "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE; "
            "for a public bucket, set AWS_SKIP_SIGNATURE=true.",
        )
    if credentials.method != "env":  # obstore reads those itself, without calling into Python
        settings["credential_provider"] = Boto3CredentialProvider(session)
    return settings


@functools.cache
def _service_descriptions() -> Any:
    """One loader for all sessions, since parsing the description of S3 takes most of their time."""
    import botocore.loaders

    return botocore.loaders.create_loader()
