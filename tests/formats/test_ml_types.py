"""bfloat16 and the float8 types come back from the formats that have attributes."""

import subprocess
import sys
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import tpose
from tpose.core.ml_floats import ML_TYPES, described, name_of, numeric, stand_in
from tpose.core.numbers import limits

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


@pytest.mark.parametrize("suffix", ["npy", "npz"])
def test_bfloat16_is_written_and_read_as_numpy_saves_it(suffix):
    array = np.arange(12).reshape(3, 4).astype(ml_dtypes.bfloat16)
    np.save("saved.npy", array)
    assert not tpose.convert("saved.npy", f"a.{suffix}", "1,0", verify=True).warnings
    tpose.convert(f"a.{suffix}", "back.npy", "1,0", verify=True)
    assert Path("back.npy").read_bytes() == Path("saved.npy").read_bytes()
    tpose.convert(f"a.{suffix}", "wide.npy", "1,0", dtype="float32", verify=True)
    assert np.array_equal(np.load("wide.npy"), array.astype("f4"))
    np.save("bytes.npy", array.view("V2"))
    with tpose.open("bytes.npy") as view:
        assert view.dtype == "V2"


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


@pytest.mark.parametrize("name", ML_TYPES)
def test_a_stand_in_has_the_layout_of_its_type(name):
    real, own = np.dtype(getattr(ml_dtypes, name)), stand_in(name)
    assert (numeric(own), described(real), name_of(own)) == (real, own, name)
    assert limits(own) == (float(ml_dtypes.finfo(real).min), float(ml_dtypes.finfo(real).max))
    assert len({stand_in(each) for each in ML_TYPES} - {np.dtype("V1"), np.dtype("V2")}) == 6


def test_weights_are_turned_and_cast_without_importing_ml_dtypes(tmp_path):
    weights = {"w": np.linspace(-9, 9, 600, dtype="f4").reshape(20, 30), "b": np.ones((1, 3), "f4")}
    safetensors.numpy.save_file(weights, tmp_path / "a.safetensors")
    script = """
import sys, tpose
tpose.convert("a.safetensors", "b.safetensors", "...", dtype="bfloat16")
print(tpose.convert("b.safetensors", "c.pt", "1,0"))
tpose.convert("c.pt", "d.safetensors", "...", dtype="float8_e4m3fn")
tpose.convert("d.safetensors", "e.safetensors", "1,0", dtype="float32")
tpose.convert("b.safetensors:w", "w.raw", "...")
tpose.convert("w.raw", "w.safetensors:w", "...", raw="bf16:-1,30", dtype="float32")
assert "ml_dtypes" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    for name, found in safetensors.numpy.load_file(tmp_path / "e.safetensors").items():
        expected = weights[name].astype(ml_dtypes.bfloat16).astype(ml_dtypes.float8_e4m3fn)
        assert np.array_equal(found, expected.astype("f4"))
    rounded = weights["w"].astype(ml_dtypes.bfloat16)
    assert np.array_equal(safetensors.numpy.load_file(tmp_path / "w.safetensors")["w"], rounded)
    assert tpose.open(tmp_path / "c.pt:w")[2, 3:5].dtype == ml_dtypes.bfloat16
    (planned,) = tpose.plan(tmp_path / "c.pt:w", tmp_path / "f.pt:w", dtype="float8_e5m2").arrays
    assert (planned.source.dtype, planned.target.dtype) == (
        ml_dtypes.bfloat16,
        ml_dtypes.float8_e5m2,
    )


def test_the_remedies_lead_a_data_set_to_a_checkpoint(command, refused):
    with h5py.File("in.h5", "w") as file:
        file.update({"x": np.ones((2, 3)), "y": np.eye(2), "names[0]": ["a", "b"]})
    job = "in.h5", "pytorch_model.bin", "--axes", "..."
    assert "add --format pytorch" in refused(*job, status=2)
    assert "--exclude 'names[[]0]'" in refused(*job, "--format", "pytorch")
    command(*job, "--format", "pytorch", "--exclude", "names[[]0]")
    assert [each["name"] for each in tpose.info("pytorch_model.bin")["arrays"]] == ["x", "y"]


def test_a_glob_of_files_is_refused_with_each_array_named_once(refused):
    Path("model").mkdir()
    safetensors.numpy.save_file({"w": np.ones(3)}, "model/a.safetensors")
    said = refused("-r", "model", "out", "--dtype", "bf16", "--exclude", "*.bin", status=2)
    assert said.count("a.safetensors:w") == 1 and "To choose files" in said
