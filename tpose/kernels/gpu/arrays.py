"""Permutes whole arrays on a GPU: those that are there already, and NumPy's there and back.

A GPU copies 128 MiB in about 0.1 ms, so the host must not spend long on a call. Everything that
depends only on shapes and strides is therefore cached, here and in `Gpu.copy`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tpose.axes.axis_map import AxisMap
from tpose.core.box import Array, Shape
from tpose.core.collapse import dense_strides
from tpose.core.errors import UsageError
from tpose.kernels import parse_device, reference
from tpose.kernels.gpu.device import Gpu, open_gpu
from tpose.kernels.gpu.libraries import CUPY, PYTORCH, Library, borrow, give_back
from tpose.kernels.gpu.streaming import Shuttle

Arrangement = Callable[[Shape], AxisMap]
"""Says what to do to the axes of an array of this shape."""


class _Copy(NamedTuple):
    """An `AxisMap` as a strided copy. Offsets are bytes from an array's first item."""

    result_shape: Shape
    shape: Shape  # of the map's parts, in the result's order
    start: int  # the offset of the first item that is taken from the source
    source_strides: Shape
    target_strides: Shape
    source_bounds: tuple[int, int]
    target_bounds: tuple[int, int]


def transpose(a: Any, arrangement: Arrangement, out: Any, device: str | None) -> Any:
    """`tpose.transpose` for an array `a` that is on a GPU."""
    for library in (CUPY, PYTORCH):
        if (number := library.device_of(a)) is not None:
            return _transpose(library, _open(number, device), a, arrangement, out)
    gpu = _open(int(a.__dlpack_device__()[1]), device)
    # DLPack does not say on which stream an array is read, so `out` must be CuPy's.
    borrowed = borrow(gpu, a)
    result = give_back(gpu, _transpose(CUPY, gpu, borrowed, arrangement, out), a)
    return result if out is None else out


def _open(number: int, device: str | None) -> Gpu:
    """The GPU that holds the array, unless `device` names another. Plain "gpu" names any."""
    if device is not None:
        named = parse_device(device)
        if named is None or (named != number and ":" in str(device)):
            raise UsageError(
                f"the array is on gpu:{number}, not on {device}.",
                "Leave device out, or move the array first.",
            )
    return open_gpu(number)


def _transpose(library: Library, gpu: Gpu, a: Any, arrangement: Arrangement, out: Any) -> Any:
    source, strides = library.locate(a)
    shape, itemsize = tuple(a.shape), a.itemsize
    axes = arrangement(shape)
    if out is None:
        copy = _plan(axes, shape, strides, itemsize, None, None)
        assert copy is not None
        result = library.empty(gpu, copy.result_shape, a)
        target = library.locate(result)[0]
    else:
        if library.device_of(out) != gpu.number:
            raise UsageError(
                f"out is not a {library.noun} on gpu:{gpu.number}.", "Give one, or none."
            )
        target, out_strides = library.locate(out)
        copy = _plan(axes, shape, strides, itemsize, out.shape, out_strides)
        if copy is None or out.dtype != a.dtype:
            raise UsageError(
                f"out has shape {tuple(out.shape)} and type {out.dtype}, "
                f"but the result has shape {axes.target_shape(shape)} and type {a.dtype}.",
                "Give an array like the result: values are never converted.",
            )
        result = out
        library.mark_written(out)
    _, parts, start, strides, target_strides, (low, high), (target_low, target_high) = copy
    if low == high:
        return result
    source += start
    stream = library.stream(gpu)
    if source + low < target + target_high and target + target_low < source + high:
        # The library reuses this memory only for work that is queued after ours.
        between = library.empty(gpu, copy.result_shape, a)
        dense = library.locate(between)[0], dense_strides(parts, range(len(parts)), itemsize)
        gpu.copy(dense, (source, strides), parts, itemsize, stream)
        source, strides = dense
    gpu.copy((target, target_strides), (source, strides), parts, itemsize, stream)
    return result


@functools.lru_cache(maxsize=256)
def _plan(
    axes: AxisMap,
    shape: Shape,
    strides: Shape,
    itemsize: int,
    out_shape: Shape | None,
    out_strides: Shape | None,
) -> _Copy | None:
    """The copy into `out`, or into a new array. None if `out` has the wrong shape."""
    result_shape, lengths = axes.target_shape(shape), axes.parts_shape(shape)
    if out_strides is None:
        out_strides = dense_strides(result_shape, range(len(result_shape)), itemsize)
    elif out_shape != result_shape:
        return None
    refuse_shared_items(result_shape, out_strides, itemsize)

    start, by_part = 0, []
    for (first, steps), stride in zip(axes.strides(shape), strides, strict=True):
        start += first * stride
        by_part += [step * stride for step in steps]
    by_part += [0] * axes.added
    source = tuple(by_part[part] for part in axes.permutation)
    target: list[int] = []
    for merged, stride in zip(axes.target_parts, out_strides, strict=True):
        target += _split([lengths[part] for part in merged], stride)
    parts = tuple(lengths[part] for part in axes.permutation)
    bounds = (_bounds(parts, each, itemsize) for each in (source, target))
    return _Copy(result_shape, parts, start, source, tuple(target), *bounds)


def _split(lengths: Sequence[int], stride: int) -> list[int]:
    """The strides of an axis's parts: (3, 4) with a stride of 8 gives (32, 8)."""
    return [stride * math.prod(lengths[depth + 1 :]) for depth in range(len(lengths))]


def _bounds(shape: Shape, strides: Sequence[int], itemsize: int) -> tuple[int, int]:
    """The offsets of an array's lowest byte and of the byte after its highest."""
    if 0 in shape:
        return 0, 0
    reaches = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    low = sum(reach for reach in reaches if reach < 0)
    return low, low + sum(map(abs, reaches)) + itemsize


def refuse_shared_items(shape: Shape, strides: Shape, itemsize: int) -> None:
    """Refuse an `out` in which two items may lie at one address, as they do in a broadcast.

    Each axis must step past all the faster ones, as it does in any slice of a dense array.
    """
    if 0 in shape:
        return
    span = itemsize
    for stride, extent in sorted(zip(map(abs, strides), shape, strict=True)):
        if extent > 1 and stride < span:
            raise UsageError(
                f"out has shape {shape} and strides {strides}, so its items overlap one another.",
                "Give an array that is not a broadcast or a sliding window, or none.",
            )
        span += (extent - 1) * stride


def copy_through_device(number: int, target: Array, source: Array) -> None:
    """Copy between NumPy arrays, which may overlap. The host only closes gaps: no axis moves."""
    gpu = open_gpu(number)
    if source.dtype.hasobject:
        raise UsageError("Python objects cannot go to a GPU.", "Use device='cpu'.")
    if not source.nbytes:
        return
    refuse_shared_items(target.shape, target.strides, target.itemsize)
    with gpu.current():
        gpu.require(2 * source.nbytes, "Use device='cpu', or tpose.convert, which works in blocks.")
    if not _ascending(source, like=source).flags.c_contiguous:
        order = _memory_order(source)
        dense = np.empty([source.shape[axis] for axis in order], source.dtype)
        reference.copy(dense, source.transpose(order))
        source = dense.transpose(np.argsort(order))
    target, source = _ascending(target, like=target), _ascending(source, like=target)
    result = target if target.flags.c_contiguous else np.empty(target.shape, target.dtype)
    shuttle = Shuttle(gpu, source.nbytes)
    try:
        shuttle.move(result, source)
    finally:
        shuttle.close()
    if result is not target:
        reference.copy(target, result)


def _memory_order(array: Array) -> list[int]:
    return sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))


def _ascending(array: Array, like: Array) -> Array:
    """`array`, flipped and permuted in the way that puts `like` in the order of its addresses."""
    flipped = tuple(axis for axis, stride in enumerate(like.strides) if stride < 0)
    return (np.flip(array, flipped) if flipped else array).transpose(_memory_order(like))
