"""Start-up is most of a small job, so a plain job must not import what it does not use."""

import subprocess
import sys

import h5py
import numpy as np
import pytest
import xarray

VALUES = np.arange(24, dtype="f4").reshape(2, 3, 4)
_SCRIPT = "import sys, tpose.cli; assert not tpose.cli.run(sys.argv[1:]); print(*sys.modules)"

FEATURES = (
    "arrays.binned", "arrays.picked", "arrays.steps.cast", "axes.lists", "datasets.append",
    "datasets.casts", "datasets.join.source", "datasets.merge", "datasets.naming",
    "datasets.select.cuts", "datasets.split", "engine.verify", "executors.dask", "job.batch",
    "kernels.cpu.native", "kernels.gpu", "storage.bucket",
)  # fmt: skip
RARE_CONVENTIONS = tuple(
    f"metadata.{name}"
    for name in (
        "bins", "cf.dates", "data_exchange", "envi", "fits", "geotiff", "hyperspy", "maps.cf",
        "mrc", "nexus", "nifti", "ome", "records", "sidecars", "voxel_sizes",
    )
)  # fmt: skip
USUAL_CONVENTIONS = "metadata.cf.convention", "metadata.axis_attributes", "metadata.unknown"


def save_hdf5(path):
    with h5py.File(path, "w") as file:
        file["a"] = VALUES


def save_netcdf(path):
    field = ("time", "lat", "lon"), VALUES, {"units": "K"}
    xarray.Dataset({"a": field}, {"lat": [1, 2, 3]}).to_netcdf(path)


JOBS = {
    "npy": (lambda path: np.save(path, VALUES), ("metadata",)),
    "npz": (lambda path: np.savez(path, a=VALUES), USUAL_CONVENTIONS),
    "h5": (save_hdf5, USUAL_CONVENTIONS),
    "nc": (save_netcdf, ()),
}


@pytest.mark.parametrize("suffix", JOBS)
def test_a_plain_job_imports_no_feature_and_no_convention_that_it_does_not_use(suffix):
    save, unused = JOBS[suffix]
    save(f"in.{suffix}")
    job = [sys.executable, "-c", _SCRIPT, f"in.{suffix}", f"out.{suffix}", "-a", "2,1,0", "-q"]
    imported = set(subprocess.check_output(job, text=True).split())
    assert "tpose.job.run" in imported
    own = {f"tpose.{name}" for name in (*FEATURES, *RARE_CONVENTIONS, *unused)}
    assert not imported & {*own, "llvmlite", "numba", "rich", "zarr", "xarray"}
