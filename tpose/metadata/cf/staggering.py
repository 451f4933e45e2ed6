"""Staggered grids: those of WRF and ROMS, and any that SGRID's attributes describe.

WRF has temperatures on `west_east (9)`, and winds on the faces between and around those cells, on
`west_east_stag (10)`. So `--slice west_east=2:5` takes the faces 2 to 5, and a flip turns both.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from tpose.core.errors import UsageError, brief
from tpose.core.model import ArrayInfo, Dataset, parent
from tpose.core.options import EXTRACT, SLICE
from tpose.core.positions import Binned, Picked, has_gaps, is_falling, stride_of
from tpose.core.relations import Taken
from tpose.metadata.cf.selected import Selected

# Two dimensions, and how many half cells the second's first point lies after the first's.
_Pair = tuple[str, str, int]

_ROMS: tuple[_Pair, ...] = (
    *(("xi_rho", name, 1) for name in ("xi_u", "xi_psi")),
    *(("eta_rho", name, 1) for name in ("eta_v", "eta_psi")),
    *(("xi_v", name, 1) for name in ("xi_u", "xi_psi")),
    *(("eta_u", name, 1) for name in ("eta_v", "eta_psi")),
    ("xi_rho", "xi_v", 0),
    ("eta_rho", "eta_u", 0),
    ("xi_u", "xi_psi", 0),
    ("eta_v", "eta_psi", 0),
    ("s_w", "s_rho", 1),
)
_SGRID = re.compile(r"(\w+)\s*:\s*(\w+)\s*(?:\(\s*padding\s*:\s*(\w+)\s*\))?")
_WRF_AXES = {"WEST-EAST": "west_east", "SOUTH-NORTH": "south_north", "BOTTOM-TOP": "bottom_top"}
_WRF_SIZE = re.compile(rf"({'|'.join(_WRF_AXES)})_(GRID_DIMENSION|PATCH_(START|END)_(UN)?STAG)")
# Readers place a WRF grid by these, and take it to run from the south-west.
_WRF_PLACE = re.compile(r"CEN_L(AT|ON)|corner_l(at|on)s|[IJ]_PARENT_(START|END)", re.IGNORECASE)


def add_cuts(dataset: Dataset, group: str, selected: Selected) -> None:
    """Cut every dimension that is staggered against one that the job cuts."""
    pairs = list(_pairs(dataset, group, selected.lengths))
    pairs += [(second, first, -shift) for first, second, shift in pairs]
    waiting = list(selected.taken)
    for name in waiting:  # it grows
        own = [(other, shift) for first, other, shift in pairs if first == name]
        # A dimension that has the same points as one that is cut needs no arithmetic.
        for other, shift in sorted(own, key=lambda pair: abs(pair[1])):
            twins = (second for first, second, by in pairs if first == other and not by)
            if shift and any(twin in selected.taken for twin in twins):
                continue
            if other not in selected.taken and other not in waiting:
                selected.add(other, _staggered(selected, name, other, shift))
                waiting += [other] * (other in selected.taken)


def _pairs(dataset: Dataset, group: str, lengths: Mapping[str, int]) -> Iterator[_Pair]:
    """Those whose lengths bear it out."""
    known = [*_ROMS, *((f"{name}_stag", name, 1) for name in lengths)]
    for first, second, shift in known:
        if (
            first in lengths
            and second in lengths
            and lengths[first] - lengths[second] in (0, shift)
        ):
            yield first, second, shift
    for path, info in dataset.arrays.items():
        if parent(path) == group and str(info.attrs.get("cf_role")) == "grid_topology":
            text = " ".join(str(v) for k, v in info.attrs.items() if k.endswith("_dimensions"))
            for face, node, padding in _SGRID.findall(text):
                if face in lengths and node in lengths and abs(lengths[face] - lengths[node]) < 2:
                    yield face, node, {"": 0, "none": -1, "high": -1}.get(padding, 1)


def _staggered(selected: Selected, name: str, other: str, shift: int) -> Taken:
    """What goes with the cut of `name`: the points between its points, or those around them."""
    taken, length = selected.positions(name), selected.lengths[other]
    more = length - selected.lengths[name]
    if not shift or not (more or has_gaps(taken) or is_falling(taken)):
        return selected.taken[name]
    if not isinstance(taken, range) or has_gaps(taken) or not more:
        kind = {Picked: "list", Binned: "bin"}.get(type(taken), "step")
        raise UsageError(
            f"the points of {brief(other)} lie between those of {brief(name)}, and would no longer "
            f"after that {kind if has_gaps(taken) else 'flip'}.",
            f"Cut {brief(other)} too with {SLICE}, or choose arrays that lack it with {EXTRACT}.",
        )
    low, high = sorted((taken[0], taken[-1])) if taken else (0, -1)
    if more < 0 and low == high:  # nothing lies between one point, so it gets its neighbours
        return range(max(0, low - 1), min(length, low + 1))
    return range(low, high + 1 + more)[:: -1 if taken.step < 0 else 1]


def wrf_attributes(attrs: Mapping[str, Any], selected: Selected) -> dict[str, Any]:
    """The new values of WRF's global attributes. None stands for one that no longer holds."""
    changes: dict[str, Any] = {}
    for key, old in attrs.items():
        if (size := _WRF_SIZE.fullmatch(key)) and (cells := _cells(selected, _WRF_AXES[size[1]])):
            is_counted = cells[0] is not None and hasattr(old, "__index__")
            new = 1 if size[3] == "START" else (cells[0] or 0) + (not size[4])
            changes[key] = type(old)(new) if is_counted else None
    for key, axis in ("DX", "west_east"), ("DY", "south_north"):
        if cells := _cells(selected, axis):
            changes |= dict.fromkeys(filter(_WRF_PLACE.fullmatch, attrs))
            if key in attrs and cells[1] != 1:
                is_number = cells[1] and hasattr(attrs[key], "__float__")
                changes[key] = attrs[key] * cells[1] if is_number else None
    return changes


def _cells(selected: Selected, axis: str) -> tuple[int | None, int | None] | None:
    """The number of cells that are left along an axis and their step, if the axis changes."""
    for name, more in (axis, 0), (f"{axis}_stag", 1):
        if name in selected.regrouped:
            return None, 1
        if name in selected.taken:
            taken = selected.positions(name)
            return len(taken) - more, abs(stride.step) if (stride := stride_of(taken)) else None
    return None


def with_memory_order(source: ArrayInfo, result: ArrayInfo) -> ArrayInfo:
    """WRF's `MemoryOrder` is "XYZ" for (Time, bottom_top, south_north, west_east)."""
    order, axes = source.attrs.get("MemoryOrder"), source.names[::-1]
    if not isinstance(order, str) or not re.fullmatch("[XYZ]+ *", order):
        return result
    letters = dict(zip(axes, order.strip(), strict=False))
    new = "".join(letters.get(name, "") for name in result.names[::-1]) or "0"
    return result.with_attrs({"MemoryOrder": new.ljust(len(order))})
