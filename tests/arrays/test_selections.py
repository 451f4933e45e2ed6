"""Selections and reshapes in every kind of job: many blocks, two passes, pipes and resuming."""

import io
import os
import random
import threading
from pathlib import Path

import h5py
import numpy as np
import pytest
import zarr

import tpose
from tests.axes.cases import random_pattern, random_slice, rearranged
from tests.faults.test_resume import interrupt
from tests.faults.victim import small_plans
from tests.formats.oracles import load_zarr
from tests.support import PASSES, assert_same, contents, random_array

ARRAY = random_array((120, 130, 140), "u4")
PATTERN, LENGTHS = "(a p=4) b c -> (c p) a b", {"p": 4}


def patched(array):
    return rearranged(array, PATTERN.replace("=4", ""), LENGTHS)


@pytest.mark.parametrize("most_passes", [1, 2])
def test_random_jobs_over_ragged_chunks_in_a_tight_budget(tight, most_passes):
    rng, passes = random.Random(most_passes), set()
    np.save("in.npy", ARRAY)
    zarr.create_array("in.zarr", data=ARRAY, chunks=(31, 37, 41), compressors=None)
    for _ in range(8):
        index = tuple(
            random_slice(rng, n)
            if rng.random() < 0.2
            else slice(*rng.choice([(6, None), (-7, None, -1)]))
            for n in ARRAY.shape
        )
        inline, plain, lengths = random_pattern(rng, ARRAY[index].shape)
        source, target = rng.choice(["in.npy", "in.zarr"]), rng.choice(["out.npy", "out.zarr"])
        stored = {"chunks": "100K", "compress": "none"} if target == "out.zarr" else {}
        tight(6 << 20 if source == "in.zarr" else 4 << 20, costs=PASSES[most_passes])
        report = tpose.convert(source, target, inline, slice=index, overwrite=True, **stored)
        found = load_zarr(target) if stored else np.load(target)
        assert_same(found, rearranged(ARRAY[index], plain, lengths))
        passes.add(report.plan.passes)
    assert max(passes) == most_passes


@pytest.mark.parametrize("index", [np.s_[12:31, 5], np.s_[::25, 40:], np.s_[-1:0:-30, 9:11]])
def test_only_the_chunks_that_a_selection_touches_are_read(index):
    """Every other chunk is spoiled, so that reading it would fail."""
    array = random_array((100, 50), "u2")
    touched = np.zeros(array.shape, bool)
    touched[index] = True
    zarr.create_array("in.zarr", data=array, chunks=(10, 10))
    with h5py.File("in.h5", "w") as file:
        stored = file.create_dataset("v", data=array, chunks=(10, 10), compression="gzip")
        for row, column in np.argwhere(~touched.reshape(10, 10, 5, 10).any((1, 3))):
            stored.id.write_direct_chunk((10 * row, 10 * column), b"spoiled")
            Path(f"in.zarr/c/{row}/{column}").write_bytes(b"spoiled")
    for source in ("in.zarr", "in.h5"):
        tpose.convert(source, "out.npy", slice=index, overwrite=True, verify=True)
        assert_same(np.load("out.npy"), array[index])
        with pytest.raises(tpose.TposeError, match="damaged"):
            tpose.convert(source, "whole.npy", "...")


def test_one_pixel_of_each_image_does_not_get_a_chunk_for_each_value():
    zarr.create_array("in.zarr", shape=(500, 16, 16), dtype="f4", chunks=(1, 16, 16))
    chunks = [
        tpose.plan("in.zarr", "out.zarr", slice=index).arrays[0].target.chunks
        for index in (":, 3, 4", "10:20, :8")
    ]
    assert chunks == [(500,), (1, 8, 16)]


@pytest.mark.parametrize("chunks", [None, "1M"])
def test_default_chunks_end_where_the_parts_of_a_merged_axis_do(chunks):
    """Chunks that straddle the parts would need the whole of this array in one block."""
    zarr.create_array("in.zarr", shape=(20000, 3, 224, 224), dtype="u1", chunks=(7, 3, 100, 224))
    plan = tpose.plan("in.zarr", "out.zarr", "n c h w -> (w h c n)", chunks=chunks, memory="256M")
    assert plan.arrays[0].target.chunks[0] % 60000 == 0


def test_chunks_that_straddle_the_parts_of_a_merged_axis_fit_the_cap(tight):
    array = random_array((501, 3, 4001), "u2")
    zarr.create_array("in.zarr", data=array, chunks=(10, 3, 4001), compressors=None)
    tight(4 << 20)
    tpose.convert("in.zarr", "out.zarr", "n c x -> (c n) x", chunks=(16, -1), compress="none")
    assert_same(load_zarr("out.zarr"), array.transpose(1, 0, 2).reshape(-1, 4001))


@pytest.mark.parametrize("index", [np.s_[4:100, ::2], np.s_[::-1, 3:, ::-3], np.s_[:4]])
def test_from_pipe_to_pipe(tight, index):
    tight(4 << 20)
    sent, received = io.BytesIO(), []
    np.save(sent, ARRAY)
    for name in ("in", "out"):
        os.mkfifo(name)
    ends = [
        threading.Thread(target=Path("in").write_bytes, args=[sent.getvalue()], daemon=True),
        threading.Thread(target=lambda: received.append(Path("out").read_bytes()), daemon=True),
    ]
    for end in ends:
        end.start()
    tpose.convert("in", "out", PATTERN, slice=index)
    for end in ends:
        end.join()
    assert_same(np.load(io.BytesIO(received[0])), patched(ARRAY[index]))


def test_a_selection_is_of_the_joined_array_and_of_each_file_of_a_folder():
    parts = [random_array((5, 3, 2), seed=seed) for seed in range(3)]
    sources = [f"{number}.npy" for number in range(3)]
    for source, part in zip(sources, parts, strict=True):
        np.save(source, part)
    tpose.convert(sources, "joined.npy", PATTERN, concat="b", slice="1:, ::-2", verify=True)
    assert_same(np.load("joined.npy"), patched(np.concatenate(parts, 1)[1:, ::-2]))
    tpose.convert(sources, "stacked.npy", stack=True, slice="1:, 0", flip=0)
    assert_same(np.load("stacked.npy"), np.stack(parts)[:0:-1, 0])
    tpose.convert(sources, target_folder="out", axes=PATTERN, slice=":4", flip="c")
    for source, part in zip(sources, parts, strict=True):
        assert_same(np.load(f"out/{source}"), patched(part[:4, :, ::-1]))


@pytest.mark.parametrize("passes", [1, 2])
def test_a_journal_tells_two_selections_of_one_shape_apart(passes):
    np.save("in.npy", ARRAY)
    small_plans(passes)
    job = {"axes": PATTERN, "chunks": "56,10,50", "compress": "none"}
    interrupt("in.npy", "out.zarr", slice=":, 1:", **job)
    for other in (":, :-1", ":, :0:-1"):
        with pytest.raises(tpose.TposeError, match="cannot resume"):
            tpose.convert("in.npy", "out.zarr", slice=other, resume=True, **job)
    report = tpose.convert("in.npy", "out.zarr", slice="1=1:999", resume=True, **job)
    assert report.resumed
    assert_same(load_zarr("out.zarr"), patched(ARRAY[:, 1:]))


@pytest.mark.parametrize("name", ["a.npy", "a.zarr", "a.h5", "a.h5:/v", "a.npz"])
def test_a_source_is_replaced_by_its_flip_but_never_by_a_part(name, refused, command):
    array = random_array((4, 6))
    np.save("in.npy", array)
    command("in.npy", name, "--axes", "...")
    before = contents()
    assert "holds the source" in refused(name, name, "-f", "--slice", ":2")
    assert contents() == before
    command(name, name, "-f", "--flip", "0", "--axes", "a b -> (b a)")
    with tpose.open(name) as view:
        assert_same(view[...], array[::-1].T.ravel())


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("a.h5", "a.h5:/g/v"),
        ("a.h5:/g", "a.h5:/g/v"),
        ("a.h5:/link", "a.h5:/g/v"),
        ("a.zarr", "a.zarr:v"),
    ],
)
def test_nor_by_a_part_under_another_spelling(source, target, refused, command):
    with h5py.File("a.h5", "w") as file:
        file["g/v"], file["link"] = np.eye(4), h5py.SoftLink("/g/v")
    zarr.create_group("a.zarr").create_array("v", data=np.eye(4))
    assert "holds the source" in refused(source, target, "-f", "--slice", ":2")
    command(source, f"{target}2", "--slice", ":2")
