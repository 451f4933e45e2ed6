"""Judges from its name and value whether an attribute describes the axes of an array.

A miss leaves a stale label in silence, and a false alarm teaches users to ignore warnings. So one
strong clue is enough, such as the text "z,y,x", while a weak one needs a second: three numbers on a
group count only under a name like `spacing`.
"""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from tpose.axes.axis_map import AxisMap
from tpose.core.box import Shape
from tpose.core.frozen import frozen
from tpose.core.model import ArrayInfo, Names
from tpose.metadata.entries import from_json


def word_set(words: str) -> frozenset[str]:
    """The words of a text."""
    return frozenset(words.split())


# Words in the name of an attribute.
_STRONG = word_set("axes axis axistags dim dims dimension dimensions dimnames dimorder axisorder")
_ORDER = word_set("order ordering layout orientation interleave format")
_WEAK = word_set(
    "shape size sizes chunk chunks chunksizes resolution res spacing spacings voxel voxelsize "
    "pixel pixelsize pixdim offset offsets origin scale scales translate translation transform "
    "geotransform affine stride strides step steps extent bbox roi direction directions "
    "downsampling downsample sampling delta perm permutation"
)
OF_VALUES = word_set("range flag flags missing fill minmax color colour rgb version")
_COUNTS = word_set("n num number count rank size length len")
_PROSE = word_set("history source references title long standard command software")
# Words in a value.
_AXIS_NAMES = word_set(
    "x y z t c time lat lon latitude longitude level lev depth height width theta angle channel "
    "channels band bands row rows col cols column columns frame frames slice slices batch sample "
    "samples line lines energy wavelength frequency freq kx ky kz qx qy qz"
)
_LAYOUTS = word_set("channels_first channels_last bsq bil bip interlace_pixel interlace_plane")
_LETTERS = re.compile(r"(?=.*(?:x.*y|y.*x|h.*w|w.*h|n.*c.*l|n.*l.*c))[xyztcnhwdlsbqoi]{2,8}")
NUMBERED_KEY = re.compile(
    r"(?:^|[^a-z])(?:n?axis|dim|dimension|cdelt|crpix|crval|ctype|cunit)[-_ ]?[0-9]{1,2}(?![0-9])"
)
_NUMBER = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?", re.IGNORECASE)
_FIELD = re.compile(r"\w+( \w+)?")  # one entry of delimited text
_TIME_OF_DAY = re.compile(r"[0-9]{1,2}:[0-9]{2}(:[0-9]{2}(\.[0-9]+)?)?")
_DEEPEST = 8  # objects within objects
_LONGEST_TEXT = 2000  # characters that are searched for axis names


@frozen
class Permuted:
    """An array as the source has it. `order` is `AxisMap.sources`, or None if unknown."""

    shape: Shape
    names: Names
    order: tuple[int | None, ...] | None

    @classmethod
    def of(cls, info: ArrayInfo, axis_map: AxisMap | None) -> Permuted:
        """The array under an arrangement, whose names count too since the user may give them."""
        names = (*info.names, *(axis_map.names if axis_map else ()))
        return cls(info.shape, names, axis_map.sources if axis_map else None)

    def keeps(self, items: list[Any]) -> bool:
        """Whether a list is right in the new order too, whichever end it counts the axes from."""
        if self.order is None or len(items) != len(self.order) or len(items) != len(self.shape):
            return False
        texts, axes = list(map(repr, items)), [axis for axis in self.order if axis is not None]
        return all([each[axis] for axis in axes] == each for each in (texts, texts[::-1]))

    def moves(self, axis: int) -> bool:
        """Whether an axis number stands for another axis afterwards."""
        rank = len(self.shape)
        if self.order is None or not -rank <= axis < rank:
            return -rank <= axis < rank
        return not -len(self.order) <= axis < len(self.order) or self.order[axis] != axis % rank

    def is_name(self, word: Any) -> bool:
        """Whether a word names one of this array's axes, or is a usual name for an axis."""
        return isinstance(word, str) and (word in self.names or word.lower() in _AXIS_NAMES)


def is_about_axes(name: str, *, strongly: bool = False) -> bool:
    """Whether a name such as `axis_order`, or more weakly `voxelSize`, speaks of axes."""
    words = words_of(name)
    return bool(words & _STRONG or (not strongly and words & _WEAK and not words & OF_VALUES))


def describes_axes(key: str, value: Any, array: Permuted, *, own: bool, depth: int = 0) -> bool:
    """Whether an attribute seems to depend on the order of axes. `own` is for the array's own."""
    value = from_json(value)
    if depth > _DEEPEST:
        return False
    if NUMBERED_KEY.search(key.lower()):
        return True
    if isinstance(value, dict):
        return _maps_names_to_places(value, array) or any(
            describes_axes(f"{key} {inner}", part, array, own=own, depth=depth + 1)
            for inner, part in value.items()
        )
    if isinstance(value, np.ndarray) and value.ndim:
        if value.size > (len(array.shape) + 2) ** 2:
            return False
        value = value.ravel().tolist() if 1 in value.shape else value.tolist()
    if isinstance(value, list):
        nested = (part for part in value if isinstance(part, dict | list | str))
        return _is_list_for_axes(key, value, array, own=own) or any(
            describes_axes(key, part, array, own=False, depth=depth + 1)
            for part in nested
            if len(value) == 1 or not isinstance(part, str)
        )
    if isinstance(value, str):
        return _is_text_about_axes(key, value, array, own=own)
    return isinstance(value, int | np.integer) and _is_axis_number(key, value, array)


def words_of(name: str) -> set[str]:
    """`voxelSize_um` gives voxel, size and um."""
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}


def _maps_names_to_places(value: dict[Any, Any], array: Permuted) -> bool:
    """Such as {"z": 0, "y": 1, "x": 2}, or the reverse. Sizes by name are right in any order."""
    places = list(map(str, range(len(array.shape))))
    if len(value) != len(places):
        return False
    sides = (list(value), list(value.values()))
    return any(
        all(map(array.is_name, names)) and sorted(map(str, numbers)) == sorted(places)
        for names, numbers in (sides, sides[::-1])
    )


def _is_axis_number(key: str, value: int | np.integer[Any], array: Permuted) -> bool:
    """Such as `channel_axis = 2`, but not `n_dims = 2`."""
    words = words_of(key)
    about_one = words & {"axis", "dim", "dimension"} and not words & _COUNTS
    return bool(about_one) and not isinstance(value, bool) and array.moves(int(value))


def _is_list_for_axes(key: str, items: list[Any], array: Permuted, *, own: bool) -> bool:
    rank, words = len(array.shape), words_of(key)
    if len(items) == 1 and not isinstance(items[0], list):
        return isinstance(items[0], int) and _is_axis_number(key, items[0], array)
    if not 1 < len(items) <= (rank + 2) ** 2 or array.keeps(items):
        return False
    if _is_run_of_names(items, array) or sorted(map(repr, items)) == sorted(map(repr, array.shape)):
        return True
    if words & OF_VALUES:
        return False
    if words & _STRONG or (len(items) == rank and (own or words & (_WEAK | _ORDER))):
        return True
    # Sizes often leave out a channel axis, and a matrix has a row more than the array has axes.
    likely = (
        rank - 2,
        rank - 1,
        rank + 1,
        2 * rank,
        rank * rank,
        rank * (rank + 1),
        (rank + 1) ** 2,
    )
    return bool(words & _WEAK) and (len(items) in likely or (own and len(items) == 6))


def _is_run_of_names(words: list[Any], array: Permuted) -> bool:
    """Whether enough different axis names follow each other, as in "indexed as (z, y, x)"."""
    count = max(2, min(len(array.shape), 3))
    runs = (words[start : start + count] for start in range(len(words) - count + 1))
    return any(all(map(array.is_name, run)) and len(set(run)) == count for run in runs)


def _is_text_about_axes(key: str, text: str, array: Permuted, *, own: bool) -> bool:
    text, words, rank = text.strip()[:_LONGEST_TEXT], words_of(key), len(array.shape)
    if words & _PROSE and not words & _STRONG:
        return False
    lower = text.lower()
    if lower in _LAYOUTS or (
        _LETTERS.fullmatch(lower) and len(set(lower)) == len(lower) >= rank - 1
    ):
        return (
            text.isupper() or "x" in lower or lower in _LAYOUTS or bool(words & (_STRONG | _ORDER))
        )
    parts = [part for part in re.split(r"[\s,:;|*<>\u00d7()\[\]'\"]+", text) if part]
    if _is_run_of_names(parts, array) or _is_run_of_names([p for p in parts if p != "x"], array):
        return True
    if len(parts) == 1:  # such as 512x512x30 or z-y-x
        parts = re.split(r"(?<=[0-9])x(?=[0-9])|(?<=[A-Za-z])[-_/](?=[A-Za-z])", text)
        if len(parts) == rank and _is_run_of_names(parts, array):
            return True
    if len(parts) > 1 and all(map(_NUMBER.fullmatch, parts)):
        numbers = [int(part) if part.isdigit() and len(part) < 20 else part for part in parts]
        return not _TIME_OF_DAY.fullmatch(text) and _is_list_for_axes(key, numbers, array, own=own)
    if rank < 2:
        return False
    if text.isalpha():  # a letter for each axis, such as the orientation RAS
        spelled = len(text) == len(set(text)) == rank and text.isupper()
        return spelled and bool(words & (_STRONG | _ORDER) - {"format"})
    if len(parts) > 1 and words & _STRONG and (own or any(map(array.is_name, parts))):
        return True  # even if it names only some of the axes
    fields = [field.strip(" '\"") for field in re.split(r"[:,;|\t\n]", text.strip("()[]"))]
    if rank not in (len(fields), len(parts)):
        return False
    # Such as "scan,detector,pulse" under any name, or "4 nm, 4 nm, 40 nm" under a telling one.
    bare_list = len(fields) == rank and all(map(_FIELD.fullmatch, fields))
    sizes = words & _WEAK and sum(bool(_NUMBER.match(part)) for part in parts) >= rank
    likely = (own and rank > 2) or any(map(array.is_name, fields))
    return bool(words & (_STRONG | _ORDER) - {"format"} or sizes or (bare_list and likely))
