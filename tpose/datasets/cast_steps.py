"""Makes the `Cast` of one array: its types, its lists of numbers, and its missing values.

`--subtract 'C=[1,2,3]'` under `NHWC:NCHW` becomes numbers of the shape (1, 1, 1, 3), since the step
sees the axes in the source's order. `casts.py` decides which arrays get a step.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tpose.arrays.steps.cast import Along, Cast, arithmetic_type
from tpose.axes.axis_map import AxisMap
from tpose.axes.names import describe, match_name
from tpose.axes.parse import Order
from tpose.axes.words import REST
from tpose.core.box import Shape
from tpose.core.errors import TposeError, UsageError, brief
from tpose.core.frozen import replace
from tpose.core.ml_floats import is_ml_type, name_of
from tpose.core.model import ArrayInfo
from tpose.core.numbers import FLOAT32, as_item, is_float, is_real, limits
from tpose.core.options import DTYPE, UNPACK
from tpose.core.quantity import Quantity
from tpose.datasets.default_fill import default_fill, implied_missing
from tpose.datasets.value_options import Operand, Values

if TYPE_CHECKING:
    from tpose.datasets.split.division import Piece


class Wanted(NamedTuple):
    """What is asked of one array. Without a type, it gets that of its arithmetic."""

    dtype: np.dtype[Any] | None
    normalises: bool

    def changes(self, info: ArrayInfo) -> bool:
        """Whether that is anything but what the array has."""
        quantity = info.quantity or Quantity()
        is_as_it_seems = not (info.packed_type or quantity.kind or quantity.is_packed)
        return self.normalises or self.dtype != info.dtype or not is_as_it_seems


class Axes(NamedTuple):
    """The axes of one array, along which a list of numbers may lie."""

    axis_map: AxisMap
    source: ArrayInfo
    order: Order | None
    piece: Piece | None = None  # a list is for the axis as it is before a split
    path: str = ""

    @property
    def lengths(self) -> Shape:
        """Those of the parts, to which the step is applied."""
        return self.axis_map.parts_shape(self.source.true_shape)

    def named(self) -> dict[str, tuple[int, ...]]:
        """The parts that each name stands for: in the result, the source, or the pattern."""
        axis_map, found = self.axis_map, dict(self._in_pattern())
        for axis, name in enumerate(self.source.names):
            parts = tuple(n for n, own in enumerate(axis_map.part_sources) if own == axis)
            found |= {name: parts} if name else {}
        pairs = zip(axis_map.names, axis_map.target_parts, strict=True)
        return found | {name: parts for name, parts in pairs if name}

    def _in_pattern(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        right = self.order.pattern.right if self.order and self.order.pattern else ()
        axes, gap = self.axis_map.target_parts, right.index(REST) if REST in right else len(right)
        if gap == len(right) and len(right) != len(axes):
            return
        before = zip(right[:gap], axes, strict=False)
        after = zip(right[:gap:-1], axes[::-1], strict=False)
        for names, parts in (*before, *after):
            if len(names) == len(parts):
                yield from ((name, (part,)) for name, part in zip(names, parts, strict=True))


def step_for(
    info: ArrayInfo, wanted: Wanted, values: Values, axes: Axes, subject: str
) -> Cast | None:
    """The step for an array whose items are as in `info`, or None if they stay as they are."""
    if not wanted.changes(info):
        return None
    _check(info, wanted, subject)
    given = (info.quantity or Quantity()).item_type(info.dtype)
    lengths, result = axes.lengths, arithmetic_type(given) if wanted.dtype is None else wanted.dtype
    result_axes = tuple(tuple((n, lengths[n]) for n in each) for each in axes.axis_map.target_parts)
    step = Cast(given, result, clips=values.clips, subject=subject, result_axes=result_axes)
    if wanted.normalises:
        subtract, divide = (
            _along(each, axes, step) if each else None for each in (values.subtract, values.divide)
        )
        step = replace(step, subtract=subtract, divide=divide)
    step = replace(step, missing=_missing(info, step))
    # The position of a value that does not fit counts from the start of its piece.
    return (
        replace(step, subject=f"the piece {axes.piece.label} of {subject}") if axes.piece else step
    )


def _check(info: ArrayInfo, wanted: Wanted, subject: str) -> None:
    stays_complex = wanted.dtype is not None and wanted.dtype.kind == "c" and not wanted.normalises
    is_number = is_real(info.dtype) or (info.dtype.str[1:] in ("c8", "c16") and stays_complex)
    if not is_number or info.packed_type:
        verb = "normalised" if wanted.normalises else f"cast to {name_of(wanted.dtype or FLOAT32)}"
        raise TposeError(
            f"{subject} has the type {brief(info.type_label)}, which cannot be {verb}.",
            f"Name only arrays of real numbers, as in {DTYPE('*.weight=float16', quoted=True)}.",
        )
    if info.quantity and not info.quantity.is_neutral:
        raise TposeError(
            f"{subject} is packed: its items need a scale or an offset to become its values.",
            f"Add {UNPACK('float32')}, which applies them first.",
        )


def _along(operand: Operand, axes: Axes, step: Cast) -> Along:
    with np.errstate(all="ignore"):
        rounded = np.array(operand.numbers, step.arithmetic)
    if not np.isfinite(rounded).all() or np.count_nonzero(rounded) < np.count_nonzero(
        operand.numbers
    ):
        raise UsageError(
            f"{operand.text} is beyond {step.arithmetic}, in which {step.subject} is normalised.",
            f"Add {DTYPE('float64')}.",
        )
    lengths = axes.lengths
    if operand.axis is None and len(operand.numbers) == 1:
        return Along((1,) * len(lengths), operand.numbers)
    if piece := axes.piece:
        whole = axes._replace(axis_map=piece.division.whole[axes.path], piece=None)
        along = _along(operand, whole, step)
        taken = piece.part_of(np.reshape(along.numbers, along.shape), axes.path)
        return Along(
            (*taken.shape, *[1] * (len(lengths) - taken.ndim)), tuple(taken.ravel().tolist())
        )
    parts = _parts(operand, axes, step.subject)
    numbers = np.reshape(operand.numbers, [lengths[n] for n in parts]).transpose(np.argsort(parts))
    shape = tuple(length if n in parts else 1 for n, length in enumerate(lengths))
    return Along(shape, tuple(numbers.ravel().tolist()))


def _parts(operand: Operand, axes: Axes, subject: str) -> tuple[int, ...]:
    """The parts along which a list lies, the slowest first."""
    axis, axis_map, named, count = operand.axis, axes.axis_map, axes.named(), len(operand.numbers)
    shape, parts = axis_map.target_shape(axes.source.true_shape), None
    if isinstance(axis, int) and -len(shape) <= axis < len(shape):
        parts = axis_map.target_parts[axis]
    elif isinstance(axis, str) and (name := match_name(axis, named)):
        parts = named[name]
    if parts is not None and math.prod(axes.lengths[n] for n in parts) == count:
        return parts
    if axis is None:
        cause = "does not say along which axis its numbers lie"
    elif parts is None:
        cause = "names an axis that is not there"
    else:
        cause = f"has {count} numbers for {math.prod(axes.lengths[n] for n in parts)} positions"
    fitting = [axis_map.names[n] or n for n, length in enumerate(shape) if length == count]
    listed = operand.text.partition("[")[2].partition("]")[0]
    remedy = "Give a number for each position that is left after the cuts."
    if fitting and listed:
        remedy = f"Write {operand.option(f'{fitting[0]}=[{listed}]', quoted=True)}."
    raise UsageError(
        f"{operand.text} {cause}: the result of {subject} has {describe(shape, axis_map.names)}.",
        remedy,
    )


def _missing(info: ArrayInfo, step: Cast) -> tuple[tuple[Any, Any], ...]:
    """Each item that means "no value", with the item that is to mean so in the result."""
    if not is_real(step.source) or step.source.kind == "b":
        return ()
    known = info.missing
    olds = [old for each in known if (old := as_item(each, step.source)) is not None]
    if is_float(step.result) or step.result.kind == "c":
        return tuple((old, _as_missing_float(old, step)) for old in olds)
    news = [None if step.result.kind == "b" else as_item(old, step.result) for old in olds]
    # As in netCDF, a byte has no value to spare for a NaN that needs none in its own type.
    if not olds and _is_nan(info.attrs.get("_FillValue")) and step.result.itemsize > 1:
        olds, news = [math.nan], [None]
    if olds and step.result.kind == "b":
        raise TposeError(
            f"{step.subject} has a missing value, for which bool has no room.",
            f"Use {DTYPE('uint8')}.",
        )
    least, most = limits(step.result)
    spare = next((new for new in news if new is not None), step.result.type(least or most))
    return tuple((old, spare if new is None else new) for old, new in zip(olds, news, strict=True))


def _as_missing_float(old: Any, step: Cast) -> Any:
    """NaN is the one item that no value can become, by arithmetic or by a coarse rounding."""
    if step.normalises or is_ml_type(step.result) or step.result.kind == "c":
        return math.nan
    new = as_item(old, step.result)
    is_kept = new is not None and (
        new.item() == old.item() or step.result.itemsize >= FLOAT32.itemsize
    )
    return new if is_kept else math.nan


def _is_nan(value: Any) -> bool:
    return np.asarray(value).dtype.kind == "f" and bool(np.isnan(value).all())


def with_default_fill(step: Cast, info: ArrayInfo, *, into_netcdf: bool) -> Cast:
    """The step for a netCDF variable, whose default fill stays missing where it can.

    A float's default is that of float32 and float64 alike, so it needs no step between those.
    """
    olds = [old for old in implied_missing(info) if old not in dict(step.missing)]
    if not olds or step.result.kind == "b" or step.source != info.dtype:  # as with `_Unsigned`
        return step
    has_floats = is_float(step.result) or step.result.kind == "c"
    keeps_it = default_fill(step.result) is not None and not step.normalises
    if step.missing:
        new = step.missing[0][1]
    elif has_floats and not (is_float(step.source) and keeps_it):
        new = math.nan
    elif has_floats or not into_netcdf or (new := default_fill(step.result)) is None:
        return step
    return replace(step, missing=(*step.missing, (olds[0], new)), implied=1)
