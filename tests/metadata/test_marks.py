"""The marks repeat some of the conventions' constants, since they must not import them."""

import numpy as np
import pytest

from tpose.core.model import ArrayInfo, Dataset
from tpose.metadata import marks
from tpose.metadata.envi import meaning
from tpose.metadata.envi.convention import Envi
from tpose.metadata.fits.convention import Fits
from tpose.metadata.geotiff import convention as geotiff
from tpose.metadata.geotiff import gdal, place
from tpose.metadata.imaging import CHANNELS, PLANES
from tpose.metadata.mrc.convention import Mrc
from tpose.metadata.nifti.convention import Nifti
from tpose.metadata.records import Records

KEYS = {
    Records: (CHANNELS, PLANES),
    geotiff.GeoTiff: (
        *place.TAGS, gdal.METADATA, gdal.NODATA, geotiff.RPC, geotiff.ORIENTATION,
        geotiff.EXTRA_SAMPLES, geotiff.SUBFILE_TYPE,
    ),
    Nifti: (f"{Nifti.kind.PREFIX}axes",),
    Mrc: (f"{Mrc.kind.PREFIX}axes",),
    Fits: ("BUNIT", "HISTORY", "CRPIX1", "PC1_2A", "A_0_2", "W0"),
    Envi: ("map info", meaning.GAINS, meaning.OFFSETS),
}  # fmt: skip


def needed(attrs):
    found = marks.Marks(Dataset("npy", {"": ArrayInfo((2, 3), np.dtype("u1"), (None,) * 2, attrs)}))
    return {type(convention) for row in marks.CONVENTIONS if (convention := row(found))}


@pytest.mark.parametrize("kind", KEYS)
def test_each_attribute_alone_calls_for_its_convention(kind):
    assert [key for key in KEYS[kind] if kind not in needed({key: 1})] == []
    assert kind not in needed({"units": "K"})


def test_a_bare_array_calls_for_none():
    assert not needed({})
