"""Loads, converts and rounds vectors of numbers, as LLVM IR that gives NumPy's bits.

No instruction has a fast-math flag, so LLVM neither fuses nor reorders the arithmetic. Floats of 8
and 16 bits are loaded as float32, and rounded from float32 by integer arithmetic on its bits.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from tpose.core.ml_floats import is_ml_type, name_of
from tpose.core.numbers import FLOAT32, FLOAT64, has_infinity, is_float, layout_of, limits
from tpose.kernels.cpu import targets
from tpose.kernels.cpu.emit import I8, I32, at, call, load, store

_FLOATS = {4: ir.FloatType(), 8: ir.DoubleType()}
_FRACTION, _BIAS = 23, 127  # of float32


class Vector(NamedTuple):
    """Numbers in a register. `dtype` is an integer type, float32 or float64."""

    value: Any
    dtype: np.dtype[Any]


class Rounded(NamedTuple):
    """Items of some type. Those that are `beyond` it hold its nearest finite value."""

    bits: Any
    beyond: Any


def can_load(dtype: np.dtype[Any]) -> bool:
    """Whether `Numbers.load` takes a real type."""
    return dtype.name != "float16" or _converts_halves()


def can_round(dtype: np.dtype[Any]) -> bool:
    """Whether `Numbers.rounded` takes a real type: any but the float that has no sign."""
    return not is_float(dtype) or layout_of(dtype).signed


def _converts_halves() -> bool:
    """Without such instructions LLVM would call a library, which the process may lack."""
    features = targets.host().features.split(",")
    return "+f16c" in features or targets.architecture() in ("aarch64", "arm64")


class Numbers:
    """Emits instructions on vectors of `lanes` numbers."""

    def __init__(self, builder: Any, lanes: int) -> None:
        self.b, self.lanes = builder, lanes
        self.nowhere = self.all(ir.VectorType(ir.IntType(1), lanes), 0)

    def integers(self, size: int) -> Any:
        """The type of a vector of integers of `size` bytes."""
        return ir.VectorType(ir.IntType(8 * size), self.lanes)

    def type_of(self, dtype: np.dtype[Any]) -> Any:
        """The type of a `Vector` of `dtype`."""
        size = dtype.itemsize
        return ir.VectorType(_FLOATS[size], self.lanes) if is_float(dtype) else self.integers(size)

    def all(self, kind: Any, number: float) -> Any:
        """A constant vector of the type `kind`."""
        return ir.Constant(kind, [number] * self.lanes)

    def spread(self, scalar: Any) -> Any:
        """A vector with one value in every lane."""
        empty = ir.Constant(ir.VectorType(scalar.type, self.lanes), ir.Undefined)
        first = self.b.insert_element(empty, scalar, I32(0))
        return self.b.shuffle_vector(first, empty, self.all(self.integers(4), 0))

    def intrinsic(self, name: str, value: Any) -> Any:
        """One of LLVM's functions of one vector, such as "fabs"."""
        suffix = f"v{self.lanes}{value.type.element.intrinsic_name}"
        return call(self.b, f"llvm.{name}.{suffix}", value.type, value)

    def load_bits(self, address: Any, dtype: np.dtype[Any], step: int = 1) -> Any:
        """Every `step`th item as an integer, in this processor's byte order."""
        b, half = self.b, self.lanes // 2 * step
        if step == 1:
            bits = load(b, address, self.integers(dtype.itemsize))
        else:  # the second half is loaded so that it ends with the last of the items
            kind = ir.VectorType(ir.IntType(8 * dtype.itemsize), half)
            high = load(b, at(b, address, (half - step + 1) * dtype.itemsize), kind)
            lanes = [*range(0, half, step), *range(half + step - 1, 2 * half, step)]
            bits = b.shuffle_vector(load(b, address, kind), high, self.integers(4)(lanes))
        return bits if dtype.isnative else self.intrinsic("bswap", bits)

    def store_bits(self, address: Any, bits: Any, dtype: np.dtype[Any]) -> None:
        """The reverse of `load_bits`."""
        store(self.b, address, bits if dtype.isnative else self.intrinsic("bswap", bits))

    def load(self, address: Any, dtype: np.dtype[Any], step: int = 1) -> Vector:
        """The values of items of any real type, exactly."""
        return self.decoded(self.load_bits(address, dtype, step), dtype)

    def load_bytes(self, address: Any, step: int) -> Vector:
        """Every `step`th of some uint8 items, as int32, in half the shuffles that `load` takes."""
        b, kind, quads = self.b, ir.VectorType(I8, 16), []
        end = (self.lanes - 1) * step + 1
        for first in range(0, end, 4 * step):
            start = min(first, end - 16)  # nothing beyond the last item is read
            picks = [n for k in range(4) for n in (first - start + k * step, 16, 16, 16)]
            quads.append((load(b, at(b, address, start), kind), picks))
        found = [b.shuffle_vector(v, kind(None), ir.VectorType(I32, 16)(p)) for v, p in quads]
        while len(found) > 1:
            both = ir.VectorType(I32, 2 * found[0].type.count)(list(range(2 * found[0].type.count)))
            found = [b.shuffle_vector(*found[n : n + 2], both) for n in range(0, len(found), 2)]
        return Vector(b.bitcast(found[0], self.integers(4)), np.dtype("i4"))

    def decoded(self, bits: Any, dtype: np.dtype[Any]) -> Vector:
        """The values that the result of `load_bits` stands for."""
        b, singles = self.b, self.type_of(FLOAT32)
        if dtype.kind == "b":
            return Vector(b.zext(self._compare("!=", bits, 0), bits.type), np.dtype("u1"))
        if not is_float(dtype) or dtype.itemsize >= 4:
            return Vector(b.bitcast(bits, self.type_of(dtype)), np.dtype(dtype.type))
        if dtype.name == "float16":
            halves = b.bitcast(bits, ir.VectorType(ir.HalfType(), self.lanes))
            return Vector(b.fpext(halves, singles), FLOAT32)
        wide = b.zext(bits, self.integers(4))
        if name_of(dtype) == "bfloat16":
            return Vector(b.bitcast(b.shl(wide, self.all(wide.type, 16)), singles), FLOAT32)
        return Vector(b.bitcast(self._looked_up(wide, dtype), singles), FLOAT32)

    def _looked_up(self, codes: Any, dtype: np.dtype[Any]) -> Any:
        """The float32 bits of float8 items, from a table of all 256."""
        b, kind = self.b, ir.ArrayType(I32, 256)
        table = ir.GlobalVariable(b.module, kind, b.module.get_unique_name("values"))
        table.initializer, table.global_constant = ir.Constant(kind, _singles(dtype)), True
        table.linkage, found = "private", codes
        for lane in map(I32, range(self.lanes)):
            entry = b.load(b.gep(table, [I32(0), b.extract_element(codes, lane)]))
            found = b.insert_element(found, entry, lane)
        return found

    def is_signalling(self, bits: Any, dtype: np.dtype[Any]) -> Any:
        """Which items are signalling NaNs, whose conversion differs between builds of NumPy."""
        if not has_infinity(dtype):
            return self.nowhere
        infinity = layout_of(dtype).largest + 1
        size = self.b.and_(bits, self.all(bits.type, (1 << 8 * dtype.itemsize - 1) - 1))
        above = self.b.sub(size, self.all(bits.type, infinity + 1))
        return self._compare("<", above, (1 << layout_of(dtype).nmant - 1) - 1)

    def is_nan(self, numbers: Vector) -> Any:
        """Which numbers are NaN."""
        value = numbers.value
        return (
            self.b.fcmp_unordered("uno", value, value) if is_float(numbers.dtype) else self.nowhere
        )

    def is_infinite(self, numbers: Vector) -> Any:
        """Which numbers are infinite."""
        if not is_float(numbers.dtype):
            return self.nowhere
        size = self.intrinsic("fabs", numbers.value)
        return self.b.fcmp_ordered("==", size, self.all(size.type, math.inf))

    def as_float(self, numbers: Vector, dtype: np.dtype[Any]) -> Vector:
        """The nearest float32 or float64."""
        b, own = self.b, numbers.dtype
        if is_float(own):
            convert = b.fpext if own.itemsize < dtype.itemsize else b.fptrunc
        else:
            convert = b.sitofp if own.kind == "i" else b.uitofp
        return Vector(convert(numbers.value, self.type_of(dtype)), dtype)

    def rounded(self, numbers: Vector, dtype: np.dtype[Any], infinite: Any) -> Rounded:
        """The nearest items of a real type, with ties to even. A NaN gives no useful integer.

        An infinity fits a type that has one only in the lanes of `infinite`. Elsewhere it stands
        for a finite number that has overflowed.
        """
        if not is_float(dtype):
            convert = self._float_to_integer if is_float(numbers.dtype) else self._clamped
            return convert(numbers, dtype)
        b = self.b
        if dtype.itemsize >= 4:
            numbers = self.as_float(numbers, np.dtype(dtype.type))
            bits = b.bitcast(numbers.value, self.integers(dtype.itemsize))
            beyond = b.and_(self.is_infinite(numbers), b.not_(infinite))
            return Rounded(b.sub(bits, b.zext(beyond, bits.type)), beyond)
        if numbers.dtype != FLOAT32 and numbers.dtype.itemsize >= 4:
            numbers = self._rounded_to_odd(self.as_float(numbers, FLOAT64))
        return self._small_float(self.as_float(numbers, FLOAT32), dtype, infinite)

    def _clamped(self, numbers: Vector, dtype: np.dtype[Any]) -> Rounded:
        b, (value, own) = self.b, numbers
        compare = b.icmp_signed if own.kind == "i" else b.icmp_unsigned
        (least, most), (own_least, own_most) = limits(dtype), limits(own)
        for side, limit in ("<", max(least, own_least)), (">", min(most, own_most)):
            edge = self.all(value.type, limit)
            value = b.select(compare(side, value, edge), edge, value)
        widen = b.sext if own.kind == "i" else b.zext
        resize = widen if own.itemsize < dtype.itemsize else b.trunc
        beyond = b.icmp_unsigned("!=", value, numbers.value)
        return Rounded(resize(value, self.integers(dtype.itemsize)), beyond)

    def _float_to_integer(self, numbers: Vector, dtype: np.dtype[Any]) -> Rounded:
        b, (least, most) = self.b, limits(dtype)
        whole = self.intrinsic("rint", numbers.value)
        # Both edges are powers of two or zero, which any float holds exactly.
        low = b.fcmp_unordered("<", whole, self.all(whole.type, float(least)))
        high = b.fcmp_ordered(">=", whole, self.all(whole.type, float(most + 1)))
        beyond = b.or_(low, high)
        convert = b.fptoui if dtype.kind == "u" and dtype.itemsize >= 4 else b.fptosi
        wide = self.integers(max(4, dtype.itemsize))
        bits = convert(b.select(beyond, self.all(whole.type, 0.0), whole), wide)
        bits = b.select(low, self.all(wide, least), b.select(high, self.all(wide, most), bits))
        return Rounded(b.trunc(bits, self.integers(dtype.itemsize)), beyond)

    def _rounded_to_odd(self, doubles: Vector) -> Vector:
        """The float32 beside each number whose last bit is 1, unless one equals it.

        To round that again, to fewer bits, gives what one rounding would have given.
        """
        b, nearest = self.b, self.as_float(doubles, FLOAT32)
        back = self.as_float(nearest, FLOAT64).value
        sizes = (self.intrinsic("fabs", each) for each in (back, doubles.value))
        bits = b.bitcast(nearest.value, self.integers(4))
        bits = b.sub(bits, b.zext(b.fcmp_ordered(">", *sizes), bits.type))
        bits = b.or_(bits, b.zext(b.fcmp_ordered("!=", back, doubles.value), bits.type))
        return Vector(b.bitcast(bits, nearest.value.type), FLOAT32)

    def _small_float(self, singles: Vector, dtype: np.dtype[Any], infinite: Any) -> Rounded:
        b, words, items = self.b, self.integers(4), self.integers(dtype.itemsize)
        width, largest = 8 * dtype.itemsize, layout_of(dtype).largest
        if dtype.name == "float16" and _converts_halves():
            halves = b.fptrunc(singles.value, ir.VectorType(ir.HalfType(), self.lanes))
            bits = b.bitcast(halves, items)
            size = b.and_(bits, self.all(items, 0x7FFF))
            beyond = b.and_(self._compare("==", size, largest + 1), b.not_(infinite))
            return Rounded(b.sub(bits, b.zext(beyond, items)), beyond)
        code, is_nan = self._code(singles, dtype), self.is_nan(singles)
        beyond = b.and_(b.icmp_signed(">", code, self.all(words, largest)), b.not_(is_nan))
        code = b.select(beyond, self.all(words, largest), code)
        if has_infinity(dtype):
            beyond = b.and_(beyond, b.not_(infinite))
            code = b.select(infinite, self.all(words, largest + 1), code)
        bits, nan = b.bitcast(singles.value, words), self.all(words, layout_of(dtype).nan)
        if not is_ml_type(dtype):  # NumPy keeps what it can of a NaN's payload
            nan = b.and_(b.lshr(bits, self.all(words, 13)), self.all(words, 0x7FFF))
        code = b.select(is_nan, nan, code)
        sign = b.and_(b.lshr(bits, self.all(words, 32 - width)), self.all(words, 1 << width - 1))
        signed = b.or_(code, sign)
        if layout_of(dtype).nan == 1 << width - 1:  # it has the bits of a negative zero
            signed = b.select(self._compare("==", code, 0), code, signed)
        return Rounded(b.trunc(signed, items), beyond)

    def _code(self, singles: Vector, dtype: np.dtype[Any]) -> Any:
        """The bits of the nearest magnitudes, as if the type's exponent had no upper limit."""
        b, words, info = self.b, self.integers(4), layout_of(dtype)
        size = self.intrinsic("fabs", singles.value)
        bits, dropped = b.bitcast(size, words), self.all(words, _FRACTION - info.nmant)
        smallest = 2.0 ** (1 - info.bias)
        rebias = (_BIAS - info.bias) << _FRACTION
        last = b.and_(b.lshr(bits, dropped), self.all(words, 1))
        almost_half = (1 << _FRACTION - info.nmant - 1) - 1
        code = b.lshr(b.add(b.add(bits, last), self.all(words, almost_half - rebias)), dropped)
        if not rebias:
            return code
        # The last bit of this float is the step between subnormals, so adding it rounds them.
        anchor = self.all(size.type, smallest * 2.0 ** (_FRACTION - info.nmant))
        small = b.sub(b.bitcast(b.fadd(size, anchor), words), b.bitcast(anchor, words))
        return b.select(b.fcmp_ordered("<", size, self.all(size.type, smallest)), small, code)

    def _compare(self, how: str, bits: Any, number: int) -> Any:
        return self.b.icmp_unsigned(how, bits, self.all(bits.type, number))


def _singles(dtype: np.dtype[Any]) -> list[int]:
    """The bits of the float32 that ml_dtypes gives for each of a float8 type's 256 items."""
    own, values = layout_of(dtype), []
    for item in range(256):
        is_negative, code = divmod(item, 128 if own.signed else 256)
        if code <= own.largest and item != own.nan:
            size = own.value(code)
        else:
            size = math.inf if has_infinity(dtype) and code == own.largest + 1 else math.nan
        values.append(math.copysign(size, -1 if is_negative else 1))
    found: list[int] = np.array(values, FLOAT32).view("u4").tolist()
    return found
