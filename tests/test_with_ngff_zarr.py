"""OME-Zarr pyramids against ngff-zarr. `make test-pytorch` installs and runs these."""

import numpy as np
import pytest
import zarr

import tpose
from tests.support import assert_same

pytestmark = [pytest.mark.pytorch, pytest.mark.filterwarnings("ignore")]

SPACING = {"z": 1.0, "y": 0.5, "x": 0.5}
FACTORS = [{"z": 1, "y": 2, "x": 2}, {"z": 2, "y": 4, "x": 4}]  # of each level, from the full one
VERSIONS = {2: "0.4", 3: "0.5"}  # of OME-Zarr, by that of Zarr


@pytest.fixture
def ngff():
    return pytest.importorskip("ngff_zarr")


@pytest.fixture
def volume():
    """Multiples of 64, so that every mean is whole, and no way of rounding matters."""
    return np.random.default_rng(0).integers(0, 1000, (8, 24, 40), "u2") * 64


def their_pyramid(ngff, volume):
    units = dict.fromkeys(SPACING, "micrometer")
    image = ngff.to_ngff_image(volume, dims=list(SPACING), scale=SPACING, axes_units=units)
    return ngff.to_multiscales(image, FACTORS, method=ngff.Methods.ITKWASM_BIN_SHRINK)


def assert_levels(found, expected, dims):
    assert len(found.images) == len(expected.images)
    for mine, theirs in zip(found.images, expected.images, strict=True):
        assert "".join(mine.dims) == dims
        assert mine.scale == pytest.approx(theirs.scale)
        assert mine.translation == pytest.approx(theirs.translation)
        assert mine.axes_units == expected.images[0].axes_units
        order = [list(theirs.dims).index(name) for name in dims]
        assert_same(np.asarray(mine.data), np.asarray(theirs.data).transpose(order))


@pytest.mark.parametrize(
    "options", ["--zarr-format 2", "", "--chunks 2,4,4 --shards 4,8,8 --compress blosc-lz4"]
)
def test_levels_are_those_that_ngff_zarr_makes(command, ngff, volume, options):
    np.save("in.npy", volume.transpose())
    image = "--axes XYZ:ZYX --spacing z=1um,y=0.5um,x=0.5um --levels 3"
    command("in.npy", "a.ome.zarr", *f"{image} {options}".split())
    found = ngff.from_ngff_zarr("a.ome.zarr", validate=True)
    assert_levels(found, their_pyramid(ngff, volume), "zyx")


@pytest.mark.parametrize("source", VERSIONS)
@pytest.mark.parametrize("target", VERSIONS)
def test_a_pyramid_of_ngff_zarr_keeps_its_levels_in_a_new_order(ngff, volume, source, target):
    pyramid = their_pyramid(ngff, volume)
    ngff.to_ngff_zarr("in.ome.zarr", pyramid, version=VERSIONS[source])
    tpose.convert("in.ome.zarr", "out.ome.zarr", axes="x,y,z", zarr_format=target, verify=True)
    # ngff-zarr's validation insists on z, y, x, which the standard only recommends.
    assert_levels(ngff.from_ngff_zarr("out.ome.zarr"), pyramid, "xyz")
    for level in range(3):
        group = zarr.open_group(f"out.ome.zarr/scale{level}", mode="r")
        assert group.attrs["_ARRAY_DIMENSIONS"] == ["x", "y", "z"]
