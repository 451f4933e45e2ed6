"""Whole arrays on a GPU: CuPy's, other libraries' through DLPack, and NumPy's there and back."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tpose.core.box import Array
from tpose.core.errors import UsageError, brief
from tpose.kernels import reference
from tpose.kernels.gpu.device import Gpu, Strided
from tpose.kernels.gpu.streaming import Shuttle


class _ForeignStream(NamedTuple):
    """A stream of another library, in the protocol that CuPy takes."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


def is_tensor(array: Any) -> bool:
    """Whether it is PyTorch's, without importing PyTorch."""
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


@contextlib.contextmanager
def callers_stream(gpu: Gpu, array: Any) -> Iterator[None]:
    """Make the stream that the owner of `array` works on CuPy's current one."""
    with gpu.current():
        if is_tensor(array):
            handle = sys.modules["torch"].cuda.current_stream(gpu.number).cuda_stream
            with gpu.cupy.cuda.Stream.from_external(_ForeignStream(handle)):
                yield
        else:
            yield


def borrow(gpu: Gpu, array: Any) -> Any:
    """A CuPy array over the same memory."""
    if isinstance(array, gpu.cupy.ndarray):
        return array
    if is_tensor(array) and array.is_neg():  # DLPack would drop the sign without a word
        raise UsageError("the tensor is a negated view.", "Give tensor.resolve_neg().")
    try:
        return gpu.cupy.from_dlpack(array)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise UsageError(
            f"the array cannot be shared through DLPack: {brief(error).rstrip('.')}.",
            "Detach it from any gradient, or view it as integers of the same size.",
        ) from error


def give_back(gpu: Gpu, result: Any, like: Any) -> Any:
    """`result` as an array of the library of `like`, or as CuPy's if that names none."""
    if isinstance(like, gpu.cupy.ndarray):
        return result
    if is_tensor(like):
        return sys.modules["torch"].from_dlpack(result)
    # This library's streams are unknown, and it may free `like` as soon as we return.
    gpu.cupy.cuda.get_current_stream().synchronize()
    if hasattr(like, "__array_namespace__"):
        return like.__array_namespace__().from_dlpack(result)
    return result


def copy_on_device(gpu: Gpu, target: Any, source: Any) -> None:
    """Queue a copy between CuPy arrays of one shape and type, which may overlap."""
    if not source.nbytes:
        return
    (low, high), (start, end) = _bounds(source), _bounds(target)
    if low < end and start < high:
        between = gpu.cupy.empty(source.shape, source.dtype)
        copy_on_device(gpu, between, source)
        source = between
    gpu.copy(
        Strided(target.data.ptr, target.strides),
        Strided(source.data.ptr, source.strides),
        source.shape,
        source.itemsize,
    )


def copy_through_device(gpu: Gpu, target: Array, source: Array) -> None:
    """Copy between NumPy arrays, which may overlap. The host only closes gaps: no axis moves."""
    if source.dtype.hasobject:
        raise UsageError("Python objects cannot go to a GPU.", "Use device='cpu'.")
    if not source.nbytes:
        return
    with gpu.current():
        gpu.require(2 * source.nbytes, "Use device='cpu', or tpose.convert, which works in blocks.")
    order = _memory_order(source)
    if not source.transpose(order).flags.c_contiguous:
        dense = np.empty([source.shape[axis] for axis in order], source.dtype)
        reference.copy(dense, source.transpose(order))
        source = dense.transpose(np.argsort(order))
    order = _memory_order(target)
    target, source = target.transpose(order), source.transpose(order)
    result = target if target.flags.c_contiguous else np.empty(target.shape, target.dtype)
    Shuttle(gpu, source.nbytes).move(result, source)
    if result is not target:
        reference.copy(target, result)


def _memory_order(array: Array) -> list[int]:
    return sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))


def _bounds(array: Any) -> tuple[int, int]:
    reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    low = array.data.ptr + sum(reach for reach in reaches if reach < 0)
    return low, low + sum(map(abs, reaches)) + array.itemsize
