"""How the nodes of a dataset belong together, whichever convention says so.

In a netCDF file with `tas (time, lat)`, `lat (lat,)` and `lat_bnds (lat, 2)`, axis 1 of `tas` is
linked to axis 0 of `lat`, and that to axis 0 of `lat_bnds`. Both describe `tas`, which needs them.
The last axis of `lat_bnds` is pinned, and the attribute `bounds` of `lat` refers to it by name.

The conventions in `metadata/` record these facts when a source is opened. The code that cuts,
orders, joins, renames or leaves out arrays then works from the record, and knows no convention.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from tpose.core.frozen import frozen
from tpose.core.positions import Positions

Taken = Positions | int
"""What is selected along one axis. An integer takes one position, and drops the axis."""

Rewrite = Callable[[Any, str], Mapping[str, Any]]
"""From a `Renaming` and a node's path, the attributes that change. The value None removes one."""


@frozen
class Link:
    """Says that an axis of `array` is an axis of `companion` too.

    Without `along`, the two have the same positions, and a cut of either is a cut of both. With it,
    the companion has positions of its own, as a smaller level of a pyramid or the edges of bins do,
    and takes `along(taken)` where `array` takes `taken`. If that is None, the companion cannot
    follow, and is left out. It must be possible to pickle `along`.
    """

    array: str
    axis: int
    companion: str
    companion_axis: int = 0
    is_coordinate: bool = False  # whether the companion has one axis, and labels its positions
    along: Callable[[Taken], Taken | None] | None = None


@frozen
class Family:
    """Arrays that must have one order, such as the levels of an image, or a signal and its errors.

    An order that moves one of them is given to all.
    """

    title: str  # what a message calls them
    paths: tuple[str, ...]
    like: str | None = None  # if none is given an order, they take this array's, by axis name
    lower_case: bool = False  # whether the names of new axes are written in lower case


@frozen
class Relations:
    """All that the conventions know of one dataset. Nodes are given by their paths."""

    links: tuple[Link, ...] = ()  # axes that have one name and one length need no link
    families: tuple[Family, ...] = ()  # outer images come before their labels
    bounds: tuple[tuple[str, str], ...] = ()  # a coordinate, and its cells' vertices
    needs: tuple[tuple[str, str], ...] = ()  # a node, and one that `--extract` brings with it
    references: tuple[tuple[str, Rewrite], ...] = ()  # the nodes whose attributes name others
    describers: frozenset[str] = frozenset()  # they only describe other arrays
    pinned: frozenset[str] = frozenset()  # their last axis stays last, unless a rule names them
    cut_followers: frozenset[str] = frozenset()  # a cut reaches them only through `Link.along`
    order_followers: frozenset[str] = frozenset()  # `--axes` reaches them only through a family
    broadcast: frozenset[str] = frozenset()  # an axis of length 1 in these stands for any length
    listing_axes: frozenset[str] = frozenset()  # groups whose metadata lists their arrays' axes
    fixed_axes: frozenset[str] = frozenset()  # names by which a header finds axes; none may change
    # The arrays whose coordinate arrays lie in a `Frame`, as (path, kind), such as ("tas", "map").
    framed: frozenset[tuple[str, str]] = frozenset()
    # The attributes of groups, as (path, name), whose meaning is in the placements of the arrays.
    in_placements: frozenset[tuple[str, str]] = frozenset()

    def __or__(self, other: Relations) -> Relations:
        """What two conventions know together."""
        pairs = ((getattr(self, name), getattr(other, name)) for name in self.__dataclass_fields__)
        return Relations(*(a + b if isinstance(a, tuple) else a | b for a, b in pairs))

    @cached_property
    def coordinates(self) -> frozenset[str]:
        """The describers, and any other array that labels the positions along an axis."""
        return self.describers | {link.companion for link in self.links if link.is_coordinate}

    def with_needed(self, paths: set[str]) -> set[str]:
        """These nodes, and all that they need in order to be understood."""
        while more := {needed for path, needed in self.needs if path in paths} - paths:
            paths = paths | more
        return paths
