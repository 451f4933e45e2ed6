import shutil
import subprocess

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr

import tpose
from tests.datasets.climate import write_record

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ORDER = "lat,lon,time,..."


def expected(dataset):
    result = dataset.transpose("lat", "lon", "time", ..., missing_dims="ignore")
    return result.assign(
        {name: dataset[name].variable for name in dataset if name.endswith("_bnds")}
    )


def assert_netcdf(path, wanted, **options):
    for engine in ("netcdf4", "h5netcdf"):
        xr.testing.assert_identical(xr.load_dataset(path, engine=engine, **options), wanted)
    if shutil.which("ncdump"):
        subprocess.run(["ncdump", path], check=True, stdout=subprocess.DEVNULL)


@pytest.mark.parametrize(
    "form", ["NETCDF4", "NETCDF4_CLASSIC", "NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET"]
)
def test_xarray_finds_its_own_transpose(form):
    write_record("in.nc", form=form)
    assert tpose.convert("in.nc", "out.nc", ORDER, verify=True).warnings == ()
    assert_netcdf("out.nc", expected(xr.load_dataset("in.nc")))
    with netCDF4.Dataset("out.nc", "a") as file:
        assert file.dimensions["time"].isunlimited() and file["tas"].dtype.kind == "i"
        assert file["label"].dimensions == ("lat", "letters")
        file["time"][4] = 4


@pytest.mark.parametrize("version", [2, 3])
def test_to_zarr_and_back(version):
    wanted = expected(xr.load_dataset(write_record("in.nc")))
    tpose.convert("in.nc", "out.zarr", ORDER, zarr_format=version, chunks="lat=2", verify=True)
    tpose.convert("out.zarr", "other.zarr", "...", zarr_format=5 - version, verify=True)
    for path in ("out.zarr", "other.zarr"):
        xr.testing.assert_identical(xr.open_zarr(path, consolidated=True).load(), wanted)
    tpose.convert("other.zarr", "back.nc", "...", verify=True)
    assert_netcdf("back.nc", wanted)
    assert xr.load_dataset("back.nc").encoding["unlimited_dims"] == {"time"}


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning")
def test_from_xarrays_own_zarr(version):
    dataset = xr.load_dataset(write_record("in.nc")).drop_vars("label")
    dataset["station"] = "lon", np.array(["a", "bb", "\u00e9", ""])
    dataset["land"] = dataset["count"] > 5
    dataset.to_zarr("in.zarr", zarr_format=version)
    tpose.convert("in.zarr", "out.nc", ORDER)
    tpose.convert("in.zarr", "out.zarr", ORDER)
    assert_netcdf("out.nc", expected(dataset))
    xr.testing.assert_identical(
        xr.open_zarr("out.zarr", consolidated=True).load(), expected(dataset)
    )


@pytest.mark.skipif(not shutil.which("ncpdq"), reason="NCO is not installed")
@pytest.mark.parametrize("axes", ["lat,lon,time", "lon,level"])
def test_names_trade_places_as_in_ncpdq(axes):
    write_record("in.nc")
    subprocess.run(["ncpdq", "-a", axes, "in.nc", "theirs.nc"], check=True)
    tpose.convert("in.nc", "ours.nc", axes)
    xr.testing.assert_equal(xr.load_dataset("ours.nc"), xr.load_dataset("theirs.nc"))


def test_unusual_dimensions_follow_or_are_refused(refused):
    with netCDF4.Dataset("in.nc", "w") as file:
        for name, length in {"t": None, "x": 3, "y": 3}.items():
            file.createDimension(name, length)
        file.createVariable("long", "i4", ["t", "x"])[:4] = np.arange(12).reshape(4, 3)
        file.createVariable("short", "i4", ["t", "x"], fill_value=-7)[:2] = 1
        file.createVariable("x", "i4", ["y", "t"])[:, :4] = np.arange(12).reshape(3, 4)
        file.createVariable("words", str, ["y", "x"])[0, 1] = "one"
        group = file.createGroup("g")
        pair = group.createCompoundType(np.dtype("i4,i4"), "pair")
        group.createVariable("pairs", pair, ["y", "x"])[0, 2] = (1, 2)
    tpose.convert("in.nc", "out.nc", "reverse", verify=True)
    with netCDF4.Dataset("in.nc") as old, netCDF4.Dataset("out.nc") as new:
        assert list(new.variables) == list(old.variables) and list(new.dimensions) == list(
            old.dimensions
        )
        for name in ("long", "short", "x", "words", "g/pairs"):
            assert new[name].dimensions == old[name].dimensions[::-1]
            assert new[name][...].tolist() == old[name][...].T.tolist()
    tpose.convert("in.nc", "out.zarr", "reverse", extract=["short", "long"])
    tpose.convert("in.nc:x", "x.nc")
    with tpose.open("out.zarr:short") as short, netCDF4.Dataset("x.nc") as file:
        assert short[0].tolist() == [1, 1, -7, -7] and file["x"].dimensions == ("t", "y")

    with netCDF4.Dataset("in.nc", "a") as file:
        file.createVariable("y", "i4", ["y", "x"])[...] = 1
    assert "first axis" in refused("in.nc", "new.nc", "-a", "x,y", status=2)


def test_extract_brings_the_coordinates(command):
    source = xr.load_dataset(write_record("in.nc"))
    command("in.nc", "tas.nc", "--extract", "ta?", "-a", ORDER)
    assert_netcdf("tas.nc", expected(source[["tas", "time_bnds", "lat_bnds"]]))
    assert "left out: time, time_bnds" in command("tas.nc", "tas.npy").err
    assert np.load("tas.npy").shape == (4, 4, 4)


def test_a_variable_is_replaced_within_its_file(command):
    source = xr.load_dataset(write_record("in.nc"))
    command("in.nc:tas", "in.nc:tas", "-a", "lat,lon,time", "-f")
    command("in.nc:count", "in.nc:turned")
    wanted = source.assign(
        tas=source["tas"].transpose("lat", "lon", "time"), turned=source["count"].T
    )
    assert_netcdf("in.nc", wanted)


def test_the_plan_shows_what_is_permuted_and_what_is_copied(command):
    write_record("in.nc")
    plan = tpose.plan("in.nc", "out.nc", "1,0")
    assert [array.name for array in plan.arrays if array.steps] == ["count"]
    rows = command("in.nc", "out.nc", "-a", "1,0", "-n").out.splitlines()
    assert [row.split()[0] for row in rows if " axes " in row] == ["count"]


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        ("", "reverse"),
        ("-a lat,lno", "lno"),
        ("-a time", "time,..."),
        ("-a 4,3,2,1,0", "matches no array"),
        ("--swap 0,1", "different ranks"),
        ("-a ... --extract rain", "matches no array"),
        ("--rule tas=1,0", "matches no array"),
        ("--rule 1,0", "which arrays"),
        ("-a ... --chunks depth=1", "depth"),
    ],
)
def test_orders_that_do_not_fit_a_dataset(refused, options, hint):
    write_record("in.nc")
    assert hint in refused("in.nc", "out.nc", *options.split(), status=2)


def test_cell_corners_stay_anticlockwise_when_rows_and_columns_swap():
    data = {
        "lat": (("j", "i"), np.eye(2), {"bounds": "corners"}),
        "corners": (("j", "i", "v"), np.tile(np.arange(4), (2, 2, 1))),
    }
    xr.Dataset(data).to_netcdf("in.nc")
    assert not tpose.convert("in.nc", "out.nc", "i,j").warnings
    assert (xr.load_dataset("out.nc").corners == np.arange(4)).all()


def test_cdf5_and_truncated_classic_files_are_refused(refused):
    write_record("five.nc", form="NETCDF3_64BIT_DATA")
    with open(write_record("cut.nc", form="NETCDF3_CLASSIC"), "r+b") as file:
        file.truncate(file.seek(0, 2) - 40)
    assert "nccopy -k nc4" in refused("five.nc", "out.nc", "-a", "...")
    assert "truncated" in refused("cut.nc", "out.nc", "-a", "...")


def test_the_corpus_opens_in_xarray(corpus):
    for path in sorted(corpus.glob("netcdf/*.nc")):
        tpose.convert(path, "out.nc", "reverse", overwrite=True)
        with netCDF4.Dataset(path) as old, netCDF4.Dataset("out.nc") as new:
            assert list(new.variables) == list(old.variables) and new.ncattrs() == old.ncattrs()
            old.set_auto_mask(False)
            new.set_auto_mask(False)
            for name, variable in old.variables.items():
                axes = [variable.dimensions.index(axis) for axis in new[name].dimensions]
                if len(set(axes)) == len(axes):
                    np.testing.assert_array_equal(new[name][...], np.transpose(variable[...], axes))


def test_hdf5_that_netcdf_cannot_hold_as_it_is():
    with h5py.File("in.h5", "w") as file:
        file["names"] = np.array([[b"ab", b"c"]])
        file["grid"] = np.eye(2)
        file["grid"].attrs.update(matrix=np.eye(2), flag=True, phase=1j)
    warnings = " ".join(tpose.convert("in.h5", "out.nc", "1,0", verify=True).warnings)
    assert all(word in warnings for word in ("names", "matrix", "phase"))
    found = xr.load_dataset("out.nc")
    assert found["names"].values.tolist() == [["ab"], ["c"]] and found["grid"].attrs["flag"] == 1
    assert_netcdf("out.nc", found)


def test_parts_of_a_file_bring_their_types_or_name_what_stays():
    with netCDF4.Dataset("in.nc", "w") as file:
        file.createDimension("t", None)
        file.createDimension("x", 2)
        file.createVariable("x", "f4", ["x"])[:] = 1
        pair = file.createCompoundType(np.dtype("i4,i4"), "pair")
        file.createGroup("g").createVariable("pairs", pair, ["t", "x"])[2, 1] = (1, 2)
        file.createVariable("words", str, ["t", "x"], fill_value="NA")[2, 1] = "hi"
    assert "/x" in tpose.convert("in.nc:g", "g.nc", "x,t").warnings[0]
    with netCDF4.Dataset("g.nc") as file:
        assert file["pairs"][1, 2].tolist() == (1, 2) and file.cmptypes
    tpose.convert("in.nc", "out.zarr", "x,t", extract="words")
    assert xr.open_zarr("out.zarr")["words"].values[1].tolist() == ["NA", "NA", "hi"]


def test_extract_follows_relative_paths_and_takes_no_term_for_a_variable():
    with netCDF4.Dataset("in.nc", "w") as file:
        file.createDimension("y", 2)
        file.createDimension("x", 3)
        for name in ("grid/lat", "area", "cell_area", "run/tas"):
            file.createVariable(name, "f4", ["y", "x"])[...] = 1
        file["run/tas"].setncatts(
            {"coordinates": "../grid/lat", "cell_measures": "area: cell_area"}
        )
    tpose.convert("in.nc", "out.nc", "x,y", extract="run/tas")
    with netCDF4.Dataset("out.nc") as file:
        assert list(file.variables) == ["cell_area"]
        assert file["grid/lat"].dimensions == ("x", "y")


def test_the_terms_of_a_formula_for_bounds_keep_their_vertices_last():
    edges = ("lev", "nv"), np.eye(2)
    record = xr.Dataset(
        {
            "lev_bnds": (*edges, {"formula_terms": "a: a_bnds ps: ps"}),
            "a_bnds": edges,
            "ps": (("y", "x"), np.eye(2)),
        },
        {"lev": ("lev", [0, 1], {"bounds": "lev_bnds"})},
    )
    record.to_netcdf("in.nc")
    tpose.convert("in.nc", "out.nc", "reverse")
    assert_netcdf("out.nc", record.assign(ps=record.ps.T))


def test_attributes_of_several_axes_become_lists_in_netcdf():
    with h5py.File("in.h5", "w") as file:
        file["x"] = np.eye(2, 3)
        file["x"].attrs["table"] = [["a", "b"], ["c", "d"], ["e", "f"]]
    assert "shape of the attribute table" in tpose.convert("in.h5", "out.nc").warnings[-1]
    with netCDF4.Dataset("out.nc") as file:
        assert file["x"].table == list("abcdef")
