"""Cuts of whole datasets, against xarray's `sel` and `isel`."""

import datetime
import random

import cftime
import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr

import tpose
from tests.axes.cases import random_slice
from tests.datasets.climate import write_record
from tpose.datasets import coordinates


def opened(path, **options):
    own = {"engine": "zarr", "consolidated": False} if path.endswith(".zarr") else {}
    with xr.open_dataset(path, **own, **options) as dataset:
        return dataset.load()


def write_grid(path="in.nc", times=None, calendar="standard", units="hours since 2020-01-01"):
    """Latitudes fall, as in ERA5, and are float32 that no decimal gives exactly."""
    times = np.arange(0, 24 * 100, 18) if times is None else times
    axes = {
        "time": ("time", times, {"units": units, "calendar": calendar}),
        "lat": ("lat", np.round(np.arange(70.1, 29, -4), 1).astype("f4")),
        "lon": ("lon", np.arange(0, 360, 40), {"units": "degrees_east"}),
    }
    values = np.random.default_rng(0).random((len(times), 11, 9))
    data = {"t2m": (("time", "lat", "lon"), values), "land": (("lon", "lat"), values[0].T)}
    xr.Dataset(data, axes).to_netcdf(path)


@pytest.mark.parametrize("form", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_slices_follow_isel(form):
    rng = random.Random(form)
    if form == "NETCDF4":
        write_record("in.nc", days=7)
    else:
        _write_classic("in.nc")
    source = opened("in.nc", decode_times=False)
    for number in range(8):
        names = rng.sample(["time", "level", "lat", "lon"], rng.randint(1, 3))
        index = {
            name: rng.randrange(-2, 2)
            if rng.random() < 0.3
            else random_slice(rng, source.sizes[name])
            for name in names
        }
        target = f"{number}{rng.choice(['.nc', '.zarr'])}"
        tpose.convert("in.nc", target, slice=index, verify=True)
        wanted = source.isel(index).copy()
        for name, taken in index.items():
            is_flip = isinstance(taken, slice) and (taken.step or 1) < 0 and wanted.sizes[name] > 1
            if is_flip and (bounds := f"{name}_bnds") in wanted:  # xarray leaves them as they are
                wanted[bounds] = wanted[bounds][:, ::-1]
        xr.testing.assert_identical(opened(target, decode_times=False), wanted)
        if target.endswith(".nc"):
            with netCDF4.Dataset(target) as file:
                used = {name for each in file.variables.values() for name in each.dimensions}
                assert set(file.dimensions) == used


def _write_classic(path):
    write_record("record.nc", days=7, form="NETCDF4_CLASSIC")
    opened("record.nc", decode_cf=False).drop_vars("label").to_netcdf(
        path, format="NETCDF3_CLASSIC"
    )


def test_the_example_of_a_region_and_a_month(command):
    write_grid()
    ranges = ["--range", "lat=35..70", "--range", "time=2020-03-01..2020-03-31"]
    assert not command("in.nc", "out.zarr", *ranges, "--axes", "-lat,lon,time", "--verify").err
    expected = opened("in.nc").sel(lat=slice(70, 35), time=slice("2020-03-01", "2020-03-31"))
    expected = expected.sortby("lat").transpose("lat", "lon", "time")
    xr.testing.assert_identical(opened("out.zarr"), expected)


def test_random_ranges_follow_sel(monkeypatch):
    monkeypatch.setattr(coordinates, "VALUES_PER_READ", 4)
    write_grid()
    rng, source = random.Random(0), opened("in.nc")
    for _ in range(12):
        first = datetime.date(2019, 12, 20) + datetime.timedelta(rng.randrange(100))
        dates = [str(first), str(first + datetime.timedelta(rng.randrange(14, 50)))]
        dates = [rng.choice([each, each, each[:7], f"{each}T12", None]) for each in dates]
        south = rng.choice([38.1, 40, 0])
        north = rng.choice([62.1, 55.5, 90])
        wanted = {"time": dates, "lat": rng.choice([(south, north), (north, south)])}
        tpose.convert("in.nc", "out.nc", range=wanted, overwrite=True)
        expected = source.sel(time=slice(*dates), lat=slice(np.float32(north), np.float32(south)))
        xr.testing.assert_identical(opened("out.nc"), expected)


@pytest.mark.parametrize("calendar", ["standard", "noleap", "360_day", "julian"])
@pytest.mark.parametrize(
    ("units", "step"), [("days since 2019-12-01 06:00", 0.25), ("seconds since 2019-12-01", 21600)]
)
def test_dates_use_the_files_calendar(calendar, units, step):
    times = np.arange(500) * step
    write_grid(times=times, calendar=calendar, units=units)
    dates = cftime.num2date(times, units, calendar)
    for text, days in [("2020-02", range(201, 231)), ("2020-02-28..2020-03-01", range(228, 302))]:
        tpose.convert("in.nc", "out.nc", range=f"time={text}", extract="time", overwrite=True)
        expected = times[[100 * date.month + date.day in days for date in dates]]
        np.testing.assert_array_equal(opened("out.nc", decode_times=False).time, expected)


@pytest.mark.parametrize(
    ("ends", "hours"),
    [
        ("2020-01-01T18:00..2020-01-02 12:00:00", [18, 36]),
        ("..2020-01-01T19:00+01:00", [0, 18]),
        ("2020/1/2", [36]),
        ("18..54", [18, 36, 54]),
        ("2376.0..", [2376, 2394]),
        ((np.datetime64("2020-01-02"), datetime.datetime(2020, 1, 3, 6)), [36, 54]),
        (slice(None, datetime.date(2020, 1, 1)), [0, 18]),
    ],
)
def test_times_in_a_range_may_be_spelled_many_ways(ends, hours):
    write_grid()
    tpose.convert("in.nc", "out.nc", range={"TIME": ends}, extract="time")
    assert opened("out.nc", decode_times=False).time.values.tolist() == hours


def test_times_in_nanoseconds_and_in_numpys_own_type():
    times = np.datetime64("2020-01-01T23:59:59.999999998") + np.arange(5)
    write_grid(times=times.astype("i8"), units="nanoseconds since 1970-01-01")
    assert (
        tpose.plan("in.nc:t2m", "out.npy", range="time=2020-01-01").arrays[0].target.shape[0] == 2
    )
    xr.Dataset({"v": ("time", np.arange(5))}).to_zarr("in.zarr", consolidated=False)
    zarr.create_array("in.zarr", name="time", data=times, dimension_names=["time"])
    tpose.convert("in.zarr", "out.npy", range="time=2020-01-02..", extract="v")
    assert np.load("out.npy").tolist() == [2, 3, 4]


def test_one_array_finds_its_coordinates_in_its_file():
    write_grid()
    expected = opened("in.nc").t2m.sel(lon=slice(40, 120))
    tpose.convert("in.nc:t2m", "a.npy", range="lon=40..120")
    tpose.convert("in.nc", "b.npy", range={-1: (40, 120)}, extract="t2m")
    tpose.convert(["in.nc:t2m"] * 2, "c.npy", range="lon=40..120", stack=True)
    for found in (np.load("a.npy"), np.load("b.npy"), np.load("c.npy")[1]):
        np.testing.assert_array_equal(found, expected)


def test_a_slice_counts_within_a_range_and_a_flip_comes_last():
    write_grid()
    tpose.convert("in.nc", "out.nc", range="lon=40..240", slice="lon=::2", flip="lon")
    assert opened("out.nc").lon.values.tolist() == [200, 120, 40]


def test_a_range_spans_joined_sources():
    sources = [write_record(f"{day}.nc", day) for day in (0, 4, 8)]
    tpose.convert(sources, "out.nc", concat="time", range="time=2000-01-03..2000-01-09")
    parts = [opened(each) for each in sources]
    whole = xr.concat(parts, "time", data_vars="minimal", coords="minimal", compat="override")
    xr.testing.assert_identical(opened("out.nc"), whole.isel(time=slice(2, 9)))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--range", "lat=80..90"], "runs from 70.1 to 30.1"),
        (["--range", "time=2021"], "runs from 2020-01-01T00:00:00 to 2020-04-09T18:00:00"),
        (["--range", "time=2020-02-30.."], "standard calendar"),
        (["--range", "time=20200301..20200331"], "hyphens"),
        (["--extract", "land", "--range", "time=2020"], "The axes are lon, lat;"),
        (["--range", "lat=30:60"], "lat=30..60"),
        (["--range", "lat=2020-01-01.."], "no units"),
        (["--range", "depth=0..5"], "time, lat, lon"),
        (["--slice", "lat=11"], "0 to 10"),
        (["--slice", "lat=35.5:70"], "--range"),
        (["--slice", "lat=:3", "--slice", "1=5:"], "twice"),
        (["--slice", ":2", "--axes", "lat,lon"], "different axes"),
        (["--rule", "t2m=-lat,lon,time"], "--flip lat"),
        (["--axes", "time (lat p=1) lon -> time lat p (lon)", "--slice", "p=1"], "beyond"),
        (["--rule", "t2m=time lat (lon p=3) -> time lat lon p"], "several lengths"),
    ],
)
def test_bad_selections_are_refused(flags, words, refused):
    write_grid()
    assert words in refused("in.nc", "out.nc", *flags, status=2)


@pytest.mark.parametrize(
    ("ends", "missed"),
    [
        ("-90..40", "270..280"),
        ("280..400", "0..40"),
        ("-90..-30", "270..280"),
        ("180..360", None),
        ("-10..40", None),
        ("-180..500", None),
    ],
)
def test_regional_longitudes_beyond_the_edge_are_refused(ends, missed):
    write_grid()
    opened("in.nc").isel(lon=slice(8)).drop_encoding().to_netcdf("in.nc")
    if missed:
        with pytest.raises(tpose.TposeError, match=f"lon={missed}"):
            tpose.plan("in.nc", "out.nc", range=f"lon={ends}")
    else:
        assert not tpose.plan("in.nc", "out.nc", range=f"lon={ends}").warnings


@pytest.mark.parametrize("values", [[0, 2, 1], [0, np.nan, 2]])
def test_a_coordinate_must_be_monotonic(values, refused):
    xr.Dataset({"v": ("x", [1, 2, 3])}, {"x": values}).to_netcdf("in.nc")
    message = refused("in.nc", "out.nc", "--range", "x=0..1", status=2)
    assert "monotonic" in message and "from 0" in message


def test_a_minus_flips_only_a_name_that_no_axis_has(command):
    values = np.arange(6).reshape(2, 3)
    xr.Dataset({"v": (("range", "Lat"), values)}).to_netcdf("in.nc")
    command("in.nc", "a.npy", "--axes", "-range")
    command("in.nc", "b.npy", "--axes", "-LAT,range")
    command("in.nc", "c.nc", "--swap", "RANGE,lat", "--chunks", "lat=1")
    np.testing.assert_array_equal(np.load("a.npy"), values[::-1])
    np.testing.assert_array_equal(np.load("b.npy"), values.T[::-1])
    assert opened("c.nc").v.encoding["chunksizes"] == (1, 2)
    with tpose.open("in.nc") as view:
        np.testing.assert_array_equal(view.transpose("-lat,range")[...], values.T[::-1])
    with h5py.File("in.h5", "w") as file:
        file["v"] = values
        file["v"].dims[0].label, file["v"].dims[1].label = "x", "-x"
    command("in.h5", "d.npy", "--axes", "-x,x")
    np.testing.assert_array_equal(np.load("d.npy"), values.T)


@pytest.fixture
def samples():
    rng = np.random.default_rng(0)
    shapes = {"images": (6, 3, 4, 4), "masks": (6, 4, 4), "labels": (6,), "classes": (3,)}
    arrays = {name: rng.integers(0, 99, shape) for name, shape in shapes.items()}
    np.savez("in.npz", **arrays)
    return arrays


@pytest.mark.parametrize(
    ("keywords", "changes"),
    [
        ({"slice": ":4"}, dict.fromkeys(["images", "masks", "labels"], lambda a: a[:4])),
        ({"slice": ":, :2"}, {"images": lambda a: a[:, :2]}),
        ({"flip": 0}, dict.fromkeys(["images", "masks", "labels"], lambda a: a[::-1])),
        ({"slice": "1=:2", "axes": "0,2,1"}, {"masks": lambda a: a[:, :2].transpose(0, 2, 1)}),
        (
            {"slice": "N=1:3", "flip": "c", "axes": "NCHW:NHWC"},
            dict.fromkeys(["masks", "labels"], lambda a: a[1:3])
            | {"images": lambda a: a[1:3, ::-1].transpose(0, 2, 3, 1)},
        ),
        ({"slice": "C=0", "axes": "NCHW:NCWH"}, {"images": lambda a: a[:, 0].swapaxes(1, 2)}),
        ({"flip": -1, "rule": "masks=0,2,1"}, {"masks": lambda a: a[..., ::-1].swapaxes(1, 2)}),
        (
            {"slice": ":, 0", "rule": "images=n h w -> n (h w)"},
            {"images": lambda a: a[:, 0].reshape(6, 16)},
        ),
    ],
)
def test_a_cut_by_number_reaches_the_right_arrays(samples, keywords, changes):
    # Other arrays have axes of the same lengths, so those that stay as they are need a rule.
    kept = [f"{name}=..." for name in samples if name not in changes]
    rules = [*kept, keywords["rule"]] if "rule" in keywords else kept
    tpose.convert("in.npz", "out.npz", **keywords | {"rule": rules})
    with np.load("out.npz") as file:
        for name, array in samples.items():
            np.testing.assert_array_equal(file[name], changes.get(name, np.asarray)(array), name)


@pytest.mark.parametrize("target", ["out.npy", "out.ome.zarr"])
def test_an_extracted_array_names_the_coordinates_that_it_leaves(command, target):
    fields = dict.fromkeys(("ta", "hus"), (("z", "y", "x"), np.zeros((3, 2, 2), "f4")))
    xr.Dataset(fields, {"z": [850, 700, 200]}).to_netcdf("in.nc")
    said = command("in.nc", target, "--extract", "ta", "--axes", "...").err
    assert "only ta is taken from in.nc: z." in said
