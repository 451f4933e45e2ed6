"""`tpose.transpose` of PyTorch's tensors."""

import gc

import numpy as np
import pytest

import tpose
from tests.support import assert_same, random_array


def on_gpu(torch, array):
    return torch.from_numpy(array).cuda()


def test_a_tensor_is_permuted_on_pytorchs_current_stream(torch):
    array = random_array((8, 3, 50, 51), "i2")
    expected = array[::2].transpose(0, 2, 3, 1)
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            result = tpose.transpose(on_gpu(torch, array)[::2], "NCHW:NHWC")
            assert isinstance(result, torch.Tensor)
            assert_same(result.cpu().numpy(), expected)


def test_the_result_comes_from_pytorchs_allocator(cupy, torch):
    array = random_array((128, 128))
    tensor, pool = on_gpu(torch, array), cupy.get_default_memory_pool()
    gc.collect()  # so that no other test's tensor is freed meanwhile
    pool.free_all_blocks()
    in_pool, allocated = pool.total_bytes(), torch.cuda.memory_allocated()
    result = tpose.transpose(tensor)
    assert torch.cuda.memory_allocated() == allocated + array.nbytes
    tpose.transpose(tensor, out=tensor)  # so does the copy that an overlap needs
    assert pool.total_bytes() == in_pool
    for each in (result, tensor):
        assert_same(each.cpu().numpy(), array.T)


def test_autograd_learns_that_out_was_written(torch):
    array = random_array((70, 90))
    out = on_gpu(torch, np.zeros((90, 70), "f4"))
    version = out._version
    assert tpose.transpose(on_gpu(torch, array), out=out) is out
    assert out._version > version
    assert_same(out.cpu().numpy(), array.T)


def test_a_type_that_numpy_lacks(torch):
    array = random_array((70, 90), "i2")
    result = tpose.transpose(on_gpu(torch, array).view(torch.bfloat16))
    assert result.dtype == torch.bfloat16
    assert_same(result.view(torch.int16).cpu().numpy(), array.T)


def test_an_empty_tensor_gets_the_permuted_shape(torch):
    assert tuple(tpose.transpose(on_gpu(torch, np.ones((3, 4), "f4"))[:0]).shape) == (4, 0)


def test_wrong_tensors_are_refused(cupy, torch):
    def ones(dtype="f4"):
        return on_gpu(torch, np.ones((4, 4), dtype))

    for tensor, out, message in [
        (ones().requires_grad_(), None, "lose its gradient"),
        (ones(), ones().requires_grad_(), "lose its gradient"),
        (ones("c8").conj(), None, "conjugated view"),
        (ones().to_sparse(), None, "plain dense tensor"),
        (ones(), ones()[:1].expand((4, 4)), "items overlap"),
        (ones(), ones("f8"), "never converted"),
        (ones(), cupy.empty((4, 4), "f4"), "not a PyTorch tensor on gpu:0"),
    ]:
        with pytest.raises(tpose.TposeError, match=message):
            tpose.transpose(tensor, out=out)
