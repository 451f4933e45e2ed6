"""Keeps the wider limits of a join from turning masked items into data.

netCDF4 masks what lies outside `valid_range`. Sources with [0, 10] and [0, 50] give a target with
[0, 50], in which a 20 of the first source would pass for a measurement. Such an item fails the job.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tpose.arrays.chunked import fill_item
from tpose.arrays.mapped import Positions, ValueStep
from tpose.core.access import Workspace
from tpose.core.box import Array
from tpose.core.errors import TposeError
from tpose.core.frozen import frozen
from tpose.core.model import ArrayInfo
from tpose.core.numbers import FLOAT64
from tpose.core.options import EXCLUDE, UNPACK
from tpose.core.quantity import Quantity
from tpose.core.sizes import KIB, MIB
from tpose.datasets.unpack import Packing, is_packed, valid_limits


@frozen
class StaysMasked(ValueStep):
    """Changes no item of a part, and refuses one that only its `own` limits mask."""

    own: tuple[Any, Any]
    whole: ArrayInfo
    source: str
    name: str
    in_place = True
    most_items = 256 * KIB
    byte_cost = 1e-10
    working = 4 * MIB

    def describe(self, info: ArrayInfo) -> ArrayInfo:
        return info

    def apply(self, items: Array, out: Array, at: Positions, work: Workspace) -> None:
        if not (found := self._unmasked(items)).size:
            return
        remedy = f"Join into a new target with {UNPACK('float32')}, which makes such items NaN."
        if not is_packed(self.whole):
            remedy = "Set such items to the fill value there, or widen its limits if they are data"
            remedy += f"; or add {EXCLUDE(self.name, quoted=True)}." if self.name else "."
        raise TposeError(
            f"{self.name or 'the array'} in {self.source} has the item {found[0]}, which its own "
            "valid range masks, but the wider range of the join would not.",
            remedy,
        )

    def keeps_fill(self, info: ArrayInfo) -> bool:
        return not self._unmasked(fill_item(info).reshape(1).view(info.dtype)).size

    def _unmasked(self, items: Array) -> Array:
        items = items.view((self.whole.quantity or Quantity()).item_type(items.dtype))
        if not (found := items[_outside(items, self.own)]).size:
            return found
        missing = Packing.of(self.whole, FLOAT64, is_netcdf=True).missing
        stays = _outside(found, valid_limits(self.whole))
        for each in missing:
            stays |= found == each
        return found[~stays]


def _outside(items: Array, limits: tuple[Any, Any]) -> Array:
    least, most = limits
    outside = np.zeros_like(items, bool) if least is None else items < least
    return outside if most is None else outside | (items > most)
