"""Joins of archives as people have them. xarray is the oracle."""

import os

import cftime
import netCDF4
import numpy as np
import pytest
import xarray as xr

import tpose
from tests.datasets.archives import assert_record, day, joined, load, save
from tests.support import assert_same, random_array
from tpose import formats
from tpose.core import machine
from tpose.datasets.join import helpers, parts

pytestmark = pytest.mark.filterwarnings("ignore")
JOB = ("--concat", "time", "--axes", "lat,lon,time", "--unpack", "float32")
KEYWORDS = {"concat": "time", "axes": "lat,lon,time", "unpack": "float32"}


@pytest.mark.parametrize("target", ["out.zarr", "out.nc"])
def test_sources_that_differ_as_real_ones_do(command, target):
    os.mkdir("era")
    shape, turned = (12, 12), ("lon", "time", "nv", "lat")
    paths = [
        save(day(0, 3, shape), "era/d.nc", tas={"zlib": True, "chunksizes": (2, 5, 12)}),
        save(day(3, 1, shape, calendar="Gregorian"), "era/b.nc", "NETCDF3_CLASSIC"),
        save(day(4, 2, shape).transpose(*turned), "era/a.zarr"),
        save(day(6, 4, shape).transpose(*turned), "era/c.nc"),
    ]
    result = command(*JOB, "--sort", "-o", target, "era/*", "--verify", "--progress")
    assert_record(target, joined(paths))
    assert load(target).history == "day 0" and "monotonic" not in result.err
    assert "rebased to hours since 2020-01-01" in result.err


def test_a_finished_store_grows():
    shape = (150, 160)
    months = [save(day(n, 30, shape), f"m{n}.nc", tas={"chunksizes": (1, *shape)}) for n in (0, 30)]
    tpose.convert(months, "record.zarr", chunks="lat=16,lon=16,time=60", **KEYWORDS)
    new = [save(day(n, 2, shape), f"n{n}.nc", tas={"chunksizes": (1, *shape)}) for n in (60, 62)]
    report = tpose.convert(["n*.nc", "record.zarr"], "o.zarr", sort=True, verify=True, **KEYWORDS)
    assert_record("o.zarr", joined(months + new))
    assert report.changed.keys() == {"tas", "time", "time_bnds"}
    tpose.convert(["record.zarr", *new], "x.zarr", concat="time", unpack="float64")
    assert_same(load("x.zarr").tas.values[..., :60], load("record.zarr").tas.values.astype("f8"))


def test_maps_that_join_a_store_are_decoded_once(monkeypatch, tight):
    shape, reads = (200, 240), []
    save(
        day(0, 60, shape, packed=False).transpose("lat", "lon", ...),
        "a.nc",
        tas={"chunksizes": (8, 8, 60)},
    )
    save(day(60, 2, shape, packed=False), "b.nc", tas={"chunksizes": (1, *shape)})
    original = parts.OpenSources.reader

    def counted(self, number, part, second):
        reads.append((number, part.layout.name))
        return original(self, number, part, second)

    monkeypatch.setattr(parts.OpenSources, "reader", counted)
    tight(24 << 20)
    tpose.convert(["a.nc", "b.nc"], "o.nc", "lat,lon,time", concat="time", threads=1)
    assert_record("o.nc", joined(["a.nc", "b.nc"], "i2"))
    assert reads.count((1, "tas")) == 1 < reads.count((0, "tas"))


def times_file(path, values, units, dtype, calendar="standard"):
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("time", None)
        time = file.createVariable("time", dtype, ["time"])
        time[:] = values
        time.setncatts({"units": units, "calendar": calendar})
        file.createVariable("v", "i4", ["time"])[:] = range(len(values))
    return path


@pytest.mark.parametrize(
    ("first", "second", "types", "calendar", "wanted"),
    [
        ("days since 2000-01-01", "1 days since 2100-1-1", "i2 i2 i8", "noleap", 36501),
        ("days since 2000-01-01", "6 hour since 2000-03-01", "i4 i4 f8", "360_day", 60.25),
        ("seconds since 1970-01-01", "1 s since 2020-01-01", "f4 f4 f8", "julian", 1577836801),
        ("days since 1582-10-04", "0 days since 1582-10-15", "i4 f8 i4", "standard", 1),
        (
            "ms since 1992-10-08",
            "0 s since 1992-10-8 0:0:1.5 -6:00",
            "i4 i4 i4",
            "julian",
            21601500,
        ),
        ("ns since 2000-01-01", "1 ns since 2020-01-01", "i8 i8 i8", "julian", 631152 * 10**12 + 1),
        ("months since 1960-01-01", "2 months since 1960-01-01", "i4 f4 i4", "standard", 2),
    ],
)
def test_times_are_rebased_exactly_in_a_type_that_holds_them(
    first, second, types, calendar, wanted
):
    (value, units), types = second.split(" ", 1), types.split()
    times_file("a.nc", [0], first, types[0], calendar)
    times_file("b.nc", [int(value)], units, types[1], calendar)
    tpose.convert(["b.nc", "a.nc"], "o.nc", "...", concat="time", sort=True, verify=True)
    found = xr.load_dataset("o.nc", decode_times=False).time
    assert_same(found.values, np.array([0, wanted], types[2]))
    assert found.units == first


@pytest.mark.parametrize("step", [lambda number: number, lambda number: [number]])
def test_hours_that_xarray_saved_as_days_take_a_finer_unit(step):
    hours = np.datetime64("2020-01-01T00", "ns") + np.arange(3).astype("m8[h]")
    whole = xr.Dataset({"v": (("time", "x"), random_array((3, 2), "i4"))}, {"time": hours})
    whole["valid"] = "time", np.array([hours[0], "NaT", hours[2]], hours.dtype)
    for number in range(3):
        whole.isel(time=step(number)).to_netcdf(f"{number}.nc")
    report = tpose.convert("?.nc", "o.nc", "...", concat="time", verify=True)
    xr.testing.assert_equal(load("o.nc"), whole)
    assert report.changed["time"].startswith("rebased to hours since 2020-01-01")


def test_bounds_take_the_finer_unit_of_their_coordinate():
    paths = [save(day(0), "a.nc"), save(day(1, units="hours since 2020-01-02 00:20"), "b.nc")]
    with netCDF4.Dataset("b.nc", "a") as file:
        file["time_bnds"][:] = [[-1 / 3, 71 / 3]]
    tpose.convert(paths, "o.nc", **KEYWORDS)
    with netCDF4.Dataset("o.nc") as file:
        assert file["time"].units == "minutes since 2020-01-01"
        assert file["time"][:].tolist() == [720, 2180]
        assert np.allclose(file["time_bnds"][:], [[0, 1440], [1440, 2880]], rtol=1e-15)


@pytest.mark.parametrize(
    ("values", "dtype", "wanted"),
    [
        (60 * np.arange(40_000), "i4", "i4"),
        (60 * np.arange(40_000), "f4", "f4"),
        (30 * np.arange(200), "i4", "f8"),
        (60 * np.arange(200) - 2**37 * 60, "i8", "i8"),
    ],
)
def test_many_times_are_rebased_like_a_few(values, dtype, wanted):
    times_file("a.nc", [0], "hours since 2020-01-01", dtype.replace("i8", "i4"))
    times_file("b.nc", values, "minutes since 2020-01-02", dtype)
    tpose.convert("?.nc", "o.nc", "...", concat="time")
    found = xr.load_dataset("o.nc", decode_times=False).time.values
    assert_same(found, np.array([0, *(values / 60 + 24)], wanted))


@pytest.mark.parametrize("target", ["o.zarr", "o.nc"])
def test_a_store_that_xarray_wrote_grows(target):
    """xarray names the calendar proleptic_gregorian, and gives strings a fixed width."""
    paths = []
    for number, text in enumerate(["0001", "0005", "späte Fassung"]):
        part = day(number).assign_coords(expver=("time", np.array([text], object)))
        del part.time.attrs["calendar"]
        part["lon"] = part.lon.astype(["f4", "f8", "i2"][number])
        paths.append(save(part, f"{number}.nc"))
    load("0.nc").to_zarr("a.zarr")
    load("2.nc").to_zarr("b.zarr")
    assert load("a.zarr").time.encoding["calendar"] == "proleptic_gregorian"
    tpose.convert(["b.zarr", "1.nc", "a.zarr"], target, sort=True, verify=True, **KEYWORDS)
    assert_record(target, joined(paths))
    tpose.convert(["a.zarr", "b.zarr"], f"two-{target}", verify=True, **KEYWORDS)
    assert_record(f"two-{target}", joined(paths[::2]))


def test_hours_that_a_source_has_rounded_itself_stay_the_same_hours():
    for number in range(2):
        times_file(f"{number}.nc", np.arange(100) / 24, f"days since 200{number}-01-01", "f8")
    tpose.convert("?.nc", "o.nc", "...", concat="time")

    def dates(path):
        with netCDF4.Dataset(path) as file:
            return list(cftime.num2date(file["time"][:], file["time"].units))

    assert dates("o.nc") == dates("0.nc") + dates("1.nc")


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        (lambda: day(1, calendar="noleap"), "calendar of time: standard and noleap"),
        (lambda: day(1, shape=(5, 6)), "the shape"),
        (lambda: day(1).assign_coords(lat=np.float32([4, 3, 2, 1, 0])), "values of lat"),
        (lambda: day(1).drop_vars("mask"), "do not both have mask"),
        (lambda: day(1).rename(time="valid_time"), "do not both have the coordinate time"),
        (lambda: day(1).rename_dims(nv="ends"), "the axes of time_bnds"),
        (
            lambda: day(1, units="seconds since 2520-01-02 00:00:00.000000001"),
            "12 seconds since 2520-01-02 00:00:00.000000001 is no exact",
        ),
        (
            lambda: day(1, start="1582-10-01", calendar="proleptic_gregorian"),
            "calendar of time: standard and proleptic_gregorian",
        ),
        (lambda: day(1).assign_coords(lat=np.arange(5) + 2e-3), "values of lat"),
    ],
)
def test_what_cannot_be_joined_truthfully_is_refused(refused, odd, words):
    message = refused(*JOB, "-o", "o.zarr", save(day(0), "a.nc"), save(odd(), "b.nc"))
    assert "a.nc and b.nc" in message and words in message


def test_the_remedies_of_refusals_work(command, refused):
    paths = [save(day(0), "a.nc"), save(day(1).drop_vars("mask"), "b.nc")]
    job = ("--concat", "time", "-a", "lat,lon,time", "-o", "o.nc", *paths)
    assert "--extract" in refused(*job)
    assert "--unpack float32" in refused(*job, "--extract", "tas")
    command(*job, "--extract", "tas", "--unpack", "float32")
    assert_record("o.nc", joined(paths).drop_vars("mask"))


def test_times_out_of_order_get_a_warning(command):
    for name, number in {"a": 0, "b": 4, "c": 2, "d": 3}.items():
        save(day(number, 2), f"{name}.nc")
    err = command(*JOB, "-o", "1.h5", "[abc].nc").err
    assert "from b.nc to c.nc" in err and "--sort" in err
    ranged = ("-o", "4.h5", "[abc].nc", "--range", "time=2020-01-02..")
    assert "Add --sort" in command(*JOB, *ranged, status=2).err
    command(*JOB, *ranged, "--sort")
    assert "monotonic" not in command(*JOB, "-o", "2.h5", "[abc].nc", "--sort").err
    assert "from c.nc to d.nc, even with" in command(*JOB, "-o", "3.h5", "?.nc", "--sort").err


@pytest.mark.parametrize(("suffix", "concat"), [("nc", "time"), ("zarr", 0)])
def test_a_named_array_is_sorted_by_the_coordinate_beside_it(suffix, concat):
    days = {"jan": day(0), "feb": day(1).drop_vars("mask"), "mar": day(2)}
    paths = [save(each, f"{month}.{suffix}") for month, each in days.items()]
    wanted, sources = joined(paths).tas.values, f"*.{suffix}:tas"
    job = {"concat": concat, "sort": True, "unpack": "float32", "overwrite": True}
    tpose.convert(sources, "o.npy", **job)
    assert_same(np.load("o.npy"), wanted)
    tpose.convert(sources, "o.npy", range="time=2020-01-02..", **job)
    assert_same(np.load("o.npy"), wanted[1:])
    save(day(0), f"twice.{suffix}")
    with pytest.raises(tpose.TposeError, match="start at the same time"):
        tpose.plan(sources, "o.npy", **job)


def test_a_falling_coordinate_is_sorted_as_it_runs():
    whole = xr.Dataset({"v": (("lat", "x"), random_array((6, 2), "i4"))}, {"lat": -np.arange(6.0)})
    for name, start in {"a": 2, "b": 4, "c": 0}.items():
        save(whole.isel(lat=slice(start, start + 2)), f"{name}.nc")
    assert not tpose.convert("?.nc", "o.nc", "...", concat="LAT", sort=True).warnings
    xr.testing.assert_identical(load("o.nc"), whole)


def test_limits_hold_for_all_sources():
    for number in range(2):
        part = day(number)
        part.tas.attrs["valid_range"] = np.int16([-9, 30000])
        save(part, f"{number}.nc")
    tpose.convert("?.nc", "o.nc", **KEYWORDS | {"concat": 0})
    with netCDF4.Dataset("o.nc") as file:
        assert file["tas"].valid_range.tolist() == np.float32([269.91, 574]).tolist()


def test_a_record_covers_all_its_days_and_its_bounds_take_few_chunks():
    for number in range(20):
        date = f"2020-01-{number + 1:02}"
        coverage = {"time_coverage_start": f"{date}T00:00Z", "time_coverage_end": f"{date}T23:59Z"}
        coverage["time_coverage_duration"] = "P1D"
        save(day(number).assign_attrs(coverage), f"{number}.nc", time_bnds={"chunksizes": (1, 2)})
    warnings = str(tpose.convert("*.nc", "o.zarr", **KEYWORDS).warnings)
    assert warnings.count("coverage") == 1 and "time_coverage_duration" in warnings
    found = load("o.zarr")
    assert "time_coverage_duration" not in found.attrs
    assert found.time_coverage_start == "2020-01-01T00:00Z"
    assert found.time_coverage_end == "2020-01-20T23:59Z"
    assert found.time_bnds.encoding["chunks"] == (20, 2)


def scalar_day(number):
    part = day(number).isel(time=0).assign_coords(lead=float(number), height=2.0)
    part["mask"].encoding["coordinates"] = None
    return part


@pytest.mark.parametrize("target", ["o.zarr", "o.nc"])
def test_a_scalar_coordinate_becomes_the_first_axis(target):
    paths = [save(scalar_day(number), f"{9 - number}.nc") for number in range(3)]
    tpose.convert("?.nc", target, concat="time", sort=True, unpack="float32", verify=True)
    parts = [load(path) for path in paths]
    wanted = xr.concat(parts, "time", coords="different").assign(mask=day(0).mask)
    assert_record(target, wanted.assign(tas=wanted.tas.astype("f4")), ("time", "lat", "lon"))
    save(scalar_day(3), "new.nc")
    tpose.convert([target, "new.nc"], f"longer-{target}", sort=True, verify=True, **KEYWORDS)
    parts.append(load("new.nc"))
    wanted = xr.concat(parts, "time", coords="different").assign(mask=day(0).mask)
    assert_record(f"longer-{target}", wanted.assign(tas=wanted.tas.astype("f4")))


@pytest.mark.parametrize("target", ["o.zarr", "o.nc"])
def test_several_data_arrays_are_each_stacked(target):
    parts = [day(0, packed=False).assign_coords(member=n) for n in range(3)]
    for number, part in enumerate(parts):
        part["tas"] += number
        save(part, f"{number}.nc")
    report = tpose.convert("?.nc", target, "...", stack=True, verify=True)
    found = load(target)
    for name in ("tas", "mask"):
        assert_same(found[name].values, np.stack([part[name] for part in parts]))
        assert found[name].dims[1:] == parts[0][name].dims
    assert found.coords.keys() == {"time", "lat", "lon", "member"}
    assert found.time_bnds.shape == (1, 2) and found.member.values.tolist() == [0, 1, 2]
    assert not report.warnings


def test_stacked_days_are_refused_until_their_times_are_left_out(command, refused):
    paths = [save(day(number, packed=False), f"{number}.nc") for number in range(2)]
    assert "--exclude time" in refused("--stack", "-o", "o.nc", *paths)
    command("--stack", "-o", "o.nc", *paths, "--exclude", "time*")
    assert load("o.nc").variables.keys() == {"tas", "mask", "lat", "lon"}


def test_globs_and_sorting_by_name(command, refused):
    frames = random_array((11, 2, 3), "u2")
    names = [f"f{number}.npy" for number in range(11)]
    for name, frame in zip(names, frames, strict=True):
        np.save(name, frame)
    command("--stack", "-o", "a.npy", "f*.npy", "-a", "ZYX:ZYX")
    command("--stack", "--sort", "-o", "b.npy", *sorted(names), "-a", "...")
    assert_same(np.load("a.npy"), frames), assert_same(np.load("b.npy"), frames)
    command("-t", "out", "f1*.npy")
    assert sorted(os.listdir("out")) == ["f1.npy", "f10.npy"]
    np.save("f[1].npy", frames[5])
    command("f[1].npy", "c.npy", "-a", "...")
    assert_same(np.load("c.npy"), frames[5])
    assert "no file matches g*.npy" in refused("g*.npy", "d.npy")
    assert "--stack" in refused("f?.npy", "d.npy", status=2)
    assert "--concat" in refused("f1.npy", "d.npy", "--sort", status=2)


def test_each_file_is_described_once_and_the_bar_keeps_moving(monkeypatch):
    for number in range(20):
        save(day(number, 1, (20, 20)), f"{number}.nc", tas={"zlib": True})
    opened, seen, open_source = [], [], formats.open_source
    monkeypatch.setattr(
        formats, "open_source", lambda where, how: opened.append(where) or open_source(where, how)
    )
    tpose.convert("*.nc", "o.h5", progress=seen.append, **KEYWORDS)
    assert len(opened) == 20
    assert [each.stage for each in seen[:20]] == ["opening files"] * 20
    shares = [each.done / each.total for each in seen]
    assert shares == sorted(set(shares)) and shares[-1] == 1


def test_a_file_that_changes_after_its_visit_is_noticed():
    paths = [save(day(number, 1, (20, 20)), f"{number}.nc") for number in range(3)]

    def touch(progress):
        if progress.stage != "opening files":
            os.utime("1.nc", ns=(1, 1))

    with pytest.raises(tpose.TposeError, match=r"1\.nc changed"):
        tpose.convert(paths, "o.h5", progress=touch, **KEYWORDS)


def test_a_stopped_join_is_resumed(tight):
    paths = [save(day(2 * n, 2, (30, 40)), f"{5 - n}.nc") for n in range(5)]
    keywords = {"sort": True, "resume": True, "chunks": "lat=5", **KEYWORDS}
    tight(4 << 20, shortest_checkpoint=0)

    def stop(progress):
        if progress.stage != "opening files" and progress.done > 0.9 * progress.total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tpose.convert("?.nc", "o.zarr", progress=stop, **keywords)
    with pytest.raises(tpose.TposeError):
        tpose.convert("?.nc", "o.zarr", **keywords | {"sort": False})
    assert tpose.convert("?.nc", "o.zarr", **keywords).resumed
    assert_record("o.zarr", joined(paths))


def test_helper_processes_find_and_refuse_the_same(monkeypatch):
    paths = [save(day(number, 1, (20, 20)), f"{number}.nc") for number in range(12)]
    monkeypatch.setattr(helpers, "START_SECONDS", 1e-6)
    monkeypatch.setattr(machine, "cores", lambda: 2)
    here, inspected = [], helpers.inspected

    def noted(inspector, open_one, location):
        here.append(location)
        return inspected(inspector, open_one, location)

    monkeypatch.setattr(helpers, "inspected", noted)
    tpose.convert(paths, "o.nc", threads=2, **KEYWORDS)
    assert len(here) == 4 + 4  # the four that are timed, and its share of the other seven
    assert_record("o.nc", joined(paths))
    save(day(10, calendar="noleap"), "10.nc")
    with pytest.raises(
        tpose.TposeError, match=r"0\.nc and 10\.nc differ in the attribute calendar"
    ):
        tpose.convert(paths, "x.nc", threads=2, **KEYWORDS)
