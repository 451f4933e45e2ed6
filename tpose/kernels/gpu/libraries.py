"""What `arrays.transpose` needs of the library that owns an array on a GPU.

A result comes from the allocator of the array's own library, and the kernels go on that library's
current stream. The result then behaves like that of any of the library's own operations, and no
second memory pool holds on to memory that the first one needs.
"""

from __future__ import annotations

import functools
import sys
from typing import Any, NamedTuple, Protocol

from tpose.core.box import Shape
from tpose.core.errors import UsageError, brief
from tpose.kernels.gpu.device import Gpu, Strided, import_cupy


class Library(Protocol):
    """An array library whose arrays can be read and written by address."""

    noun: str  # for messages

    def device_of(self, array: Any) -> int | None:
        """The number of the GPU that holds `array`; None if it is not this library's GPU array."""

    def locate(self, array: Any) -> Strided:
        """The address and strides of `array`. Refuses one whose values are not simply its bytes."""

    def empty(self, gpu: Gpu, shape: Shape, like: Any) -> Any:
        """A new C-contiguous array with the type and device of `like`."""

    def stream(self, gpu: Gpu) -> Any:
        """The library's current stream as a CuPy stream; None for CuPy's current stream."""

    def mark_written(self, array: Any) -> None:
        """Tell the library that the caller's array has been written."""


class _CuPy:
    noun = "CuPy array"

    def device_of(self, array: Any) -> int | None:
        is_ours = isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ()))
        return array.data.device_id if is_ours else None

    def locate(self, array: Any) -> Strided:
        return array.data.ptr, array.strides

    def empty(self, gpu: Gpu, shape: Shape, like: Any) -> Any:
        with gpu.current():
            return gpu.cupy.empty(shape, like.dtype)

    def stream(self, gpu: Gpu) -> None:
        return None

    def mark_written(self, array: Any) -> None:
        pass


class _PyTorch:
    """Call these outside `Gpu.current`: PyTorch switches devices by rules of its own."""

    noun = "PyTorch tensor"

    def device_of(self, array: Any) -> int | None:
        is_ours = isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))
        return array.get_device() if is_ours and array.is_cuda else None

    def locate(self, array: Any) -> Strided:
        if array.requires_grad:
            raise UsageError("the tensor would lose its gradient.", "Give tensor.detach().")
        if array.is_neg() or array.is_conj():  # PyTorch applies these flags only when it reads
            raise UsageError(
                "the tensor is a negated or conjugated view.",
                "Give tensor.resolve_neg().resolve_conj().",
            )
        strided = array.layout == sys.modules["torch"].strided
        if not strided or array.is_quantized or array.is_nested or _is_wrapper(array):
            raise UsageError(
                "the tensor is sparse, quantized, nested or a wrapper of others.",
                "Give a plain dense tensor.",
            )
        itemsize = array.itemsize
        return array.data_ptr(), tuple([stride * itemsize for stride in array.stride()])

    def empty(self, gpu: Gpu, shape: Shape, like: Any) -> Any:
        return like.new_empty(shape)

    def stream(self, gpu: Gpu) -> Any:
        return _as_cupy_stream(sys.modules["torch"].cuda.current_stream(gpu.number).cuda_stream)

    def mark_written(self, array: Any) -> None:
        # Autograd then refuses a backward pass that needs the values that were overwritten.
        sys.modules["torch"].autograd.graph.increment_version(array)


CUPY: Library = _CuPy()
PYTORCH: Library = _PyTorch()


def _is_wrapper(tensor: Any) -> bool:
    """Whether a tensor has items but no memory of its own, as a distributed tensor does."""
    try:
        return bool(not tensor.data_ptr() and tensor.numel())
    except RuntimeError:
        return True


class _ForeignStream(NamedTuple):
    """A stream handle in the CUDA stream protocol, which CuPy takes."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


@functools.lru_cache(maxsize=64)
def _as_cupy_stream(handle: int) -> Any:
    return import_cupy().cuda.Stream.from_external(_ForeignStream(handle))


def borrow(gpu: Gpu, array: Any) -> Any:
    """A CuPy array over the memory of any other library's array, through DLPack."""
    with gpu.current():
        try:
            return gpu.cupy.from_dlpack(array)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise UsageError(
                f"the array cannot be shared through DLPack: {brief(error).rstrip('.')}.",
                "View it as integers of the same size.",
            ) from error


def give_back(gpu: Gpu, result: Any, like: Any) -> Any:
    """The finished CuPy array `result`, as an array of the library of `like` if it names one."""
    with gpu.current():
        # That library's streams are unknown, and it may free the source as soon as we return.
        gpu.cupy.cuda.get_current_stream().synchronize()
        if hasattr(like, "__array_namespace__"):
            return like.__array_namespace__().from_dlpack(result)
    return result
