"""With no order, an image of another kind keeps its axes, or takes the nearest order allowed."""

import mrcfile
import nibabel
import numpy as np
import pytest
import tifffile
import zarr

import tpose
from tests.formats.volumes import numbered
from tests.support import assert_same

READERS = {
    ".nii": lambda path: np.asarray(nibabel.load(path).dataobj),
    ".gz": lambda path: np.asarray(nibabel.load(path).dataobj),
    ".mrc": mrcfile.read,
    ".tif": tifffile.imread,
    ".zarr": lambda path: zarr.open_array(f"{path}/0")[...],
}


def read(path):
    return READERS[path[path.rindex(".") :]](path)


def save(path, axes):
    values = numbered(range(2, 2 + len(axes)))
    if path.endswith(".nii"):
        scan = nibabel.Nifti1Image(values, np.eye(4))
        scan.header.set_xyzt_units("mm", "sec")
        scan.to_filename(path)
    else:
        tifffile.imwrite(path, values, imagej=True, metadata={"axes": axes})
    return values


@pytest.mark.parametrize(
    ("source", "axes", "target", "order"),
    [
        ("in.tif", "ZYX", "out.ome.tif", (0, 1, 2)),
        ("in.tif", "ZYX", "out.mrc", (0, 1, 2)),
        ("in.tif", "ZYX", "out.tif", (2, 1, 0)),
        ("in.tif", "TZCYX", "out.ome.zarr", (0, 2, 1, 3, 4)),
        ("in.tif", "TZYX", "out.nii", (1, 2, 3, 0)),
        ("in.nii", "ijk", "out.nii.gz", (0, 1, 2)),
        ("in.nii", "ijkt", "out.ome.zarr", (3, 0, 1, 2)),
        ("in.nii", "ijkt", "out.ome.tif", (3, 0, 1, 2)),
        ("in.nii", "ijkt", "out.mrc", (3, 0, 1, 2)),
    ],
)
def test_the_order_is_the_nearest_that_the_target_allows(source, axes, target, order):
    values = save(source, axes)
    assert "reversed" not in str(tpose.convert(source, target, verify=True).warnings)
    assert_same(read(target), values.transpose(order))


def test_a_cut_movie_gains_the_axis_that_keeps_time_fourth():
    values = save("in.tif", "TYX")
    tpose.convert("in.tif", "out.nii", slice="Y=1:", verify=True)
    assert_same(read("out.nii"), values[:, 1:].transpose(1, 2, 0)[:, :, None])


@pytest.mark.parametrize(("target", "axis"), [("out.nii", 3), ("out.ome.zarr", 0)])
def test_stacked_scans_become_a_series(target, axis):
    values = save("in.nii", "ijk")
    tpose.convert(["in.nii", "in.nii"], target, stack=True)
    assert_same(read(target), np.stack([values, values], axis))


def test_the_order_that_a_refusal_offers_keeps_z_y_x(refused):
    save("in.tif", "TZCYX")
    assert "--axes T,C,Z,Y,X" in refused("in.tif", "out.ome.zarr", "--axes", "reverse", status=2)
