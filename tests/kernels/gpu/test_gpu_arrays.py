"""`tpose.transpose` on a GPU."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

import tpose
from tests.kernels.gpu.cases import ON_HARDWARE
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
    tpose.transpose(held, out=wide[:, ::2])
    assert_same(wide.get()[:, ::2], array.T)
    assert not wide.get()[:, 1::2].any()
    assert tpose.transpose(held, out=held) is held
    assert_same(held.get(), array.T)


def test_work_follows_the_callers_stream(cupy):
    array = random_array((3, 200, 100), "u2")
    with cupy.cuda.Stream(non_blocking=True):
        result = tpose.transpose(cupy.asarray(array), "CHW:NHWC", device="gpu")
        assert_same(result.get(), array.transpose(1, 2, 0)[None])


def test_the_caller_is_not_made_to_wait(machine):
    cupy = machine.cupy
    with cupy.cuda.Device(1), cupy.cuda.Stream() as stream:
        tpose.transpose(cupy.asarray(random_array((3, 20000))), device="gpu")
    assert [each for _, each in machine.launched] == [stream]
    assert (stream.finished, len(stream.queue)) == (0, 2)


def test_tables_are_dropped_only_when_no_kernel_needs_them(cupy, monkeypatch):
    monkeypatch.setattr(device, "_TABLES", 2)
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


def test_a_tensor_is_permuted_on_pytorchs_stream(machine, monkeypatch):
    class Tensor(Foreign):
        def is_neg(self):
            return False

    cupy, array = machine.cupy, random_array((70, 90))
    stream = cupy.cuda.Stream()
    cuda = SimpleNamespace(current_stream=lambda _: SimpleNamespace(cuda_stream=stream.ptr))
    torch = SimpleNamespace(Tensor=Tensor, from_dlpack=Tensor, cuda=cuda)
    monkeypatch.setitem(sys.modules, "torch", torch)
    with stream:
        tensor = Tensor(cupy.asarray(array))
    result = tpose.transpose(tensor)
    assert isinstance(result, Tensor)
    assert stream.finished == 0
    with stream:
        assert_same(result.array.get(), array.T)

    def refuse(self, **_):
        raise BufferError("Can't export tensors that require gradient")

    monkeypatch.setattr(Tensor, "__dlpack__", refuse)
    with pytest.raises(tpose.TposeError, match="require gradient"):
        tpose.transpose(tensor)


needs_hardware = pytest.mark.skipif(not ON_HARDWARE, reason="needs a GPU: make test-gpu")


@pytest.mark.gpu
@needs_hardware
def test_pytorch_tensors():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch was built without CUDA")
    array = random_array((8, 3, 100, 101), "i2")
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            result = tpose.transpose(torch.from_numpy(array).cuda()[::2], "NCHW:NHWC")
            out = torch.zeros_like(result)
            assert tpose.transpose(result, "...", out=out) is out
            assert_same(out.cpu().numpy(), array[::2].transpose(0, 2, 3, 1))


@pytest.mark.gpu
@needs_hardware
@pytest.mark.parametrize("shape", [(66_000, 66_001), (3, 1_450_000_001)])
def test_more_than_2_to_the_32_items(shape):
    gpu = device.open_gpu(0)
    gpu.cupy.get_default_memory_pool().free_all_blocks()
    if gpu.free_memory() < 10 << 30:
        pytest.skip("needs 10 GiB of free device memory")
    count = shape[0] * shape[1]
    array = np.resize(random_array((1_000_003,), "u1"), count).reshape(shape)
    result = tpose.transpose(gpu.cupy.asarray(array)).get()
    rows = (1 << 26) // shape[0]
    for start in range(0, shape[1], rows):
        assert np.array_equal(result[start : start + rows], array.T[start : start + rows])
