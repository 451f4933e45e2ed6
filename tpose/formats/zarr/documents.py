"""Creates a target's metadata documents in memory, to be written last.

They are the documents that zarr-python would write, and that library spells the unusual types.
Attributes may be large, so a document has a placeholder for them. `document_pieces` puts the real
ones in while the document is written.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tpose.core.box import Shape
from tpose.core.frozen import frozen, replace
from tpose.core.model import ArrayInfo, Compression, Details, Group
from tpose.formats.zarr import attributes
from tpose.formats.zarr.attributes import MISSING, NAMES
from tpose.formats.zarr.grid import regular
from tpose.formats.zarr.header import TYPES, Header, fill_as_json, plain_bytes, usual_header
from tpose.formats.zarr.json_text import object_members
from tpose.formats.zarr.layout import SHARDING, SHUFFLES, ChunkLayout, layout_of
from tpose.formats.zarr.source import ZarrDetails
from tpose.formats.zarr.spelling import Spell, Spelling

_MAX_BLOSC_ITEM = 255
_USUAL_KEYS = Spelling(prefixed=True, separator="/")
# The placeholder's key is NUL, which no node's name can hold. Its value is the node's path.
_PLACEHOLDER = re.compile(r'(?<=\{)(\s*)"\\u0000": ("(?:[^"\\]|\\.)*")')


@frozen
class Prepared(Details):
    """A node of the target: its documents by file name, and how its chunks are written."""

    documents: dict[str, bytes]
    attrs: Mapping[str, Any]
    consolidated: bool = False
    spell: Spell = _USUAL_KEYS
    layout: ChunkLayout | None = None
    remote: bool = False

    @property
    def array_layout(self) -> ChunkLayout:
        """The layout, which only a group lacks."""
        assert self.layout is not None
        return self.layout


def document_pieces(document: bytes, nodes: Mapping[str, Prepared], version: Any) -> Iterator[str]:
    """A document's text, with the attributes of `nodes` in place of their placeholders."""
    text, done = document.decode(), 0
    for found in _PLACEHOLDER.finditer(text):
        yield text[done : found.start()]
        attrs = nodes[json.loads(found[2])].attrs
        yield from object_members(attrs, found[1], finite_only=version == 3)
        done = found.end()
    yield text[done:]


def _documents(
    document: dict[str, Any], kind: str, name: str, attrs: Mapping[str, Any]
) -> dict[str, bytes]:
    """The files of a node, whose `kind` is "array" or "group"."""
    placeholder = {"\0": name} if attrs else {}
    files = {f".z{kind}": document, ".zattrs": placeholder}
    if document["zarr_format"] == 3:
        files = {"zarr.json": document | {"attributes": placeholder, "node_type": kind}}
    return {file: json.dumps(content, indent=2).encode() for file, content in files.items()}


def prepared_group(name: str, attrs: dict[str, Any], version: Any, *, consolidated: bool) -> Group:
    """A group whose details are `Prepared`."""
    documents = _documents({"zarr_format": version}, "group", name, attrs)
    return Group(attrs, Prepared(documents, attrs, consolidated))


def prepared_array(
    info: ArrayInfo, name: str, attrs: dict[str, Any], version: Any, *, remote: bool
) -> ArrayInfo:
    """An array whose details are `Prepared`. Raises a built-in error for a type that Zarr lacks."""
    dtype = info.dtype
    document, attrs = (_version_3(info), attrs) if version == 3 else _version_2(info, name, attrs)
    if (header := usual_header(document)) is None:
        from tpose.formats.zarr.library import array_in_memory

        header = Header.of(array_in_memory(document, {}))
    # Use the fill value as it reads back, since the metadata cannot hold a NaN's payload.
    fill = header.fill_value
    if not dtype.hasobject:
        if header.dtype.newbyteorder("<") != dtype.newbyteorder("<"):
            raise ValueError("the type would change")
        fill = None if fill is None else np.array(fill, dtype).tobytes()
    documents = _documents(document, "array", name, attrs)
    layout = layout_of(document, _item_size(info))
    prepared = Prepared(documents, attrs, spell=header.spell, layout=layout, remote=remote)
    return replace(info, fill=fill, details=prepared)


def _typed(info: ArrayInfo, fill: Any, version: int) -> dict[str, Any]:
    """The fields of a document that say what an item is, and how it becomes bytes."""
    dtype = info.dtype
    if dtype.str not in TYPES[2]:
        from tpose.formats.zarr.library import scalar_document

        return scalar_document(info, fill, version)
    fields = {"zarr_format": version, "fill_value": fill_as_json(fill, dtype)}
    if version == 2:
        return fields | {"dtype": dtype.str, "order": "C", "filters": None}
    endian = "big" if dtype.byteorder == ">" else "little"
    codec = plain_bytes(endian) if dtype.itemsize > 1 else {"name": "bytes"}
    return fields | {
        "node_type": "array",
        "data_type": dtype.name,
        "codecs": [codec],
        "storage_transformers": [],
    }


def _version_3(info: ArrayInfo) -> dict[str, Any]:
    """The document of an array in Zarr 3."""
    fill, missing = _fill(info), attributes.missing_item(info.attrs, info.dtype)
    if info.fill is None:
        fill = missing
    if fill is None and not info.dtype.hasobject:
        fill = np.zeros(1, info.dtype)[0]
    typed, chunks = _typed(info, fill, 3), _whole_numbers(info.chunks)
    codecs = [*typed["codecs"], *_compressors_3(info)]
    if info.shards:
        settings = {
            "chunk_shape": chunks,
            "codecs": codecs,
            "index_codecs": [plain_bytes("little"), {"name": "crc32c"}],
            "index_location": "end",
        }
        codecs = [{"name": SHARDING, "configuration": settings}]
    encoding = {"name": "default", "configuration": {"separator": "/"}}
    if source_details := _source_details(info, 3):
        encoding = source_details.document["chunk_key_encoding"]
    grid = regular(_whole_numbers(info.shards) or chunks)
    stored = {"shape": _whole_numbers(info.shape), "chunk_grid": grid, "codecs": codecs}
    names = {"dimension_names": list(info.names)} if any(info.names) else {}
    return typed | stored | names | {"chunk_key_encoding": _spelled_out(encoding)}


def _spelled_out(encoding: dict[str, Any]) -> dict[str, Any]:
    """A standard encoding of keys with its separator, which not every reader supplies."""
    if (usual := {"default": "/", "v2": "."}.get(encoding["name"])) is None:
        return encoding
    separator = encoding.get("configuration", {}).get("separator", usual)
    return {"name": encoding["name"], "configuration": {"separator": separator}}


def _whole_numbers(extents: Shape | None) -> list[int]:
    return [int(extent) for extent in extents or ()]


def _version_2(
    info: ArrayInfo, name: str, attrs: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The document of an array in Zarr 2, and the attributes with xarray's list of axes.

    xarray masks the fill value of an array that has that list.
    """
    source_details, attrs = _source_details(info, 2), dict(attrs)
    fill, missing = _fill(info), attributes.missing_item(info.attrs, info.dtype)
    if _records_names(info, name, source_details):
        attrs[NAMES] = [axis or f"dim_{number}" for number, axis in enumerate(info.names)]
    if missing is not None and not (source_details and MISSING in source_details.attrs):
        attrs.pop(MISSING, None)
    # xarray opens only groups, so it never sees a root array.
    newly_masked = NAMES in attrs and name and source_details and NAMES not in source_details.attrs
    if source_details is None or newly_masked:
        is_nan = info.dtype.kind in "fc" and fill is not None and np.isnan(fill)
        if missing is not None or (NAMES in attrs and not is_nan):
            fill = missing
    # OME-Zarr 0.4 wants the chunks of its levels in folders.
    nested = info.is_level or (
        source_details and source_details.document.get("dimension_separator") == "/"
    )
    document = _typed(info, fill, 2) | {
        "shape": _whole_numbers(info.shape),
        "chunks": _whole_numbers(info.chunks),
        "dimension_separator": "/" if nested else ".",
        "compressor": _compressor_2(info),
    }
    return document, attrs


def _records_names(info: ArrayInfo, name: str, source_details: ZarrDetails | None) -> bool:
    """Whether a Zarr 2 array gets xarray's list of axes, which a scalar needs too."""
    if source_details is None or NAMES in source_details.attrs:
        return any(info.names) or not info.ndim
    # The axes of a level of an OME-Zarr 0.4 image are named by its group, so none are added.
    is_level = not info.named_by_user and name and (info.is_level or name == source_details.key)
    return any(info.names) and not is_level


def _source_details(info: ArrayInfo, version: int) -> ZarrDetails | None:
    """The details of the source's array, if that is Zarr of the same version."""
    stored = ZarrDetails.find(info)
    return stored if stored and stored.document["zarr_format"] == version else None


def _fill(info: ArrayInfo) -> Any:
    """The fill value as zarr-python takes it."""
    if info.dtype.hasobject or not isinstance(info.fill, bytes) or not info.fill:
        return info.fill
    return np.frombuffer(info.fill, info.dtype)[0]


def _item_size(info: ArrayInfo) -> int:
    """An item's size as the codecs see it. Items of variable length are a stream of bytes."""
    return 1 if info.dtype.hasobject else info.dtype.itemsize


def _settings(codec: Compression) -> tuple[str, dict[str, Any]]:
    """A codec's name and settings, as Zarr 2 spells them."""
    name, _, inner = codec.name.partition("-")
    if name != "blosc":
        return name, {"level": codec.level}
    return name, {"cname": inner, "clevel": codec.level, "shuffle": codec.shuffle, "blocksize": 0}


def _compressor_2(info: ArrayInfo) -> dict[str, Any] | None:
    assert info.compression
    name, settings = _settings(info.compression)
    before = stored.layout if (stored := ZarrDetails.find(info)) else None
    if name == "gzip" and before and "zlib" in before.names:  # the same but for its framing
        name = "zlib"
    return None if name == "none" else {"id": name, **settings}


def _compressors_3(info: ArrayInfo) -> list[dict[str, Any]]:
    assert info.compression
    name, settings = _settings(info.compression)
    if name == "blosc":
        size = _item_size(info)
        settings["shuffle"] = SHUFFLES[settings["shuffle"]]
        settings["typesize"] = size if size <= _MAX_BLOSC_ITEM else 1
    elif name == "zstd":
        settings["checksum"] = False
    chain: list[dict[str, Any]] = (
        [] if name == "none" else [{"name": name, "configuration": settings}]
    )
    return [*chain, {"name": "crc32c"}] if info.compression.checksum else chain
