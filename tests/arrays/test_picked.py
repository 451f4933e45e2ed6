"""Lists of positions in every kind of job: each format, many blocks, a deal, pipes and resuming."""

import random
from collections import Counter
from pathlib import Path

import h5py
import numpy as np
import pytest
import zarr

import tpose
from tests.axes.cases import random_pattern, rearranged
from tests.faults.test_resume import interrupt
from tests.faults.victim import small_plans
from tests.formats.oracles import ORACLES, load_zarr
from tests.support import PASSES, assert_same, random_array, tune
from tpose.arrays.chunk_reader import Chunked
from tpose.core.box import cut_box
from tpose.engine.scratch import Scratch

ARRAY = random_array((1200, 30, 40), "u4")
ORDER = np.random.default_rng(0).permutation(len(ARRAY))


def random_list(rng, length):
    kind, numbers = rng.random(), np.random.default_rng(rng.getrandbits(30))
    if kind < 0.4:
        return numbers.permutation(length)
    listed = numbers.integers(0, length, rng.choice([3, length // 2 + 1, length + 5]))
    return np.sort(listed) if kind < 0.6 else listed


def random_cuts(rng, array):
    """At least one list, and what NumPy makes of the cuts."""
    cuts, listed = {}, rng.randrange(array.ndim)
    for axis, length in enumerate(array.shape):
        if axis == listed or rng.random() < 0.25:
            cuts[axis] = random_list(rng, length)
        elif rng.random() < 0.4:
            cuts[axis] = rng.choice([np.s_[1:], np.s_[::-1], np.s_[::2]])
    for axis, taken in cuts.items():
        array = array[(*[slice(None)] * axis, taken)]
    return cuts, array


@pytest.mark.parametrize("name", ORACLES)
def test_every_format(name, either_chunk_path):
    oracle, array, rng = ORACLES[name], random_array((40, 9, 11), "i2"), random.Random(name)
    oracle.save(source := f"in{oracle.suffix}", array)
    cuts, expected = random_cuts(rng, oracle.shown(array))
    tpose.convert(source, "out.npy", slice=cuts, verify=True, **oracle.keywords(array))
    assert_same(np.load("out.npy"), expected)


@pytest.mark.parametrize("most_passes", [1, 2])
def test_random_jobs_in_a_tight_budget(tight, most_passes, either_chunk_path):
    rng, dealt = random.Random(most_passes), 0
    np.save("in.npy", ARRAY)
    np.save("fortran.npy", np.asfortranarray(ARRAY))
    zarr.create_array("in.zarr", data=ARRAY, chunks=(170, 17, 40), compressors=None)
    for _ in range(8):
        cuts, expected = random_cuts(rng, ARRAY)
        inline, plain, lengths = random_pattern(rng, expected.shape)
        source = rng.choice(["in.npy", "fortran.npy", "in.zarr", "in.zarr"])
        stored = rng.choice([{}, {"chunks": "100K", "compress": "none"}])
        target = "out.zarr" if stored else "out.npy"
        tight(20 << 20, costs=PASSES[most_passes])
        report = tpose.convert(source, target, inline, slice=cuts, overwrite=True, **stored)
        found = load_zarr(target) if stored else np.load(target)
        assert_same(found, rearranged(expected, plain, lengths))
        dealt += report.plan.arrays[0].passes[0].dealt is not None
    assert bool(dealt) == (most_passes == 2)


@pytest.mark.parametrize("pattern", ["n y x -> n x y", "(b n=8) y x -> b x n y"])
def test_a_shuffle_beyond_the_cap_decodes_each_chunk_about_once(tight, monkeypatch, pattern):
    array, decoded, read = random_array((6000, 30, 40), "u4"), Counter(), Chunked.read
    zarr.create_array("in.zarr", data=array, chunks=(40, 30, 40), compressors=None)

    def counting(self, box, *rest):
        if self.info.chunks == (40, 30, 40):
            decoded.update(each[0].start // 40 for each in cut_box(box, self.info.chunks))
        read(self, box, *rest)

    monkeypatch.setattr(Chunked, "read", counting)
    tight(20 << 20, costs=PASSES[2])
    assert tpose.convert("in.zarr", "out.npy", pattern, shuffle=0).plan.passes == 2
    expected = array[np.random.default_rng(0).permutation(6000)]
    lengths = {"n": 8} if "(" in pattern else {}
    assert_same(np.load("out.npy"), rearranged(expected, pattern.replace("=8", ""), lengths))
    assert len(decoded) == 150 and decoded.total() < 1.2 * 150
    tight(None)
    tpose.convert("in.zarr", "out.npy", pattern, shuffle=0, verify=True, overwrite=True)


@pytest.mark.parametrize("target", ["out.npy", "out.zarr"])
def test_short_rows_are_dealt_without_python_for_each_cell(tight, monkeypatch, target):
    array = random_array((200_000, 64), "u4")
    zarr.create_array("in.zarr", data=array, chunks=(1000, 64))
    tight(29 << 20, costs=PASSES[2], small_job=0)
    cells, read = [], Scratch.read
    monkeypatch.setattr(Scratch, "read", lambda *given: cells.append(read(*given)))
    report = tpose.convert("in.zarr", target, "...", shuffle=0, threads=1)
    first, second = report.plan.arrays[0].passes
    assert first.units > 16 and len(cells) < second.units
    found = np.load(target) if target == "out.npy" else zarr.open_array(target)[...]
    assert_same(found, array[np.random.default_rng(0).permutation(len(array))])


def test_only_the_chunks_that_a_list_touches_are_read(either_chunk_path):
    """Every other chunk is spoiled, so that reading it would fail."""
    array, rows, columns = random_array((100, 50), "u2"), [71, 3, 95, 3, 25, 70], [44, 2, 21]
    touched = np.zeros(array.shape, bool)
    touched[np.ix_(rows, columns)] = True
    zarr.create_array("in.zarr", data=array, chunks=(10, 10))
    with h5py.File("in.h5", "w") as file:
        stored = file.create_dataset("v", data=array, chunks=(10, 10), compression="gzip")
        for row, column in np.argwhere(~touched.reshape(10, 10, 5, 10).any((1, 3))):
            stored.id.write_direct_chunk((10 * row, 10 * column), b"spoiled")
            Path(f"in.zarr/c/{row}/{column}").write_bytes(b"spoiled")
    for source in ("in.zarr", "in.h5"):
        tpose.convert(source, "out.npy", slice={0: rows, 1: columns}, overwrite=True, verify=True)
        assert_same(np.load("out.npy"), array[np.ix_(rows, columns)])


@pytest.mark.parametrize("shape", [(300_000,), (30_000, 3, 40)])
def test_scattered_rows_of_a_file(shape):
    tune(small_job=0)
    np.save("in.npy", array := random_array(shape, "u8"))
    for rows in np.random.default_rng(0).integers(0, shape[0], 40), np.arange(shape[0])[::-1] ^ 1:
        tpose.convert("in.npy", "out.npy", "reverse", slice={0: rows}, overwrite=True, verify=True)
        assert_same(np.load("out.npy"), array[rows].T)


@pytest.mark.parametrize("passes", [1, 2])
def test_a_sparse_store(tight, passes):
    stored = zarr.create_array("in.zarr", shape=ARRAY.shape, chunks=(50, 30, 40), dtype="u4")
    stored[700:720] = ARRAY[:20]
    tight(20 << 20, costs=PASSES[passes])
    assert tpose.convert("in.zarr", "out.zarr", shuffle=0, compress="none").plan.passes == passes
    assert_same(load_zarr("out.zarr"), stored[...][ORDER])


def test_a_join_a_stream_and_text():
    parts = [random_array((5, 3), seed=seed) for seed in range(3)]
    words = np.array(list("abcde"), object)
    for number, part in enumerate(parts):
        np.savez_compressed(f"{number}.npz", part)
    order = np.random.default_rng(0).permutation(15)
    tpose.convert(["0.npz", "1.npz", "2.npz"], "all.npy", concat=0, shuffle=0, verify=True)
    assert_same(np.load("all.npy"), np.concatenate(parts)[order])
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("words", data=words, dtype=h5py.string_dtype())
    tpose.convert("in.h5", "out.h5", slice="0=[4,0,0]", verify=True)
    with h5py.File("out.h5") as file:
        assert file["words"].asstr()[...].tolist() == ["e", "a", "a"]


@pytest.mark.parametrize("passes", [1, 2])
def test_a_shuffle_resumes_only_with_its_own_seed(passes):
    zarr.create_array("in.zarr", data=ARRAY, chunks=(50, 30, 40), compressors=None)
    small_plans(passes, (10 << 20) * passes)
    job = {"shuffle": 0, "chunks": "100,30,40", "compress": "none"}
    interrupt("in.zarr", "out.zarr", **job)
    with pytest.raises(tpose.TposeError, match="cannot resume"):
        tpose.convert("in.zarr", "out.zarr", seed=1, resume=True, **job)
    small_plans(passes, 30 << 20)
    report = tpose.convert("in.zarr", "out.zarr", resume=True, **job)
    assert report.resumed and report.plan.passes == passes
    assert_same(load_zarr("out.zarr"), ARRAY[ORDER])
