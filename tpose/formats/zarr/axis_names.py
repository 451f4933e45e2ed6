"""Gives arrays axis names with which xarray and TensorStore open them.

xarray refuses a group in which one axis has no name, or one name stands for two lengths. HDF5
allows both. Beside `t(y: 4, x: 6)`, an array of shape (4, 9) whose second axis is labelled `x`
is written as `(dim_0: 4, x_9: 9)`. TensorStore refuses a Zarr 3 array that repeats a name, so
`(x, x)` is written as `(x, x_2)`.
"""

from __future__ import annotations

from collections import defaultdict

from tpose.core.errors import brief, listing
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, Dataset, Group, leaf, parent
from tpose.core.options import ZARR_FORMAT
from tpose.formats.base import Losses
from tpose.formats.zarr.json_text import escaped


def with_usable_names(dataset: Dataset, version: int, losses: Losses) -> Dataset:
    """The dataset with the axis names that are to be written."""
    groups: dict[str, dict[str, ArrayInfo]] = defaultdict(dict)
    for path, info in dataset.arrays.items():
        groups[parent(path)][path] = _with_valid_text(info, path, losses)
    changed: dict[str, ArrayInfo] = {}
    renamed: list[str] = []
    for group, arrays in groups.items():
        changed |= arrays
        if "" in arrays or _is_image(dataset, group):
            continue  # xarray opens no root array, and an image's levels must share their names
        if dataset.format != "zarr" and any(any(info.names) for info in arrays.values()):
            changed |= _completed(arrays, renamed, keep_given=False)
        elif version == 2:  # Zarr 2 names all of an array's axes, or none
            named = {path: info for path, info in arrays.items() if any(info.names)}
            changed |= _completed(named, renamed, keep_given=True)
    if renamed:
        losses.warn(f"xarray allows one length for each axis name in a group: {listing(renamed)}.")
    if version == 3:
        for arrays in groups.values():
            changed |= _without_repeats({path: changed[path] for path in arrays}, losses)
    return dataset.updated(changed)


def _without_repeats(arrays: dict[str, ArrayInfo], losses: Losses) -> dict[str, ArrayInfo]:
    taken = {name for path, info in arrays.items() for name in (leaf(path), *info.names)}
    changed = {}
    for path, info in arrays.items():
        names: list[str | None] = []
        for axis, name in enumerate(info.names):
            if name and name in names:
                suffix = f"_{info.names[: axis + 1].count(name)}"
                while name in taken or name in names:
                    name += suffix
            names.append(name)
        if tuple(names) != info.names:
            changed[path] = replace(info, names=tuple(names))
            losses.warn(
                f"TensorStore refuses a repeated axis name in Zarr 3, so the axes of /{path} are "
                f"written as {listing([name or 'unnamed' for name in names])}; "
                f"{ZARR_FORMAT(2)} keeps the names."
            )
    return changed


def _with_valid_text(info: ArrayInfo, path: str, losses: Losses) -> ArrayInfo:
    names = tuple(escaped(name) if name else name for name in info.names)
    if names == info.names:
        return info
    losses.metadata.append(f"bytes that are not UTF-8 in the axis names of /{path} (escaped)")
    return replace(info, names=names)


def _is_image(dataset: Dataset, group: str) -> bool:
    node = dataset.nodes.get(group)
    return isinstance(node, Group) and ("ome" in node.attrs or "multiscales" in node.attrs)


def _completed(
    arrays: dict[str, ArrayInfo], renamed: list[str], *, keep_given: bool
) -> dict[str, ArrayInfo]:
    """Name every axis, and rename those whose name stands for another length in the group.

    A name belongs to its coordinate array, or else to the first array that uses it. With
    `keep_given`, no axis is renamed.
    """
    lengths: dict[str | None, int] = {}
    for path in sorted(arrays, key=lambda path: arrays[path].names != (leaf(path),)):
        for name, length in zip(arrays[path].names, arrays[path].shape, strict=True):
            lengths.setdefault(name, length)
    array_names = set(map(leaf, arrays))

    def unused(name: str, length: int) -> str:
        while name in array_names or lengths.setdefault(name, length) != length:
            name += f"_{length}"
        return name

    completed = {}
    for path, info in arrays.items():
        names = list(info.names)
        for axis, (name, length) in enumerate(zip(info.names, info.shape, strict=True)):
            if not name:
                names[axis] = unused(f"dim_{axis}", length)
            elif lengths[name] != length and not keep_given:
                names[axis] = new_name = unused(name, length)
                renamed.append(f"{brief(name, 40)} of /{path} is written as {brief(new_name, 60)}")
        completed[path] = replace(info, names=tuple(names))
    return completed
