"""`tpose.transpose` on a GPU."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import tpose
from tests.support import PADDED, assert_same, random_array
from tpose.kernels.gpu import device

CUTS = [np.s_[...], np.s_[::2, 1:], np.s_[::-1, :, ::-3], np.s_[:0], np.s_[3, 4, 5, ...]]


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "c16"])
@pytest.mark.parametrize("cut", CUTS)
def test_a_cupy_array_gives_a_contiguous_cupy_array(cupy, dtype, cut):
    array = random_array((33, 50, 47), dtype)
    result = tpose.transpose(cupy.asarray(array)[cut])
    assert isinstance(result, cupy.ndarray)
    assert result.flags.c_contiguous
    assert_same(result.get(), array[cut].T)


def test_out_may_be_strided_or_overlap_the_source(cupy):
    array = random_array((256, 256), "i4")
    held, wide = cupy.asarray(array), cupy.asarray(np.zeros((256, 512), "i4"))
    tpose.transpose(held, out=wide[::-1, ::2])
    assert_same(wide.get()[::-1, ::2], array.T)
    assert not wide.get()[:, 1::2].any()
    assert tpose.transpose(held, out=held) is held
    assert_same(held.get(), array.T)
    tpose.transpose(held[:127:-1], "0,1", out=held[64:192])  # only the flipped end overlaps
    assert_same(held.get()[64:192], array.T[:127:-1])


def test_a_pattern_splits_and_merges_axes(cupy):
    array = random_array((4, 3, 32, 48), "u2")
    expected = array[::-1].reshape(4, 3, 8, 4, 48).transpose(0, 2, 4, 3, 1).reshape(4, 384, 12)
    held, pattern = cupy.asarray(array)[::-1], "n c (h p=4) w -> n (h w) (p c)"
    assert_same(tpose.transpose(held, pattern).get(), expected)
    wide = cupy.empty((4, 384, 24), "u2")
    tpose.transpose(held, pattern, out=wide[..., ::2])
    assert_same(wide.get()[..., ::2], expected)


def test_a_repeated_shape_may_come_at_any_address(cupy):
    values = random_array((40_000,), "u1")
    held = cupy.asarray(values)
    for start in (0, 16, 1, 4, 0):
        result = tpose.transpose(held[start : start + 36_000].reshape(3, -1))
        assert_same(result.get(), values[start : start + 36_000].reshape(3, -1).T)


def test_a_repeated_shape_is_not_planned_again(machine, monkeypatch):
    held = machine.cupy.asarray(random_array((3, 20000)))
    out = tpose.transpose(held)
    monkeypatch.setattr(device, "launches", None)
    machine.failures = dict.fromkeys(["cudaMalloc", "cudaSetDevice", "cudaStreamSynchronize"], 1)
    tpose.transpose(held, out=out)
    assert len(machine.launched) == 2


def test_an_out_whose_items_overlap_is_refused(cupy):
    held, row = cupy.asarray(np.ones((3, 4), "f4")), cupy.empty(6, "f4")
    windows = cupy.ndarray((4, 3), "f4", row.data, (4, 4))
    for out in (cupy.broadcast_to(row[:3], (4, 3)), windows):
        with pytest.raises(tpose.TposeError, match="items overlap one another"):
            tpose.transpose(held, out=out)
    out = np.lib.stride_tricks.as_strided(np.zeros(3), (4, 3), (0, 8))
    with pytest.raises(tpose.TposeError, match="items overlap one another"):
        tpose.transpose(np.ones((3, 4)), out=out, device="gpu")


def test_an_array_on_the_last_device_leaves_the_current_device_alone(cupy):
    array, last = random_array((3, 20000)), cupy.cuda.runtime.getDeviceCount() - 1
    with cupy.cuda.Device(last):
        held = cupy.asarray(array)

    def transpose():
        result = tpose.transpose(held)
        assert (cupy.cuda.Device().id, result.device.id) == (0, last)
        return result

    with ThreadPoolExecutor(1) as new_thread:
        for result in (transpose(), new_thread.submit(transpose).result()):
            assert_same(result.get(), array.T)


def test_an_array_on_device_1_opens_no_context_on_device_0(machine):
    with machine.cupy.cuda.Device(1):
        held = machine.cupy.asarray(random_array((3, 20000)))
    machine.contexts.clear()
    with ThreadPoolExecutor(1) as new_thread:
        new_thread.submit(tpose.transpose, held).result()
    assert machine.contexts == {1}


def test_work_follows_the_callers_stream(cupy):
    array = random_array((3, 200, 100), "u2")
    with cupy.cuda.Stream(non_blocking=True):
        result = tpose.transpose(cupy.asarray(array), "CHW:NHWC", device="gpu")
        assert_same(result.get(), array.transpose(1, 2, 0)[None])


def test_the_caller_is_not_made_to_wait(machine):
    cupy = machine.cupy
    with cupy.cuda.Device(1), cupy.cuda.Stream() as stream:
        tpose.transpose(cupy.asarray(random_array((3, 20000))), device="gpu")
    queued = machine.streams[stream.ptr]
    assert [each for _, each in machine.launched] == [queued]
    assert queued.finished == 0


def test_tables_are_dropped_only_when_no_kernel_needs_them(cupy, monkeypatch):
    monkeypatch.setattr(device, "KEPT_TABLES", 2)
    arrays = [random_array((channels, 5000)) for channels in range(2, 8)]
    results = [tpose.transpose(cupy.asarray(array)) for array in arrays]
    for result, array in zip(results, arrays, strict=True):
        assert_same(result.get(), array.T)
    assert len(device.open_gpu(0)._tables) <= 2


def test_wrong_requests_are_refused(cupy):
    held = cupy.asarray(np.zeros((3, 4), "f4"))
    for arguments, message in [
        ({"device": "cpu"}, "is on gpu:0, not on cpu"),
        ({"device": "gpu:1"}, "is on gpu:0, not on gpu:1"),
        ({"out": np.zeros((4, 3), "f4")}, "not a CuPy array on gpu:0"),
        ({"out": cupy.empty((4, 3), "f8")}, "never converted"),
        ({"dtype": "f2"}, "is on a GPU"),
        ({"axes": (0, 0)}, r"\(3, 4\)"),
    ]:
        with pytest.raises(tpose.TposeError, match=message):
            tpose.transpose(held, **arguments)
    with pytest.raises(tpose.TposeError, match="objects cannot go to a GPU"):
        tpose.transpose(np.empty((2, 2), object), device="gpu")


@pytest.mark.parametrize("dtype", ["u1", ">f8", PADDED, "U3"])
@pytest.mark.parametrize("cut", CUTS)
def test_a_numpy_array_goes_there_and_back(cupy, dtype, cut):
    array = random_array((33, 20, 47), dtype)[cut]
    result = tpose.transpose(array, device="gpu")
    assert result.flags.c_contiguous
    assert_same(result, array.T)


def test_a_numpy_out_may_be_strided_or_overlap_the_source(cupy):
    array = random_array((150, 150), "i2")
    for out in (np.zeros((150, 300), "i2")[::-1, ::2], np.zeros((150, 150), "i2", order="F")):
        assert_same(tpose.transpose(array, out=out, device="gpu"), array.T)
    expected = array.T.copy()
    assert_same(tpose.transpose(array, out=array, device="gpu"), expected)


def test_a_numpy_array_is_permuted_on_the_device_or_not_at_all(machine):
    tpose.transpose(np.eye(3), device="gpu")
    assert len(machine.launched) == 1
    machine.capacity = 600_000
    with pytest.raises(tpose.TposeError, match="of memory free"):
        tpose.transpose(np.eye(200), device="gpu")
    with pytest.raises(tpose.TposeError, match="ran out of memory"):
        tpose.transpose(machine.cupy.asarray(np.eye(200)))


class Foreign:
    """An array of another library, known only by DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __array_namespace__(self):
        return SimpleNamespace(from_dlpack=Foreign)


def test_another_librarys_array_comes_back_finished_and_of_its_kind(cupy):
    array = random_array((70, 90))
    result = tpose.transpose(Foreign(cupy.asarray(array)[::2]))
    with cupy.cuda.Stream(non_blocking=True):
        assert_same(result.array.get(), array[::2].T)
