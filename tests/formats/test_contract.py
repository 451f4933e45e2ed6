"""What every format must do, as a source and as a target."""

import contextlib
import errno
import functools
import hashlib
import os
import re
import zipfile

import numpy as np
import pytest

import tpose
from tests.formats.oracles import ORACLES, in_order, load_zarr
from tests.support import PASSES, assert_same, contents, random_array, raw, tpose_command, tune
from tpose.storage import options as storage

CANNOT_HOLD = {("compound_datasets_latest", "out.zarr"), ("version2_large_header", "out.h5")}
EDGE_SHAPES = [(), (5,), (3, 0, 2)]
each_format = pytest.mark.parametrize("oracle", ORACLES.values(), ids=ORACLES)


@each_format
def test_every_format_goes_to_every_other(command, oracle):
    array = random_array((9, 9, 9))  # equal lengths and a cycle, so that no mix-up can hide
    oracle.save(source := f"in{oracle.suffix}", array)
    for number, other in enumerate(ORACLES.values()):
        target = f"out{number}{other.suffix}"
        location = f"{source}:data" if oracle.suffix == ".nc" else source
        command(location, target, "-a", "1,2,0", "--verify", *oracle.flags(array), *other.options)
        found = other.read(target, oracle.shown(array))
        assert_same(in_order(found, "=") if oracle.big_endian else found, array.transpose(1, 2, 0))


@pytest.mark.parametrize("kind", [kind for kind in ORACLES if kind.startswith(("hdf5 ", "zarr"))])
def test_chunks_in_batches_meet_the_same_contract(command, refused, kind):
    """The arrays of the other tests are too small to be worth loading compiled code for."""
    tune(small_job=0)
    tests = [
        functools.partial(test_every_format_goes_to_every_other, command),
        functools.partial(test_a_source_may_be_its_own_target, command, refused),
        *(
            functools.partial(test_edge_shapes_convert_or_are_refused, command, refused, shape=s)
            for s in EDGE_SHAPES
        ),
    ]
    for number, test in enumerate(tests):
        os.mkdir(str(number))
        with contextlib.chdir(str(number)):
            test(ORACLES[kind])


@each_format
@pytest.mark.parametrize("passes", [2, 1])
def test_an_array_of_many_blocks_keeps_its_values(command, tight, monkeypatch, oracle, passes):
    monkeypatch.setattr(storage, "CHUNK_BYTES", 200_000)
    monkeypatch.setattr("tpose.formats.deflated_member.RUN_BYTES", 200_000)
    tight(5 << 20, costs=PASSES[passes], small_job=0)
    array = random_array((98, 99, 97), "u8") % 7
    if not oracle.holds(array):
        array = array.astype("c8")
    oracle.save(source := f"in{oracle.suffix}", array)
    options = [re.sub("^(1K|600B)$", "80K", o).replace("4K", "30M") for o in oracle.options]
    options += oracle.flags(array)
    command(source, target := f"out{oracle.suffix}", "-a", "2,0,1", "-j", 3, *options)
    assert_same(oracle.read(target, array.transpose(2, 0, 1)), array.transpose(2, 0, 1))


@each_format
@pytest.mark.parametrize("shape", EDGE_SHAPES)
def test_edge_shapes_convert_or_are_refused(command, refused, oracle, shape):
    np.save("in.npy", array := random_array(shape, "i2"))
    if not oracle.holds(array):
        assert str(shape[::-1]) in refused("in.npy", f"out{oracle.suffix}", "-a", "reverse")
        return
    command("in.npy", target := f"out{oracle.suffix}", "-a", "reverse", "--verify", *oracle.options)
    array = array[(..., *[None] * (oracle.least_rank - array.ndim))]
    if oracle.least_rank == 3:  # the one axis is that of the lines
        array = array.reshape(1, -1, 1)
    assert_same(oracle.read(target, array.T), array.T)
    if oracle.headerless and shape != (5,):  # --raw has no spelling for a scalar or an empty array
        return
    command(target, "back.npy", "-a", "...,new", *oracle.flags(array.T))
    assert_same(np.load("back.npy"), oracle.shown(array).T[..., None])


@each_format
def test_views_and_info_show_the_stored_array(command, oracle):
    oracle.save(source := f"in{oracle.suffix}", array := random_array((10, 11, 12)))
    array, shown = oracle.shown(array), command("--info", source, *oracle.flags(array)).out
    assert re.search(f"10, .*11, .*12. {array.dtype}", shown)
    with tpose.open(source, **oracle.keywords(array)) as view:
        for key in (np.s_[2:9, 3, ::-5], np.s_[[7, 1], :, 4], np.s_[1, 2, 3]):
            assert_same(
                np.asarray(view.transpose(2, 0, 1)[key]), np.asarray(array.transpose(2, 0, 1)[key])
            )


@each_format
def test_a_source_may_be_its_own_target(command, refused, oracle):
    oracle.save(path := f"a{oracle.suffix}", array := random_array((6, 7, 8)))
    files = sorted(os.listdir())
    assert "-f" in refused(path, path, "-a", "1,2,0", *oracle.flags(array))
    command(path, path, "-a", "1,2,0", "-f", *oracle.flags(array))
    assert_same(oracle.read(path, array.transpose(1, 2, 0)), array.transpose(1, 2, 0))
    assert sorted(os.listdir()) == files


@each_format
def test_a_full_disk_keeps_the_old_target(refused, monkeypatch, oracle):
    np.save("in.npy", random_array((40, 50, 60)))
    oracle.save(target := f"out{oracle.suffix}", np.eye(3, dtype="f4"))
    write, room = os.pwrite, [100_000]

    def take_room(data):
        room[0] -= len(data)
        if room[0] < 0:
            raise OSError(errno.ENOSPC, "full")
        return data

    class FillingZip(zipfile.ZipFile):
        """A zip file is written through its stream, and not with `os.pwrite`."""

        def __init__(self, stream, mode="r"):
            if mode == "w":
                stream.write = lambda data, write=stream.write: write(take_room(data))
            super().__init__(stream, mode)

    monkeypatch.setattr(os, "pwrite", lambda file, data, at: write(file, take_room(data), at))
    monkeypatch.setattr(zipfile, "ZipFile", FillingZip)
    assert "no space left" in refused("in.npy", target, "-a", "reverse", "-f", *oracle.options)


@pytest.mark.parametrize(
    "kind", ["hdf5", "netcdf", "zarr 2", "zarr 3", "npz", "safetensors", "pytorch"]
)
def test_a_named_array_leaves_its_neighbours(command, refused, kind):
    path, first, second = (
        f"out{ORACLES[kind].suffix}",
        random_array((3, 4)),
        random_array((5, 6), "u1"),
    )
    np.save("first.npy", first)
    np.save("second.npy", second)
    command("first.npy", f"{path}:/g/x", "-a", "1,0", *ORACLES[kind].options)
    command("second.npy", f"{path}:g/h/y", "--verify")
    command("first.npy", f"{path}:z")
    assert "-f" in refused("second.npy", f"{path}:z")
    command("second.npy", f"{path}:z", "-f")
    command(f"{path}:g/x", f"{path}:g/x", "-f")
    assert "more of it" in refused(f"{path}:z", path, "-f")
    assert "g/h/y" in refused(f"{path}:w", "new.npy")
    for name, expected in {"g/x": first, "g/h/y": second.T, "z": second.T}.items():
        with tpose.open(f"{path}:{name}") as view:
            assert_same(view[...], expected)
    assert not [name for name in contents() if "tpose" in name]


@pytest.mark.parametrize("kind", ["hdf5 gzip", "zarr shards"])
def test_an_array_passes_through_pipes(kind):
    oracle, array = ORACLES[kind], random_array((6, 7, 8))
    oracle.save(f"in{oracle.suffix}", array)
    piped = tpose_command(f"in{oracle.suffix}", "-", "-a", "1,2,0").stdout
    assert tpose_command("-", f"out{oracle.suffix}", "-a", "1,0,2", input=piped).returncode == 0
    assert_same(oracle.load(f"out{oracle.suffix}"), array.transpose(2, 1, 0))
    twice = tpose_command("-", f"two{oracle.suffix}", input=2 * piped)
    assert "several arrays" in twice.stderr and not os.path.exists(f"two{oracle.suffix}")


@pytest.mark.filterwarnings("ignore:Reading `.npy`")  # NumPy, on a header from Python 2
def test_the_corpus_gives_its_expected_values(corpus, corpus_entry):
    path = corpus / corpus_entry["file"]
    if not corpus_entry["arrays"]:  # rank 1: the header or the codec is the point
        tpose.convert(path, "out.npy", verify=True)
        load = functools.partial(np.load, max_header_size=10**6)
        assert load("out.npy").tolist() == (load_zarr if path.is_dir() else load)(path).tolist()
    for entry in corpus_entry["arrays"]:
        source = f"{path}:{entry['name']}"
        axes = "..." if path.suffix == ".mat" else "reverse"  # MATLAB's own shape is the reverse
        for target in ("out.h5", "out.zarr", "out.npy")[: 3 if entry["reversed_sha256"] else 2]:
            tpose.convert(source, target, axes, overwrite=True, verify=True)
            with tpose.open(target) as view:
                assert view.shape == tuple(entry["shape"][::-1])
                if expected := entry["reversed_sha256"]:
                    assert hashlib.sha256(raw(view[...])).hexdigest() == expected


@pytest.mark.parametrize("target", ["out.h5", "out.zarr"])
def test_the_corpus_converts_whole(corpus, corpus_entry, target):
    path = corpus / corpus_entry["file"]
    if (path.stem, target) in CANNOT_HOLD:
        with pytest.raises(tpose.TposeError, match="cannot"):
            tpose.convert(path, target, "reverse")
        return
    report = tpose.convert(path, target, "..." if "ome" in path.name else "reverse", verify=True)
    assert {entry["name"] for entry in corpus_entry["arrays"]} <= {
        a.name for a in report.plan.arrays
    }
