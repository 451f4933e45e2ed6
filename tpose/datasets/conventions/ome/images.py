"""The images of a store: their levels and label images, and the one order that all take."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from tpose import formats
from tpose.axes.axis_map import AxisMap
from tpose.axes.permutation import Permutation
from tpose.core.errors import TposeError, UsageError, brief
from tpose.core.model import ArrayInfo, Dataset, Extra, Group, Node, ancestors, join, leaf
from tpose.datasets.conventions.ome import multiscales
from tpose.datasets.conventions.ome.multiscales import Entry
from tpose.formats.base import InStore, Warn

LEVEL = "0"  # the array of a new image
MALFORMED = (AttributeError, KeyError, TypeError, ValueError)
_OF_EVERY_LEVEL = ("omero", "image-label")  # channels and colours
_MEMBERS = {"plate": "wells", "well": "images"}  # the list of groups in each


class _Image(NamedTuple):
    group: str
    axes: tuple[str, ...]
    levels: list[str]


def is_image(dataset: Dataset) -> bool:
    """Whether a dataset has OME-Zarr images in it."""
    return any(multiscales.entries(metadata) for _, metadata in _described(dataset))


def with_names(dataset: Dataset) -> Dataset:
    """The dataset with each level named by its image's axes, which only 0.5 repeats in the array.

    Metadata that cannot be used is passed over here, since a job may not need it.
    """
    if not formats.traits(dataset).store:
        return dataset
    names: dict[str, tuple[str, ...]] = {}
    if isinstance(dataset.nodes.get(""), Group):
        with contextlib.suppress(TposeError):
            names = {level: image.axes for image in _images(dataset) for level in image.levels}
    elif dataset.version == 2:
        for name, info in dataset.arrays.items():
            if not any(info.names) and (metadata := image_around(dataset, info)):
                names[name] = multiscales.axis_names(metadata, metadata["multiscales"][0])
    return dataset.updated({n: replace(dataset.arrays[n], names=names[n]) for n in names})


def trimmed(dataset: Dataset) -> Dataset:
    """The dataset with the levels that it lacks unlisted, and the others named."""
    if not is_image(dataset):
        return dataset
    groups: dict[str, Node] = {}
    for name, node in dataset.nodes.items():
        if isinstance(node, Group):
            with contextlib.suppress(*MALFORMED):  # `_images` says what is wrong
                groups[name] = replace(node, attrs=_only_present(dataset, name, node.attrs))
    return with_names(dataset.updated(groups))


def label_levels(dataset: Dataset) -> set[str]:
    """The levels of images that lie within another image."""
    images = list(_images(dataset))
    groups = {image.group for image in images}
    inner = (image for image in images if groups.intersection(ancestors(image.group)))
    return {level for image in inner for level in image.levels}


def with_one_order(dataset: Dataset, hows: Mapping[str, AxisMap]) -> dict[str, AxisMap]:
    """All levels of an image take one order, and its labels take that order by axis name."""
    result, chosen = dict(hows), dict[str, AxisMap]()
    for group, axes, levels in _images(dataset):
        own = {hows[level] for level in levels if level in hows and hows[level].moves}
        above = [chosen[outer] for outer in ancestors(group) if outer in chosen]
        if len(own) > 1:
            raise UsageError(f"the levels of /{group} are given different orders.", "Give one.")
        if own or above:
            how = own.pop() if own else _ordered_like(above[-1], axes)
            chosen[group] = replace(how, names=multiscales.target_names(how.names, axes))
            result |= dict.fromkeys(levels, chosen[group])
    return result


def in_new_order(target: Dataset, zarr_version: int | None) -> dict[str, Node]:
    """The nodes that change once the levels are in order. `zarr_version` is the target's."""
    changed: dict[str, Node] = {}
    for name, node in target.nodes.items():
        if not isinstance(node, Group):
            continue
        metadata, others = multiscales.split(node.attrs)
        images = []
        for entry in multiscales.entries(metadata):
            levels = {path: target.arrays[path] for path in _levels(name, entry)}
            first = next(iter(levels.values()))
            images.append(multiscales.reordered(entry, first.names))
            if zarr_version and first.moved:
                multiscales.check_order(images[-1], first, "SOURCE:0 out.zarr")
            changed |= {path: replace(info, nested_keys=True) for path, info in levels.items()}
        if images:
            metadata["multiscales"] = images
        if metadata:
            ours = multiscales.versioned(metadata, zarr_version or target.version or 3)
            changed[name] = replace(node, attrs=others | ours)
    return changed


def check_xml(target: Dataset, warn: Warn) -> None:
    """Bio-Formats records each image's sizes and order of axes a second time, in a file."""
    if is_image(target) and any(info.moved for info in target.arrays.values()):
        for name, node in target.nodes.items():
            if isinstance(node, Extra) and leaf(name) in ("OME", "METADATA.ome.xml"):
                warn(f"{name} is not updated, so its OME-XML gives the source's order of axes.")


def described_groups(dataset: Dataset) -> Iterator[tuple[str, Group]]:
    """The groups that may have OME's metadata, which are those of a Zarr store."""
    if formats.traits(dataset).store:
        yield from ((name, node) for name, node in dataset.nodes.items() if isinstance(node, Group))


def _described(dataset: Dataset) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each group with OME's part of its attributes."""
    return ((name, multiscales.split(group.attrs)[0]) for name, group in described_groups(dataset))


def _levels(group: str, entry: Entry) -> list[str]:
    return [join(group, level["path"]) for level in entry["datasets"]]


def _images(dataset: Dataset) -> Iterator[_Image]:
    for group, metadata in _described(dataset):
        for entry in multiscales.entries(metadata):
            try:
                axes, levels = multiscales.axis_names(metadata, entry), _levels(group, entry)
                if {dataset.arrays[level].ndim for level in levels} != {len(axes)}:
                    raise ValueError("its axes do not match its arrays")
            except MALFORMED as error:
                cause = f"it lacks {error}" if isinstance(error, KeyError) else error
                raise TposeError(
                    f"the OME-Zarr metadata of /{group} cannot follow the axes: {brief(cause)}.",
                    "Convert one array alone, as in SOURCE:0 out.zarr.",
                ) from None
            yield _Image(group, axes, levels)


def _only_present(dataset: Dataset, group: str, attrs: Mapping[str, Any]) -> Mapping[str, Any]:
    """A group's attributes with only the levels, images, labels and wells that the dataset has."""
    metadata, _ = multiscales.split(attrs)
    if listed := multiscales.entries(metadata):
        images = []
        for entry in listed:
            levels = [
                each for each in entry["datasets"] if join(group, each["path"]) in dataset.arrays
            ]
            if levels:
                images.append({**entry, "datasets": levels})
        metadata["multiscales"] = images
        if not images:
            del metadata["multiscales"]
    elif leaf(group) == "labels" and isinstance(metadata.get("labels"), list):
        metadata["labels"] = [
            name for name in metadata["labels"] if join(group, name) in dataset.nodes
        ]
    elif kind := next((key for key in _MEMBERS if key in metadata), None):
        members = metadata[kind][_MEMBERS[kind]]
        present = [each for each in members if join(group, each["path"]) in dataset.nodes]
        metadata[kind] = {**metadata[kind], _MEMBERS[kind]: present}
    else:
        return attrs
    return multiscales.with_metadata(attrs, metadata)


def _ordered_like(image: AxisMap, own: tuple[str, ...]) -> AxisMap:
    """A label gains its image's new axes. Those that both have trade places; any others stay."""
    rank = len(image.names) - image.added
    places = zip(image.names, image.permutation, strict=True)
    new = [name for name, axis in places if axis >= rank and name not in own]
    axes = (*own, *new)
    shared = iter(axes.index(name) for name in image.names if name in axes)
    order = Permutation(next(shared) if name in image.names else n for n, name in enumerate(axes))
    return AxisMap(order, order.apply(axes), len(new))


def image_around(dataset: Dataset, info: ArrayInfo) -> dict[str, Any] | None:
    """For a Zarr array that is a level of an image, the metadata of that level alone."""
    if (stored := InStore.find(info)) is None:
        return None
    with contextlib.suppress(TposeError, *MALFORMED):
        for path, attrs in stored.groups_above():
            metadata, _ = multiscales.split(attrs)
            if entry := _level_alone(metadata, path, stored.stored_rank):
                kept = {key: value for key, value in metadata.items() if key in _OF_EVERY_LEVEL}
                return {"multiscales": [entry], **kept}
    return None


def _level_alone(metadata: Mapping[str, Any], path: str, rank: int) -> Entry | None:
    for entry in multiscales.entries(metadata):
        for level in entry["datasets"]:
            if level["path"] == path and len(multiscales.axis_names(metadata, entry)) == rank:
                return {**entry, "datasets": [{**level, "path": LEVEL}]}
    return None
