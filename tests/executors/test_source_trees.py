"""Workers open merges, grids and appends for themselves."""

import numpy as np
import pytest
import xarray as xr
import zarr

import tpose
from tests.datasets.test_merging import read, variable
from tests.executors.test_cluster import client  # noqa: F401
from tests.support import assert_same, random_array

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_workers_merge_stack_by_fields_and_append(client, monkeypatch):  # noqa: F811
    monkeypatch.setattr("tpose.executors.local.run_pass", None)
    parts = [variable(name, [day]) for day in range(3) for name in ("tas", "pr")]
    for number, part in enumerate(parts):
        part.to_netcdf(f"{number}.nc")
    options = {"merge": True, "flip": "lat", "scheduler": client, "verify": True}
    tpose.convert("[0-3].nc", "all.zarr", concat="time", **options)
    tpose.convert("[45].nc", "all.zarr", append="time", **options)
    xr.testing.assert_equal(read("all.zarr"), xr.combine_by_coords(parts).isel(lat=[2, 1, 0]))
    whole = random_array((2, 2, 5))
    for a, b in np.ndindex(2, 2):
        np.save(f"p{a}_{b}.npy", whole[a, b])
    tpose.convert("p{a}_{b}.npy", "grid.zarr", stack=True, scheduler=client)
    assert_same(zarr.open("grid.zarr/data")[:], whole)
