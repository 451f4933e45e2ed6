"""A cut: what a job takes from one axis. `parse_cuts.py` and `bins.py` make cuts from options."""

from __future__ import annotations

from dataclasses import field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tpose.axes.words import Token
from tpose.core.frozen import frozen
from tpose.core.model import MAX_RANK

if TYPE_CHECKING:
    from tpose.axes.lists import Listing
    from tpose.core.reduction import Method

MAX_CUTS = 4 * MAX_RANK  # in all four options together


@frozen
class Interval:
    """The coordinate values between two ends, both included. An end of "" is open.

    The ends stay text, because only the coordinate tells whether 2020 is a number or a year.
    """

    first: str
    last: str


@frozen
class Values:
    """The positions that have these coordinate values or names, in this order."""

    texts: tuple[str, ...]


@frozen
class Nearest:
    """The position whose coordinate is nearest to a value. Its axis is dropped."""

    text: str


@frozen
class Shuffle:
    """Puts an axis in a random order, after all other cuts of it. `memory` is the job's cap."""

    seed: int
    memory: int = field(repr=False)


@frozen
class Flip:
    """Reverses an axis, after any range or slice of it."""


@frozen
class Bin:
    """Reduces runs of `size`, after all other cuts. None is the whole axis, which is dropped."""

    size: int | None
    method: Method


@frozen
class NewAxis:
    """NumPy's `None`. It goes before the cut's axis, or after it if that counts from the end."""


@frozen
class Cut:
    """What is taken from one axis. Two cuts are different even if they are written alike."""

    axis: Token
    take: slice | int | Listing | Interval | Values | Nearest | Flip | Shuffle | Bin | NewAxis
    text: str  # the option as the user would type it, for messages
    least_rank: int = 0  # for a slice by position, the number of axes that it indexes
    one_based: bool = False  # whether the user counts from 1; `axis` never does

    __eq__, __hash__ = object.__eq__, object.__hash__

    @property
    def is_by_value(self) -> bool:
        """Whether it comes from `--range`."""
        return isinstance(self.take, Interval | Values | Nearest)

    @property
    def drops_axis(self) -> bool:
        """Whether it takes one position or one bin, and leaves no axis."""
        take = self.take
        return isinstance(take, int | Nearest) or (isinstance(take, Bin) and take.size is None)

    @cached_property
    def remembered(self) -> dict[object, Any]:
        """Its last result, so that the arrays of a dataset share one long list of positions."""
        return {}
