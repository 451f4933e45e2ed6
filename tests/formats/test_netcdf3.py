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


@pytest.mark.parametrize("seed", range(24))
def test_generated_files_read_as_netcdf_c_reads_them(seed, refused):
    rng = np.random.default_rng(seed)
    form = ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET"][seed % 2]
    with netCDF4.Dataset("in.nc", "w", format=form) as file:
        lengths = {"t": int(rng.integers(1, 4)), "y": 3, "x": 5}
        for name, length in lengths.items():
            file.createDimension(name, None if name == "t" else length)
        expected = {}
        for name in ["v", "_padding_0", "\u00e9"][: rng.integers(1, 4)]:
            axes = [axis for axis in "tyx" if rng.random() < 0.7]
            dtype = rng.choice(["i1", "S1", "i2", "i4", "f4", "f8"])
            expected[name] = random_array([lengths[axis] for axis in axes], dtype, seed)
            variable = file.createVariable(name, dtype, axes)
            variable.set_auto_maskandscale(False)
            variable[...] = expected[name]
            variable.setncatts({"one": np.int16(7), "many": np.arange(3.0), "text": "abcde"})
    content = Path("in.nc").read_bytes()
    # The last value of the file is followed by up to three bytes of padding.
    slabs = [array[-1:] if array.ndim else array for array in expected.values()]
    tails = [slab.astype(slab.dtype.newbyteorder(">")).tobytes()[-3:] for slab in slabs]
    padding = min(n for n in range(4) if content[: len(content) - n].endswith(tuple(tails)))
    for variant in (content, content[: len(content) - padding], content + bytes(9)):
        Path("in.nc").write_bytes(variant)
        for name, array in expected.items():
            with tpose.open(f"in.nc:{name}") as view:
                assert_same(np.asarray(view).astype(array.dtype), array)
                assert view.attrs["one"].dtype == "i2" and view.attrs["text"] == "abcde"
                assert_same(view.attrs["many"], np.arange(3.0))
    Path("in.nc").write_bytes(content[: len(content) - padding - 1])
    assert "truncated" in refused("in.nc", "out.nc", "-a", "...")


def test_records_of_more_than_two_gibibytes():
    with netCDF4.Dataset("in.nc", "w", format="NETCDF3_64BIT_OFFSET") as file:
        file.set_fill_off()  # so that the file is a hole
        for name, length in {"t": None, "y": 50_000, "x": 50_000}.items():
            file.createDimension(name, length)
        file.createVariable("v", "i1", tuple("tyx"))[1, -1, -3:] = [1, 2, 3]
    with tpose.open("in.nc") as view:
        assert view[1, -1, -4:].tolist() == [0, 1, 2, 3]
