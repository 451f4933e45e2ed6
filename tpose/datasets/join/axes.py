"""Decides which arrays of a dataset are joined, and along which of their axes."""

from __future__ import annotations

from dataclasses import dataclass

from tpose.axes.arrange import describe
from tpose.axes.parse import REST
from tpose.core.errors import UsageError, brief, listing
from tpose.core.model import Dataset
from tpose.datasets import conventions
from tpose.datasets.choice import check_has_arrays, data_arrays, only_array
from tpose.datasets.rules import Rule, axis_names, fitted


@dataclass(frozen=True)
class Join:
    """What `--stack` or `--concat` asks for."""

    axis: int | str | None  # the axis of `--concat`, by number or name; None for `--stack`
    labels: tuple[str, ...] = ()  # the names that the order of axes gives the source's
    rules: tuple[Rule, ...] = ()  # the job's orders; a number refers to the arrays that they fit
    sort: bool = False


def joined_axes(dataset: Dataset, join: Join, label: str) -> dict[str, int | None]:
    """The axis along which each array is joined. None stands for a new first axis."""
    axis = join.axis
    if axis is None:
        return {only_array(dataset, label): None}
    if axis in join.labels and axis not in axis_names(dataset.arrays.values()):
        place = join.labels.index(str(axis))
        axis = place - len(join.labels) if REST in join.labels[:place] else place
    if isinstance(axis, int):
        return _by_number(dataset, axis, join.rules, label)
    return _by_name(dataset, axis, label)


def _by_number(
    dataset: Dataset, axis: int, rules: tuple[Rule, ...], label: str
) -> dict[str, int | None]:
    """Where the numbered axis has a name, every array that has that name is joined too."""
    check_has_arrays(dataset, label)
    meant = {name: dataset.arrays[name] for name in _meant_by_a_number(dataset, rules)}
    having = {name: info for name, info in meant.items() if -info.ndim <= axis < info.ndim}
    if not having:
        info = max(meant.values(), key=lambda each: each.ndim)
        raise UsageError(
            f"--concat names no axis of {label}: {describe(info.shape, info.names)}.",
            "Name one that it has, or use --stack to add one.",
        )
    called = list(dict.fromkeys(filter(None, (info.names[axis] for info in having.values()))))
    if len(called) > 1:
        raise UsageError(
            f"the number after --concat means different axes in {label}: {listing(called)}.",
            f"Name the axis, as in --concat {brief(called[0])}.",
        )
    found = _by_name(dataset, called[0], label) if called and len(dataset.arrays) > 1 else {}
    return found | {name: axis % info.ndim for name, info in having.items()}


def _meant_by_a_number(dataset: Dataset, rules: tuple[Rule, ...]) -> list[str]:
    """The arrays that an order fits; with no order but `...`, those of the highest rank."""
    if len(dataset.arrays) == 1:
        return list(dataset.arrays)
    arrays = {name: dataset.arrays[name] for name in data_arrays(dataset) or dataset.arrays}
    ordered = [
        name
        for name, rule in fitted(dataset, rules, conventions.pinned(dataset)).items()
        if not rule.order.keeps and (name in arrays or rule.glob is not None)
        if dataset.arrays[name].packed_shape is None  # its stored shape counts bytes
    ]
    keeps_the_rest = any(rule.glob is None and rule.order.keeps for rule in rules)
    if len(arrays) > 1 and not keeps_the_rest and arrays.keys() & ordered:
        return ordered
    rank = max(info.ndim for info in arrays.values())
    return [*(name for name, info in arrays.items() if info.ndim == rank), *ordered]


def _by_name(dataset: Dataset, axis: str, label: str) -> dict[str, int | None]:
    found: dict[str, int | None] = {
        name: info.names.index(axis)
        for name, info in dataset.arrays.items()
        if info.names.count(axis) == 1
    }
    if not found:
        known = axis_names(dataset.arrays.values())
        hint = f"Its axes are {listing(known)}." if known else "Give a number."
        raise UsageError(
            f"--concat {brief(axis)} names no axis of {label}.", f"{hint} --stack adds one."
        )
    return found
