"""Runs every shell and Python block of the docs, on small inputs with the names that they use."""

import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import h5py
import hdf5storage
import mrcfile
import nibabel
import numpy as np
import pytest
import safetensors.numpy
import tifffile
import xarray as xr
from astropy.io import fits
from PIL import Image
from spectral.io import envi

from tests.datasets.climate import write_record
from tests.faults.s3_server import serving
from tests.formats import checkpoints
from tests.support import ROOT, contents, random_array

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_blocks(page):
    """Each fenced block of a page, as its language and its code."""
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.M | re.S)


BLOCKS = {
    f"{page.stem}-{number}": block
    for page in PAGES
    for number, block in enumerate(code_blocks(page))
    if page.stem != "gpu"  # tests/kernels/gpu runs these, where there is a GPU or its simulator
}
URL = re.compile(r"\w+://[^/\s]*")
REMOTE = {name: code for name, (_, code) in BLOCKS.items() if URL.search(code)}
LOCAL = {name: block for name, block in BLOCKS.items() if name not in REMOTE}


def write_variable(path, name, day):
    """One day of one variable on a global grid, as a climate model saves it."""
    coordinates = {
        "time": ("time", [day], {"units": "days since 2000-01-01"}),
        "plev": [85000.0, 70000.0, 50000.0],
        "lat": ("lat", [40.0, 50.0], {"units": "degrees_north"}),
        "lon": ("lon", np.arange(0.0, 360, 10), {"units": "degrees_east"}),
    }
    values = np.full((1, 3, 2, 36), day, "f4")
    xr.Dataset({name: (list(coordinates), values)}, coordinates).to_netcdf(path)


def write_archives():
    for folder in ("cmip", "new", "later"):
        os.mkdir(folder)
    for name, (day, folder) in itertools.product(["ta", "ua"], enumerate(["cmip", "cmip", "new"])):
        write_variable(f"{folder}/{name}_{day}.nc", name, day)
    write_variable("world.nc", "ta", 0)
    for number, name in enumerate(["in.nc", "day1.nc", "day2.nc", "later/day3.nc"]):
        write_record(name, 4 * number)
    write_record("era.nc", 7365, shift=40)  # from 2020-03-01


def write_inputs():
    images = random_array((4, 3, 8, 8), "u1")
    for folder, array in {"frames": images[0], "shards": images}.items():
        os.mkdir(folder)
        for number in range(3):
            np.save(f"{folder}/{number}.npy", array)
    np.save("in.npy", images)
    np.save("matrix.npy", images[0, 0])
    np.save("images.npy", random_array((10, 8, 8, 3), "u1"))
    np.save("labels.npy", np.arange(10))
    for name, mode in {"photos/0.jpg": "RGB", "masks/0.png": "P"}.items():
        os.mkdir(os.path.dirname(name))
        for each in (name, name.replace("0", "1")):
            Image.new(mode, (8, 6)).save(each)
    tifffile.imwrite("stack.tif", images[0], imagej=True, metadata={"axes": "ZYX", "spacing": 2})
    os.mkdir("slices")
    for number, plane in enumerate(images[0]):
        tifffile.imwrite(f"slices/{number}.tif", plane)
    with h5py.File("in.h5", "w") as file:
        file["images"], file["stack"] = images, random_array((4, 5, 6, 2, 3), "u2")
    with h5py.File("scan.nxs", "w") as file:
        file["entry/plot/data"] = images[0]
        file["entry/plot"].attrs.update(NX_class="NXdata", signal="data", axes=["t", ".", "."])
    for t, c, z in itertools.product([1, 2], ["dapi", "gfp"], ["01", "02"]):
        tifffile.imwrite(f"img_t{t}_{c}_z{z}.tif", images[0, 0])
    with h5py.File("frames.h5", "w") as file:
        file["raw"] = random_array((20, 4, 4), "u2")
    np.save("photos.npy", random_array((2, 3, 224, 224), "u1"))
    np.savez("train.npz", images=images.transpose(0, 2, 3, 1), labels=np.arange(4))
    safetensors.numpy.save_file({"conv1.weight": images}, "model.safetensors")
    checkpoints.save("pytorch_model.bin", {"conv1.weight": images})
    os.mkdir("model")
    weight = np.arange(512, dtype="f4").reshape(128, 4)
    safetensors.numpy.save_file({"0.q_proj.weight": weight}, "model/1.safetensors")
    random_array((10, 385), "i2").tofile("probe.bin")
    np.save("channel_map.npy", np.random.default_rng(0).permutation(384))
    envi.save_image("scene.hdr", images[0], interleave="bsq")
    nibabel.Nifti1Image(images, np.eye(4)).to_filename("bold.nii.gz")
    mrcfile.write("tomogram.rec", images[0].view("i1"), voxel_size=13.48)
    axes = {"CTYPE1": "RA---SIN", "CTYPE2": "DEC--SIN", "CTYPE3": "FREQ"}
    fits.writeto("cube.fits", images[0], fits.Header(axes))
    hdf5storage.savemat("in.mat", {"x": images[0]})


def run_in_shell(code):
    path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    subprocess.run(
        ["bash", "-eo", "pipefail", "-c", code], env={**os.environ, "PATH": path}, check=True
    )


@pytest.mark.parametrize(("language", "code"), LOCAL.values(), ids=LOCAL)
def test_a_block_runs(language, code):
    write_inputs()
    if ".nc" in code:
        write_archives()
    before = contents()
    if language == "python":
        exec(code, {})
    else:
        run_in_shell(code)
        assert len(contents()) > len(before)
    assert before.items() <= contents().items()


@pytest.mark.parametrize("code", REMOTE.values(), ids=REMOTE)
def test_a_block_with_urls_runs_against_a_local_server(monkeypatch, code):
    served = {"s3://bucket", "https://example.org"}
    assert set(URL.findall(code)) <= served, "indent a block that needs another server"
    os.mkdir("days")
    for number in range(2):
        write_record(f"days/{number}.nc", 4 * number)
    tifffile.imwrite("scene.tif", np.zeros((4096, 4096), "u1"), tile=(512, 512), compression="zlib")
    with serving(monkeypatch) as server:
        server.upload("days")
        server.objects["scene.tif"] = Path("scene.tif").read_bytes()
        before = len(contents()) + len(server.objects)
        run_in_shell(code.replace("https://example.org", f"{server.url}/bucket"))
        assert len(contents()) + len(server.objects) > before
