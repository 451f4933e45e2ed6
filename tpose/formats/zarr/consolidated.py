"""Consolidated metadata: a group's copy of all the documents below it."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

from tpose.core.model import ancestors, join, leaf, parent
from tpose.storage.stores import Store


def consolidated(documents: Mapping[str, bytes], group: str, version: Any) -> tuple[str, bytes]:
    """The key and the text of the document that holds a group's copy of `documents`."""
    prefix = f"{group}/" if group else ""
    # zarr-python wants the members of each group side by side.
    keys = sorted(
        (key.removeprefix(prefix) for key in documents if key.startswith(prefix)),
        key=lambda key: (key.count("/"), parent(parent(key)), key.casefold()),
    )
    marks = ("zarr.json", ".zgroup")
    groups = {parent(key) for key in keys if leaf(key) in marks}
    # A folder with no document is no group to zarr-python, and hides what lies in it.
    reached = (key for key in keys if groups.issuperset(ancestors(parent(key))))
    copies = {key: json.loads(documents[prefix + key]) for key in reached}
    if version == 2:
        whole = {"metadata": copies, "zarr_consolidated_format": 1}
        return join(group, ".zmetadata"), json.dumps(whole).encode()
    own = copies.pop("zarr.json")
    members = {
        parent(key): copy | _inline({}) if copy["node_type"] == "group" else copy
        for key, copy in copies.items()
    }
    return join(group, "zarr.json"), json.dumps(own | _inline(members), indent=2).encode()


def _inline(members: dict[str, Any]) -> dict[str, Any]:
    copy = {"kind": "inline", "must_understand": False, "metadata": members}
    return {"consolidated_metadata": copy}


def listed_nodes(store: Store, group: str, document: dict[str, Any]) -> set[str] | None:
    """The paths of the nodes that a group's copy names, or None if the group has no copy."""
    if document["zarr_format"] == 3:
        return set(_members(group, document)) if document.get("consolidated_metadata") else None
    if (text := store.get(join(group, ".zmetadata"))) is None:
        return None
    return {join(group, parent(key)) for key in json.loads(bytes(text))["metadata"] if "/" in key}


def _members(group: str, document: dict[str, Any]) -> Iterator[str]:
    for name, member in (document.get("consolidated_metadata") or {}).get("metadata", {}).items():
        yield join(group, name)
        yield from _members(join(group, name), member)
