"""Names what a permutation amounts to, for the people who read a plan."""

from __future__ import annotations

from tpose.axes.permutation import Permutation
from tpose.core.box import Shape
from tpose.core.collapse import collapse, dense_strides
from tpose.core.frozen import frozen

_SPACE = {1: "W", 2: "HW", 3: "DHW"}
_MOST_CHANNELS = 4  # With three axes, more than RGBA suggests a volume rather than a picture.


@frozen
class CollapsedForm:
    """A whole array's permutation with its neighbouring axes merged, as the bytes move."""

    shape: Shape
    axes: Shape
    itemsize: int
    kernel: str


def collapsed_form(
    shape: Shape, itemsize: int, permutation: Permutation, source: Shape, target: Shape
) -> CollapsedForm:
    """`source` and `target` are the two memory orders, so Fortran order is folded in."""
    written = dense_strides(permutation.apply(shape), target, itemsize)
    read = permutation.apply(dense_strides(shape, source, itemsize))
    copy = collapse(permutation.apply(shape), read, written, itemsize)
    in_source = sorted(copy.axes, key=lambda axis: -axis.source)
    return CollapsedForm(
        tuple(axis.extent for axis in in_source),
        tuple(in_source.index(axis) for axis in copy.axes),
        copy.itemsize,
        copy.family,
    )


def layout_name(shape: Shape, permutation: Permutation) -> str | None:
    """Such as "NCHW to NHWC", if the permutation moves channels between first and last."""
    for batch in ("N", ""):
        space = _SPACE.get(len(shape) - len(batch) - 1)
        if space is None or len(shape) < 3:
            continue
        pair = [f"{batch}C{space}", f"{batch}{space}C"]
        # NCW to NWC is its own inverse: take the shorter axis for the channels.
        for before, after in (pair, pair[::-1])[:: 1 if shape[-2] <= shape[-1] else -1]:
            plausible = len(shape) > 3 or shape[before.index("C")] <= _MOST_CHANNELS
            if plausible and "".join(permutation.apply(before)) == after:
                return f"{before} to {after}"
    return None
