"""The images of a store: their levels and their label images."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tpose.core.errors import OneArrayError, TposeError, brief
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, Dataset, Extra, Group, InStore, Node, join, leaf
from tpose.metadata.imaging import with_channel_names
from tpose.metadata.ome import multiscales
from tpose.metadata.ome.multiscales import Entry
from tpose.metadata.ome.placement import placement_of

LEVEL = "0"  # the array of a new image
MALFORMED = (AttributeError, KeyError, TypeError, ValueError)
_OF_EVERY_LEVEL = ("omero", "image-label")  # channels and colours
_AS_TEXT = ("ome", "multiscales", *_OF_EVERY_LEVEL)


class _Image(NamedTuple):
    group: str
    axes: tuple[str, ...]
    levels: list[str]


def is_image(dataset: Dataset) -> bool:
    """Whether a dataset has OME-Zarr images in it."""
    return any(entries_in(dataset))


def from_text(dataset: Dataset) -> Dataset:
    """The dataset with the images that HDF5 and netCDF hold as JSON text, if they still fit."""
    changed: dict[str, Node] = {}
    for name, group in described_groups(dataset):
        texts = {k: v for k, v in group.attrs.items() if k in _AS_TEXT and isinstance(v, str)}
        with contextlib.suppress(ValueError, RecursionError):
            if parsed := {key: json.loads(text) for key, text in texts.items()}:
                changed[name] = group.with_attrs(parsed)
    if changed:
        with contextlib.suppress(TposeError):
            found = dataset.updated(changed)
            named = ((dataset.arrays[p].names, i.axes) for i in images(found) for p in i.levels)
            if is_image(found) and all(own == axes for own, axes in named):
                return found
    return dataset


def with_names(dataset: Dataset) -> Dataset:
    """The dataset with each level's axis names and placement, which its image records.

    Metadata that cannot be used is passed over here, since a job may not need it.
    """
    described: dict[str, tuple[tuple[str, ...], Entry, Any, Any]] = {}
    if isinstance(dataset.nodes.get(""), Group):
        with contextlib.suppress(TposeError):
            list(images(dataset))
            for group, metadata, entry in entries_in(dataset):
                names = multiscales.axis_names(metadata, entry)
                for path, level in zip(level_paths(group, entry), entry["datasets"], strict=True):
                    described[path] = names, entry, level, metadata
    else:
        for path, info in dataset.arrays.items():
            if around := image_around(info):
                entry = around["multiscales"][0]
                if len(names := multiscales.axis_names(around, entry)) == info.ndim:
                    described[path] = names, entry, entry["datasets"][0], around
    named: dict[str, Node] = {}
    for path, (names, entry, level, metadata) in described.items():
        info = replace(dataset.arrays[path], names=names)
        with contextlib.suppress(*MALFORMED):  # which includes an image that lists no channels
            info = replace(info, placement=placement_of(entry, level, info.placement))
            axis = [each.get("type") for each in entry["axes"]].index("channel")
            labels = [channel.get("label") for channel in metadata["omero"]["channels"]]
            info = with_channel_names(info, axis, labels)
        named[path] = info
    return dataset.updated(named)


def xml_files(dataset: Dataset) -> list[str]:
    """The OME-XML, or its folder, in which Bio-Formats records each image's axes a second time."""
    extras = (name for name, node in dataset.nodes.items() if isinstance(node, Extra))
    return [name for name in extras if leaf(name) in ("OME", "METADATA.ome.xml")]


def described_groups(dataset: Dataset) -> Iterator[tuple[str, Group]]:
    """The groups that may have OME's metadata."""
    return ((name, node) for name, node in dataset.nodes.items() if isinstance(node, Group))


def entries_in(dataset: Dataset) -> Iterator[tuple[str, dict[str, Any], Entry]]:
    """Each image as it is recorded, with its group and all of that group's OME metadata."""
    for name, group in described_groups(dataset):
        metadata = multiscales.split(group.attrs)[0]
        yield from ((name, metadata, entry) for entry in multiscales.entries(metadata))


def level_paths(group: str, entry: Entry) -> list[str]:
    """The path of each level of the image `entry` in `group`, from the largest."""
    return [join(group, level["path"]) for level in entry["datasets"]]


def images(dataset: Dataset) -> Iterator[_Image]:
    """Every image and label."""
    for group, metadata, entry in entries_in(dataset):
        try:
            axes, levels = multiscales.axis_names(metadata, entry), level_paths(group, entry)
            if {dataset.arrays[level].ndim for level in levels} != {len(axes)}:
                raise ValueError("its axes do not match its arrays")
        except MALFORMED as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise OneArrayError(
                f"the OME-Zarr metadata of /{group} cannot follow the axes: {brief(cause)}.",
                "Convert one array alone.",
                group,
                "out.zarr",
            ) from None
        yield _Image(group, axes, levels)


def image_around(info: ArrayInfo) -> dict[str, Any] | None:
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
