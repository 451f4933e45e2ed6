"""`transpose`: the kernels, for arrays that are already in memory."""

from __future__ import annotations

import functools
import itertools
import operator
import sys
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tpose.api.options import parse_threads
from tpose.axes.arrange import arrange
from tpose.axes.axis_map import AxisMap
from tpose.axes.parse import REVERSE, parse_order
from tpose.core.access import Copy, allocate
from tpose.core.box import Array, Shape
from tpose.core.errors import UsageError
from tpose.core.ml_floats import numeric
from tpose.core.sizes import KIB
from tpose.core.tensors import of_tensor
from tpose.kernels import cpu, parse_device, reference

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from tpose.api.keywords import Numbers

_SMALL = 256 * KIB  # fewer bytes of one shape do not repay the loading of the kernel
_TINY = 32 * KIB  # NumPy copies a smaller one in the time that it takes to call the kernel
_SEQUENCES, _OTHER = (tuple, list, np.ndarray), object()
_DLPACK_CUDA = (2, 13)  # device memory, and managed memory

# For an order and an array's shape, strides and type: the `axes` and `threads` that were given, the
# order if NumPy is to copy, the result's shape, and the copy into a C-contiguous array.
_copies: dict[Hashable, tuple[Any, int | None, Shape, Shape, Copy]] = {}
_MOST_COPIES = 64


def transpose(
    a: Any,
    axes: Any = None,
    *,
    out: Any = None,
    threads: int | None = None,
    device: str | None = None,
    dtype: DTypeLike | None = None,
    subtract: Numbers | None = None,
    divide: Numbers | None = None,
    clip: bool = False,
) -> Any:
    """A C-contiguous copy of `a` with its axes permuted; reversed, if no order is given.

    `axes` is a sequence or any spelling that the command takes, such as the einops pattern
    `"n c (h p=16) w -> n h w (p c)"`. `out`, if given, has the result's shape and type, and may
    overlap `a`. An array on a GPU is permuted there, on the caller's current stream;
    `device="gpu"` takes a NumPy array there and back.

    `subtract`, `divide`, `dtype` and `clip` are those of `convert`: the result is
    `(a - subtract) / divide`, cast to `dtype`, as in `transpose(image, "HWC:CHW", divide=255)`.
    """
    if dtype is not None or subtract is not None or divide is not None or clip:
        return _converted(a, axes, out, threads, device, (dtype, subtract, divide, clip))
    if type(a) is not np.ndarray:
        if _is_on_gpu(a):
            return _gpu_arrays().transpose(a, functools.partial(axis_map_for, axes), out, device)
        a = _as_array(a)
    # A loop over small arrays skips all that follows, which takes as long as to copy 100 kB.
    own, layout = a.dtype, None
    try:
        layout = axes if type(axes) is tuple else _spelling(axes), a.shape, a.strides, own
        given, most, order, shape, copy = _copies[layout]
    except KeyError:
        pass
    except TypeError:  # a part of it has no hash
        layout = None
    else:
        if device is None and threads is most and (axes is given or _spelling(axes) is not _OTHER):
            if out is None and order:
                return a.transpose(order).copy()
            if out is None:
                copy(out := np.empty(shape, own), a)
                return out
            is_alike = type(out) is np.ndarray and out.shape == shape and out.dtype == own
            if is_alike and out.flags.carray and not np.may_share_memory(out, a):
                copy(out, a)
                return out
    gpu = None if device is None else parse_device(device)
    _, split, order, shape, calls = _recipe_for(axes, a.shape)
    # The items of this view are in the order of the result.
    view = (a if split is None else a.reshape(split)).transpose(order)
    is_small = (nbytes := view.nbytes) < cpu.STREAM_BYTES
    if out is None:
        out = parts = np.empty(shape, own) if is_small or own.hasobject else _aligned(shape, view)
    elif not isinstance(out, np.ndarray) or not out.flags.writeable:
        raise UsageError("out is not a NumPy array that can be written.", "Give one, or none.")
    else:
        if type(parts := out) is not np.ndarray:
            _refuse_masked(out)
            parts = np.asarray(out)
        check_out(out, shape, view.dtype)
        if gpu is None and np.may_share_memory(out, view):
            view, layout = transpose(view, "...", threads=threads), None
    count = None if threads is None and is_small else parse_threads(threads)
    if shape != view.shape:  # to split the merged axes of `out` never takes a copy
        parts = parts.reshape(view.shape)
    if gpu is not None:
        _gpu_arrays().copy_through_device(gpu, parts, view)
    elif own.hasobject or nbytes < _TINY or next(calls) * nbytes < _SMALL:
        reference.copy(parts, view)
    else:
        (copy := cpu.prepared(parts, view, count))(parts, view)
        if layout and is_small and parts.flags.c_contiguous and _spelling(axes) is not _OTHER:
            if len(_copies) >= _MOST_COPIES:
                _copies.clear()
            is_for_numpy = split is None and shape == view.shape and _suits_numpy(view)
            _copies[layout] = axes, threads, order if is_for_numpy else (), shape, copy
    return out


def _suits_numpy(view: Array) -> bool:
    """Whether NumPy copies a view as fast as the kernel, and so saves the microsecond of its call.

    It does so on one thread with long rows, and with long lines of wide items whose addresses
    spread over the cache's sets. It would not copy the padding of a record.
    """
    if view.nbytes >= 2 * cpu.SHARE_BYTES or view.dtype.names:
        return False
    length, stride = view.shape[-1], view.strides[-1]
    if stride == view.itemsize:
        return bool(length * stride >= 256)
    return bool(view.itemsize in (8, 16) and length >= 64 and stride % 256)


def _converted(
    a: Any, axes: Any, out: Any, threads: int | None, device: str | None, options: tuple[Any, ...]
) -> Any:
    """`transpose` with a change of values, which happens on the host."""
    if type(a) is not np.ndarray:
        if _is_on_gpu(a):
            raise UsageError(
                "the array is on a GPU, and tpose casts and normalises only in the host's memory.",
                "Leave out dtype=, subtract=, divide= and clip=, and convert the result there.",
            )
        a = _as_array(a)
    axis_map, split, order, shape, _ = _recipe_for(axes, a.shape)
    view = (a if split is None else a.reshape(split)).transpose(order)
    if device is not None and parse_device(device) is not None:
        view = transpose(view, "...", device=device)
    elif isinstance(out, np.ndarray) and np.may_share_memory(out, view):
        view = transpose(view, "...", threads=threads)
    spelling = axis_map if (key := _spelling(axes)) is _OTHER else key
    if (found := _conversions().conversion(spelling, a, view, options)) is None:
        return transpose(a, axes, out=out, threads=threads, device=device)
    if out is None:
        out = np.empty(shape, found.result)
    elif not isinstance(out, np.ndarray) or not out.flags.writeable:
        raise UsageError("out is not a NumPy array that can be written.", "Give one, or none.")
    else:
        _refuse_masked(out)
        check_out(out, shape, found.result)
    count = None if threads is None else parse_threads(threads)
    found.run(np.asarray(out).reshape(view.shape), view, count)
    return out


@functools.cache
def _conversions() -> Any:
    """Imported once, like `_gpu_arrays`."""
    from tpose.api import converted

    return converted


def _as_array(a: Any) -> Array:
    """A NumPy array over the memory of any other array on the host."""
    _refuse_masked(a)
    if not isinstance(a, getattr(sys.modules.get("torch"), "Tensor", ())):
        return np.asarray(a)
    found: Array = of_tensor(a, "the tensor")
    return found.view(numeric(found.dtype))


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
    return _recipe_for(axes, shape).axis_map


def check_out(out: Any, shape: Shape, dtype: np.dtype[Any]) -> None:
    """Refuse an `out` that is not like the result."""
    if (out.shape, out.dtype) != (shape, dtype):
        raise UsageError(
            f"out has shape {out.shape} and type {out.dtype}, "
            f"but the result has shape {shape} and type {dtype}.",
            "Give an array like the result: values are never converted without dtype=.",
        )


class _Recipe(NamedTuple):
    """An `AxisMap`, and the same in NumPy's terms."""

    axis_map: AxisMap
    parts: Shape | None  # the shape after splitting, if an axis is split or added
    order: Shape
    shape: Shape  # of the result
    calls: Iterator[int]  # counts its uses, since a loop over small arrays repays the kernel too


def _spelling(axes: Any) -> Hashable:
    """An order as the key of a cache, or `_OTHER`. 1.0 equals 1, but must not get its answer."""
    if type(axes) in _SEQUENCES:
        try:
            return tuple(map(operator.index, axes))
        except TypeError:
            return _OTHER
    return axes if axes is None or isinstance(axes, str) else _OTHER


def _recipe_for(axes: Any, shape: Shape) -> _Recipe:
    key = _spelling(axes)
    return _recipe(axes, shape) if key is _OTHER else _cached_recipe(key, shape)


def _recipe(axes: Any, shape: Shape) -> _Recipe:
    axis_map = arrange(parse_order(axes) or REVERSE, shape)
    parts = axis_map.parts_shape(shape) if axis_map.added or axis_map.factors else None
    order, result = axis_map.permutation.axes, axis_map.target_shape(shape)
    return _Recipe(axis_map, parts, order, result, itertools.count(1))


_cached_recipe = functools.lru_cache(maxsize=256)(_recipe)


def _aligned(shape: Shape, view: Array) -> Array:
    return np.ndarray(shape, view.dtype, allocate(view.nbytes))
