"""The memory and the time that HDF5 takes follow the work, whatever the layout."""

import os

import h5py
import hdf5plugin
import numpy as np
import pytest

import tpose
from tests.formats.oracles import load_hdf5
from tests.support import assert_same, random_array
from tpose import formats
from tpose.core.box import cut_box, whole
from tpose.formats.base import Reading
from tpose.formats.hdf5 import chunk_index, readers, virtual
from tpose.storage.locations import Location


@pytest.fixture
def job_reader():
    """Opens in.h5:data as a job does."""
    sources = []

    def opened():
        sources.append(formats.open_source(Location("in.h5", "data"), Reading(for_job=True)))
        return sources[-1].array("data")

    yield opened
    for source in sources:
        source.close()


def covered(shape, boxes):
    mask = np.zeros(shape, bool)
    for box in boxes:
        mask[box] = True
    return mask


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("maxshape", [None, (None, 11, 7), (10, None, 7), (None, None, 7)])
@pytest.mark.parametrize("compression", [None, "gzip", hdf5plugin.BZIP2_ID])
def test_stored_boxes_are_the_chunks_that_were_written(job_reader, libver, maxshape, compression):
    rng, shape, chunks = np.random.default_rng(3), (10, 11, 7), (3, 2, 4)
    written = [box for box in cut_box(whole(shape), chunks) if rng.random() < 0.2]
    with h5py.File("in.h5", "w", libver=libver) as file:
        data = file.create_dataset(
            "data", shape, "i2", chunks=chunks, maxshape=maxshape, compression=compression,
            fillvalue=-1,
        )  # fmt: skip
        for number, box in enumerate(written):
            data[box] = number
        expected = data[...]
    reader, stored = job_reader(), covered(shape, written)
    if (boxes := reader.stored_boxes()) is None:  # HDF5 lists this kind of index wrongly
        assert (libver, maxshape) == ("latest", (10, None, 7))
    else:
        assert np.array_equal(covered(shape, boxes), stored)
        for box in cut_box(whole(shape), (4, 3, 3)):
            assert reader.holds(box) == stored[box].any()
    tpose.convert("in.h5", "out.h5", "2,0,1", chunks="2,2,2", verify=True)
    assert_same(load_hdf5("out.h5"), expected.transpose(2, 0, 1))
    with tpose.open("in.h5") as view:
        assert_same(view[...], expected)


def test_absent_chunks_that_do_not_read_as_fill_are_not_skipped(job_reader):
    with h5py.File("in.h5", "w") as file:
        options = {"chunks": (2, 2), "fillvalue": 7, "fill_time": "never"}
        file.create_dataset("data", (4, 4), "i2", **options)[:2, :2] = 1
    assert job_reader().stored_boxes() is None and job_reader().holds((slice(2, 4),) * 2)


@pytest.mark.parametrize("chunks", [None, (2, 2)])
def test_a_dataset_that_was_never_written_stores_nothing(job_reader, chunks):
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("data", (4, 5), "i2", chunks=chunks, fillvalue=3)
    assert list(job_reader().stored_boxes()) == []
    with tpose.open("in.h5") as view:
        assert_same(view[...], np.full((4, 5), 3, "i2"))


@pytest.mark.parametrize("compression", [None, "gzip", hdf5plugin.BZIP2_ID])
def test_a_view_does_not_walk_the_chunk_index(monkeypatch, compression):
    values = random_array((101, 7), "i2")
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("data", data=values, chunks=(2, 2), compression=compression)
    for walk in ("count", "_list", "check_sizes"):
        monkeypatch.delattr(chunk_index.DatasetChunks, walk)
    with tpose.open("in.h5") as view:
        assert_same(view[100], values[100])


def test_one_call_to_the_library_touches_few_chunks(monkeypatch):
    values, sizes, real = random_array((900, 4), "i2"), [], readers.dataspaces
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("data", data=values, chunks=(1, 2), compression=hdf5plugin.BZIP2_ID)
    monkeypatch.setattr(
        readers, "dataspaces", lambda item, box: sizes.append(values[box].size) or real(item, box)
    )
    tpose.convert("in.h5", "out.npy", "1,0")
    assert_same(np.load("out.npy"), values.T)
    assert sum(sizes) == values.size and max(sizes) <= 2 * 128


@pytest.mark.parametrize("compression", ["gzip", hdf5plugin.BZIP2_ID])
def test_a_chunk_that_is_far_larger_than_it_can_be(refused, compression):
    with h5py.File("in.h5", "w") as file:
        data = file.create_dataset(
            "data", data=np.eye(4, 2048), chunks=(2, 2048), compression=compression
        )
        data.id.write_direct_chunk((2, 0), bytes(200_000))
    assert "chunk at (2, 0) takes 200000 bytes" in refused("in.h5", "out.npy")


def stack_of_files(count, frame):
    """A virtual dataset with one source file for each frame but the last two."""
    values = random_array((count + 2, *frame), "i2")
    values[count:] = -1
    layout = h5py.VirtualLayout(values.shape, values.dtype)
    for number in range(count):
        with h5py.File(f"{number}.h5", "w") as file:
            file.create_dataset("x", data=values[number], chunks=(2, 2))
        layout[number] = h5py.VirtualSource(f"{number}.h5", "x", frame)
    with h5py.File("in.h5", "w") as file:
        file.create_virtual_dataset("data", layout, fillvalue=-1)
    return values


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts open files in /proc")
def test_few_sources_of_a_virtual_dataset_are_open_at_a_time(monkeypatch, job_reader):
    values, counts, real = stack_of_files(40, (3, 5)), [], readers.dataspaces
    monkeypatch.setattr(virtual, "OPEN_SOURCES_MEMORY", 4 << 20)
    monkeypatch.setattr(
        readers,
        "dataspaces",
        lambda *of: counts.append(len(os.listdir("/proc/self/fd"))) or real(*of),
    )
    tpose.convert("in.h5", "out.npy", "2,0,1")
    assert_same(np.load("out.npy"), values.transpose(2, 0, 1))
    assert len(counts) > 4 and max(counts) - min(counts) <= 6
    stored = covered(values.shape, job_reader().stored_boxes())
    assert stored[:40].all() and not stored[40:].any()


def test_a_virtual_dataset_whose_sources_follow_a_pattern(job_reader):
    values, unlimited = stack_of_files(5, (3, 5))[:5], h5py.h5s.UNLIMITED
    space = h5py.h5s.create_simple((5, 3, 5), (unlimited, 3, 5))
    space.select_hyperslab((0, 0, 0), (unlimited, 1, 1), (1, 1, 1), (1, 3, 5))
    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_virtual(space, b"%b.h5", b"x", h5py.h5s.create_simple((3, 5)))
    with h5py.File("in.h5", "w") as file:
        h5py.h5d.create(file.id, b"data", h5py.h5t.STD_I16LE, space, creation)
    assert covered(values.shape, job_reader().stored_boxes()).all()
    tpose.convert("in.h5", "out.npy", "2,0,1")
    assert_same(np.load("out.npy"), values.transpose(2, 0, 1))


@pytest.mark.parametrize("options", [{}, {"chunks": (50, 7), "compression": "gzip"}])
def test_a_few_long_strings_count_against_the_cap_wherever_they_are(job_reader, options):
    words = np.full((300, 40), "ab", object)
    words[137, 21:24] = "x" * 500_000
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("data", data=words, dtype=h5py.string_dtype(), **options)
    access = job_reader().access
    assert access.item_bytes < 1000 and access.resident > 4 * 1_500_000


def test_large_attributes_count_against_the_cap():
    def resident(items):
        with h5py.File("in.h5", "w", libver="latest") as file:
            file["data"], file.attrs["table"] = np.eye(3), np.zeros(items, "u1")
        return tpose.plan("in.h5", "out.h5", "1,0").arrays[0].passes[0].source.resident

    assert resident(1) == 0 and resident(1 << 20) > 4 << 20


def test_attributes_that_do_not_fit_the_cap_are_refused_before_they_are_loaded(monkeypatch):
    with h5py.File("in.h5", "w", libver="latest") as file:
        file.create_dataset("g/data", data=np.eye(3)).attrs["table"] = np.zeros(8 << 20, "u1")
    formats.open_source(Location("in.h5"), Reading(for_job=True, memory=32 << 20)).close()
    monkeypatch.delattr(h5py.AttributeManager, "__getitem__")
    for name in (None, "g/data"):
        with pytest.raises(tpose.TposeError, match="MiB of attributes"):
            formats.open_source(Location("in.h5", name), Reading(for_job=True, memory=20 << 20))
