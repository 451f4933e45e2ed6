"""bfloat16 and the float8 types come back from the formats that have attributes."""

from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import tpose

TYPES = {"BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}


@pytest.mark.parametrize("suffix", ["h5", "nc", "zarr"])
@pytest.mark.parametrize("code", TYPES)
def test_every_bit_and_the_type_come_back(code, suffix):
    dtype = np.dtype(getattr(ml_dtypes, TYPES[code]))
    array = np.frombuffer(bytes(range(256)), dtype).reshape(8, -1)
    safetensors.numpy.save_file({"w": array}, "in.safetensors")
    middle = f"a.{suffix}:w"
    assert not tpose.convert("in.safetensors", middle, axes=(1, 0), verify=True).warnings
    with tpose.open(middle) as view:
        assert view[...].dtype == dtype and view[...].tobytes() == array.T.tobytes()
    tpose.convert(middle, "back.safetensors", axes=(1, 0), verify=True)
    ((_, found),) = safetensors.deserialize(Path("back.safetensors").read_bytes())
    assert (found["dtype"], bytes(found["data"])) == (code, array.tobytes())
    tpose.convert([middle, middle], "both.zarr", stack=True, axes="...", verify=True)
    with tpose.open("both.zarr") as view:
        assert view.dtype == dtype and view[...].tobytes() == 2 * array.T.tobytes()
    assert TYPES[code] in tpose.convert(middle, "b.npy", axes=(1, 0), verify=True).warnings[0]
    assert np.load("b.npy").tobytes() == array.tobytes()


@pytest.mark.parametrize("suffix", ["nii", "mrc", "fits", "tif", "hdr", "mat"])
@pytest.mark.parametrize("name", ["bfloat16", "float8_e5m2"])
def test_a_format_without_the_type_refuses_it(name, suffix):
    with pytest.raises(tpose.TposeError, match=name):
        tpose.convert(np.ones((2, 3, 4), getattr(ml_dtypes, name)), f"a.{suffix}", axes="...")


def test_values_that_were_converted_since_keep_their_own_type():
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("w", data=np.ones(3, "f2")).attrs["ml_dtype"] = "bfloat16"
    with tpose.open("a.h5") as view:
        assert view.dtype == "f2"
