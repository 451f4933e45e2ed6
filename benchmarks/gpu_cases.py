"""The GPU benchmark's own cases, which fit any size and need no file beside the checkout."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tpose.core.collapse import collapse, dense_strides

# An axis that grows until the array has the wanted size: to a multiple of 16, or to an odd length.
EVEN, ODD = "even", "odd"


class Case(NamedTuple):
    """The copy `array[index].transpose(axes)`, for an array of `shape` and `dtype`."""

    group: str
    dtype: str
    shape: tuple[int, ...]
    axes: tuple[int, ...]
    index: tuple[slice, ...] = ()

    @property
    def nbytes(self) -> int:
        """Of the whole array."""
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def name(self) -> str:
        """Such as `u1 (3,512,512)[:,:,::-1] (1,2,0)`."""
        cuts = ",".join(
            f":{cut.stop or ''}" + f":{cut.step}" * bool(cut.step) for cut in self.index
        )
        shape, axes = (",".join(map(str, each)) for each in (self.shape, self.axes))
        return f"{self.dtype} ({shape}){f'[{cuts}]' if cuts else ''} ({axes})"

    @property
    def family(self) -> str:
        """`Collapsed.family`, except that a source with gaps is "stepped"."""
        if any(cut.stop or abs(cut.step or 1) > 1 for cut in self.index):
            return "stepped"
        size, rank = np.dtype(self.dtype).itemsize, len(self.shape)
        strides = (dense_strides(self.shape, order, size) for order in (range(rank), self.axes))
        return collapse(self.shape, *strides, size).family


_ALL, _FLIP, _HALF = slice(None), slice(None, None, -1), slice(None, None, 2)

_PATTERNS: dict[str, list[tuple[Any, ...]]] = {
    "matrices": [
        *((dtype, (EVEN, EVEN), (1, 0)) for dtype in ("f4", "u1", "f2", "f8", "c16")),
        *((dtype, (ODD, ODD), (1, 0)) for dtype in ("f4", "u1", "f2")),
        ("f4", (EVEN, 256), (1, 0)),
        ("f4", (EVEN, EVEN, EVEN), (0, 2, 1)),
        ("i2", (EVEN, EVEN, EVEN), (2, 1, 0)),
        ("f4", (ODD, ODD, ODD), (2, 0, 1)),
        ("f2", (EVEN, 64, 56, 56), (0, 2, 3, 1)),
    ],
    "channels": [
        *((dtype, (ODD, 3, 224, 224), (0, 2, 3, 1)) for dtype in ("u1", "f2", "f4")),
        *((dtype, (ODD, 224, 224, 3), (0, 3, 1, 2)) for dtype in ("u1", "f4")),
        ("u1", (ODD, 3, 299, 299), (0, 2, 3, 1)),
        ("u1", (EVEN, EVEN, 4), (2, 0, 1)),
        ("i2", (EVEN, 2), (1, 0)),
        ("i2", (6, ODD), (1, 0)),
        ("f8", (ODD, 3), (1, 0)),
        ("u2", (13, EVEN, EVEN), (1, 2, 0)),
    ],
    "rows": [
        ("f2", (ODD, 128, 16, 64), (0, 2, 1, 3)),
        ("f4", (EVEN, EVEN, 360), (1, 0, 2)),
        ("u1", (ODD, ODD, 1001), (1, 0, 2)),
        ("f4", (EVEN, EVEN, 8), (1, 0, 2)),
    ],
    "general": [
        ("u1", (EVEN, EVEN, 3), (1, 0, 2)),
        ("V12", (EVEN, EVEN), (1, 0)),
        ("u1", (ODD, 3, 14, 16, 14, 16), (0, 2, 4, 3, 5, 1)),
        ("f4", (ODD, 2, 2, 96, 96), (0, 3, 1, 4, 2)),
        ("f4", (ODD,) * 4, (2, 0, 3, 1)),
        ("f4", (ODD,) * 5, (4, 3, 2, 1, 0)),
        ("f8", (ODD,) * 6, (4, 2, 5, 0, 3, 1)),
        ("c8", (ODD, *(2,) * 12), (0, 7, 12, 3, 9, 1, 11, 5, 2, 10, 4, 8, 6)),
    ],
    "flips": [
        ("f4", (EVEN, EVEN), (1, 0), (_ALL, _FLIP)),
        ("u1", (EVEN, EVEN), (1, 0), (_FLIP,)),
        ("i2", (EVEN, EVEN, EVEN), (2, 1, 0), (_FLIP, _FLIP, _FLIP)),
        ("f4", (EVEN, EVEN), (0, 1), (_FLIP,)),
        ("u1", (EVEN, EVEN), (0, 1), (_ALL, _FLIP)),
        ("u1", (ODD, 224, 224, 3), (0, 3, 1, 2), (_ALL, _ALL, _ALL, _FLIP)),
        ("u1", (ODD, 3, 224, 224), (0, 2, 3, 1), (_ALL, _ALL, _ALL, _FLIP)),
    ],
    "steps": [
        ("f4", (EVEN, EVEN), (1, 0), (_HALF,)),
        ("f4", (EVEN, EVEN), (1, 0), (_HALF, _HALF)),
        ("u2", (EVEN, EVEN), (1, 0), (_ALL, slice(None, None, -3))),
        ("u1", (ODD, 3, 224, 224), (0, 2, 3, 1), (_ALL, _ALL, _HALF, _HALF)),
        ("u1", (EVEN, EVEN, 4), (2, 0, 1), (_ALL, _ALL, slice(3))),
    ],
}


def own_cases(nbytes: int) -> list[Case]:
    """Cases of about `nbytes`. The groups take turns, so a run that is cut short has met each."""

    def group(name: str) -> Iterator[Case]:
        for dtype, pattern, *rest in _PATTERNS[name]:
            yield Case(name, dtype, _grown(pattern, nbytes // np.dtype(dtype).itemsize), *rest)

    turns = itertools.zip_longest(*map(group, _PATTERNS))
    return [case for turn in turns for case in turn if case is not None]


def _grown(pattern: tuple[Any, ...], items: float) -> tuple[int, ...]:
    free = [axis for axis, extent in enumerate(pattern) if extent in (EVEN, ODD)]
    shape = [1 if axis in free else extent for axis, extent in enumerate(pattern)]
    for done, axis in enumerate(free):
        length = (items / math.prod(shape)) ** (1 / (len(free) - done))
        shape[axis] = int(length) | 1 if pattern[axis] == ODD else 16 * max(1, round(length / 16))
    return tuple(shape)
