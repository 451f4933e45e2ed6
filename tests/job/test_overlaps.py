"""Every way in which a target can be what a job reads, crossed with every kind of job.

A new kind of overlap is one row of `OVERLAPS`, and a new kind of job one row of `JOBS`.
"""

import os
import subprocess
import sys
from pathlib import Path

import dask.array
import h5py
import numpy as np
import pytest
import tifffile
import xarray as xr
import zarr
from astropy.io import fits

import tpose
from tests.formats import checkpoints
from tests.support import contents
from tpose.storage import identity
from tpose.storage.identity import Footprint, overlaps

CUBE = np.arange(4 * 6 * 8, dtype="<i2").reshape(4, 6, 8)


def npy():
    np.save("d/a.npy", CUBE)
    os.symlink("a.npy", "d/soft.npy")
    os.link("d/a.npy", "d/hard.npy")
    os.symlink("d", "alias")


def hdus():
    images = [fits.ImageHDU(CUBE, name="SCI", ver=1), fits.ImageHDU(CUBE, name="ERR")]
    fits.HDUList([fits.PrimaryHDU(), *images]).writeto("d/a.fits")


def hdf5():
    def virtual(path):
        layout = h5py.VirtualLayout(CUBE.shape, CUBE.dtype)
        layout[:] = h5py.VirtualSource(path, "g/x", CUBE.shape)
        return layout

    CUBE.tofile("d/bytes.raw")
    with h5py.File("d/a.h5", "w") as file:
        file["g/x"], file["y"] = CUBE, CUBE
        file["g/x"].attrs["scale_factor"] = 0.5
        file["soft"], file["group"] = h5py.SoftLink("/g/x"), h5py.SoftLink("/g")
        file.create_virtual_dataset("virtual", virtual("."))
    with h5py.File("master.h5", "w") as file:
        file["data"], file["own"] = h5py.ExternalLink("d/a.h5", "y"), CUBE
    with h5py.File("links.h5", "w") as file:
        file["link"] = h5py.ExternalLink("d/a.h5", "soft")
        file.create_virtual_dataset("virtual", virtual("d/a.h5"))
        external = [("d/bytes.raw", 0, CUBE.nbytes)]
        file.create_dataset("bytes", CUBE.shape, CUBE.dtype, external=external)


def store():
    group = zarr.create_group("d/a.zarr")
    for name in "xy":
        group.create_array(name, data=CUBE, dimension_names=("t", "j", "i"))


def envi(label=b""):
    Path("d/a.img").write_bytes(label + CUBE.tobytes())
    Path("d/a.hdr").write_text(
        f"ENVI\nsamples = 8\nlines = 6\nbands = 4\nheader offset = {len(label)}\n"
        "data type = 2\ninterleave = bsq\nbyte order = 0\ndata gain values = {2, 2, 2, 2}\n"
    )


def checkpoint():
    checkpoints.save("d/a.pt", {"g": {"x": CUBE}, "y": CUBE})


def ome_set():
    uuid = "urn:uuid:0000000{}-0000-0000-0000-000000000000".format
    planes = "".join(
        f'<TiffData FirstT="{t}" IFD="0" PlaneCount="4">'
        f'<UUID FileName="t{t}.ome.tif">{uuid(t)}</UUID></TiffData>'
        for t in range(2)
    )
    for t in range(2):
        xml = (
            f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="{uuid(t)}">'
            '<Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYZCT" Type="int16" '
            'SizeX="8" SizeY="6" SizeZ="4" SizeC="1" SizeT="2">'
            f'<Channel ID="Channel:0:0" SamplesPerPixel="1"/>{planes}</Pixels></Image></OME>'
        )
        options = {"metadata": None, "ome": False, "photometric": "minisblack"}
        tifffile.imwrite(f"d/t{t}.ome.tif", CUBE, description=xml, **options)


def lazy_zarr(**options):
    return xr.open_zarr("d/a.zarr", consolidated=False, **options)


# How the files are made, the source, the target, and whether the target is exactly the source, so
# that a job which writes all of it back may go on.
OVERLAPS = {
    "the same path": (npy, "d/a.npy", "d/a.npy", True),
    "a symbolic link": (npy, "d/a.npy", "d/soft.npy", True),
    "a hard link": (npy, "d/hard.npy", "d/a.npy", True),
    "a linked folder": (npy, "alias/a.npy", "d/../d/a.npy", True),
    "a glob": (npy, "d/[a].npy", "d/a.npy", True),
    "an HDU's number": (hdus, "d/a.fits:1", "d/a.fits:SCI", True),
    "an HDU's letter case": (hdus, "d/a.fits:sci", "d/a.fits:SCI,1", True),
    "the file of an HDU": (hdus, "d/a.fits:1", "d/a.fits", False),
    "a soft link": (hdf5, "d/a.h5:soft", "d/a.h5:g/x", True),
    "a linked group": (hdf5, "d/a.h5:g/x", "d/a.h5:group/x", True),
    "the array of a group": (hdf5, "d/a.h5:g", "d/a.h5:g/x", True),
    "an external link": (hdf5, "links.h5:link", "d/a.h5:g/x", False),
    "the file of an external link": (hdf5, "links.h5:link", "d/a.h5", False),
    "the data of a master file": (hdf5, "master.h5", "d/a.h5", False),
    "a virtual dataset": (hdf5, "links.h5:virtual", "d/a.h5:g/x", False),
    "a virtual dataset's own file": (hdf5, "d/a.h5:virtual", "d/a.h5:g/x", False),
    "external storage": (hdf5, "links.h5:bytes", "d/bytes.raw", False),
    "a checkpoint's tensor": (checkpoint, "d/a.pt:g/x", "d/a.pt:g/x", True),
    "the checkpoint of a tensor": (checkpoint, "d/a.pt:y", "d/a.pt", False),
    "an array's folder": (store, "d/a.zarr/x", "d/a.zarr:x", True),
    "the store of an array": (store, "d/a.zarr:x", "d/a.zarr", False),
    "a pair by its data file": (envi, "d/a.img", "d/a.hdr", True),
    "the label before the values": (lambda: envi(b"label"), "d/a.hdr", "d/a.hdr", False),
    "the first file of a set": (ome_set, "d/t0.ome.tif", "d/t0.ome.tif", False),
    "another file of a set": (ome_set, "d/t0.ome.tif", "d/t1.ome.tif", False),
    "a memmap": (npy, lambda: np.load("d/soft.npy", mmap_mode="r")[1:], "d/a.npy", False),
    "a view of a pair": (envi, lambda: tpose.open("d/a.img"), "d/a.hdr", False),
    "a view of a set": (ome_set, lambda: tpose.open("d/t0.ome.tif"), "d/t1.ome.tif", False),
    "a view of a link": (hdf5, lambda: tpose.open("links.h5:link"), "d/a.h5:g/x", False),
    "xarray's store": (store, lambda: lazy_zarr(chunks=None).x[1:], "d/a.zarr", False),
    "xarray's array in Dask": (store, lambda: (lazy_zarr().x + 1).rename("z"), "d/a.zarr:x", False),
    "Dask's store": (store, lambda: dask.array.from_zarr("d/a.zarr/x")[1:], "d/a.zarr", False),
}

# The number of times that the source is given, the options, and whether all is written back.
JOBS = {
    "a flip": (1, {"flip": "0"}, True),
    "a slice": (1, {"slice": ":1"}, False),
    "an unpacked slice": (1, {"slice": ":1", "unpack": "float32"}, False),
    "a resumable slice": (1, {"slice": ":1", "resume": True}, False),
    "a bin": (1, {"bin": "0=2"}, False),
    "a projection": (1, {"bin": "0=-1", "reduce": "max"}, False),
    "a join": (2, {"concat": 0, "axes": "..."}, False),
    "an unpacked join": (2, {"concat": 0, "axes": "...", "unpack": "float32"}, False),
    "a merge": (2, {"merge": True}, False),
    "a merge of joins": (2, {"merge": True, "concat": 0}, False),
}


@pytest.fixture(autouse=True)
def _folder():
    os.mkdir("d")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("overlap", OVERLAPS)
def test_no_job_destroys_what_it_reads(overlap, job):
    make, source, target, is_the_source = OVERLAPS[overlap]
    count, options, is_complete = JOBS[job]
    make()
    if callable(source):
        source, options = source(), {**options, "resume": False}
    sources, before = source if count == 1 else [source] * count, contents()
    if is_complete and is_the_source:
        tpose.convert(sources, target, overwrite=True, **options)
        with tpose.open(target) as found:
            assert np.array_equal(found[...], CUBE[::-1])
        return
    for run in (tpose.plan, tpose.convert):
        with pytest.raises(
            tpose.TposeError, match=r"holds the source|one of the sources|of a.* set"
        ):
            run(sources, target, overwrite=True, **options)
    assert contents() == before


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("overlap", OVERLAPS)
def test_no_target_is_appended_to_itself(overlap):
    make, source, target, _ = OVERLAPS[overlap]
    make()
    source, before = source() if callable(source) else source, contents()
    causes = r"one of the sources|needs one local file|do not both have|several arrays|the scale"
    with pytest.raises(tpose.TposeError, match=causes):
        tpose.convert(source, target, append=0, overwrite=True)
    assert contents() == before


def test_a_shard_is_not_replaced_by_its_checkpoint(refused):
    tpose.convert(CUBE, "d/a.safetensors", "...")
    Path("d/m.index.json").write_text('{"weight_map": {"data": "a.safetensors"}}')
    assert "holds the source" in refused("d/m.index.json", "d/a.safetensors", "-f", "--flip", 0)


@pytest.mark.parametrize(
    ("make", "source", "target"),
    [
        (hdus, "d/a.fits:1", "d/a.fits:ERR"),
        (hdf5, "d/a.h5:soft", "d/a.h5:y"),
        (hdf5, "links.h5:virtual", "d/a.h5:y"),
        (hdf5, "links.h5:link", "d/a.h5:new"),
        (store, "d/a.zarr:x", "d/a.zarr:y"),
        (store, lambda: lazy_zarr().x, "d/a.zarr:y"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_another_array_of_the_same_file_may_be_replaced(make, source, target):
    make()
    tpose.convert(source() if callable(source) else source, target, slice=":1", overwrite=True)
    with tpose.open(target) as found:
        assert np.array_equal(found[...], CUBE[:1])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("overlap", OVERLAPS)
def test_no_piece_of_a_split_replaces_what_it_reads(overlap):
    make, source, target, _ = OVERLAPS[overlap]
    make()
    source, before = source() if callable(source) else source, contents()
    with pytest.raises(tpose.TposeError, match=r"holds the source|of a.* set"):
        template = "{}/" + target.rpartition("d/")[2]
        tpose.convert(source, template, split="0=other:50%,d:50%", overwrite=True)
    assert contents() == before


def test_a_job_in_place_does_not_drop_what_offset_skips(refused):
    Path("a.raw").write_bytes(b"head" + CUBE.tobytes())
    assert "holds the source" in refused("a.raw", "a.raw", "-f", "--raw", "i2:4,6,8", "--offset", 4)


@pytest.mark.parametrize(("call", "status"), [("pwrite", 130), ("rename", 0)])
def test_a_job_in_place_says_that_it_was_interrupted_only_if_nothing_has_changed(call, status):
    np.save("a.npy", CUBE)
    script = f"""
import os, runpy, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
os.{call} = lambda *given, real=os.{call}: (real(*given), signal.raise_signal(signal.SIGINT))[0]
runpy.run_module("tpose", run_name="__main__")"""
    done = subprocess.run([sys.executable, "-c", script, "a.npy", "a.npy", "-f", "--flip", "0"])
    assert done.returncode == status
    assert np.array_equal(np.load("a.npy"), CUBE if status else CUBE[::-1])


def test_a_join_does_not_take_in_its_own_earlier_pair(command, refused):
    envi()
    join = "--concat", 0, "-fo", "d/all.hdr", "d/*.img", "d/a.img", "-a", "..."
    command(*join)
    assert "one of the sources" in refused(*join, status=2)


def test_a_folder_job_keeps_what_another_of_its_sources_reads(refused):
    hdf5()
    Path("a.h5").write_bytes(Path("d/a.h5").read_bytes())
    assert "one of the sources" in refused("-ft", "d", "a.h5:y", "links.h5:virtual", status=2)


def test_two_targets_of_a_folder_job_are_never_one_file(command, refused):
    for name in "ab":
        np.save(f"{name}.npy", CUBE)
    os.symlink("a.npy", "d/b.npy")
    assert "both be written" in refused("-ft", "d", "a.npy", "b.npy", status=2)
    # Each name of a file with hard links is replaced by itself.
    os.remove("d/b.npy")
    np.save("d/a.npy", CUBE)
    os.link("d/a.npy", "d/b.npy")
    command("-ft", "d", "a.npy", "b.npy")


def test_new_names_are_compared_as_their_file_system_compares_them():
    Path("d/probe").touch()
    lower, upper = Footprint.of("d/new/a.npy"), Footprint.of("d/new/A.npy")
    assert bool(list(overlaps([lower], [upper]))) == os.path.exists("d/PROBE")
    if not os.path.exists("d/PROBE"):  # make it answer as one that ignores letter case does
        os.link("d/probe", "d/PROBE")
    assert list(overlaps([lower], [upper])) == [(lower, upper)]


def test_urls_overlap_under_any_spelling():
    whole = Footprint.of("s3://bucket/a.zarr")
    assert list(overlaps([Footprint.of("S3://key:secret@bucket//a.zarr/x/")], [whole]))
    assert not list(overlaps([Footprint.of("s3://bucket/a.zarr2")], [whole]))


def test_many_targets_take_a_few_system_calls_each(monkeypatch):
    targets = [Footprint.of(f"d/{number}.npy") for number in range(1000)]
    calls, stat = [], os.stat
    monkeypatch.setattr(identity.os, "stat", lambda *a, **k: calls.append(a) or stat(*a, **k))
    assert all(first is second for first, second in overlaps(targets, targets))
    assert len(calls) < len(targets)


@pytest.mark.parametrize(
    ("listed", "job"),
    [
        ("out/0.npy", "in/0.npy out/0.npy"),
        ("link.npy", "in/0.npy out/0.npy"),
        ("out/0.npy", "in/0.npy out/{}.npy --split 1"),
        ("out/0.npy", "-t out in/0.npy"),
        ("out/notes.txt", "-r in out"),
        ("old.zarr/map.txt", "in/0.npy old.zarr"),
    ],
)
def test_no_target_replaces_the_list_of_positions(command, listed, job):
    for folder in "in", "out":
        os.mkdir(folder)
    np.save("in/0.npy", np.arange(12).reshape(4, 3))
    np.save("out/0.npy", [3, 1])
    os.symlink("out/0.npy", "link.npy")
    tpose.convert("in/0.npy", "old.zarr")
    for path in "in/notes.txt", "out/notes.txt", "old.zarr/map.txt":
        Path(path).write_text("3\n1\n")
    before = contents()
    result = command(*job.split(), "--slice", f"0=@{listed}", "-f", status=1)
    assert "list of positions" in result.err
    assert contents() == before
