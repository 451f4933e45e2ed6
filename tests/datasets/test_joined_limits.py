"""Sources whose valid ranges differ: netCDF4 masks the same items before and after a join."""

import netCDF4
import numpy as np
import pytest

JOIN = ("--concat", "time", "-o", "out.nc", "a.nc", "b.nc")


@pytest.fixture(autouse=True)
def _in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(path, items, dtype="i2", copies=2, **attrs):
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("time", len(items))
        file.createDimension("x", copies)
        file.createVariable("other", "i2", ("time", "x"))[:] = ord(path[0])
        variable = file.createVariable("v", dtype, ("time", "x"), fill_value=30)
        variable[:] = np.repeat(np.array(items, dtype)[:, None], copies, 1)
        variable.setncatts(attrs)


def read(*paths, raw=False):
    found = []
    for path in paths:
        with netCDF4.Dataset(path) as file:
            file.set_auto_maskandscale(not raw)
            found += np.ma.masked_invalid(file["v"][:, 0]).tolist()
    return found


@pytest.mark.parametrize("copies", [2, 20000])
@pytest.mark.parametrize("dtype", ["i2", "f4"])
def test_items_that_stay_masked_keep_their_bits(command, dtype, copies):
    save("a.nc", [0, 10, 30, 99], dtype, copies, valid_range=np.array([0, 10], dtype))
    save("b.nc", [5, 50], dtype, copies, valid_range=np.array([5, 50], dtype))
    command(*JOIN, "--verify")
    assert read("out.nc") == read("a.nc", "b.nc") == [0, 10, None, None, 5, 50]
    assert read("out.nc", raw=True) == [0, 10, 30, 99, 5, 50]


@pytest.mark.parametrize("copies", [2, 20000])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"valid_range": np.int16([0, 10])}, {"valid_range": np.int16([0, 50])}),
        ({"valid_range": [0.0, 10.0]}, {"valid_range": [0.0, 50.0]}),
        ({"valid_max": np.int16(10)}, {}),
        ({"valid_min": np.int16(21)}, {"valid_min": np.int16(0)}),
    ],
)
def test_an_item_that_would_become_valid_is_refused(command, refused, first, second, copies):
    save("a.nc", [20, 30], copies=copies, **first)
    save("b.nc", [40], copies=copies, **second)
    assert read("a.nc") == [None, None]
    message = refused(*JOIN)
    assert "v in a.nc has the item 20" in message
    assert "--exclude" in message
    command(*JOIN, "--exclude", "v")


def test_unpacking_is_the_remedy_for_packed_items(command, refused):
    packing = {"scale_factor": np.float32(0.5), "_Unsigned": "true"}
    save("a.nc", [1, -56], "i1", valid_range=np.int8([0, 10]), **packing)
    save("b.nc", [-50], "i1", valid_range=np.int8([0, -2]), **packing)
    assert "--unpack float32" in refused(*JOIN)
    command(*JOIN, "--unpack", "float32")
    assert read("out.nc") == read("a.nc", "b.nc") == [0.5, None, 103]


@pytest.mark.parametrize("target", ["out.nc", "out.zarr"])
@pytest.mark.parametrize("order", ["ab", "ba"])
def test_an_append_checks_old_and_new_steps(command, refused, target, order):
    old, new = (f"{name}.nc" for name in order)
    save("b.nc", [40], valid_max=np.int16(50))
    save("a.nc", [20, 1], valid_max=np.int16(10))
    command(old, target, "--chunks", "time=1")
    assert "has the item 20" in refused("--append", "time", "-o", target, new)
    save("a.nc", [2, 1], valid_max=np.int16(10))
    command("-f", old, target, "--chunks", "time=1")
    command("--append", "time", "-o", target, new)
    command(target, "back.nc", "--axes", "...")
    assert read("back.nc") == read(old, new)
