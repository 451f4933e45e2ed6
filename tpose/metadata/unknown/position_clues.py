"""Judges whether an attribute depends on the positions along an axis that is cut or flipped.

`clues.py` looks for what depends on the order of axes. A cut spoils other things: a list with an
entry for each position, such as `wavelengths`; an origin or a step; a count such as `n_frames`.
"""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from tpose.axes.axis_map import AxisMap
from tpose.core.box import Shape
from tpose.core.frozen import frozen
from tpose.core.model import ArrayInfo
from tpose.core.positions import has_gaps, takes_all
from tpose.metadata.entries import entries, from_json
from tpose.metadata.unknown.clues import NUMBERED_KEY, OF_VALUES, word_set, words_of

_STEPS = word_set(
    "resolution res spacing spacings voxel voxelsize pixel pixelsize pixdim step steps delta dt dx "
    "dy dz interval rate fs fps samplerate framerate sampling period scales"
)
_ORIGINS = word_set("origin offset offsets start t0 x0 y0 z0 translate translation position corner")
_MATRICES = word_set("affine transform geotransform")
_EXTENTS = word_set("extent bbox roi bounds duration")
_COUNTS = word_set(
    "n num number count size length len width height depth rows columns cols frames samples lines "
    "bands channels slices nx ny nz nt nframes nchannels nsamples"
)
_OF_STORAGE = word_set("add factor chunk chunks chunksizes byte bytes header bit bits")
_DEEPEST = 8  # objects within objects
_NUMBER = re.compile(r"[-+]?[0-9.]+(e[-+]?[0-9]+)?( ?[A-Za-z]{1,12})?", re.IGNORECASE)


@frozen
class Cropped:
    """What a selection, a split or a merge does to the positions of an array."""

    shape: Shape
    lengths: frozenset[int]  # of the axes whose positions change
    shortened: frozenset[int]  # the lengths of the axes that lose positions
    is_shifted: bool  # whether the first position of an axis is another one now
    is_stepped: bool  # whether neighbours lie further apart

    @classmethod
    def of(cls, info: ArrayInfo, axis_map: AxisMap) -> Cropped | None:
        """None if every position stays what it was."""
        sides = list(zip(axis_map.positions(info.shape), info.shape, strict=True))
        lengths = {n for at, n in sides if at != range(n)}
        lengths |= {info.shape[axis] for axis in axis_map.regrouped_axes}
        if not lengths:
            return None
        return cls(
            info.shape,
            frozenset(lengths),
            frozenset(n for at, n in sides if not takes_all(at, n)),
            any(not isinstance(at, range) or at.start for at, _ in sides),
            any(has_gaps(at) for at, _ in sides),
        )

    def spoils(self, key: str, value: Any, depth: int = 0) -> bool:
        """Whether an attribute seems to be wrong afterwards."""
        value, words = from_json(value), words_of(key) | set(re.findall(r"[a-z]0", key.lower()))
        if isinstance(value, dict):
            inner = (self.spoils(f"{key} {k}", part, depth + 1) for k, part in value.items())
            return depth < _DEEPEST and any(inner)
        if words & OF_VALUES:
            return False
        if isinstance(value, np.ndarray) and value.ndim > 1:
            return len(value) in self.lengths or self._is_geometry(words)
        found = entries(value)
        items = found.items if found else [value]
        if found and found.delimited and not re.search("[,;|]", value):
            items = value.split()  # prose or one word, unless it is all numbers
            if not all(map(_is_number, items)):
                return False
        if not items or (words & _OF_STORAGE and all(map(_is_number, items))):
            return False
        if len(items) > 1 and len(items) in self.lengths and len(set(map(repr, items))) > 1:
            return True
        if not all(_is_number(item) or isinstance(item, list) for item in items):
            return False
        texts = list(map(str, items))
        if len(items) == 1 and words & _COUNTS and texts[0] in map(str, self.shortened):
            return True
        if self.shortened and len(items) > 1 and sorted(texts) == sorted(map(str, self.shape)):
            return True
        return self._is_geometry(words) or bool(NUMBERED_KEY.search(key.lower()))

    def _is_geometry(self, words: set[str]) -> bool:
        return bool(
            (self.is_stepped and words & (_STEPS | _MATRICES))
            or (self.is_shifted and words & (_ORIGINS | _MATRICES))
            or (self.shortened and words & _EXTENTS)
        )


def _is_number(item: Any) -> bool:
    if isinstance(item, str):
        return _NUMBER.fullmatch(item) is not None
    return isinstance(item, int | float | np.number) and not isinstance(item, bool)
