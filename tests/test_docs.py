"""Runs every shell and Python block of the docs, on small inputs with the names that they use."""

import os
import re
import subprocess
import sys

import h5py
import hdf5storage
import mrcfile
import nibabel
import numpy as np
import pytest
import safetensors.numpy
import tifffile
from astropy.io import fits
from PIL import Image
from spectral.io import envi

from tests.datasets.climate import write_record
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


def write_inputs():
    images = random_array((4, 3, 8, 8), "u1")
    for folder, array in {"frames": images[0], "shards": images}.items():
        os.mkdir(folder)
        for number in range(3):
            np.save(f"{folder}/{number}.npy", array)
    np.save("in.npy", images)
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
    for number, name in enumerate(["in.nc", "day1.nc", "day2.nc"]):
        write_record(name, 4 * number)
    write_record("era.nc", 7365, shift=40)  # from 2020-03-01
    with h5py.File("frames.h5", "w") as file:
        file["raw"] = random_array((20, 4, 4), "u2")
    np.save("photos.npy", random_array((2, 3, 224, 224), "u1"))
    np.savez("train.npz", images=images.transpose(0, 2, 3, 1), labels=np.arange(4))
    safetensors.numpy.save_file({"conv1.weight": images}, "model.safetensors")
    os.mkdir("model")
    safetensors.numpy.save_file({"0.q_proj.weight": random_array((128, 4))}, "model/1.safetensors")
    random_array((10, 385), "i2").tofile("probe.bin")
    np.save("channel_map.npy", np.random.default_rng(0).permutation(384))
    envi.save_image("scene.hdr", images[0], interleave="bsq")
    nibabel.Nifti1Image(images, np.eye(4)).to_filename("bold.nii.gz")
    mrcfile.write("tomogram.rec", images[0].view("i1"), voxel_size=13.48)
    axes = {"CTYPE1": "RA---SIN", "CTYPE2": "DEC--SIN", "CTYPE3": "FREQ"}
    fits.writeto("cube.fits", images[0], fits.Header(axes))
    hdf5storage.savemat("in.mat", {"x": images[0]})


@pytest.mark.parametrize(("language", "code"), BLOCKS.values(), ids=BLOCKS)
def test_a_block_runs(language, code):
    assert not re.search(r"\b(s3|gs|https?|tcp)://", code), "indent a block that needs a network"
    write_inputs()
    before = contents()
    if language == "python":
        exec(code, {})
    else:
        path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
        subprocess.run(
            ["bash", "-eo", "pipefail", "-c", code], env={**os.environ, "PATH": path}, check=True
        )
        assert len(contents()) > len(before)
    assert before.items() <= contents().items()
