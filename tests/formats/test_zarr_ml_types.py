"""Zarr 3 arrays whose `data_type` is bfloat16 or a float8, as TensorStore writes them."""

import numpy as np
import pytest
import zarr

from tpose.core.ml_floats import ML_TYPES

ts = pytest.importorskip("tensorstore")

TRANSPOSED = [{"name": "transpose", "configuration": {"order": [1, 0]}}, "bytes", "zstd"]


def save(path, name, **metadata):
    """The last row is left to the fill value."""
    grid = {"name": "regular", "configuration": {"chunk_shape": [2, 3]}}
    metadata |= {"data_type": name, "shape": [3, 3], "chunk_grid": grid}
    spec = {"driver": "zarr3", "kvstore": f"file://{path}"}
    array = ts.open(spec | {"metadata": metadata}, create=True).result()
    array[:2] = np.arange(1.0, 7).reshape(2, 3).astype(array.dtype.numpy_dtype)
    return array.read().result(), spec


@pytest.mark.parametrize(
    ("name", "metadata"),
    [
        *((name, {"fill_value": "NaN"}) for name in ML_TYPES),
        *(("bfloat16", {"fill_value": fill}) for fill in (0.0, -1.5, "-Infinity", "0x7fc1")),
        ("bfloat16", {"codecs": TRANSPOSED}),
    ],
)
def test_every_bit_and_the_type_are_read(command, tmp_path, name, metadata):
    values, _ = save(tmp_path / "in.zarr", name, **metadata)
    command(tmp_path / "in.zarr", tmp_path / "out.zarr", "--axes", "1,0", "--verify")
    result = zarr.open_array(tmp_path / "out.zarr")
    assert result.attrs["ml_dtype"] == name
    assert result[:].tobytes() == values.T.tobytes()


def test_an_append_keeps_the_stores_own_type(command, tmp_path):
    values, spec = save(tmp_path / "old.zarr", "bfloat16", fill_value=2.5)
    save(tmp_path / "new.zarr", "bfloat16", fill_value=2.5)
    command("-f", "--append", "0", "-o", tmp_path / "old.zarr", tmp_path / "new.zarr", "--verify")
    grown = ts.open(spec).result().read().result()
    assert grown.dtype == values.dtype
    assert grown.tobytes() == values.tobytes() * 2


def test_big_endian_bfloat16_is_refused(command, tmp_path):
    codecs = [{"name": "bytes", "configuration": {"endian": "big"}}]
    save(tmp_path / "in.zarr", "bfloat16", codecs=codecs)
    assert "bfloat16" in command(tmp_path / "in.zarr", tmp_path / "out.npy", status=1).err
