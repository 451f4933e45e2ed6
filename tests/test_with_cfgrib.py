"""GRIB files that ecCodes writes, against cfgrib. `make test-pytorch` installs and runs these."""

import os
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import tpose
from tests.faults.s3_server import serving

pytestmark = pytest.mark.pytorch


def write(path, messages, sample="regular_ll_sfc_grib2"):
    """Message `n` has the values from `100 * n` on."""
    eccodes = pytest.importorskip("eccodes")
    with open(path, "wb") as file:
        for number, keys in enumerate(messages):
            handle = eccodes.codes_grib_new_from_samples(sample)
            for key, value in keys.items():
                eccodes.codes_set(handle, key, value)
            count = eccodes.codes_get(handle, "numberOfPoints")
            values = 100.0 * number + np.arange(count) % 50
            if keys.get("bitmapPresent"):
                values[3] = eccodes.codes_get(handle, "missingValue")
            eccodes.codes_set_values(handle, values)
            eccodes.codes_write(handle, file)
            eccodes.codes_release(handle)


def levels(date=20200101):
    own = {"typeOfLevel": "isobaricInhPa", "dataDate": date, "bitmapPresent": 1}
    return [
        {**own, "shortName": name, "level": level, "step": step}
        for name in ("t", "u")
        for level in (500, 850)
        for step in (0, 6, 12)
    ]


def opened(path):
    return xr.open_dataset(path, engine="cfgrib", indexpath="", decode_timedelta=True)


@pytest.mark.parametrize("target", ["out.nc", "out.zarr"])
@pytest.mark.parametrize(
    "sample", ["regular_ll_sfc_grib1", "regular_ll_sfc_grib2", "reduced_gg_pl_32_grib2"]
)
def test_values_and_labels_are_cfgribs(sample, target):
    write("a.grib", levels(), sample)
    report = tpose.convert("a.grib", target, "...,step", verify=True)
    assert not report.warnings
    assert sorted(os.listdir()) == ["a.grib", target]
    found = xr.open_dataset(target, decode_timedelta=True)
    xr.testing.assert_equal(found, opened("a.grib").transpose(..., "step"))
    assert found.t.dims[-1] == "step" and found.t.units == "K" and found.t.isnull().any()


def test_files_are_joined_along_their_time_and_cut():
    for day in (1, 2):
        write(f"{day}.grib", levels(20200100 + day))
    tpose.convert(["1.grib", "2.grib"], "out.nc", concat="time", range="isobaricInhPa=[850]")
    both = xr.concat(
        [opened("1.grib"), opened("2.grib")], "time", coords="different", compat="equals"
    )
    found = xr.open_dataset("out.nc", decode_timedelta=True)
    xr.testing.assert_equal(found, both.sel(isobaricInhPa=[850]))


def test_files_in_a_bucket_are_read_like_local_ones(monkeypatch):
    os.mkdir("data")
    for day in (1, 2):
        write(f"data/{day}.grib", levels(20200100 + day))
    tpose.convert(["data/*.grib"], "near.nc", concat="time")
    with serving(monkeypatch) as bucket:
        bucket.upload("data")
        tpose.convert(["s3://bucket/data/*.grib"], "far.nc", concat="time", verify=True)
    xr.testing.assert_identical(xr.load_dataset("far.nc"), xr.load_dataset("near.nc"))


def test_no_message_of_several_hypercubes_is_lost():
    shifted = {"shortName": "2t", "step": 6, "longitudeOfFirstGridPointInDegrees": 1}
    others = [{"shortName": "2t"}, {"shortName": "10u"}, {"shortName": "2t"}, shifted]
    write("a.grib", messages := [*levels()[1:], *others])
    warnings = " ".join(tpose.convert("a.grib", "out.nc", "...").warnings)
    assert "lacks 1 of the 6 messages of t;" in warnings and "messages of t2m with" in warnings
    groups = xr.open_groups("out.nc", decode_timedelta=True)
    firsts = [each[..., 0, 0].values.ravel() for g in groups.values() for each in g.values()]
    found = np.sort(np.concatenate(firsts))
    assert found[:-1].tolist() == [100 * n for n in range(len(messages))] and np.isnan(found[-1])
    assert groups["/heightAboveGround"].t2m.heightAboveGround == 2
    assert [g.heightAboveGround for g in groups.values() if "u10" in g] == [10]


@pytest.mark.parametrize("missing", [2, 100])
def test_a_file_that_ends_early_is_refused(refused, missing):
    write("a.grib", levels())
    Path("a.grib").write_bytes(Path("a.grib").read_bytes()[:-missing])
    assert "damaged" in refused("a.grib", "out.nc", "--axes", "...")
