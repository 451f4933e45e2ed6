"""What the stored numbers of an array stand for: the model that every format maps to and from.

Temperatures that are packed as int16 have

    Quantity(unit="K", scale=0.5, offset=270, missing=(-1,))

so the items [0, 3, -1] stand for 270 K, 271.5 K and no value. A scene whose bands each have a gain
of their own has `scale=PerPosition(axis=0, values=(0.01, 0.02, 0.02))`.

Numbers keep the type that the file gives them, since xarray chooses its arithmetic by that type.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from tpose.core.errors import UsageError
from tpose.core.frozen import frozen, replace
from tpose.core.options import UNPACK
from tpose.core.positions import Positions, entries_at

# The attributes under which every format shows its scale and offset. In CF, their type is the type
# of the unpacked values.
SCALING = ("scale_factor", "add_offset")


@frozen
class PerPosition:
    """A value for each position along one axis."""

    axis: int
    values: tuple[Any, ...]


def uniform(value: Any) -> Any:
    """One value in place of a `PerPosition` whose values are all equal."""
    is_uniform = isinstance(value, PerPosition) and len(set(value.values)) == 1
    return value.values[0] if is_uniform else value


@frozen
class Quantity:
    """A value is `item * scale + offset` in `unit`, unless the item is one of `missing`."""

    unit: str | PerPosition | None = None
    scale: Any = None  # a number, a `PerPosition` or None; likewise the offset
    offset: Any = None
    missing: tuple[Any, ...] = ()  # stored items; the first is the one that a writer should use
    kind: str | None = None  # "u" or "i", if the items are meant with the other sign

    @property
    def is_packed(self) -> bool:
        """Whether the array has a scale or an offset."""
        return self.scale is not None or self.offset is not None

    @property
    def is_neutral(self) -> bool:
        """Whether the items are the values. Many programs write a scale of 1 and an offset of 0."""
        return uniform(self.scale) in (None, 1) and uniform(self.offset) in (None, 0)

    def item_type(self, declared: np.dtype[Any]) -> np.dtype[Any]:
        """The type that the items are meant in: classic netCDF declares all bytes signed."""
        kind = self.kind
        return np.dtype(f"{declared.str[0]}{kind}{declared.itemsize}") if kind else declared

    def without(self, axes: Container[int]) -> Quantity:
        """The quantity without what varies along these axes, as when they are split or merged.

        Items that have lost their scale or their offset are in no unit any more.
        """

        def is_lost(value: Any) -> bool:
            return isinstance(value, PerPosition) and value.axis in axes

        if is_lost(self.scale) or is_lost(self.offset):
            return replace(self, unit=None, scale=None, offset=None)
        return replace(self, unit=None) if is_lost(self.unit) else self

    def taken(self, positions: Sequence[Positions], sources: Sequence[int | None]) -> Quantity:
        """The quantity of a result; the arguments are those of `Placement.taken`."""

        def follow(value: Any) -> Any:
            if not isinstance(value, PerPosition):
                return value
            if (found := entries_at(value.values, positions[value.axis])) is None:
                raise UsageError(
                    f"the {'unit' if value is self.unit else 'scale or offset'} differs between "
                    f"the positions within a bin of axis {value.axis}.",
                    "Bin another axis."
                    if value is self.unit
                    else f"Add {UNPACK('float32')}, which applies it first.",
                )
            values = tuple(found)
            is_kept = value.axis in sources
            return PerPosition(sources.index(value.axis), values) if is_kept else values[0]

        return replace(
            self, unit=follow(self.unit), scale=follow(self.scale), offset=follow(self.offset)
        )
