"""The lists in which OME-Zarr names levels, axes, labels, wells and fields of view."""

from __future__ import annotations

from typing import Any

from tpose.core.model import leaf
from tpose.core.renaming import Renaming
from tpose.metadata.ome import multiscales
from tpose.metadata.ome.images import MALFORMED

_MEMBERS = {"plate": "wells", "well": "images"}  # the key that lists the groups of each


def rewritten(renaming: Renaming, group: str) -> dict[str, Any]:
    """The attributes of a group that change, since they list nodes or axes."""
    attrs = renaming.dataset.attrs_of(group)
    before, _ = multiscales.split(attrs)
    try:
        metadata = _with_new_names(renaming, group, dict(before))
    except MALFORMED:  # `images` says what is wrong
        return {}
    if metadata == before:
        return {}
    return dict.fromkeys(attrs) | multiscales.with_metadata(attrs, metadata)


def _with_new_names(renaming: Renaming, group: str, metadata: dict[str, Any]) -> dict[str, Any]:
    def kept(members: list[Any]) -> list[Any]:
        paths = ((each, renaming.within(group, each["path"])) for each in members)
        return [{**each, "path": path} for each, path in paths if path]

    def renamed(entry: multiscales.Entry) -> multiscales.Entry:
        entry = {**entry, "datasets": kept(entry["datasets"])}
        if renaming.axes:
            names = (renaming.axes.get(axis["name"], axis["name"]) for axis in entry["axes"])
            entry["axes"] = [{**a, "name": n} for a, n in zip(entry["axes"], names, strict=True)]
        return entry

    if listed := multiscales.entries(metadata):
        metadata["multiscales"] = [entry for entry in map(renamed, listed) if entry["datasets"]]
        if not metadata["multiscales"]:
            del metadata["multiscales"]
    elif leaf(group) == "labels" and isinstance(metadata.get("labels"), list):
        names = (renaming.within(group, name) for name in metadata["labels"])
        metadata["labels"] = list(filter(None, names))
    elif kind := next((key for key in _MEMBERS if key in metadata), None):
        metadata[kind] = {**metadata[kind], _MEMBERS[kind]: kept(metadata[kind][_MEMBERS[kind]])}
    return metadata
