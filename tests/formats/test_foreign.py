"""Well-known formats that tpose does not read are named."""

from pathlib import Path

import pytest
from PIL import Image


@pytest.mark.parametrize(
    ("start", "name"),
    [
        (bytes(128) + b"DICM", "DICOM"),
        (b"NRRD0004\n", "NRRD"),
        (b"GGUF\3\0\0\0", "GGUF"),
        (b"ZISRAWFILE", "CZI"),
        (b"PAR1", "Parquet"),
    ],
)
def test_a_signature_names_the_format(refused, start, name):
    Path("a").write_bytes(start + bytes(999))
    message = refused("a", "out.npy")
    assert name in message and "--raw" not in message


@pytest.mark.parametrize("name", ["GIF", "BMP", "WebP"])
def test_other_pictures_are_named(refused, name):
    Image.new("RGB", (4, 4)).save("a", name)
    assert f"It is {name}" in refused("a", "out.npy")


def test_n5_is_named(refused):
    Path("a").mkdir()
    Path("a/attributes.json").write_text('{"n5": "2.0.0"}')
    assert "It is N5" in refused("a", "out.zarr")
