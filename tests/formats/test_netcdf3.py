from pathlib import Path

import netCDF4
import numpy as np
import pytest

import tpose
from tests.support import assert_same, random_array


def write(array, attributes=(), *, records=True):
    with netCDF4.Dataset("in.nc", "w", format="NETCDF3_CLASSIC") as file:
        for name, extent in zip("tyx", array.shape, strict=True):
            file.createDimension(name, None if records and name == "t" else extent)
        variable = file.createVariable("v", array.dtype, tuple("tyx"))
        variable[:] = array
        for owner in (file, variable):
            owner.setncatts(dict(attributes))


def read(path):
    with netCDF4.Dataset(path) as file:
        file.set_auto_mask(False)
        return file["v"][:].astype(file["v"].dtype.name), vars(file), vars(file["v"])


@pytest.mark.parametrize("dtype", ["i1", "i2"])
@pytest.mark.parametrize("count", [0, 1, 3])
def test_the_records_of_a_lone_variable_have_no_padding(dtype, count):
    write(array := random_array((count, 3, 5), dtype))
    tpose.convert("in.nc", "out.nc", "y,x,t")
    assert_same(read("out.nc")[0], array.transpose(1, 2, 0))


def test_attributes_may_have_the_names_of_scipys_own():
    attributes = {"data": 7, "dimensions": "t y x", "variables": "v", "mode": "w", "fp": "x"}
    write(array := random_array((3, 3, 3), "i4"), attributes, records=False)
    tpose.convert("in.nc", "out.nc", "y,x,t")
    values, of_file, of_variable = read("out.nc")
    assert_same(values, array.transpose(1, 2, 0))
    assert of_file == of_variable == attributes


def test_a_streamed_file_is_not_taken_for_an_empty_one(refused):
    write(np.ones((2, 3, 5), "f4"))
    content = Path("in.nc").read_bytes()
    Path("in.nc").write_bytes(content[:4] + b"\xff" * 4 + content[8:])
    assert "streamed" in refused("in.nc", "out.nc")
