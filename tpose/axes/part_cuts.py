"""Cuts of the parts of a split axis, whose positions on that axis need not be evenly spaced."""

from __future__ import annotations

import math

from tpose.core.box import Shape
from tpose.core.frozen import frozen


@frozen
class PartCuts:
    """The positions that are taken from each part of one axis.

    With `(t z=5 c=2)` on 300 frames, `--slice z=1:3` has the lengths (30, 5, 2) and takes
    (range(30), range(1, 3), range(2)). Those are the frames 2 to 5, 12 to 15, and so on.
    """

    lengths: Shape
    taken: tuple[range, ...]

    @property
    def size(self) -> int:
        """How many positions of the axis are taken."""
        return math.prod(map(len, self.taken))

    @property
    def start(self) -> int:
        """The position on the axis that is taken first."""
        return sum(own.start * stride for own, stride in self._with_strides())

    @property
    def counts(self) -> Shape:
        """How many positions are taken from each part that keeps more than one."""
        return tuple(len(own) for own in self.taken if len(own) > 1)

    @property
    def steps(self) -> Shape:
        """For the same parts, the distance on the axis from one position to the next."""
        return tuple(own.step * stride for own, stride in self._with_strides() if len(own) > 1)

    def as_range(self) -> range | None:
        """The positions on the axis, if they are evenly spaced, as those of `t=:3` or `c=1` are."""
        counts, steps = self.counts, self.steps
        if any(steps[n - 1] != steps[n] * counts[n] for n in range(1, len(steps))):
            return None
        step = steps[-1] if steps else 1
        return range(self.start, self.start + self.size * step, step)

    def _with_strides(self) -> list[tuple[range, int]]:
        return [(own, math.prod(self.lengths[n + 1 :])) for n, own in enumerate(self.taken)]
