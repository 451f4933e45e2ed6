"""Pointers and calls to C, which numba does not offer. Addresses are integers."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any, TypeVar

from llvmlite import ir
from numba import types
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    infer_getattr,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_jitable,
    register_model,
)

from tpose.kernels.batch.fields import Batch
from tpose.kernels.intrinsic import intrinsic

_Function = TypeVar("_Function", bound=Callable[..., Any])
_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


def compiled(function: _Function) -> _Function:
    """Let numba code call a function. `njit` would compile it again for each constant argument."""
    register_jitable(error_model="numpy", no_cfunc_wrapper=True)(function)
    return function


def _pointer(kind: Any) -> Any:
    floats = {types.float32: ir.FloatType(), types.float64: ir.DoubleType()}
    target = (floats.get(kind) or ir.IntType(kind.bitwidth)).as_pointer()
    return intrinsic(types.CPointer(kind))(lambda builder, at: builder.inttoptr(at, target))


def _caller(returned: Any, fixed: int | None = None) -> Any:
    """Calls the function at an address. Integers and pointers alike travel as whole registers."""

    def emit(builder: Any, address: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(returned, [_I64] * (fixed or len(arguments)), var_arg=bool(fixed))
        value = builder.call(builder.inttoptr(address, kind.as_pointer()), arguments)
        return value if returned == _I64 else builder.sext(value, _I64)

    return intrinsic(types.int64)(emit)


def _copier(width: int) -> Any:
    kind = ir.VectorType(_I8, width).as_pointer()

    def emit(builder: Any, target: Any, source: Any) -> None:
        value = builder.load(builder.inttoptr(source, kind), align=1)
        builder.store(value, builder.inttoptr(target, kind), align=1)

    return intrinsic(types.void)(emit)


def _call_unquantize(builder: Any, address: Any, *integers: Any) -> None:
    """Calls one of cfitsio's `unquantize` functions, and asks for no test for blanks."""
    row, source, count, scale, zero, dither, target, status = integers
    doubles = [builder.bitcast(bits, ir.DoubleType()) for bits in (scale, zero)]
    no_blanks = _I64(0), _I64(0), ir.DoubleType()(0), _I64(0), status
    arguments = row, source, count, *doubles, dither, *no_blanks, target, status
    kind = ir.FunctionType(_I32, [each.type for each in arguments])
    builder.call(builder.inttoptr(address, kind.as_pointer()), arguments)


class _BatchType(types.Type):  # type: ignore[misc]
    """A pointer to a `Batch`. numba's own records would make an array object of every field."""


_BATCH = _BatchType("Batch")
_ARRAYS = {name for name, kind, *_ in Batch._fields_ if issubclass(kind, ctypes.Array)}


@register_model(_BatchType)
class _BatchModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _I64.as_pointer())


@infer_getattr
class _BatchFields(AttributeTemplate):  # type: ignore[misc]
    key = _BatchType

    def generic_resolve(self, _kind: Any, name: str) -> Any:
        return types.CPointer(types.int64) if name in _ARRAYS else types.int64


def _field(builder: Any, batch: Any, name: str) -> Any:
    return builder.gep(batch, [_I64(getattr(Batch, name).offset // 8)])


@lower_getattr_generic(_BatchType)  # type: ignore[untyped-decorator]
def _get(_context: Any, builder: Any, _kind: Any, batch: Any, name: str) -> Any:
    field = _field(builder, batch, name)
    return field if name in _ARRAYS else builder.load(field)


@lower_setattr_generic(_BatchType)  # type: ignore[untyped-decorator]
def _set(context: Any, builder: Any, signature: Any, arguments: Any, name: str) -> None:
    value = context.cast(builder, arguments[1], signature.args[1], types.int64)
    builder.store(value, _field(builder, arguments[0], name))


batch_at = intrinsic(_BATCH)(lambda builder, at: builder.inttoptr(at, _I64.as_pointer()))

words, ints = _pointer(types.int64), _pointer(types.int32)
u8, u16, u32, u64 = map(_pointer, (types.uint8, types.uint16, types.uint32, types.uint64))
f32, f64 = _pointer(types.float32), _pointer(types.float64)

call = _caller(_I64)  # for a function that returns a pointer, a size or nothing
call_int = _caller(_I32)  # for one that returns an `int`
call_open = _caller(_I32, fixed=2)  # `open` is variadic, which matters on Apple's processors
call_unquantize = intrinsic(types.void)(_call_unquantize)

load8 = intrinsic(types.int64)(
    lambda builder, at: builder.load(builder.inttoptr(at, _I64.as_pointer()), align=1)
)
wrapping_sum = intrinsic(types.int64)(lambda builder, one, other: builder.add(one, other))
swapped = intrinsic(types.int64)(lambda builder, word: builder.bswap(word))
leading_zeros = intrinsic(types.int64)(lambda builder, word: builder.ctlz(word, ir.IntType(1)(0)))
# The first 1 to 64 bits of a word, as a number.
top_bits = intrinsic(types.int64)(
    lambda builder, word, count: builder.lshr(word, builder.sub(_I64(64), count))
)

copy1, copy2, copy4, copy8, copy16 = map(_copier, (1, 2, 4, 8, 16))
