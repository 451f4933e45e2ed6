"""Files through the GPU: exact bytes, bounded memory, overlap, and plain failures."""

import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tpose
from tests.kernels.gpu.simulator import NO_DEVICE, NO_DRIVER, OUT_OF_MEMORY
from tests.support import PADDED, assert_same, random_array, raw
from tpose import kernels
from tpose.core.sizes import KIB, MIB
from tpose.kernels.gpu import device


@pytest.fixture
def images():
    array = random_array((40, 3, 61, 67), "u1")
    np.save("in.npy", array)
    return array


JOB = ("in.npy", "out.npy", "--axes", "0,2,3,1", "--device", "gpu")


@pytest.mark.parametrize(
    ("shape", "dtype", "axes", "order"),
    [
        ((40, 3, 61, 67), "u1", (0, 2, 3, 1), "C"),
        ((700, 500), ">f4", (1, 0), "C"),
        ((30, 40, 50), PADDED, (2, 0, 1), "C"),
        ((30, 40, 50), "c16", (1, 0, 2), "F"),
        ((300, 500), "i2", (0, 1), "C"),
        ((0, 5), "f4", (1, 0), "C"),
    ],
)
@pytest.mark.parametrize("threads", [1, 3])
def test_a_file_job_in_many_blocks(cupy, command, tight, shape, dtype, axes, order, threads):
    array = random_array(shape, dtype) if order == "C" else random_array(shape[::-1], dtype).T
    np.save("in.npy", array)
    tight(900 * KIB)
    spelled = ",".join(map(str, axes))
    command("in.npy", "out.npy", "--axes", spelled, "--device", "gpu", "-j", threads, "--verify")
    assert_same(np.load("out.npy", mmap_mode="r" if array.size else None), array.transpose(axes))


@pytest.mark.parametrize(
    ("options", "index"),
    [
        (["--flip", "3"], np.s_[..., ::-1]),
        (["--flip", "0,1"], np.s_[::-1, ::-1]),
        (["--slice", "2=::2", "--slice", "3=60:3:-3"], np.s_[:, :, ::2, 60:3:-3]),
    ],
)
def test_a_file_job_that_flips_and_slices(cupy, command, tight, images, options, index):
    tight(600 * KIB)
    command(*JOB, *options, "--verify")
    assert_same(np.load("out.npy"), images[index].transpose(0, 2, 3, 1))


def test_a_file_job_that_splits_and_merges(cupy, command, tight):
    tight(600 * KIB)
    np.save("in.npy", array := random_array((20, 3, 64, 64), "u2"))
    pattern = "n c (h p=16) (w q=16) -> n (h w) (p q c)"
    command("in.npy", "out.npy", "--flip", "c", "--axes", pattern, "--device", "gpu")
    patches = array[:, ::-1].reshape(20, 3, 4, 16, 4, 16).transpose(0, 2, 4, 3, 5, 1)
    assert_same(np.load("out.npy"), patches.reshape(20, 16, 768))


def test_a_lane_takes_a_view_with_any_strides(cupy):
    array = random_array((60, 70, 3), "u2")
    lane = kernels.backend(0, compiled=False).lane(array.nbytes)
    block = np.ndarray(array.shape, array.dtype, lane.buffer)
    for index in (np.s_[::-1, :, ::-1], np.s_[5::2, ::-3]):
        block[...] = array
        assert_same(lane.permute(block[index].T), array[index].T)
    lane.close()


def test_a_file_job_opens_no_context_on_another_device(machine, command, tight, images):
    tight(600 * KIB)
    with ThreadPoolExecutor(1) as new_thread:
        new_thread.submit(command, *JOB[:-1], "gpu:1", "-j", 2).result()
        new_thread.submit(gc.collect).result()
    assert machine.contexts == {1}
    assert_same(np.load("out.npy"), images.transpose(0, 2, 3, 1))


def test_a_file_job_from_the_library(cupy, images):
    report = tpose.convert("in.npy", "out.npy", "NCHW:NHWC", device="gpu:0", memory="2G")
    assert report.plan.device == "gpu:0"
    assert_same(np.load("out.npy"), images.transpose(0, 2, 3, 1))


def test_memory_is_within_the_plan_and_is_given_back(machine, images, tight):
    tight(600 * KIB)
    np.save("in.npy", np.concatenate([images] * 4))
    (each,) = tpose.convert("in.npy", "out.npy", "0,2,3,1", device="gpu:1").plan.arrays[0].passes
    gc.collect()
    tables = machine.held("device")
    assert each.units > each.lanes == 3
    assert machine.peak["pinned"] == each.lanes * each.block_bytes <= 600 * KIB
    assert machine.peak["device"] <= 2 * each.lanes * (each.block_bytes + 256) + tables
    assert tables < 200 * KIB
    assert machine.held("pinned") == machine.pending == 0
    assert {stream.device for _, stream in machine.launched} == {1}
    assert machine.device == 0


def test_blocks_are_on_the_device_together_on_their_own_streams(machine, images, tight):
    tight(1200 * KIB)
    np.save("in.npy", np.concatenate([images] * 4))
    both = threading.Event()

    def hold_until_two_kernels_are_queued(waiting):
        busy = {stream for _, stream in machine.launched if stream.queue}
        if len(busy) > 1:
            both.set()
        elif waiting in busy:
            assert both.wait(20)

    machine.before_wait = hold_until_two_kernels_are_queued
    tpose.convert("in.npy", "out.npy", "0,2,3,1", device="gpu", threads=2)
    assert both.is_set()
    assert_same(np.load("out.npy")[-40:], images.transpose(0, 2, 3, 1))


def test_blocks_shrink_to_suit_a_device_with_little_memory(machine):
    machine.capacity = 200 * MIB
    backend = kernels.backend(0, compiled=False)
    backend.prepare(backend.lanes * backend.largest_block)
    assert backend.largest_block == 16 * MIB
    with pytest.raises(tpose.TposeError, match=r"has 200 MiB of memory free.*\n.*memory="):
        backend.prepare(100 * MIB)


def test_objects_and_unmoved_blocks_stay_on_the_host(machine):
    lane = kernels.backend(0, compiled=False).lane(64)
    for view in (np.empty((2, 3), object).T, lane.buffer.reshape(8, 8)):
        assert lane.permute(view) is view
    assert not machine.launched


def test_the_simulator_catches_a_missing_wait_for_the_result(machine, images, monkeypatch):
    monkeypatch.setattr(machine.cupy.cuda.Event, "synchronize", lambda self: None)
    tpose.convert("in.npy", "out.npy", "0,2,3,1", device="gpu")
    wrong = raw(np.load("out.npy")) != raw(images.transpose(0, 2, 3, 1))
    assert wrong
    machine.discard_queued_work()


def test_the_simulator_catches_a_missing_wait_for_a_table(machine, images, monkeypatch):
    monkeypatch.setattr(machine.cupy.cuda.Stream, "synchronize", lambda self: None)
    with pytest.raises(tpose.TposeError, match="gpu:0 failed"):
        tpose.convert("in.npy", "out.npy", "0,2,3,1", device="gpu")
    assert "the table has not arrived yet" in machine.faults.pop()
    machine.discard_queued_work()


def test_a_missing_cupy_is_named_with_its_extra(refused, images, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    device.open_gpu.cache_clear()
    message = refused(*JOB)
    assert "CuPy, which is not installed" in message
    assert "gpu extra" in message and "cupy-cuda13x" in message


def test_with_a_cupy_that_does_not_load(refused, images, monkeypatch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("broken")
    (folder / "cupy.py").write_text("raise ImportError('==\\nadvice') from OSError('no libcudart')")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    device.open_gpu.cache_clear()
    assert "failed to load: no libcudart." in refused(*JOB)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ("cudaGetDeviceCount", NO_DRIVER, "driver is missing"),
        ("cudaGetDeviceCount", NO_DEVICE, "there is no gpu:0: CUDA sees none"),
        ("cudaHostAlloc", OUT_OF_MEMORY, "cannot pin"),
        ("cudaMalloc", OUT_OF_MEMORY, "ran out of memory"),
        ("cudaMemGetInfo", 46, "gpu:0 failed"),  # the device is busy
        ("cuLaunchKernel", 719, "gpu:0 failed"),
        ("cudaEventSynchronize", 214, "gpu:0 failed"),  # an uncorrectable ECC error
    ],
)
def test_a_failure_has_a_cause_and_a_remedy_and_leaves_nothing(
    machine, refused, images, call, error, message
):
    machine.failures[call] = error
    assert message in refused(*JOB)
    assert machine.pending == 0


def test_a_compiler_that_fails_is_reported(machine, refused, images, monkeypatch):
    monkeypatch.setattr(device, "OPTIONS", ("--no-such-option",))
    assert "cannot compile for gpu:0" in refused(*JOB)


def test_a_full_device_is_refused(machine, refused, images):
    machine.capacity = 50 * MIB
    assert "gpu:0 has 50 MiB of memory free" in refused(*JOB)


def test_a_device_that_is_not_there_is_refused(cupy, refused, images):
    assert "there is no gpu:99" in refused(*JOB[:-1], "gpu:99")


def test_the_cpu_path_imports_nothing_for_the_gpu(images):
    code = (
        "import sys, numpy, tpose; tpose.convert('in.npy', 'out.npy');"
        "tpose.transpose(numpy.eye(3));"
        "print([name for name in sys.modules if 'cupy' in name or 'kernels.gpu' in name])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
