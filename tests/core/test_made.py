import numpy as np
import pytest
import xarray

import tpose
from tpose.core.made import made
from tpose.metadata import marks
from tpose.metadata.protocol import Convention


class Labels(Convention):
    """Adds names along x, and replaces the coordinate x by ten times what the job takes of it."""

    def follow(self, change, target):
        tenfold = 10 * change.values("x")
        names = np.array([f"\u00e9{each}" for each in tenfold])
        new = {"x": made(tenfold, ("x",), {"units": "m"}), "name": made(names, ("x",), {})}
        return target.updated(new | {"crs": made(np.array(7, "i4"), (), {})})


@pytest.mark.parametrize("target", ["out.nc", "out.zarr"])
def test_a_job_writes_and_verifies_arrays_that_have_no_source(tmp_path, monkeypatch, target):
    monkeypatch.setattr(marks, "CONVENTIONS", (*marks.CONVENTIONS, lambda _: Labels()))
    source = xarray.Dataset({"v": (("y", "x"), np.arange(8).reshape(2, 4))}, {"x": [1, 2, 3, 4]})
    source.to_netcdf(tmp_path / "in.nc")
    tpose.convert(tmp_path / "in.nc", tmp_path / target, "x,y", slice="x=::-2", verify=True)
    result = xarray.load_dataset(tmp_path / target)
    assert result.x.values.tolist() == [40, 20]
    assert result["name"].values.tolist() == ["\u00e940", "\u00e920"]
    assert (result.crs, result.v.values.tolist()) == (7, [[3, 7], [1, 5]])
