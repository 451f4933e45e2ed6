"""Quantities and times, as xarray and UDUNITS read them."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
import xarray as xr

from tpose.core.model import ArrayInfo
from tpose.core.quantity import PerPosition, Quantity
from tpose.metadata.cf import dates, quantities

ITEMS = np.int16([[0, 3], [-1, -2]])
INFO = ArrayInfo(ITEMS.shape, ITEMS.dtype, ("band", "x"))


def decoded(quantity):
    attrs = quantities.written(replace(INFO, quantity=quantity)).attrs
    return xr.decode_cf(xr.Dataset({"v": (INFO.names, ITEMS, attrs)})).v


@pytest.mark.parametrize("scale", [0.5, PerPosition(0, (0.5, 0.5))])
def test_xarray_scales_and_masks_by_a_quantity_from_another_header(scale):
    found = decoded(Quantity("K", scale, 270, (1e9, -1.0)))
    np.testing.assert_array_equal(found, [[270, 271.5], [np.nan, 269]])
    assert found.units == "K"


def test_items_with_a_scale_for_each_band_claim_no_unit():
    found = decoded(Quantity("K", PerPosition(0, (0.5, 2.0)), 270, (-1,)))
    np.testing.assert_array_equal(found, [[0, 3], [np.nan, -2]])
    assert not found.attrs


@pytest.mark.parametrize(
    ("epoch", "meant"),
    [
        *[(text, "2020-01-01T12:00:00") for text in ("2020-01-01 12", "2020-01-01T12Z")],
        *[(text, "2020-01-01T12:30:00") for text in ("20200101T1230", "2020-1-1  12:30:0.0 UTC")],
        ("202002", "2020-02-01T00:00:00"),
        ("2020", "2020-01-01T00:00:00"),
        ("20200101T123015Z", "2020-01-01T12:30:15"),
        ("1992-10-8 15:15:42.5 -6:00", "1992-10-08T21:15:42.500000"),
        ("2020-01-01 00:00 +0530", "2019-12-31T18:30:00"),
        ("1-1-1 00:00:0.0", "0001-01-01T00:00:00"),
        *[(text, None) for text in ("2020-13-01", "2020-01-01 noon", "2020-01-01 99", "launch")],
    ],
)
def test_epochs_are_read_as_udunits_reads_them(epoch, meant):
    found = dates.parse(f"hours since {epoch}", "standard")
    assert (found and found.show(0)) == meant


def test_durations():
    units = ["days", "Hours", "ms", "s", "S", "m", "months"]
    assert list(map(dates.duration, units)) == [86400, 3600, Fraction(1, 1000), 1, None, None, None]
