"""The spellings of `--chunks` and `--compress`."""

import numpy as np
import pytest

from tpose import TposeError
from tpose.core.model import ArrayInfo
from tpose.core.options import CHUNKS
from tpose.storage.options import Storage, parse_chunk_option, parse_compression

SHAPE, NAMES = (2, 3, 4, 5), ("time", "level", "lat", "lon")


@pytest.mark.parametrize(
    "chunks",
    [
        "-1,-1,2,3", "(None, None, 2, 3)", "2x3x2x3", "2 \u00d7 3 \u00d7 2 \u00d7 3", "lat=2,lon=3",
        "lat = 2, lon = 3", "lat=2 lon=3", "lat/2,lon/3", "{'lat': 2, 'lon': 3}",
        {"lat": 2, "lon": 3, "time": None}, (None, -1, np.int64(2), 3),
    ],
)  # fmt: skip
def test_spellings_of_one_chunk(chunks):
    storage = Storage(chunks=parse_chunk_option(chunks, CHUNKS))
    assert storage.apply(ArrayInfo(SHAPE, np.dtype("f4"), NAMES), inherits=False).chunks == (
        2,
        3,
        2,
        3,
    )


@pytest.mark.parametrize("chunks", ["", "0M", "0,2", "lat=2,3", "lat=2,lat=3", "=2", "2,,3"])
def test_what_is_no_chunk(chunks):
    with pytest.raises(TposeError):
        parse_chunk_option(chunks, CHUNKS)


def test_codecs_as_other_tools_spell_them():
    found = [str(parse_compression(text)) for text in ("GZIP=6", "blosc:zstd:2", "blosc:2")]
    assert found == ["gzip:6", "blosc-zstd:2", "blosc-lz4:2"]
