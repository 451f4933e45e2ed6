"""Decides which arrays `--dtype`, `--subtract` and `--divide` reach, and what becomes of each.

With `--dtype float16`, a netCDF file's `tas (time, lat, lon)` of float32 is cast, its integer
`mask` is not, and its coordinates never are. Each array that is reached gets a `Cast`
(`cast_steps.py`), which the engine applies after the cuts and the bins. Its quantity follows here,
and its attributes in `metadata/values.py`.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from tpose import formats
from tpose.arrays.steps.cast import Cast
from tpose.axes.axis_map import AxisMap
from tpose.core.errors import UsageError, Warn, listing
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, Dataset
from tpose.core.numbers import is_float, is_real
from tpose.core.options import AXES, DTYPE, RULE, UNPACK
from tpose.core.quantity import Quantity
from tpose.datasets.cast_steps import Axes, Wanted, step_for, with_default_fill
from tpose.datasets.request import Request
from tpose.datasets.select.per_source import fit
from tpose.datasets.select.rules import matching, subject_of
from tpose.datasets.value_options import Values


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
    if any(info.is_packed for info in data.values()):
        remedy = f"Add {UNPACK('float32')}, which makes floats of its packed arrays."
    raise UsageError(f"{idle[0]} reaches no array of {label}; coordinates are never cast.", remedy)


def with_casts(
    source: Dataset,
    result: Dataset,
    moves: Mapping[str, tuple[str, AxisMap]],
    request: Request,
    label: str,
    warn: Warn,
    *,
    into_netcdf: bool,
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
            if formats.traits(source).dimensions:
                step = with_default_fill(step, info, into_netcdf=into_netcdf)
            if into_netcdf and step.implied and step.missing[0][1] != step.missing[0][1]:
                result = result.updated({new: _with_nan_as_fill(info, step)})
            steps[path] = step
            result = _followed(result, new, step, warn)
    return steps, result


def _with_nan_as_fill(info: ArrayInfo, step: Cast) -> ArrayInfo:
    """netCDF4 masks NaN only under such a `_FillValue`, to which the step then gives its type."""
    return info.with_attrs({"_FillValue": step.missing[-1][0]})


def _followed(result: Dataset, path: str, step: Cast, warn: Warn) -> Dataset:
    info = result.arrays[path]
    new = step.describe(info).retyped(quantity=quantity_after(info.quantity, step))
    result = result.updated({path: replace(new, fill=None) if info.fill is None else new})
    if not any(node.attrs for node in result.nodes.values() if hasattr(node, "attrs")):
        return result  # a plain job starts sooner without the conventions
    from tpose.metadata.values import revalued

    return revalued(result, path, step, warn)


def quantity_after(quantity: Quantity | None, step: Cast) -> Quantity | None:
    """What the result's items stand for. A difference or a quotient is in another unit."""
    unit = quantity.unit if quantity and not step.normalises else None
    declared = step.missing[: len(step.missing) - step.implied]
    missing = tuple(dict.fromkeys(new for _, new in declared if new == new))
    return Quantity(unit, missing=missing) if unit or missing else None
