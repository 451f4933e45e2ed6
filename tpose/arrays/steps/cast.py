"""Normalises numbers and casts them: `(x - subtract) / divide`, rounded to another type.

With `subtract=128`, `divide=2` and the result int8, the uint8 items [0, 129, 131] become
[-64, 0, 2], since ties go to the even number. `Cast.in_numpy` defines every case. The compiled
loop (`kernels/cpu/casting.py`) gives the same bits, and hands back any piece that is not ordinary.
"""

from __future__ import annotations

from dataclasses import fields
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tpose.arrays.mapped import Positions, ValueStep
from tpose.arrays.steps.rounding import beside, to_floats, to_integers
from tpose.core.access import Workspace
from tpose.core.box import Array, Box, Shape, shape_of
from tpose.core.errors import TposeError
from tpose.core.frozen import frozen, replace
from tpose.core.ml_floats import is_ml_type, name_of, numeric
from tpose.core.model import ArrayInfo, opaque
from tpose.core.numbers import FLOAT32, FLOAT64, holds_all, is_float, is_real, limits
from tpose.core.options import CLIP, DTYPE
from tpose.core.sizes import MIB
from tpose.kernels.cpu import casting
from tpose.kernels.cpu.cast_fields import Loop

_NUMPY_ITEMS = 1 << 15  # NumPy's temporary arrays for this many stay in the cache

_KEPT_CALLS = 16  # most pieces of an array have one shape


class Along(NamedTuple):
    """Numbers that broadcast against an array: three means may have the shape (1, 3, 1, 1)."""

    shape: Shape
    numbers: tuple[float, ...]


class MisfitError(TposeError):
    """A value that the new type cannot hold."""


@frozen
class Cast(ValueStep):
    """Casts items of the type `source` to `result`. The step comes after every cut and split."""

    source: np.dtype[Any]  # as the items are meant, which may differ from their array's in sign
    result: np.dtype[Any]
    subtract: Along | None = None
    divide: Along | None = None
    clips: bool = False
    # Each item that means "no value", with what it becomes. In integers, NaN becomes the first.
    missing: tuple[tuple[Any, Any], ...] = ()
    subject: str = "the array"  # for messages
    # For messages too: for each axis of the job's result, its parts' axes here and their lengths.
    result_axes: tuple[tuple[tuple[int, int], ...], ...] | None = None
    compiled: bool = True
    implied: int = 0  # how many of the last pairs of `missing` need no attribute in the result

    most_items = 1 << 19
    byte_cost = 0.1e-9
    working = 4 * MIB

    @property
    def normalises(self) -> bool:
        """Whether there is any arithmetic."""
        return bool(self.subtract or self.divide)

    @cached_property
    def is_uniform(self) -> bool:
        """Whether an item's result does not depend on its position."""
        return all(len(set(each.numbers)) == 1 for each in (self.subtract, self.divide) if each)

    @property
    def is_exact(self) -> bool:
        """Whether the source's values could be recovered from the result."""
        if self.normalises or len({str(new) for _, new in self.missing}) < len(self.missing):
            return False
        return holds_all(_real_part(self.result), _real_part(self.source))

    @property
    def may_fail(self) -> bool:
        """Whether any item could be refused. Even with clipping, NaN fits no integer."""
        if self.clips and (is_float(self.result) or not is_float(self.source)):
            return False
        return not (self.is_exact or (self._always_fits() and not self.missing))

    @cached_property
    def arithmetic(self) -> np.dtype[Any]:
        """The type in which the numbers are subtracted and divided."""
        return arithmetic_type(self.source, self.result)

    def __str__(self) -> str:
        verb = "normalised" if self.normalises else "cast"
        return f"{verb} to {name_of(self.result)}{' with clipping' * self.clips}"

    @property
    def identity(self) -> str:
        """All that decides the result's bits, as text. Stored journals hold its digest."""
        operands = zip(("subtract", "divide"), (self.subtract, self.divide), strict=True)
        listed = (f"{name} {each.numbers} in {each.shape}" for name, each in operands if each)
        return ", ".join([f"{self} ({self.result.str})", *listed])

    def __reduce__(self) -> tuple[Any, ...]:
        """Without what is cached, since that points into this process."""
        return Cast, tuple(getattr(self, each.name) for each in fields(self))

    def describe(self, info: ArrayInfo) -> ArrayInfo:
        return replace(info, dtype=self.result, fill=self._fill(info), stored_type=None)

    def keeps_fill(self, info: ArrayInfo) -> bool:
        return self._fill(info) is not None

    def _fill(self, info: ArrayInfo) -> bytes | None:
        """What the absent chunks' item becomes, if that is the same everywhere, and fits."""
        stored = info.fill if isinstance(info.fill, bytes) else bytes(info.dtype.itemsize)
        if len(stored) != self.source.itemsize:  # a sum has widened the items since
            return None
        has_zero = max(limits(_real_part(each))[0] for each in (self.source, self.result)) <= 0
        if has_zero and not (any(stored) or self.normalises or self.missing):
            return bytes(self.result.itemsize)  # the usual case needs no ml_dtypes
        item, out = np.frombuffer(stored, numeric(self.source), 1), np.empty(1, self.result)
        is_missing = item[0] != item[0] or item[0] in self._missing_items[0]
        misfits = replace(self, clips=False).in_numpy(item, out, *self._first())
        return out.tobytes() if (self.is_uniform or is_missing) and not misfits.any() else None

    def converted(self, numbers: Array) -> Array:
        """What a few numbers of a header become, such as a valid range, if the step is uniform."""
        out = np.empty(numbers.shape, numeric(self.result))
        replace(self, clips=True, missing=()).in_numpy(numbers, out, *self._first())
        return out

    def at_each_position(self) -> list[Cast]:
        """A uniform step for each position of the lists, such as one for each channel."""
        a, b = np.broadcast_arrays(*(np.ones(()) if t is None else t for t in self._tables))
        return [
            replace(
                self,
                subtract=self.subtract and Along((), (float(first),)),
                divide=self.divide and Along((), (float(second),)),
            )
            for first, second in zip(a.flat, b.flat, strict=True)
        ]

    def plain(self) -> Cast:
        return replace(self, compiled=False)

    def apply(self, items: Array, out: Array, at: Positions, work: Workspace) -> None:
        items, axes = items.view(self.source), tuple(each.source for each in at.view.axes)
        if self.compiled and (call := self.call(at.box, axes)):
            packed = out if out.flags.c_contiguous else work.array("cast", out.shape, out.dtype)
            given = work.contiguous("to cast", items.view(opaque(self.source)))
            if call.run(given, packed):
                if packed is not out:
                    work.copy(out.view(opaque(out.dtype)), packed.view(opaque(out.dtype)))
                return
        items = items.view(numeric(self.source))
        for own, piece in at.pieces(_NUMPY_ITEMS):
            misfits = self.in_numpy(items[own], out[own], *self._numbers(piece.box, axes))
            if misfits.any():
                index = np.unravel_index(misfits.argmax(), misfits.shape)
                raise self._misfit(items[own][index], piece.of(tuple(map(int, index))))

    def call(self, box: Box, axes: Shape, step: int = 1) -> casting.Call | None:
        """The compiled call for a box, if there can be one.

        The box's sides lie along `axes`, and its items are every `step`th of the source's memory.
        """
        if self._loop is None:
            return None
        shape, calls = shape_of(box), self._calls
        starts = (side.start for side, axis in zip(box, axes, strict=True) if axis in self._varying)
        if (call := calls.get(key := (shape, axes, step, *starts))) is None:
            if len(calls) >= _KEPT_CALLS:
                calls.clear()
            loop, numbers = self._loop._replace(step=step), self._numbers(box, axes)
            call = calls[key] = casting.call_for(loop, shape, *numbers, self._missing_items)
        return call

    def in_numpy(self, items: Array, out: Array, subtract: Array, divide: Array) -> Array:
        """Fill `out`, and return which items have failed."""
        out = out.view(numeric(out.dtype))
        if out.dtype.kind == "c":
            real = replace(self, source=items.real.dtype, result=out.real.dtype)
            misfits = real.in_numpy(items.real, out.real, subtract, divide)
            imaginary = replace(real, subtract=None, divide=None, missing=())
            either: Array = misfits | imaginary.in_numpy(items.imag, out.imag, subtract, divide)
            return either
        shape, (items, out) = items.shape, np.atleast_1d(items, out)
        with np.errstate(all="ignore"):
            values = given = items.astype(FLOAT32) if is_ml_type(items.dtype) else items
            if self.normalises:
                values = values.astype(self.arithmetic)
                values = values - subtract if self.subtract else values
                values = values / divide if self.divide else values
            is_nan = np.isnan(given)
            if is_float(self.result):
                misfits = to_floats(values, out, np.isinf(given))
                # ml_dtypes drops the payload of a NaN on the way to float16.
                if given is not items and values is given and out.dtype.name == "float16":
                    out[is_nan] = items[is_nan]
            else:
                misfits = to_integers(values, out)
            if self.clips:
                misfits[...] = False
            olds, news = self._missing_items
            for new in news:
                if (hidden := out == new).any():
                    out[hidden] = beside(new, values[hidden])
                    misfits |= hidden & (not self.clips)
            if not is_float(self.result):
                out[is_nan], misfits[is_nan] = news[0] if self.missing else 0, not self.missing
            for old, new in zip(olds, news, strict=True):
                is_missing = items == old
                out[is_missing], misfits[is_missing] = new, False
        return misfits.reshape(shape)

    @cached_property
    def _loop(self) -> Loop | None:
        if not (is_real(self.source) and is_real(self.result)):
            return None
        arithmetic = self.arithmetic if self.normalises else None
        steps = bool(self.subtract), bool(self.divide), self.clips, self._always_fits()
        return Loop(self.source, arithmetic, self.result, *steps, len(self.missing))

    def _always_fits(self) -> bool:
        """Whether integers become float32 or float64, and not even the largest could overflow."""
        if is_float(self.source) or not is_float(self.result) or self.result.itemsize < 4:
            return False
        largest = max(map(abs, limits(self.source)))
        largest += max(map(abs, self.subtract.numbers), default=0) if self.subtract else 0
        least = min(map(abs, self.divide.numbers), default=1) if self.divide else 1
        return bool(max(largest, largest / least) < limits(FLOAT32)[1] / 2)

    @cached_property
    def _calls(self) -> dict[tuple[Any, ...], casting.Call | None]:
        return {}

    @cached_property
    def _varying(self) -> set[int]:
        shapes = (each.shape for each in (self.subtract, self.divide) if each)
        return {axis for shape in shapes for axis, length in enumerate(shape) if length > 1}

    @cached_property
    def _missing_items(self) -> tuple[Array, Array]:
        if not self.missing:
            return np.empty(0), np.empty(0)
        olds, news = zip(*self.missing, strict=True)
        return np.array(olds, numeric(self.source)), np.array(
            news, numeric(_real_part(self.result))
        )

    @cached_property
    def _tables(self) -> list[Array | None]:
        return [
            np.array(each.numbers, self.arithmetic).reshape(each.shape) if each else None
            for each in (self.subtract, self.divide)
        ]

    def _first(self) -> tuple[Array, Array]:
        """What is subtracted from the first item, and what divides it."""
        a, b = (np.ones(1) if each is None else each.ravel()[:1] for each in self._tables)
        return a, b

    def _numbers(self, box: Box, axes: Shape) -> tuple[Array, Array]:
        """What is subtracted from the items of a box, and what divides them."""

        def of_box(table: Array | None) -> Array:
            if table is None or table.size == 1:
                return np.full(
                    (1,) * len(box), 1 if table is None else table.item(), self.arithmetic
                )
            table = table.transpose(axes)
            sides = zip(box, table.shape, strict=True)
            return table[tuple([side if length > 1 else slice(None) for side, length in sides])]

        subtract, divide = map(of_box, self._tables)
        return subtract, divide

    def _misfit(self, item: Any, position: Shape) -> MisfitError:
        place = position if self.result_axes is None else _merged(position, self.result_axes)
        start = f"{self.subject} has the value {item!s} at {place} of the result, which"
        if item != item:
            return MisfitError(
                f"{start} {name_of(self.result)} cannot hold.",
                f"Cast to a type that has NaN, as with {DTYPE('float32')}.",
            )
        numbers = self._numbers(
            tuple(slice(n, n + 1) for n in position), tuple(range(len(position)))
        )
        alone, out = (
            np.full(numbers[0].shape, item),
            np.empty(numbers[0].shape, numeric(self.result)),
        )
        start += " once normalised" * self.normalises
        if not replace(self, missing=()).in_numpy(alone, out, *numbers).any():
            return MisfitError(
                f"{start} becomes {out.item()}, the missing value in {name_of(self.result)}.",
                f"Add {CLIP} to give it the nearest other value, or cast to a wider type.",
            )
        own = _real_part(self.result)
        least, most = (f"{each:g}" if is_float(own) else each for each in limits(own))
        return MisfitError(
            f"{start} does not fit {name_of(self.result)}, whose values are {least} to {most}.",
            f"Add {CLIP} to give such values the nearest of those, or cast to a wider type.",
        )


def arithmetic_type(*types: np.dtype[Any]) -> np.dtype[Any]:
    """float32, if that holds all values of these types."""
    return FLOAT32 if all(holds_all(FLOAT32, _real_part(each)) for each in types) else FLOAT64


def _real_part(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.empty(0, dtype).real.dtype if dtype.kind == "c" else dtype


def _merged(position: Shape, axes: tuple[tuple[tuple[int, int], ...], ...]) -> Shape:
    merged = [0] * len(axes)
    for number, parts in enumerate(axes):
        for axis, length in parts:
            merged[number] = merged[number] * length + position[axis]
    return tuple(merged)
