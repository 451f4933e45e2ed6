"""Follows the attributes and the axis names by which one CF variable refers to others."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator

from tpose.core.model import Dataset, ancestors, join, leaf, parent
from tpose.core.renaming import Renaming

BOUNDS = ("bounds", "climatology")
SUPPORT = ("coordinates", "grid_mapping", "cell_measures", "formula_terms", *BOUNDS)
# Attributes that name more arrays: quality flags, gathered axes, tie points, geometries and meshes.
_LINKS = {"ancillary_variables", "quantization", "compress", "coordinate_interpolation"}
_LINKS |= {"tie_point_mapping", "interpolation_parameters", "bounds_tie_points"}
_LINKS |= {"geometry", "nodes", "node_count", "part_node_count", "interior_ring"}
_LINKS |= {"mesh", "location_index_set"}
CONNECTIVITY = "_connectivity"
_KEYED_BY_ARRAY = ("grid_mapping", "coordinate_interpolation")
_METHOD_AXIS = re.compile(r"\([^)]*\)|[^\s:(]+(?=:)")


def find(dataset: Dataset, holder: str, word: str) -> str | None:
    """The array that `holder` means by a name or a path: the nearest, from its own group upward."""
    if holder and "/" not in holder + word:  # the usual case, met for every source of a join
        return word if word in dataset.arrays else None
    for group in reversed(ancestors(holder)):
        path = posixpath.normpath(posixpath.join(f"/{group}", word)).lstrip("/")
        if path in dataset.arrays:
            return path
    return None


def named_by(dataset: Dataset, holder: str, *attributes: str) -> Iterator[str]:
    """The arrays that some attributes of `holder` list."""
    for attribute in attributes:
        value = dataset.arrays[holder].attrs.get(attribute)
        for word in value.split() if isinstance(value, str) else ():
            # In "area: cell_area" the first word is a term, but in "crs: x y" it is an array.
            is_term = word.endswith(":") and attribute not in _KEYED_BY_ARRAY
            if not is_term and (path := find(dataset, holder, word.rstrip(":"))):
                yield path


def support(dataset: Dataset, name: str) -> set[str]:
    """The nodes that give an array's axes their meaning: its dimensions, coordinates and bounds."""
    axes = range(dataset.arrays[name].ndim)
    found = {path for axis in axes for path in axis_coordinates(dataset, name, axis)}
    return found | set(named_by(dataset, name, *SUPPORT))


def axis_coordinates(dataset: Dataset, holder: str, axis: int) -> Iterator[str]:
    """The coordinate variable of an axis, and then the nodes that are attached to it as scales."""
    info = dataset.arrays[holder]
    name = info.names[axis]
    if name and (path := find(dataset, holder, name)) and dataset.arrays[path].names[:1] == (name,):
        yield path
    yield from info.scales[axis] if info.scales else ()


def is_link(key: str) -> bool:
    """Whether an attribute of this name lists other arrays, beyond those in `SUPPORT`."""
    return key in _LINKS or key.endswith(("_coordinates", CONNECTIVITY))


def bounds(dataset: Dataset) -> set[str]:
    """The arrays that hold the vertices of cells, and their formulas' terms that do too."""
    arrays = dataset.arrays
    named = {path for name in arrays for path in named_by(dataset, name, *BOUNDS)}
    return named | {
        term
        for name in named
        for term in named_by(dataset, name, "formula_terms")
        if any(arrays[name].names[-1:]) and arrays[term].names[-1:] == arrays[name].names[-1:]
    }


def with_their_support(dataset: Dataset, holder: str) -> set[str]:
    """The arrays in the `support` of an array, with their own, such as a coordinate's bounds."""
    found, waiting = {holder}, [holder]
    while waiting:
        more = (support(dataset, waiting.pop()) & dataset.arrays.keys()) - found
        found |= more
        waiting += more
    return found - {holder}


def rewritten(renaming: Renaming, holder: str) -> dict[str, str | None]:
    """The attributes of a variable or a group that change, since they name arrays or axes."""
    changes = {}
    for key, value in renaming.dataset.attrs_of(holder).items():
        if not isinstance(value, str):
            continue
        if key == "cell_methods":  # what is in parentheses is a comment
            new = _METHOD_AXIS.sub(lambda match: _new_axis(renaming, holder, match[0]), value)
        elif key == "compress" or key.endswith("_dimension"):
            new = " ".join(renaming.axes.get(word, word) for word in value.split())
        elif key in SUPPORT or is_link(key):
            new = _rewritten_list(renaming, holder, key, value)
        else:
            continue
        if new.split() != value.split():
            changes[key] = new or None
    return changes


def _new_axis(renaming: Renaming, holder: str, word: str) -> str:
    """In `cell_methods`, a name is that of an axis or of a scalar coordinate."""
    return renaming.axes.get(word) or _new_word(renaming, holder, word) or word


def _rewritten_list(renaming: Renaming, holder: str, key: str, value: str) -> str:
    """A list such as "lat lon", "area: cell_area" or "crs: x y", without the arrays that go."""
    kept: list[str | None] = []
    for entry in re.split(r"\s+(?=\S+:)", value.strip()):
        words = entry.split()
        head = words.pop(0)[:-1] if words and words[0].endswith(":") else ""
        new_head = _new_word(renaming, holder, head) if head and key in _KEYED_BY_ARRAY else head
        listed = list(filter(None, (_new_word(renaming, holder, word) for word in words)))
        if new_head is not None and (listed or not words):
            kept += [new_head and f"{new_head}:", *listed]
        elif key == "formula_terms":  # CF would take a term that is not listed for zero
            return ""
    return " ".join(filter(None, kept))


def _new_word(renaming: Renaming, holder: str, word: str) -> str | None:
    """What `holder` now calls an array, or None if that is left out. Other words stay."""
    place, new_place = holder, renaming.paths[holder]
    if holder not in renaming.dataset.arrays:  # a group looks for names as its arrays do
        place, new_place = join(place, word), join(new_place, word)
    if (path := find(renaming.dataset, place, word)) is None:
        return word
    if (new := renaming.paths.get(path)) is None:
        return None
    if (new, parent(new_place)) == (path, parent(place)):
        return word
    return leaf(new) if parent(new) in ancestors(new_place) else f"/{new}"
