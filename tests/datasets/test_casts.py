"""Jobs that cast or normalise, against NumPy and the reader of each format."""

import json
import os
import shlex
from pathlib import Path

import h5py
import ml_dtypes
import mrcfile
import netCDF4
import nibabel
import numpy as np
import pytest
import safetensors.numpy
import tifffile
import xarray as xr
import zarr
from astropy.io import fits

import tpose
from tests.faults.test_resume import interrupt
from tests.faults.victim import small_plans
from tests.support import assert_same, tune
from tpose.planning.costs import CostModel

RNG = np.random.default_rng(0)
PHOTOS = RNG.integers(0, 256, (6, 20, 24, 3), "u1")
MEAN, SPREAD = np.float32([123.7, 116.3, 103.5]), np.float32([58.4, 57.1, 57.4])
NORMALISE = ["--subtract", "C=[123.7,116.3,103.5]", "--divide", "C=[58.4,57.1,57.4]"]
NORMALISED = (PHOTOS.astype("f4") - MEAN) / SPREAD


@pytest.fixture(params=["NumPy", "compiled"])
def either_road(request):
    tune(small_job=0 if request.param == "compiled" else 1 << 40)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("-a NHWC:NCHW", NORMALISED.transpose(0, 3, 1, 2)),
        ("-a NHWC:NHWC --dtype float16", NORMALISED.astype("f2")),
        (
            "-a NHWC:CNHW --dtype int8 --order F",
            np.rint(np.moveaxis(NORMALISED, 3, 0)).astype("i1"),
        ),
        ("-a NHWC:NHWC --flip C", (PHOTOS[..., ::-1].astype("f4") - MEAN) / SPREAD),
        ("-a NHWC:NHWC --slice 0=[4,1,4]", NORMALISED[[4, 1, 4]]),
        ("-a 'N H W C -> N (C H) W'", NORMALISED.transpose(0, 3, 1, 2).reshape(6, 60, 24)),
        ("-a NHWC:NHWC --dtype float64", (PHOTOS - [123.7, 116.3, 103.5]) / [58.4, 57.1, 57.4]),
    ],
)
def test_images_are_normalised_along_their_channels(command, either_road, options, expected):
    np.save("in.npy", PHOTOS)
    result = command("in.npy", "out.npy", *NORMALISE, *shlex.split(options), "--verify", "-v")
    assert_same(np.load("out.npy"), expected)
    assert f"normalised to {expected.dtype}" in result.err
    assert "warning" not in result.err


@pytest.mark.parametrize(
    ("suffix", "source", "result"),
    [("npy", "u1", "f4"), ("zarr", "u1", "f4"), ("h5", "u1", "f2"), ("zarr", ">f8", "f2")],
)
def test_the_result_does_not_depend_on_blocks_passes_or_threads(suffix, source, result):
    items = RNG.integers(0, 256, (96, 130, 150)).astype(source)
    zarr.create_array("in.zarr", data=items, chunks=(4, 130, 150))
    means = np.linspace(0, 9, 130)
    arithmetic = "f4" if source == "u1" else "f8"
    expected = (items.astype(arithmetic) - means.astype(arithmetic)[:, None]).astype(result)
    storage = {} if suffix == "npy" else {"chunks": (20, 16, 96)}
    tune(small_job=0, costs=CostModel(0, 0))
    for memory, threads in (None, 1), ((14 if source == "u1" else 32) << 20, 2):
        tune(block_memory=memory)
        options = {"dtype": result, "subtract": {1: means}, "threads": threads, "overwrite": True}
        tpose.convert("in.zarr", f"out.{suffix}", (2, 1, 0), verify=True, **options, **storage)
        assert_same(np.asarray(tpose.open(f"out.{suffix}")), expected.T)


def test_a_shuffle_that_is_dealt_gives_each_row_its_own_number():
    items = RNG.integers(0, 256, (3000, 4000), "u1")
    zarr.create_array("in.zarr", data=items, chunks=(100, 4000))
    tune(block_memory=20 << 20, costs=CostModel(0, 0))
    rows, order = np.arange(3000, dtype="f4"), RNG.permutation(3000)
    report = tpose.convert("in.zarr", "out.npy", slice={0: order}, subtract={0: rows}, threads=1)
    assert report.plan.arrays[0].passes[0].dealt == 0
    assert_same(np.load("out.npy"), items[order] - rows[:, None])


def test_a_misfit_fails_the_job_with_its_place_and_clip_mends_that(refused, command, either_road):
    weights = np.ones((40, 50), "f4")
    weights[7, 31] = 500
    safetensors.numpy.save_file({"w": weights, "n": np.arange(3)}, "in.safetensors")
    job = ["in.safetensors", "out.safetensors", "--rule", "w=1,0", "--dtype", "float8_e4m3fn"]
    assert "in.safetensors:w has the value 500.0 at (31, 7)" in refused(*job)
    command(*job, "--clip", "--verify")
    found = np.asarray(tpose.open("out.safetensors:w"))
    assert_same(found, weights.T.clip(0, 448).astype(ml_dtypes.float8_e4m3fn))


def test_which_arrays_are_reached(command):
    arrays = {"images": PHOTOS, "labels": np.arange(6), "weights": np.ones(6)}
    np.savez("in.npz", **arrays)

    def types(*options):
        plan = json.loads(command("in.npz", "out.npz", "-f", "--json", *options).out)
        found = {name: str(array.dtype) for name, array in np.load("out.npz").items()}
        assert set(plan["changed"]) == {n for n in arrays if found[n] != arrays[n].dtype}
        return list(found.values())

    assert types("--dtype", "float16") == ["uint8", "int64", "float16"]
    assert types("--dtype", "f2", "-a", "NHWC:NCHW") == ["float16", "int64", "float64"]
    assert types("--dtype", "f4", "--dtype", "l*=u1") == ["uint8", "uint8", "float32"]
    assert types("--divide", "255", "-a", "0,3,1,2") == ["float32", "int64", "float64"]
    assert types("--dtype", "float64") == ["uint8", "int64", "float64"]


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ("--dtype float32", 2, "reaches no array"),
        ("--dtype nothing=float32", 2, "reaches no array"),
        ("--dtype names=float32", 1, "cannot be cast"),
        ("--dtype float33", 2, "not a type"),
        ("--dtype U4", 2, "not a type"),
        ("--dtype f4 --dtype f2", 2, "the same arrays"),
        ("--clip", 2, "no type"),
        ("--divide 0", 2, "by zero"),
        ("--divide 1/255", 2, "--divide 1/255 is not"),
        ("--divide nan", 2, "not a finite number"),
        ("--divide 1e-60 -a NHWC:NCHW", 2, "beyond float32"),
        ("--subtract 1,2,3 -a NHWC:NCHW", 2, "Write --subtract 'C=[1,2,3]'"),
        ("--subtract C=[1,2] -a NHWC:NCHW", 2, "2 numbers for 3 positions"),
        ("--subtract Q=[1,2,3] -a NHWC:NCHW", 2, "not there"),
    ],
)
def test_bad_options_are_refused_before_any_work(refused, options, status, words):
    np.savez("in.npz", images=PHOTOS, names=np.array(list("abcdef")))
    assert words in refused("in.npz", "out.npz", *options.split(), status=status)


def test_only_an_exact_cast_replaces_its_own_source(refused, command):
    np.save("a.npy", np.float32([0.1, 2]))
    for lossy in ["--dtype", "float16"], ["--divide", "2"], ["--dtype", "int64"]:
        assert "holds the source" in refused("a.npy", "a.npy", "-f", *lossy)
    command("a.npy", "a.npy", "-f", "--dtype", "float64")
    assert_same(np.load("a.npy"), np.float32([0.1, 2]).astype("f8"))


def write_temperatures(path, fill, start=0, **attrs):
    with netCDF4.Dataset(path, "w") as file:
        for name in "time", "lat":
            file.createDimension(name, 5)
            file.createVariable(name, "f8", (name,))[:] = (
                np.arange(5) + 0.1 + start * (name == "time")
            )
        tas = file.createVariable("tas", "f8", ("time", "lat"), fill_value=fill)
        tas.setncatts({"units": "K", "valid_range": [200.0, 330.0], **attrs})
        tas[:] = np.ma.masked_array(np.linspace(250, 300, 25).reshape(5, 5), np.eye(5))


@pytest.mark.parametrize("fill", [1e20, -9999.0, np.nan])
@pytest.mark.parametrize("dtype", ["float32", "int16", "uint16"])
def test_missing_values_stay_missing_and_coordinates_stay(command, either_road, fill, dtype):
    write_temperatures("in.nc", fill)
    assert "warning" not in command("in.nc", "out.nc", "--dtype", dtype, "--verify").err
    command("in.nc", "out.zarr", "--dtype", dtype, "--verify")
    with netCDF4.Dataset("out.nc") as file:
        tas = file["tas"]
        assert tas.dtype == tas._FillValue.dtype == tas.valid_range.dtype == dtype
        assert (tas.units, tas.valid_range.tolist(), file["lat"].dtype) == ("K", [200, 330], "f8")
        assert np.array_equal(tas[:].mask, np.eye(5))
    assert np.array_equal(xr.open_zarr("out.zarr").tas.isnull(), np.eye(5))


def test_labels_follow_arithmetic(command):
    write_temperatures("in.nc", -9999.0, standard_name="air_temperature", valid_min=200.0)
    result = command("in.nc", "out.nc", "--subtract", "200", "--divide", "-2")
    assert "standard_name" in result.err
    with netCDF4.Dataset("out.nc") as file:
        tas = file["tas"]
        assert not {"units", "standard_name", "valid_min"} & set(tas.ncattrs())
        assert (tas.valid_range.tolist(), tas.valid_max) == ([-65, 0], 0)
        assert np.array_equal(tas[:].mask, np.eye(5))


def test_a_packed_array_needs_unpacking(refused, command):
    with netCDF4.Dataset("in.nc", "w") as file:
        file.createDimension("x", 3)
        file.createVariable("v", "i2", ("x",))[:] = [1, 2, 3]
        file["v"].scale_factor = np.float32(0.5)
    assert "--unpack float32" in refused("in.nc", "out.nc", "--dtype", "float64")
    command("in.nc", "out.nc", "--dtype", "float64", "--unpack", "float32")
    assert_same(xr.load_dataset("out.nc").v.values, np.array([0.5, 1, 1.5]))


def test_appended_steps_are_cast_and_reported():
    write_temperatures("a.nc", 1e20)
    write_temperatures("b.nc", 1e20, start=5)
    tpose.convert("a.nc", "out.zarr", dtype="float32")
    report = tpose.convert(["b.nc"], "out.zarr", append="time", dtype="float32")
    assert report.changed == {"tas": "cast to float32"}
    expected = xr.load_dataset("b.nc").tas.astype("f4")
    xr.testing.assert_equal(xr.open_zarr("out.zarr").tas[5:], expected)


def test_the_plan_counts_the_bytes_of_each_type():
    np.save("in.npy", PHOTOS)
    plan = tpose.plan("in.npy", "out.npy", "NHWC:NCHW", divide=255)
    assert (plan.bytes_read, plan.bytes_written) == (PHOTOS.nbytes, 4 * PHOTOS.nbytes)


def test_a_join_is_cast_as_a_whole(command):
    write_temperatures("a.nc", 1e20)
    write_temperatures("b.nc", 1e20, start=5)
    command("--concat", "time", "-o", "out.zarr", "a.nc", "b.nc", "--dtype", "float32", "--verify")
    expected = xr.concat([xr.load_dataset("a.nc"), xr.load_dataset("b.nc")], "time")
    xr.testing.assert_equal(xr.open_zarr("out.zarr").tas, expected.tas.astype("f4"))


@pytest.mark.parametrize(
    "options", [{"dtype": "f4"}, {"subtract": {0: [1, 2, 3, 4]}}, {"divide": 2}]
)
def test_absent_chunks_get_what_their_fill_value_becomes(options):
    source = zarr.create_array("in.zarr", shape=(4, 64), chunks=(2, 8), dtype="u1", fill_value=7)
    source[:2, :8] = 1
    tpose.convert("in.zarr", "out.zarr", verify=True, **options)
    a = np.float32(options.get("subtract", {0: [0]})[0])[:, None]
    target = zarr.open_array("out.zarr")
    assert_same(target[:], (source[:].astype("f4") - a) / np.float32(options.get("divide", 1)))
    assert "subtract" in options or target.nchunks_initialized == 1


def test_a_checkpoint_is_cast_with_its_index(command):
    os.mkdir("model")
    shards = {"1": {"a": RNG.random((4, 6), "f4"), "n": np.arange(3)}, "2": {"ids": np.arange(5)}}
    for number, tensors in shards.items():
        safetensors.numpy.save_file(tensors, f"model/{number}.safetensors")
    places = {name: f"{number}.safetensors" for number, each in shards.items() for name in each}
    index = {"metadata": {"total_size": 160}, "weight_map": places}
    Path("model/model.safetensors.index.json").write_text(json.dumps(index))
    command("-r", "model", "half", "--dtype", "bfloat16")
    found = safetensors.numpy.load_file("half/1.safetensors")
    assert_same(found["a"], shards["1"]["a"].astype(ml_dtypes.bfloat16))
    assert_same(found["n"], np.arange(3))
    assert Path("half/2.safetensors").read_bytes() == Path("model/2.safetensors").read_bytes()
    index = json.loads(Path("half/model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == 112
    assert "matches no array" in command("-r", "model", "x", "--dtype", "z=f2", status=2).err


def test_a_folder_job_copies_what_the_order_does_not_fit(command):
    os.mkdir("in")
    np.save("in/photos.npy", PHOTOS)
    np.save("in/labels.npy", np.arange(6))
    command("-r", "in", "out", "-a", "NHWC:NHWC", *NORMALISE)
    assert_same(np.load("out/photos.npy"), NORMALISED)
    assert_same(np.load("out/labels.npy"), np.arange(6))


def test_a_resumed_job_must_have_the_same_numbers():
    items = RNG.integers(0, 256, (200, 300, 300), "u1")
    np.save("in.npy", items)
    small_plans(1, 16 << 20)
    job = {"chunks": (4, 300, 300), "compress": "none", "threads": 1}
    interrupt("in.npy", "out.zarr", divide=255, **job)
    with pytest.raises(tpose.TposeError, match="the change to values"):
        tpose.convert("in.npy", "out.zarr", divide=256, resume=True, **job)
    tpose.convert("in.npy", "out.zarr", divide=255, resume=True, **job)
    assert_same(zarr.open_array("out.zarr")[:], items / np.float32(255))


def test_headers_say_nothing_of_the_old_values(command):
    volume = PHOTOS[..., 0].astype("i2")
    scan = nibabel.Nifti1Image(volume, np.eye(4))
    scan.header["cal_max"] = 200
    scan.to_filename("in.nii")
    mrcfile.write("in.mrc", volume)
    fits.writeto("in.fits", volume, fits.Header({"BUNIT": "Jy", "DATAMAX": 255, "BLANK": 7}))
    tifffile.imwrite("in.tif", volume[0], extratags=[(42113, "s", 0, "7", True)])
    for suffix in "nii", "mrc", "fits", "tif":
        result = command(f"in.{suffix}", f"out.{suffix}", "--subtract", "100", "--verify")
        assert "cannot hold" not in result.err
    header = nibabel.load("out.nii").header
    assert (header["cal_min"], header["cal_max"]) == (-100, 100)
    with mrcfile.open("out.mrc") as file:
        assert file.header.dmax < file.header.dmin  # unknown
    values, header = fits.getdata("out.fits", header=True)
    assert (header["DATAMAX"], "BUNIT" in header, "BLANK" in header) == (155, False, False)
    assert np.array_equal(values, np.where(volume == 7, np.nan, volume - 100), equal_nan=True)
    with tifffile.TiffFile("out.tif") as file:
        assert file.pages[0].tags[42113].value == "nan"
        assert np.array_equal(np.isnan(file.asarray()), volume[0] == 7)


def test_each_channel_keeps_its_window(command):
    metadata = {"axes": "CYX", "Ranges": (0.0, 100.0, 10.0, 210.0)}
    tifffile.imwrite("in.tif", PHOTOS[:2, ..., 0], imagej=True, metadata=metadata)
    command("in.tif", "out.tif", "--divide", "C=[2,10]")
    with tifffile.TiffFile("out.tif") as file:
        assert tuple(file.imagej_metadata["Ranges"]) == (0, 50, 1, 21)
    command("in.tif", "out.ome.zarr", "--divide", "C=[2,10]")
    channels = zarr.open_group("out.ome.zarr").attrs["ome"]["omero"]["channels"]
    assert [(c["window"]["start"], c["window"]["end"]) for c in channels] == [(0, 50), (1, 21)]


@pytest.mark.parametrize(
    ("dtype", "target"),
    [
        ("f2", "a.nc"),
        ("f2", "a.mat"),
        ("i8", "a.ome.tif"),
        ("f8", "a.mrc"),
        ("f2", "a.nii"),
        ("f2", "a.fits"),
    ],
)
def test_a_type_that_the_target_lacks_is_mended_by_the_dtype_that_is_offered(
    refused, command, dtype, target
):
    np.save("in.npy", np.ones((2, 5, 6), dtype))
    with h5py.File("in.h5", "w") as file:
        file["x"], file["y"] = np.ones((2, 5, 6), dtype), np.ones(2, "i4")
    for source in ["in.npy", "in.h5"][: 1 + (target in ("a.nc", "a.mat"))]:
        job = [source, target, "-a", "...", "-f"]
        command(*job, "--dtype", shlex.split(refused(*job).partition("--dtype")[2])[0].rstrip(",."))


def test_the_remedy_for_arithmetic_that_reaches_no_array_works(command, refused):
    np.savez("in.npz", labels=np.arange(len(PHOTOS)), images=PHOTOS)
    job = ("in.npz", "out.npz", "--divide", "255", "--dtype", "images=float16")
    assert "--axes 0,1,2,3 fits images" in refused(*job, status=2)
    command(*job, "--axes", "0,1,2,3")
    assert np.array_equal(np.load("out.npz")["images"], (PHOTOS / np.float32(255)).astype("f2"))
    assert np.array_equal(np.load("out.npz")["labels"], np.arange(len(PHOTOS)))


def test_a_value_that_does_not_fit_is_placed_within_its_piece(refused):
    values = np.zeros((8, 3), "f4")
    values[7, 1] = 1e9
    np.save("in.npy", values)
    message = refused("in.npy", "{}.npy", "--split", "0=4", "--dtype", "float16")
    assert f"the piece [4:8] of in.npy has the value {values[7, 1]!s} at (3, 1)" in message


def test_the_summary_names_a_bin_once(command):
    np.savez("in.npz", a=PHOTOS, b=PHOTOS)
    assert "2 binned to the mean (a, b)" in command("in.npz", "out.npz", "--bin", "0=2", "-v").err


def with_unwritten_values(dtype):
    """A netCDF variable without a `_FillValue`, as netCDF4 masks it."""
    with netCDF4.Dataset("in.nc", "w") as file:
        file.createDimension("x", 96)
        variable = file.createVariable("v", dtype, ("x",))
        variable[:33], variable[60:] = np.arange(33) * 4, np.arange(36) * 4
        return variable[:]


@pytest.mark.parametrize("dtype", ["i2", "u2", "i4", "f4"])
@pytest.mark.parametrize(
    "options", ["--dtype f8", "--dtype i8", "--dtype u4", "--dtype i2 --clip", "--divide 4"]
)
def test_netcdfs_default_fill_stays_missing_in_a_cast(command, either_road, dtype, options):
    given = with_unwritten_values(dtype)
    command("in.nc", "out.nc", *options.split())
    with netCDF4.Dataset("out.nc") as file:
        assert file["v"][:].tolist() == (given / 4 if "divide" in options else given).tolist()
        assert "_FillValue" not in file["v"].ncattrs() or file["v"].dtype.kind == "f"


@pytest.mark.parametrize("dtype", ["i2", "u2", "i4", "f4"])
@pytest.mark.parametrize("method", ["mean", "sum", "min", "max"])
def test_netcdfs_default_fill_takes_no_part_in_a_bin(command, either_road, dtype, method):
    expected = getattr(with_unwritten_values(dtype).reshape(-1, 2), method)(1)
    command("in.nc", "out.nc", "--bin", "x=2", "--reduce", method)
    with netCDF4.Dataset("out.nc") as file:
        assert np.ma.masked_invalid(file["v"][:]).tolist() == expected.tolist()
        assert "_FillValue" not in file["v"].ncattrs()


@pytest.mark.parametrize("options", [{"dtype": "f2"}, {"dtype": "f8"}, {"bin": {0: 4, 1: 3}}])
def test_a_plan_counts_the_bytes_of_the_source_as_read(options):
    np.save("in.npy", np.zeros((30, 40), "f4"))
    assert tpose.plan("in.npy", "out.npy", "1,0", **options).bytes_read == 30 * 40 * 4
