"""A reordering of axes, as a value."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from tpose.core.errors import UsageError, brief
from tpose.core.frozen import frozen

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

T = TypeVar("T")


@frozen
class Permutation:
    """Target axis `i` is source axis `axes[i]`, as in `numpy.transpose`."""

    axes: tuple[int, ...]

    def __init__(self, axes: Iterable[int]) -> None:
        try:
            given = tuple(operator.index(axis) for axis in axes)
        except TypeError:
            raise UsageError(
                f"{brief(repr(axes))} is not a sequence of whole numbers.",
                "Write a permutation like (0, 2, 3, 1).",
            ) from None
        normal = tuple(axis + len(given) if axis < 0 else axis for axis in given)
        if sorted(normal) != list(range(len(given))):
            raise UsageError(
                f"{brief(given)} is not a permutation.",
                f"Name each axis from 0 to {len(given) - 1} exactly once.",
            )
        object.__setattr__(self, "axes", normal)

    def __repr__(self) -> str:
        return f"Permutation({self.axes})"

    def __len__(self) -> int:
        return len(self.axes)

    def __iter__(self) -> Iterator[int]:
        return iter(self.axes)

    def __getitem__(self, index: int) -> int:
        return self.axes[index]

    @property
    def is_identity(self) -> bool:
        """Whether every axis stays where it is."""
        return self.axes == tuple(range(len(self.axes)))

    def apply(self, values: Sequence[T]) -> tuple[T, ...]:
        """Reorder one value for each source axis (a shape, names) into the target's order."""
        if len(values) != len(self.axes):
            raise UsageError(
                f"{self} has {len(self)} axes, but {brief(tuple(values))} has {len(values)}.",
                "Give one value for each axis.",
            )
        return tuple([values[axis] for axis in self.axes])

    def inverse(self) -> Permutation:
        """The permutation that undoes this one."""
        return Permutation(sorted(range(len(self)), key=self.axes.__getitem__))

    def then(self, other: Iterable[int]) -> Permutation:
        """This permutation followed by `other`: `a.transpose(self).transpose(other)`."""
        return Permutation(Permutation(other).apply(self.axes))

    def map_indices(self, flat: ArrayLike, shape: Sequence[int]) -> Any:
        """Where the items at C-order positions `flat` of a source of `shape` lie in the target."""
        import numpy as np

        extents = self.apply([operator.index(extent) for extent in shape])
        size = math.prod(extents)
        if min(extents, default=0) < 0 or size >= 2**63:
            raise UsageError(
                f"no array has the shape {brief(tuple(shape))}.",
                "Extents must not be negative, and their product must be below 2**63.",
            )
        given = np.asarray(flat)
        if given.size and (given.dtype.kind not in "iu" or given.min() < 0 or given.max() >= size):
            raise UsageError(
                f"some positions are not whole numbers from 0 to {size - 1}.",
                f"Give flat positions in an array of shape {tuple(shape)}.",
            )
        rest, mapped = given.astype(np.int64), np.zeros(given.shape, np.int64)
        for place in reversed(self.inverse().axes):
            rest, digit = np.divmod(rest, extents[place] or 1)
            mapped += digit * math.prod(extents[place + 1 :])
        return mapped[()]
