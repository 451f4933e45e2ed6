"""`transpose`: the kernels, for arrays that are already in memory."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from tpose.api.options import parse_threads
from tpose.axes.arrange import arrange
from tpose.axes.axis_map import AxisMap
from tpose.axes.parse import REVERSE, parse_order
from tpose.core.access import allocate
from tpose.core.box import Array, Shape
from tpose.core.errors import UsageError
from tpose.core.sizes import KIB
from tpose.kernels import cpu, parse_device, reference

_SMALL = 256 * KIB  # one smaller array does not repay the loading of the kernel and its table
_TINY = 16 * KIB  # NumPy copies a smaller one in the time that it takes to call the kernel
_ONLY_INT = frozenset([int])  # 1.0 and True equal 1, but must not get its answer from a cache
_DLPACK_CUDA = (2, 13)  # device memory, and managed memory


def transpose(
    a: Any,
    axes: Any = None,
    *,
    out: Any = None,
    threads: int | None = None,
    device: str | None = None,
) -> Any:
    """A C-contiguous copy of `a` with its axes permuted; reversed, if no order is given.

    `axes` is a sequence or any spelling that the command takes, such as the einops pattern
    `"n c (h p=16) w -> n h w (p c)"`. `out`, if given, has the result's shape and type, and may
    overlap `a`. An array on a GPU is permuted there, on the caller's current stream;
    `device="gpu"` takes a NumPy array there and back.
    """
    if type(a) is not np.ndarray:
        if _is_on_gpu(a):
            return _gpu_arrays().transpose(a, functools.partial(axis_map_for, axes), out, device)
        _refuse_masked(a)
        a = np.asarray(a)
    gpu = None if device is None else parse_device(device)
    view, shape = permuted_view(a, axes)
    nbytes = view.nbytes
    if out is None:
        out = parts = _empty(shape, view)
    elif not isinstance(out, np.ndarray) or not out.flags.writeable:
        raise UsageError("out is not a NumPy array that can be written.", "Give one, or none.")
    else:
        if type(parts := out) is not np.ndarray:
            _refuse_masked(out)
            parts = np.asarray(out)
        check_out(out, shape, view.dtype)
        if gpu is None and np.may_share_memory(out, view):
            view = transpose(view, "...", threads=threads)
    count = parse_threads(threads) if threads is not None or nbytes > cpu.THREAD_BYTES else 1
    if shape != view.shape:  # to split the merged axes of `out` never takes a copy
        parts = parts.reshape(view.shape)
    if gpu is not None:
        _gpu_arrays().copy_through_device(gpu, parts, view)
    elif view.dtype.hasobject or (nbytes < _SMALL and not _recurs(view)):
        reference.copy(parts, view)
    else:
        cpu.copy(parts, view, count)
    return out


def _recurs(view: Array) -> bool:
    """Whether the small arrays of this shape add up to a large one, as in a loop over images."""
    if view.nbytes < _TINY:
        return False
    return next(_calls(view.shape)) * view.nbytes >= _SMALL


@functools.lru_cache(maxsize=256)
def _calls(_shape: Shape) -> Iterator[int]:
    return itertools.count(1)


def _refuse_masked(a: Any) -> None:
    if hasattr(a, "mask") and isinstance(a, np.ma.MaskedArray):  # np.ma is slow to import
        raise UsageError("a masked array would lose its mask.", "Transpose a.data and a.mask.")


def _is_on_gpu(a: Any) -> bool:
    if isinstance(a, np.ndarray) or not hasattr(a, "__dlpack_device__"):
        return False
    # CuPy and PyTorch answer in these ways several times sooner than through DLPack.
    cupy_array = getattr(sys.modules.get("cupy"), "ndarray", ())
    if isinstance(a, cupy_array) or getattr(a, "is_cuda", False):
        return True
    try:
        return a.__dlpack_device__()[0] in _DLPACK_CUDA
    except (BufferError, ValueError):  # spread over several devices, or on none
        return False


@functools.cache
def _gpu_arrays() -> Any:
    """The GPU path, imported once: an import statement would add a microsecond to each call."""
    from tpose.kernels.gpu import arrays

    return arrays


def axis_map_for(axes: Any, shape: Shape) -> AxisMap:
    """What an order does to an array of this shape. Repeated calls are answered from a cache."""
    if type(axes) in (tuple, list) and _ONLY_INT.issuperset(map(type, axes)):
        return _cached_arrangement(tuple(axes), shape)
    is_hashable = axes is None or isinstance(axes, str)
    return (_cached_arrangement if is_hashable else _arrangement)(axes, shape)


def permuted_view(a: Any, axes: Any) -> tuple[Any, Shape]:
    """A strided view of `a` whose items are in the result's order, and the result's shape."""
    axis_map = axis_map_for(axes, a.shape)
    parts = a.reshape(axis_map.parts_shape(a.shape)) if axis_map.added or axis_map.factors else a
    view = parts.transpose(axis_map.permutation.axes)
    return view, axis_map.target_shape(a.shape) if axis_map.groups else view.shape


def check_out(out: Any, shape: Shape, dtype: np.dtype[Any]) -> None:
    """Refuse an `out` that is not like the result."""
    if (out.shape, out.dtype) != (shape, dtype):
        raise UsageError(
            f"out has shape {out.shape} and type {out.dtype}, "
            f"but the result has shape {shape} and type {dtype}.",
            "Give an array like the result: values are never converted.",
        )


def _arrangement(axes: Any, shape: Shape) -> AxisMap:
    return arrange(parse_order(axes) or REVERSE, shape)


_cached_arrangement = functools.lru_cache(maxsize=256)(_arrangement)


def _empty(shape: Shape, view: Array) -> Array:
    if view.nbytes < cpu.STREAM_BYTES or view.dtype.hasobject:
        return np.empty(shape, view.dtype)
    return np.ndarray(shape, view.dtype, allocate(view.nbytes))
