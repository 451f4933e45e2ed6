import io
import pickle
import warnings
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors

import tpose
from tests.support import PADDED, assert_same, random_array, raw

TYPES = ["?", "u1", ">i2", "f2", ">f8", "c16", "S5", "<U3", "M8[ns]", ">m8[s]", "V7", "g", PADDED]


@pytest.mark.parametrize("dtype", [*TYPES, [("x", "f4", (2,)), ("y", [("z", "u1")])]], ids=str)
@pytest.mark.parametrize("fortran", [False, True])
def test_every_type_keeps_its_bytes(dtype, fortran):
    array = random_array((4, 4, 4), dtype)
    array = array.T if fortran else array
    with open("a.npy", "wb") as file:  # np.save would skip the padding of a Fortran array
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
        file.write(raw(array.T if fortran else array))
    tpose.convert("a.npy", "b.npy", (1, 2, 0), verify=True)
    assert_same(np.load("b.npy", mmap_mode="r"), array.transpose(1, 2, 0))


@pytest.mark.parametrize("shape", [(), (1,), (7,), (0,), (3, 0, 2), (1,) * 62 + (2, 3), (2,) * 14])
@pytest.mark.parametrize("order", ["C", "F"])
def test_every_rank_is_written_in_both_orders(shape, order):
    array = random_array(shape)
    np.save("a.npy", array)
    tpose.convert("a.npy", "b.npy", "reverse", order=order, verify=True)
    found = np.load("b.npy")
    assert found.shape == array.T.shape and found.flags[f"{order}_CONTIGUOUS"]
    assert_same(found.squeeze(), array.T.squeeze())  # NumPy 2.0's `tobytes` stops at 32 axes


@pytest.mark.parametrize(
    "dtype", ["f4", [(f"field{n}", "u1") for n in range(4000)], [("\u6e29\u5ea6", "f4")], []]
)
def test_the_file_is_the_one_that_numpy_writes(dtype):
    array = random_array((3, 5), dtype)
    with warnings.catch_warnings(action="ignore"):
        np.save("a.npy", array)
        np.save("expected.npy", array.T.copy())
    tpose.convert("a.npy", "b.npy")
    assert Path("b.npy").read_bytes() == Path("expected.npy").read_bytes()


def test_the_float8_that_numpy_saves_but_cannot_load():
    np.save("a.npy", array := random_array((3, 5), ml_dtypes.float8_e5m2))
    tpose.convert("a.npy", "b.safetensors")
    ((_, found),) = safetensors.deserialize(Path("b.safetensors").read_bytes())
    assert (found["dtype"], bytes(found["data"])) == ("F8_E5M2", raw(array.T))


def test_arrays_in_a_row_are_each_permuted():
    arrays = [random_array((2, 3)), random_array((4, 5, 6), "u1"), random_array((0, 2))]
    with open("a.npy", "wb") as file:
        for array in arrays:
            np.save(file, array)
    tpose.convert("a.npy", "b.npy", verify=True)
    with open("b.npy", "rb") as file:
        for array in arrays:
            assert_same(np.load(file), array.T)
        assert not file.read()


def test_trailing_bytes_get_a_warning_and_are_not_overwritten(refused):
    np.save("a.npy", np.eye(2))
    Path("a.npy").write_bytes(Path("a.npy").read_bytes() + b"notes")
    assert "5 bytes" in tpose.convert("a.npy", "b.npy").warnings[0]
    assert "more of it" in refused("a.npy", "a.npy", "-f")


def header(text):
    return b"\x93NUMPY\x02\x00" + len(text).to_bytes(4, "little") + text.encode()


def saved(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def described(descr="'<f4'", shape="(2,)"):
    return header(f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}")


BAD = {
    "empty": (b"", "empty"),
    "text": (b"1,2\n3,4\n", "no format"),
    "gzip": (b"\x1f\x8b\x08", "zcat"),
    "web page": (b"<!DOCTYPE html>", "download failed"),
    "HDF4": (b"\x0e\x03\x13\x01\x00", "h4toh5"),
    "pickle": (pickle.dumps(np.eye(2)), "pickled"),
    "short header": (saved(np.eye(9))[:40], "inside its header"),
    "short data": (saved(np.eye(9))[:-1], "needs 648 bytes"),
    "second array short": (saved(np.eye(9)) + saved(np.eye(9))[:-1], "truncated"),
    "objects": (saved(np.array([None])), "never unpickles"),
    "object field": (saved(np.zeros(1, [("a", "O")])), "never unpickles"),
    "version": (b"\x93NUMPY\x09\x00" + bytes(99), "version 9.0"),
    "huge claim": (described(shape="(1000000000, 1000000000)"), "truncated"),
    "overflow": (described(shape=f"(0, {2**70})"), "damaged"),
    "negative": (described(shape="(-1,)"), "damaged"),
    "type": (described(descr="'zz'"), "damaged"),
    "code": (header("__import__('os').remove('a.npy')"), "damaged"),
    "nested": (header("[" * 5000), "header"),
    "huge header": (b"\x93NUMPY\x02\x00\xff\xff\xff\xff", "limit"),
}


@pytest.mark.parametrize(("content", "cause"), BAD.values(), ids=BAD)
def test_bad_files_are_refused(refused, content, cause):
    Path("a.npy").write_bytes(content)
    message = refused("a.npy", "b.npy")
    assert cause in message and "a.npy" in message
