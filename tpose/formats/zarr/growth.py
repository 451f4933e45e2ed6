"""Plans how a store grows in place: the store of the tails, and the edits of the metadata.

An array of 365 steps in chunks of 30 gets 10 more. Its tail is the steps from 360 to 375, in the
same chunks and codecs, and chunk 0 of the tail becomes chunk 12 of the array. See
`publish/growth.py` for the order in which that happens.
"""

from __future__ import annotations

import functools
import itertools
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

from tpose.core.box import Box, Shape, corner, shape_of
from tpose.core.encoding import encode_text
from tpose.core.errors import TposeError, changed_while_read
from tpose.core.model import ArrayInfo, Dataset, Extra, Group, Node, ancestors, join, with_groups
from tpose.core.options import CONCAT
from tpose.core.sizes import ceil_div
from tpose.formats.zarr.attributes import to_json
from tpose.formats.zarr.consolidated import consolidated
from tpose.formats.zarr.documents import Prepared, prepared_group
from tpose.formats.zarr.grid import grid_of
from tpose.formats.zarr.source import ZarrDetails
from tpose.formats.zarr.spelling import standard_spellings
from tpose.publish.growth import Edit, Growth, document_text


def grown(
    folder: str, old: Dataset, tails: Mapping[str, Box], before: Dataset, after: Dataset
) -> tuple[Dataset, dict[str, str], Growth]:
    """See `StoreFormat.grown`."""
    keys = {path: ZarrDetails.of(old.arrays[path]).key for path in tails}
    staged = {keys[path]: _tail(folder, old.arrays[path], box) for path, box in tails.items()}
    nodes: dict[str, Node] = {
        key: node if key in staged else prepared_group(key, {}, old.version, consolidated=False)
        for key, node in with_groups(staged).items()
    }
    documents = _Documents(folder, old.version or 3)
    for key, attrs in _changed_attributes(folder, before, after, documents.version):
        documents.set_attributes(key, attrs)
    for path, box in tails.items():
        documents.set_shape(keys[path], old.arrays[path].shape, [side.stop for side in box])
    starts = {keys[path]: corner(box) for path, box in tails.items()}
    edits = documents.edits(old if len(tails) > 1 else None)
    objects = functools.partial(_objects, staged, starts)
    return Dataset("zarr", nodes, old.version), keys, Growth(objects, edits)


def _cannot(folder: str, cause: str) -> TposeError:
    remedy = f"Join it and the sources into a new target, with {CONCAT}."
    return TposeError(f"{folder} cannot grow in place, since {cause}.", remedy)


def _tail(folder: str, info: ArrayInfo, box: Box) -> ArrayInfo:
    """An adapted array that is stored exactly as `info` is."""
    details = ZarrDetails.of(info)
    layout, array, document = details.layout, details.header, details.document
    assert layout
    assert array
    is_usual_shard = not layout.index_at_start and layout.index_type == "<u8"
    if layout.steps is None or layout.order != tuple(range(info.ndim)) or not is_usual_shard:
        codecs = ", ".join(layout.names) or "Fortran order"
        raise _cannot(
            folder, f"tpose reads the chunks of /{details.key} ({codecs}) but writes others"
        )
    if not grid_of(document, array).is_regular:
        raise _cannot(folder, f"the chunks of /{details.key} differ in shape")
    first = (0,) * info.ndim
    keys = array.spell(first), *(each(first) for each in standard_spellings(info.ndim).values())
    found = [os.path.isfile(os.path.join(folder, details.key, key)) for key in keys]
    if any(found) and not found[0]:
        raise _cannot(folder, f"the chunks of /{details.key} are not named as its metadata says")
    own = {key: value for key, value in document.items() if key != "attributes"}
    name = "zarr.json" if own["zarr_format"] == 3 else ".zarray"
    if name == ".zarray":
        del own["node_type"]
    text = json.dumps(own | {"shape": shape_of(box)}).encode()
    return ArrayInfo(
        shape_of(box),
        array.dtype if info.type_name else info.dtype,
        info.names,
        chunks=info.chunks,
        shards=info.shards,
        compression=info.compression,
        fill=info.fill,
        item_bytes=info.item_bytes,
        details=Prepared({name: text}, {}, spell=array.spell, layout=layout),
    )


def _objects(
    tails: Mapping[str, ArrayInfo], starts: Mapping[str, Shape]
) -> Iterator[tuple[str, str]]:
    for key, info in tails.items():
        spell, sizes = Prepared.of(info).spell, info.shards or info.chunks or ()
        shift = [start // size for start, size in zip(starts[key], sizes, strict=True)]
        for index in itertools.product(*map(range, map(ceil_div, info.shape, sizes))):
            moved = tuple(map(sum, zip(index, shift, strict=True)))
            yield join(key, spell(index)), join(key, spell(moved))


def _changed_attributes(
    folder: str, before: Dataset, after: Dataset, version: int
) -> Iterator[tuple[str, dict[str, Any]]]:
    """By node, the attributes that the join has changed. None stands for one that has gone."""
    if odd := sorted(before.nodes.keys() ^ after.nodes.keys()):
        raise _cannot(folder, f"{odd[0]} would have to be written anew")
    for key, node in after.nodes.items():
        if isinstance(node, Extra):
            continue
        mine, theirs = (_json(getattr(d.nodes[key], "attrs", {}), version) for d in (before, after))
        names = (n for n in mine | theirs if json.dumps(mine.get(n)) != json.dumps(theirs.get(n)))
        if changes := {name: theirs.get(name) for name in names}:
            yield key, changes


def _json(attrs: Mapping[str, Any], version: int) -> dict[str, Any]:
    kept = to_json(attrs, "", version)[0]
    return {k: value.tolist() if hasattr(value, "tolist") else value for k, value in kept.items()}


class _Documents:
    """The metadata documents of a store as they are edited, each with its consolidated copies."""

    def __init__(self, folder: str, version: int) -> None:
        self._folder, self.version = folder, version
        self._texts: dict[str, str | None] = {}
        self._parsed: dict[str, Any] = {}
        self._edited: dict[str, None] = {}

    def _document(self, key: str) -> Any:
        if key not in self._texts:
            text = self._texts[key] = document_text(self._folder, key)
            self._parsed[key] = json.loads((text or "{}").removeprefix("\ufeff"))
        return self._parsed[key]

    def _copies(self, node: str, name: str) -> Iterator[Any]:
        """A node's document, whose file has this `name` in Zarr 2, and then the copies of it."""
        is_3 = self.version == 3
        key = join(node, "zarr.json" if is_3 else name)
        self._edited[key] = None
        yield self._document(key)
        for group in ancestors(node) if is_3 else (*ancestors(node), node):
            holder = join(group, "zarr.json" if is_3 else ".zmetadata")
            document = self._document(holder)
            copies = (document.get("consolidated_metadata") or {} if is_3 else document).get(
                "metadata", {}
            )
            if (inner := (node if is_3 else key).removeprefix(group).lstrip("/")) in copies:
                self._edited[holder] = None
                yield copies[inner]

    def set_attributes(self, node: str, changes: Mapping[str, Any]) -> None:
        for document in self._copies(node, ".zattrs"):
            attrs = document.setdefault("attributes", {}) if self.version == 3 else document
            attrs.update(changes)
            for name in (name for name, value in changes.items() if value is None):
                del attrs[name]

    def set_shape(self, node: str, old: Shape, shape: list[int]) -> None:
        for number, document in enumerate(self._copies(node, ".zarray")):
            if not number and document.get("shape") != list(old):
                raise changed_while_read(self._folder)
            document["shape"] = shape

    def edits(self, group: Dataset | None) -> tuple[Edit, ...]:
        """The deepest document first. The arrays of a `group` must all seem to grow at once.

        They do to readers that prefer consolidated metadata, as xarray does. So a group that has
        none gets a copy of its old metadata for as long as the edits take.
        """
        keys = sorted(self._edited, key=lambda key: (-key.count("/"), key.endswith(".zmetadata")))
        edits = [Edit(k, self._texts[k], json.dumps(self._parsed[k], indent=2)) for k in keys]
        root = group.nodes.get("") if group else None
        if not group or not isinstance(root, Group) or ZarrDetails.of(root).consolidated:
            return tuple(edits)
        key = "zarr.json" if self.version == 3 else ".zmetadata"
        original, copy = document_text(self._folder, key), self._consolidated(group)
        final = next((edit.after for edit in edits if edit.key == key), original)
        others = (edit for edit in edits if edit.key != key)
        return Edit(key, original, copy), *others, Edit(key, copy, final)

    def _consolidated(self, group: Dataset) -> str:
        names = ("zarr.json",) if self.version == 3 else (".zgroup", ".zarray", ".zattrs")
        nodes = (path for path, node in group.nodes.items() if not isinstance(node, Extra))
        keys = (join(path, name) for path in nodes for name in names)
        documents = {
            each: encode_text(text)
            for each in keys
            if (text := document_text(self._folder, each)) is not None
        }
        return consolidated(documents, "", self.version)[1].decode()
