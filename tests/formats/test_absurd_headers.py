"""A header with an impossible number is refused, unless the values do not depend on that number."""

import json
import struct
from pathlib import Path

import h5py
import netCDF4
import nibabel
import numpy as np
import pytest
import scipy.io
import zarr

from tests.support import assert_same

ARRAY = np.arange(24, dtype="i2").reshape(2, 3, 4)


def overwrite(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def write_zarr(codec, **changes):
    zarr.create_array("a.zarr", data=ARRAY, zarr_format=2, compressors={"id": codec})
    document = Path("a.zarr/.zarray")
    document.write_text(json.dumps(json.loads(document.read_text()) | changes))


@pytest.mark.parametrize("value", [None, 2.5, 12, 2**64, "x"])
@pytest.mark.parametrize(
    ("codec", "key"),
    [("gzip", "level"), ("zstd", "level"), ("blosc", "clevel"), ("blosc", "cname")],
)
def test_a_zarr_codec_setting_that_decoding_ignores_does_not_stop_a_job(command, codec, key, value):
    write_zarr(codec, compressor={"id": codec, key: value})
    for target in ("b.zarr", "b.npz", "b.h5"):
        command("a.zarr", target, "-a", "2,1,0", "--verify")
    assert_same(zarr.open_array("b.zarr")[:], ARRAY.T)
    assert_same(np.load("b.npz")["data"], ARRAY.T)
    with h5py.File("b.h5") as file:
        assert file["data"].shape == (4, 3, 2)


@pytest.mark.parametrize("extent", [10**30, 2**62])
@pytest.mark.parametrize("key", ["shape", "chunks"])
def test_an_impossible_zarr_shape_is_refused(refused, key, extent):
    write_zarr("zstd", **{key: [extent, 3, 4]})
    assert "can have the shape" in refused("a.zarr", "b.h5", "-a", "2,1,0")


@pytest.mark.parametrize(
    ("field", "data", "words"),
    [
        ("srow_z", struct.pack("d", 1e305), "sform"),
        ("srow_x", struct.pack("d", np.nan), "sform"),
        ("toffset", struct.pack("d", 1e305), "toffset"),
        ("vox_offset", struct.pack("q", -8), "vox_offset"),
    ],
)
def test_an_impossible_nifti_field_is_refused(refused, field, data, words):
    nibabel.Nifti2Image(ARRAY, np.eye(4)).to_filename("a.nii")
    overwrite("a.nii", nibabel.Nifti2Header.template_dtype.fields[field][1], data)
    assert words in refused("a.nii", "b.nii", "-a", "2,1,0")


def test_netcdf3_variables_that_overlap_are_refused_as_by_netcdf_c(refused):
    with scipy.io.netcdf_file("a.nc", "w") as file:
        file.createDimension("x", 4)
        for name in "uv":
            file.createVariable(name, "i4", ("x",))[:] = range(4)
    first = Path("a.nc").stat().st_size - 32  # the header ends with the second variable's offset
    overwrite("a.nc", first - 4, struct.pack(">i", first + 8))
    with pytest.raises(OSError, match="NetCDF"):
        netCDF4.Dataset("a.nc")
    assert "overlap" in refused("a.nc", "b.npz", "-a", "...")


def test_a_matlab_variable_whose_name_is_lost_is_not_dropped(refused):
    scipy.io.savemat("a.mat", {"lost": ARRAY, "kept": ARRAY})
    overwrite("a.mat", Path("a.mat").read_bytes().index(b"lost"), b"\0")
    assert "no name" in refused("a.mat", "b.npz", "-a", "...")
