"""A tensor as a checkpoint's pickle describes it, and the reader of its values.

A tensor is an offset and strides into a storage, which is one member of the zip file and which
other tensors may share. `weight.T` of shape (3, 2) has the strides (1, 3), counted in items.
"""

from __future__ import annotations

import math
import zipfile
from collections.abc import Mapping

import numpy as np

from tpose.arrays.contiguous import FileReader, contiguous_access
from tpose.arrays.indexed import indexed
from tpose.arrays.strided import StridedReader, runs_of
from tpose.axes.axis_map import AxisMap
from tpose.axes.permutation import Permutation
from tpose.core.access import LazyArray, View
from tpose.core.box import Shape
from tpose.core.collapse import dense_strides
from tpose.core.frozen import frozen, replace
from tpose.core.in_file import ends_early
from tpose.core.ml_floats import ML_TYPES, name_of, stand_in
from tpose.core.model import MAX_RANK, ArrayInfo, Details
from tpose.formats.pytorch.pickles import ORDERED_DICT, PERSISTENT, Call, Global
from tpose.formats.zips import data_offset
from tpose.storage.bytes import Bytes

_STORAGES = {  # by the type's name, which PyTorch, NumPy and ml_dtypes agree on
    "float64": "DoubleStorage", "float32": "FloatStorage", "float16": "HalfStorage",
    "int64": "LongStorage", "int32": "IntStorage", "int16": "ShortStorage", "int8": "CharStorage",
    "uint8": "ByteStorage", "bool": "BoolStorage", "bfloat16": "BFloat16Storage",
    "complex64": "ComplexFloatStorage", "complex128": "ComplexDoubleStorage",
}  # fmt: skip
_STORED_TYPES = {storage: name for name, storage in _STORAGES.items()}
TYPES = {*_STORAGES, "uint16", "uint32", "uint64", *ML_TYPES}

_TYPED = Global("torch._utils", "_rebuild_tensor_v2")  # its storage has the type
_UNTYPED = Global("torch._utils", "_rebuild_tensor_v3")  # the type is its seventh argument
_PARAMETER = Global("torch._utils", "_rebuild_parameter")


@frozen
class Tensor(Details):
    """Where a tensor's items lie, and what PyTorch knows of it beside them."""

    storage: zipfile.ZipInfo
    offset: int
    strides: Shape
    requires_grad: bool
    is_parameter: bool = False

    def retyped(self) -> Details:
        return self


def described(
    value: object, storages: Mapping[str, zipfile.ZipInfo], big: bool
) -> ArrayInfo | None:
    """The array that a value stands for, or None. `big` says that the file is big-endian."""
    if not isinstance(value, Call) or value.state is not None:
        return None
    if value.function != _PARAMETER:
        return _tensor(value, storages, big)
    data, requires_grad, _ = value.arguments
    if not isinstance(data, Call) or not (info := _tensor(data, storages, big)):
        return None
    details = replace(Tensor.of(info), requires_grad=requires_grad is True, is_parameter=True)
    return replace(info, details=details)


def _tensor(call: Call, storages: Mapping[str, zipfile.ZipInfo], big: bool) -> ArrayInfo | None:
    if call.function not in (_TYPED, _UNTYPED):
        return None
    match call.arguments:
        case [
            Call(arguments=[["storage", Global(name=kind), str(key), _, _]]),
            int(offset), tuple(shape), tuple(strides), requires_grad, _, *more,
        ] if len(shape) == len(strides) <= MAX_RANK and key in storages:  # fmt: skip
            pass
        case _:
            raise ValueError("a tensor has no valid storage, shape or strides")
    if any(type(n) is not int or not 0 <= n < 2**63 for n in (offset, *shape, *strides)):
        raise ValueError("a tensor has no valid offset, shape or strides")
    if math.prod(filter(None, shape)) >= 2**58:
        raise ValueError(f"a tensor has the shape {shape}")
    name = _STORED_TYPES.get(kind, kind)
    if call.function == _UNTYPED:
        name = getattr(more.pop(0), "name", "")
    storage, problem = storages[key], None
    if name not in TYPES or (big and name == "bfloat16"):
        name, problem = "uint8", f"tpose does not read PyTorch's type {name[:40]}"
    elif any(more):
        problem = "it is saved as a conjugate or negative view; call clone() on it before saving"
    elif storage.compress_type != zipfile.ZIP_STORED:
        problem = "the zip file was compressed after PyTorch wrote it; load it and save it again"
    dtype = stand_in(name) if name in ML_TYPES else np.dtype(name).newbyteorder(">" if big else "<")
    if 0 not in shape and (offset + _span(shape, strides)) * dtype.itemsize > storage.file_size:
        raise ValueError(f"a tensor of shape {shape} reaches beyond its storage")
    details = Tensor(storage, offset, strides, requires_grad is True)
    return ArrayInfo(shape, dtype, (None,) * len(shape), problem=problem, details=details)


def _span(shape: Shape, strides: Shape) -> int:
    """The items of the storage from a tensor's first to its last."""
    return 1 + sum((length - 1) * step for length, step in zip(shape, strides, strict=True))


def pickled(info: ArrayInfo, key: str) -> Call:
    """The call that makes a C-contiguous tensor of the whole storage `key`."""
    name, own = name_of(info.dtype), Tensor.find(info)
    requires_grad = bool(own and own.requires_grad) and "float" in name
    kind, length = Global("torch.storage", "UntypedStorage"), info.nbytes
    if name in _STORAGES:
        kind, length = Global("torch", _STORAGES[name]), math.prod(info.shape)
    storage = Call(PERSISTENT, (("storage", kind, key, "cpu", length),))
    strides = dense_strides(tuple(max(1, n) for n in info.shape), range(info.ndim), 1)
    is_parameter = bool(own and own.is_parameter)
    hooks = Call(ORDERED_DICT)
    arguments = storage, 0, info.shape, tuple(strides), requires_grad and not is_parameter, hooks
    call = Call(_TYPED, arguments)
    if name not in _STORAGES:
        call = Call(_UNTYPED, (*arguments, Global("torch", name)))
    return Call(_PARAMETER, (call, requires_grad, hooks)) if is_parameter else call


def reader(file: Bytes, info: ArrayInfo) -> LazyArray:
    """A tensor that is contiguous in some order of its axes is read like a `.npy` file."""
    tensor, size = Tensor.of(info), info.dtype.itemsize
    start = data_offset(file, tensor.storage)
    if start + tensor.storage.compress_size > (file.size() or 0):
        raise ends_early(file.label)
    offset = start + tensor.offset * size
    order = Permutation(sorted(range(info.ndim), key=lambda axis: -tensor.strides[axis]))
    dense = zip(info.shape, tensor.strides, dense_strides(info.shape, order.axes, 1), strict=True)
    if info.nbytes and any(length > 1 and own != usual for length, own, usual in dense):
        return _strided(file, offset, info)
    stored = FileReader(file, offset, replace(info, shape=order.apply(info.shape)))
    return indexed(stored, AxisMap(order.inverse(), info.names))


def _strided(file: Bytes, offset: int, info: ArrayInfo) -> LazyArray:
    """A tensor with any strides: its items may have gaps, overlap, or repeat as after `expand`."""
    pairs = zip(info.shape, Tensor.of(info).strides, strict=True)
    strides = tuple(step * info.dtype.itemsize * (length > 1) for length, step in pairs)
    order = tuple(sorted(range(info.ndim), key=lambda axis: -strides[axis]))
    access = replace(contiguous_access(info, writing=False), order=order)
    return StridedReader(runs_of(file), offset, strides, View.of_all(info.shape), info, access)
