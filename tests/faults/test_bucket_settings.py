"""S3 settings are resolved as boto3 does it. Signing a URL shows them, and sends nothing."""

import os
from datetime import timedelta
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import obstore
import pytest

from tpose.storage.bucket.clients import connect
from tpose.storage.locations import Location

KEYS = {"ACCESS_KEY_ID": "env-key", "SECRET_ACCESS_KEY": "made-up"}
CONFIG = """
[default]
region = eu-west-1
endpoint_url = https://private.invalid
aws_access_key_id = default-key
aws_secret_access_key = made-up
[profile lab]
region = us-west-2
services = lab
aws_access_key_id = lab-key
aws_secret_access_key = made-up
[services lab]
s3 =
  endpoint_url = https://bucket.vpce-1.s3.us-west-2.vpce.amazonaws.com
[profile plain]
region = eu-north-1
"""
VPC = "bucket.vpce-1.s3.us-west-2.vpce.amazonaws.com"


@pytest.mark.parametrize(
    ("settings", "host", "key", "region"),
    [
        ({}, "private.invalid", "default-key", "eu-west-1"),
        (KEYS, "private.invalid", "env-key", "eu-west-1"),
        ({"REGION": "ap-south-1"}, "private.invalid", "default-key", "ap-south-1"),
        ({"DEFAULT_REGION": "ap-south-1"}, "private.invalid", "default-key", "ap-south-1"),
        ({"ENDPOINT_URL": "https://a.invalid"}, "a.invalid", "default-key", "eu-west-1"),
        ({"ENDPOINT_URL_S3": "https://b.invalid"} | KEYS, "b.invalid", "env-key", "eu-west-1"),
        ({"PROFILE": "lab"}, VPC, "lab-key", "us-west-2"),
        ({"PROFILE": "plain"} | KEYS, "s3.eu-north-1.amazonaws.com", "env-key", "eu-north-1"),
        ({"SKIP_SIGNATURE": "false"}, "private.invalid", "default-key", "eu-west-1"),
    ],
)
def test_each_setting_comes_from_the_environment_or_else_the_profile(
    monkeypatch, settings, host, key, region
):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    Path("config").write_text(CONFIG)
    files = {"CONFIG_FILE": "config", "SHARED_CREDENTIALS_FILE": "none"}
    for name, value in (files | {"EC2_METADATA_DISABLED": "true"} | settings).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    client = connect(Location("s3://bucket/a.zarr"), None)
    url = urlsplit(obstore.sign(client, "GET", "zarr.json", timedelta(minutes=1)))
    signer = parse_qs(url.query)["X-Amz-Credential"][0].split("/")
    assert (url.netloc, signer[0], signer[2]) == (host, key, region)
