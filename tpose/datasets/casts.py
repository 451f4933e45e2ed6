"""Decides which arrays `--dtype`, `--subtract` and `--divide` reach, and what becomes of each.

With `--dtype float16`, a netCDF file's `tas (time, lat, lon)` of float32 is cast, its integer
`mask` is not, and its coordinates never are. Each array that is reached gets a `Cast`, which the
engine applies after the cuts and the bins. Its quantity follows here, and its attributes in
`metadata/values.py`.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tpose import formats
from tpose.arrays.steps.cast import Along, Cast, arithmetic_type
from tpose.axes.axis_map import AxisMap
from tpose.axes.names import describe, match_name
from tpose.axes.parse import Order
from tpose.axes.words import REST
from tpose.core.box import Shape
from tpose.core.errors import TposeError, UsageError, Warn, brief, listing
from tpose.core.frozen import replace
from tpose.core.ml_floats import is_ml_type, name_of
from tpose.core.model import ArrayInfo, Dataset
from tpose.core.numbers import FLOAT32, as_item, is_float, is_real, limits
from tpose.core.options import AXES, DTYPE, RULE, UNPACK
from tpose.core.quantity import Quantity
from tpose.datasets.request import Request
from tpose.datasets.select.per_source import fit
from tpose.datasets.select.rules import matching, subject_of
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


class Reach(NamedTuple):
    """The arrays that the options reach, and the texts of the options that reach any."""

    arrays: dict[str, Wanted]
    texts: set[str]


def reach(dataset: Dataset, request: Request, *, in_folder: bool = False) -> Reach:
    """What a request reaches. A file `in_folder` is copied if the order does not fit it."""
    values, found = request.values, Reach({}, set())
    assert values
    only = dataset.arrays.keys() if len(dataset.arrays) == 1 else ()
    data = [
        path for path in dataset.arrays if path in only or path not in dataset.relations.coordinates
    ]
    plain = _with_levels(dataset, _for_bare_type(dataset, data, request, in_folder))
    for path in plain if values.operands else ():
        found.arrays[path] = Wanted(None, normalises=True)
        found.texts.update(each.text for each in values.operands)
    for each in reversed(values.types):  # the first that matches wins
        named = set(matching(dataset, each.glob)).intersection(data) if each.glob else ()
        for path in plain if each.glob is None else _with_levels(dataset, named):
            found.arrays[path] = Wanted(each.dtype, path in plain and bool(values.operands))
            found.texts.add(each.text)
    return found


def _for_bare_type(
    dataset: Dataset, data: list[str], request: Request, in_folder: bool
) -> Collection[str]:
    relations = dataset.relations
    followers = relations.order_followers | relations.cut_followers
    own = [path for path in data if path not in followers] or data
    if request.order and not request.order.keeps:
        if len(dataset.arrays) == 1 and not (in_folder or request.rules):
            return own
        left, unruled = (
            fit(dataset, r).without_rule for r in (request, replace(request, order=None))
        )
        return [path for path in own if path in unruled and path not in left]
    # A shard of a checkpoint may hold just one tensor, such as a buffer of integers.
    may_be_shard = in_folder and formats.load(dataset.format).holds_many and own != [""]
    if len(own) == 1 and not (may_be_shard and not formats.traits(dataset).store):
        return own
    return [path for path in own if is_float(dataset.arrays[path].dtype)]


def _with_levels(dataset: Dataset, paths: Collection[str]) -> set[str]:
    """The levels of an image must have one type."""
    found, relations = set(paths), dataset.relations
    for family in (each for each in relations.families if found.intersection(each.paths)):
        if relations.cut_followers.issuperset(family.paths[1:]):
            found.update(dataset.arrays.keys() & family.paths)
    return found


def refuse_unreached(dataset: Dataset, values: Values, found: Reach, label: str) -> None:
    """An option that reaches no array is a mistake."""
    if not (idle := [text for text in values.texts if text not in found.texts]):
        return
    data = {p: i for p, i in dataset.arrays.items() if p not in dataset.relations.coordinates}
    shown = listing(
        [f"{path or 'the array'} ({info.type_label})" for path, info in data.items()], 6
    )
    example = DTYPE(f"{next(iter(data), '') or '*'}=float32", quoted=True)
    remedy = f"Its data arrays are {shown}. Name those to cast, as in {example}."
    real = {path: info.ndim for path, info in data.items() if is_real(info.dtype) and info.ndim}
    if real and idle[0] in (each.text for each in values.operands):  # which take no glob
        main = max(real, key=real.__getitem__)
        order = AXES(",".join(map(str, range(real[main]))))
        remedy = (
            f"It is for the arrays that {AXES} fits and no {RULE} takes, or else for floats. "
            f"{order} fits {main or 'the array'}, and keeps its order."
        )
    if any(info.quantity and info.quantity.is_packed for info in data.values()):
        remedy = f"Add {UNPACK('float32')}, which makes floats of its packed arrays."
    raise UsageError(f"{idle[0]} reaches no array of {label}; coordinates are never cast.", remedy)


def with_casts(
    source: Dataset,
    result: Dataset,
    moves: Mapping[str, tuple[str, AxisMap]],
    request: Request,
    label: str,
    warn: Warn,
) -> tuple[dict[str, Cast], Dataset]:
    """The step of each array that changes, by its path in the source, and the result after those.

    `moves` has the path in the result and the axis map of each array that the job writes.
    """
    assert request.values
    nodes = {p: node for p, node in source.nodes.items() if p in moves or p not in source.arrays}
    written = replace(source, nodes=nodes)
    found = reach(written, request)
    refuse_unreached(written, request.values, found, label)
    steps = {}
    for path in (path for path in moves if path in found.arrays):
        new, axis_map = moves[path]
        info, subject = result.arrays[new], subject_of(label, path)
        axes = Axes(axis_map, source.arrays[path], request.order, request.piece, path)
        if step := step_for(info, found.arrays[path], request.values, axes, subject):
            steps[path] = step
            result = _followed(result, new, step, warn)
    return steps, result


def _followed(result: Dataset, path: str, step: Cast, warn: Warn) -> Dataset:
    info = result.arrays[path]
    details = info.details.retyped() if info.details else None
    new = replace(
        step.describe(info), quantity=quantity_after(info.quantity, step), details=details
    )
    result = result.updated({path: replace(new, fill=None) if info.fill is None else new})
    if not any(node.attrs for node in result.nodes.values() if hasattr(node, "attrs")):
        return result  # a plain job starts sooner without the conventions
    from tpose.metadata.values import revalued

    return revalued(result, path, step, warn)


def quantity_after(quantity: Quantity | None, step: Cast) -> Quantity | None:
    """What the result's items stand for. A difference or a quotient is in another unit."""
    unit = quantity.unit if quantity and not step.normalises else None
    missing = tuple(dict.fromkeys(new for _, new in step.missing if new == new))
    return Quantity(unit, missing=missing) if unit or missing else None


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
    if info.quantity and info.quantity.is_packed and not _is_neutral(info.quantity):
        raise TposeError(
            f"{subject} is packed: its items need a scale or an offset to become its values.",
            f"Add {UNPACK('float32')}, which applies them first.",
        )


def _is_neutral(quantity: Quantity) -> bool:
    """Many programs write a scale of 1 and an offset of 0."""
    return quantity.scale in (None, 1) and quantity.offset in (None, 0)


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
    known = info.quantity.missing if info.quantity else ()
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
