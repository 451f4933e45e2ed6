"""An array whose place is in a header is added only beside coordinates that agree with it."""

import numpy as np
import pytest
import tifffile
import xarray as xr


@pytest.mark.parametrize(("step", "agrees"), [(500, True), (700, False)])
def test_voxel_sizes_are_compared_with_the_coordinates(command, refused, step, agrees):
    values, sizes = np.zeros((4, 5), "u1"), {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
    tifffile.imwrite("in.ome.tif", values, metadata=sizes)
    along = ("X", 100.0 + step * np.arange(5), {"units": "nm"})
    xr.Dataset({"first": (("Y", "X"), values)}, {"X": along}).to_netcdf("all.nc")
    job = ("in.ome.tif", "all.nc:second", "--axes", "...")
    if agrees:
        command(*job)
        assert xr.load_dataset("all.nc").second.dims == ("Y", "X")
    else:
        assert "differ in the coordinate X" in refused(*job)
