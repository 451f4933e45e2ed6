import json
import os
import resource
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray as xr

import tpose
from tests.datasets.climate import write_record
from tests.datasets.test_climate import ORDER, assert_netcdf, expected
from tests.formats.oracles import load_zarr
from tests.support import assert_same, random_array, tpose_command

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("form", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_days_are_joined_into_one_record(command, form):
    days = [
        write_record(f"day{n}.nc", first, count, form)
        for n, (first, count) in enumerate([(0, 1), (1, 3), (4, 2)])
    ]
    parts = [xr.load_dataset(day) for day in days]
    wanted = expected(xr.concat(parts, "time", data_vars="minimal", coords="minimal"))
    for target in ("year.zarr", "year.nc"):
        assert not command("--concat", "time", "-o", target, *days, "-a", ORDER, "--verify").err
    xr.testing.assert_identical(xr.open_zarr("year.zarr").load(), wanted)
    assert_netcdf("year.nc", wanted)


def test_a_bare_dimension_grows():
    parts = [xr.Dataset({"v": (("t", "x"), random_array((n, 3), "i4", n))}) for n in (2, 5)]
    for number, part in enumerate(parts):
        part.to_netcdf(f"{number}.nc")
    tpose.convert(["0.nc", "1.nc"], "out.nc", "x,t", concat="t", verify=True)
    assert_netcdf("out.nc", xr.concat(parts, "t").transpose())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"time": {"units": "months since 2000-01-01"}}, "the unit of time"),
        ({"time": {"calendar": "noleap"}}, "attribute calendar"),
        ({"tas": {"scale_factor": 0.25}}, "the scale of tas"),
        ({"shift": 1}, "values of lat"),
    ],
)
def test_files_that_disagree_are_both_named(refused, changes, cause):
    files = [write_record("a.nc"), write_record("b.nc", 4), write_record("c.nc", 8, **changes)]
    message = refused("--concat", "time", "-o", "out.zarr", *files, "-a", ORDER)
    assert "a.nc and c.nc" in message and cause in message


@pytest.fixture
def frames():
    arrays = random_array((12, 3, 4, 5), "u2")
    for number, array in enumerate(arrays):
        np.save(f"f{number}.npy", np.asfortranarray(array) if number % 2 else array)
    return arrays, [f"f{number}.npy" for number in range(12)]


def test_frames_are_stacked_or_joined_in_the_order_given(command, frames):
    arrays, names = frames
    assert not command("--stack", "-o", "out.zarr", *names, "-a", "0,2,3,1", "--verify").err
    assert_same(load_zarr("out.zarr"), arrays.transpose(0, 2, 3, 1))
    for axis in ("-2", "H"):
        command("--concat", axis, "-fo", "out.npy", *names, "-a", "CHW:WCH")
        assert_same(np.load("out.npy"), np.concatenate(arrays, 1).transpose(2, 0, 1))
    assert (
        "f11.npy comes before f2.npy"
        in command("--stack", "-fo", "out.npy", *sorted(names), "-a", "...").err
    )


def test_wrong_joins_are_refused(refused, frames):
    _, names = frames
    np.save("shape.npy", np.zeros((3, 4, 6), "u2"))
    np.save("type.npy", np.zeros((3, 4, 5), "i2"))
    for odd in ("shape", "type"):
        assert f"{odd}.npy differ in the {odd}" in refused(
            "--stack", "-o", "o.npy", *names, f"{odd}.npy", "-a", "..."
        )
    assert "-o" in refused("--stack", *names, "-a", "...", status=2)
    assert "one of the sources" in refused(
        "--stack", "-fo", "./f3.npy", *names, "-a", "...", status=2
    )
    assert "no axis" in refused("--concat", "3", "-o", "o.npy", *names, "-a", "...", status=2)
    assert "--stack" in refused("-o", "o.npy", *names, status=2)


@pytest.mark.parametrize("count", [1000, pytest.param(10_000, marks=pytest.mark.long)])
def test_thousands_of_sources_need_few_open_files(count):
    arrays = random_array((count, 2, 3), "u1")
    for number, array in enumerate(arrays):
        np.save(f"{number:05}.npy", array)
    done = tpose_command(
        "--stack", "-o", "out.npy", *sorted(os.listdir()), "-a", "2,1,0", "-m", "256M",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64)),
    )  # fmt: skip
    assert (done.returncode, done.stderr) == (0, "")
    assert_same(np.load("out.npy"), arrays.T)


def test_a_folder_job_goes_on_past_a_bad_file(command, frames):
    arrays, names = frames
    Path("bad.npy").write_text("no array")
    result = command(
        "-t", "out/", "bad.npy", *names, "-a", "CHW:HWC", "--json", "--progress", status=1
    )
    assert "bad.npy" in result.err and "12 files" in result.err and "100%" in result.err
    assert [each["source"] for each in json.loads(result.out)["failures"]] == ["bad.npy"]
    assert sorted(os.listdir("out")) == sorted(names)
    for name, array in zip(names, arrays, strict=True):
        assert_same(np.load(f"out/{name}"), array.transpose(1, 2, 0))
    with pytest.raises(tpose.TposeError, match=r"bad\.npy") as caught:
        tpose.convert(["bad.npy", "f0.npy"], target_folder="out", format="zarr")
    assert len(caught.value.report.results) == 1
    assert_same(load_zarr("out/f0.zarr"), arrays[0].T)


def test_folder_jobs_that_are_refused_at_the_start(command, refused, frames):
    os.mkdir("other")
    np.save("other/f1.npy", np.eye(2))
    assert "both be written" in refused("-t", "out", "f0.npy", "f1.npy", "other/f1.npy", status=2)
    assert "one of the sources" in refused("-ft", "other", "f0.npy", "other/f1.npy", status=2)
    assert "f1.npy" in command("-nt", "out", "f0.npy", "f1.npy").out and not os.path.exists("out")


def test_types_that_only_look_alike_are_not_joined(refused):
    for number, (mapping, name) in enumerate([({"a": 0, "b": 1}, "tas"), ({"b": 0, "a": 1}, "pr")]):
        with h5py.File(f"{number}.h5", "w") as file:
            file.create_dataset("x", (2, 2), h5py.enum_dtype(mapping, "i1"))
        xr.Dataset({name: (("t", "x"), np.eye(2))}).to_netcdf(f"{number}.nc")
    assert "the type" in refused("--stack", "-o", "o.h5", "0.h5", "1.h5", "-a", "...")
    assert "pr, tas" in refused("--concat", "t", "-o", "o.nc", "0.nc", "1.nc", "-a", "...")


@pytest.mark.parametrize("forms", [("NETCDF3_CLASSIC", "NETCDF4"), ("NETCDF4", "NETCDF3_CLASSIC")])
def test_classic_netcdf_is_joined_with_netcdf_4(command, forms):
    days = [write_record(f"day{n}.nc", 4 * n, form=form) for n, form in enumerate(forms)]
    parts = [xr.load_dataset(day) for day in days]
    wanted = expected(xr.concat(parts, "time", data_vars="minimal", coords="minimal"))
    for target in ("year.zarr", "year.nc"):
        assert not command("--concat", "time", "-o", target, *days, "-a", ORDER, "--verify").err
    xr.testing.assert_identical(xr.open_zarr("year.zarr").load(), wanted)
    assert_netcdf("year.nc", wanted)


@pytest.mark.parametrize("dtype", ["f4", "c16", "U3"])
@pytest.mark.parametrize("orders", ["<>", "><"])
def test_parts_take_the_first_ones_byte_order_with_every_bit(dtype, orders):
    whole = random_array((2, 30, 40), orders[0] + dtype)
    np.save("0.npy", whole[0])
    np.save("1.npy", whole[1].byteswap().view(orders[1] + dtype))
    tpose.convert(["0.npy", "1.npy"], "out.npy", "2,0,1", stack=True, verify=True)
    assert_same(np.load("out.npy"), whole.transpose(2, 0, 1))
    tpose.convert(["0.npy", "1.npy"], "wide.npy", "...", concat=1, verify=True)
    assert_same(np.load("wide.npy"), whole.transpose(1, 0, 2).reshape(30, 80))


def test_fill_values_and_attributes_are_compared_as_values(command, refused):
    for name, dtype, fill in (("a", "<i2", 1), ("b", ">i2", 1), ("c", ">i2", 256)):
        with h5py.File(f"{name}.h5", "w") as file:
            file.create_dataset("run/x", (2, 3), dtype, fillvalue=fill)
            file["run/x"].attrs["missing_value"] = np.int16(-9)
            file["run"].attrs["operator"] = name
    options = ["--concat", "0", "-a", "1,0", "-fo", "o.h5"]
    assert "operator of run" in command("a.h5", "b.h5", *options, "--verbose").err
    assert "the fill value" in refused("a.h5", "c.h5", *options)
    command("a.h5:run/x", "a.zarr", "-a", "...")
    command("a.zarr", "b.h5", *options)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("sources", [["a.zarr", "b.nc"], ["b.nc", "a.zarr"]])
def test_fill_values_that_nobody_declared_do_not_keep_sources_apart(command, version, sources):
    def part(value):
        values = np.full((2, 3), value, "i4")
        return xr.Dataset({"n": (("t", "x"), values), "v": (("t", "x"), values / 2), "s": 1})

    parts = {"a.zarr": part(0), "b.nc": part(-2147483647)}  # the fill value of each format
    parts["a.zarr"].to_zarr("a.zarr", zarr_format=version)
    parts["b.nc"].to_netcdf("b.nc")
    wanted = xr.concat([parts[name] for name in sources], "t", data_vars="minimal").transpose()
    for target in ("out.zarr", "out.nc"):
        command("--concat", "t", "-o", target, *sources, "-a", "x,t", "--verify")
    xr.testing.assert_identical(xr.open_zarr("out.zarr").load(), wanted)
    assert_netcdf("out.nc", wanted)
