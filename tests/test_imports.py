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
    "arrays.cover", "arrays.merged", "axes.pattern", "engine.journal", "engine.scratch",
    "metadata.cf.cuts", "publish.pairs", "storage.stores",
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


def save_tiff(path):
    pytest.importorskip("tifffile").imwrite(path, VALUES, photometric="minisblack")


def save_mrc(path):
    pytest.importorskip("mrcfile").write(path, VALUES)


def save_nifti(path):
    pytest.importorskip("nibabel").Nifti1Image(VALUES, np.eye(4)).to_filename(path)


def imported_by(*arguments):
    job = [sys.executable, "-c", _SCRIPT, *arguments, "-q"]
    imported = set(subprocess.check_output(job, text=True).split())
    assert "tpose.job.run" in imported
    return imported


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
    imported = imported_by(f"in.{suffix}", f"out.{suffix}", "-a", "2,1,0")
    own = {f"tpose.{name}" for name in (*FEATURES, *RARE_CONVENTIONS, *unused)}
    assert not imported & {*own, "click", "llvmlite", "numba", "rich", "zarr", "xarray"}


@pytest.mark.parametrize(
    ("source", "save", "unused"),
    [
        ("in.h5", save_hdf5, ("formats.hdf5.adapt", "formats.hdf5.sink", "formats.hdf5.writers")),
        ("in.tif", save_tiff, ("formats.tiff.adapt", "formats.tiff.readers", "kernels.batch")),
        ("in.mrc", save_mrc, ("datasets.select.ranges", "metadata.maps", "storage.codecs")),
        ("in.nii", save_nifti, ("datasets.select.ranges", "metadata.maps", "storage.codecs")),
    ],
)
def test_a_source_imports_nothing_that_only_a_target_or_a_cut_needs(source, save, unused):
    save(source)
    imported = imported_by(source, "out.npy", "-a", "2,1,0")
    assert not imported & {"nibabel", *(f"tpose.{name}" for name in (*FEATURES, *unused))}


@pytest.mark.parametrize(
    ("dtype", "row", "options", "loads"),
    [
        ("u1", 1024, "-a 1,0,2", False),  # long runs
        ("u4", 1024, "-a 2,1,0", False),  # few items
        ("u1", 1000, "-a 2,1,0", False),  # rows that do not clash in the cache
        ("u1", 1024, "-a 2,1,0", True),
        ("u1", 1000, "-a 1,0,2 --flip 2", True),
    ],
)
def test_the_command_loads_the_kernel_only_where_that_repays(dtype, row, options, loads):
    values = np.random.default_rng(0).integers(0, 256, (90, 100, row), "u1").view(dtype)
    np.save("in.npy", values)
    assert ("llvmlite" in imported_by("in.npy", "out.npy", *options.split())) == loads
    expected = values[..., ::-1] if "--flip" in options else values
    axes = tuple(map(int, options.split()[1].split(",")))
    assert np.array_equal(np.load("out.npy"), expected.transpose(axes))
