import itertools
import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import zarr

import tpose
from tests.support import PADDED, assert_same, contents, random_array


@pytest.mark.parametrize("shape", [(2, 3, 4), (90, 101, 130)])
@pytest.mark.parametrize("dtype", ["u1", ">f4", "M8[s]", "U2", PADDED], ids=str)
def test_transpose_is_numpy_made_contiguous(shape, dtype):
    array = random_array(shape, dtype)[::-1, 1:]
    for axes, spelled in (((2, 1, 0), None), ((1, 2, 0), "CHW:HWC"), ((0, 1, 2), "...")):
        result = tpose.transpose(array, spelled)
        assert_same(result, array.transpose(axes))
        assert result.flags.c_contiguous and not np.shares_memory(result, array)


def test_transpose_takes_what_numpy_takes():
    assert tpose.transpose([[1, 2]]).tolist() == [[1], [2]]
    assert tpose.transpose(np.float32(2)).shape == ()
    assert tpose.transpose(np.eye(2), "0,new,1").shape == (2, 1, 2)
    wide = np.broadcast_to(np.arange(700), (700, 700))
    assert_same(tpose.transpose(wide), wide.T)
    for kind in (object, np.dtypes.StringDType()):
        words = np.array([[f"{row}-{n}" * 9 for n in range(200)] for row in range(200)], kind)
        assert tpose.transpose(words).tolist() == words.T.tolist()


def test_out_may_be_the_input():
    array = random_array((700, 700))
    expected = array.T.copy()
    assert tpose.transpose(array, out=array) is array
    assert_same(array, expected)


@pytest.mark.parametrize(
    "options",
    [
        {"out": np.empty((2, 3))},
        {"out": np.empty((3, 2), "f4")},
        {"out": np.broadcast_to(0.0, (3, 2))},
        {"threads": 0},
        {"device": "tpu"},
        {"axes": (0, 0)},
    ],
)
def test_transpose_refuses(options):
    with pytest.raises(tpose.TposeError):
        tpose.transpose(np.ones((2, 3)), **options)


def test_a_mask_is_never_dropped():
    with pytest.raises(tpose.TposeError, match="mask"):
        tpose.transpose(np.ma.masked_equal(np.eye(2), 1))
    with pytest.raises(tpose.TposeError, match="mask"):
        tpose.transpose(np.eye(2), out=np.ma.masked_all((2, 2)))


def test_plan_writes_nothing_and_is_what_convert_runs(capfd, tmp_path):
    np.save("a.npy", random_array((4, 3, 8, 8)))
    plan = tpose.plan(tmp_path / "a.npy", "b.npy", "NCHW:NHWC")
    assert list(contents()) == ["a.npy"] and "NCHW to NHWC" in str(plan)
    report = tpose.convert(tmp_path / "a.npy", "b.npy", "NCHW:NHWC")
    assert report.plan.arrays == pickle.loads(pickle.dumps(plan)).arrays
    assert json.loads(json.dumps(report.to_dict()))["bytes_written"] == 3072
    assert report.warnings == () and capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("shape", "names", "layout"),
    [
        ((3, 20, 30), None, "CHW to HWC"),
        ((365, 20, 30), None, None),
        ((3, 20, 30), ["time", "lat", "lon"], None),
        ((3, 20, 30), ["z", "y", "x"], "ZYX to YXZ"),
    ],
)
def test_a_layout_is_named_only_where_it_is_plausible(shape, names, layout):
    zarr.create_array("a.zarr", shape=shape, dtype="u1", dimension_names=names)
    assert tpose.plan("a.zarr", "b.zarr", (1, 2, 0)).arrays[0].layout == layout


KEYS = [
    ..., 1, -1, (2, 3, 4), slice(1, 4), (slice(None), 2), (..., slice(None, None, -3)),
    (None, 1, ..., None), slice(3, 3), ([4, 0, 0],), ([1, 2], slice(None), [0, 3]),
    (0, slice(None), [3, 1]), (slice(None, None, 5), slice(1, None, 7)), (np.int64(1), ...),
]  # fmt: skip


@pytest.mark.parametrize("fortran", [False, True])
def test_a_view_indexes_like_numpy(fortran):
    array = random_array((30, 700, 11), ">i4")
    np.save("a.npy", np.asfortranarray(array) if fortran else array)
    with tpose.open("a.npy") as stored:
        view, expected = stored.transpose(1, 2, 0).T, array.transpose(1, 2, 0).T
        assert (view.shape, view.dtype, len(view)) == (expected.shape, expected.dtype, 30)
        for key in [*KEYS, np.arange(30) % 7 == 0]:
            assert_same(np.asarray(view[key]), np.asarray(expected[key]))
        assert_same(np.asarray(view.transpose("2,new,...")), expected.transpose(2, 0, 1)[:, None])
        for key in (30, (0, 0, 0, 0), "x"):
            with pytest.raises(IndexError):
                view[key]


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", [">i2", "M8[s]", PADDED])
@pytest.mark.parametrize("shape", [(5,), (5, 1, 3), (4, 3, 1, 2), (3, 0)])
def test_one_sample_is_that_of_numpy(shape, dtype, order):
    np.save("a.npy", np.asarray(random_array(shape, dtype), order=order))
    array = np.load("a.npy", mmap_mode="r")
    with tpose.open("a.npy") as stored:
        for axes in itertools.permutations(range(len(shape))):
            view, expected = stored.transpose(axes), array.transpose(axes)
            for index in [0, np.uint8(len(view) - 1), -len(view)] if len(view) else []:
                sample = view[index]
                assert np.isscalar(sample) == np.isscalar(expected[index])
                assert_same(np.asarray(sample), np.asarray(expected[index]))
                assert len(shape) == 1 or (sample.flags.c_contiguous and sample.flags.writeable)
            for index in (len(view), -len(view) - 1):
                with pytest.raises(IndexError):
                    view[index]


def test_a_sample_of_a_shortened_or_closed_file_is_an_error():
    np.save("a.npy", random_array((4, 100), "u1"))
    with tpose.open("a.npy") as view:
        assert view[3].shape == (100,)
        os.truncate("a.npy", os.path.getsize("a.npy") - 1)
        with pytest.raises(tpose.TposeError, match="ends before"):
            view[3]
    with open("a.npy"), pytest.raises(tpose.UsageError, match="closed"):
        view[0]


@pytest.mark.parametrize("dtype", ["u1", "f4", PADDED])
def test_a_small_transpose_gives_the_same_when_it_is_repeated(dtype):
    array = random_array((3, 90, 70), dtype)
    for _ in range(16):
        for source in (array, array[::-1]):
            assert_same(tpose.transpose(source, [1, 2, 0]), source.transpose(1, 2, 0))
    with pytest.raises(tpose.UsageError):
        tpose.transpose(array, [1.0, 2, 0])


def test_a_view_reads_only_what_is_asked_for():
    stored = np.lib.format.open_memmap("a.npy", "w+", "u1", (10**6, 10**6))  # a sparse terabyte
    stored[500_000, 7] = 9
    with tpose.open("a.npy") as view:
        assert view.T[7, ::250_000].tolist() == [0, 0, 9, 0]


def test_imports_wait_until_they_are_needed():
    np.save("a.npy", np.eye(3))
    code = """
import sys, tpose
assert "numpy" not in sys.modules
tpose.convert("a.npy", "b.npy")
heavy = {"click", "rich", "numba", "llvmlite", "h5py", "zarr"} & set(sys.modules)
assert not heavy, heavy
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(("keyword", "kept"), [("extract", ["a", "b"]), ("exclude", ["c"])])
def test_names_may_come_in_an_array(keyword, kept):
    np.savez("in.npz", **dict.fromkeys("abc", np.ones((2, 3))))
    tpose.convert("in.npz", "out.npz", "1,0", **{keyword: np.array(["a", "b"])})
    with np.load("out.npz") as found:
        assert list(found) == kept
