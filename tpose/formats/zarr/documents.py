"""Creates a target's metadata documents with zarr-python, in memory, to be written last.

zarr-python would copy large attributes several times over, so it is given a placeholder for each
node's attributes. `document_pieces` puts the real ones in while a document is written.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numcodecs
import numpy as np
import zarr
from zarr.dtype import VariableLengthBytes
from zarr.storage import MemoryStore

from tpose.core.frozen import frozen
from tpose.core.model import ArrayInfo, Compression, Details, Group
from tpose.formats.zarr import attributes
from tpose.formats.zarr.attributes import MISSING, NAMES
from tpose.formats.zarr.json_text import object_members
from tpose.formats.zarr.layout import SHUFFLES, ChunkLayout, layout_of
from tpose.formats.zarr.source import ZarrDetails

_MAX_BLOSC_ITEM = 255
# The placeholder's key is NUL, which no node's name can hold. Its value is the node's path.
_PLACEHOLDER = re.compile(r'(?<=\{)(\s*)"\\u0000": ("(?:[^"\\]|\\.)*")')


@frozen
class Prepared(Details):
    """A node of the target: its documents by file name, and how its chunks are written."""

    documents: dict[str, bytes]
    attrs: Mapping[str, Any]
    consolidated: bool = False
    metadata: Any = None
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


def _placeholder(name: str, attrs: Mapping[str, Any]) -> dict[str, Any]:
    return {"\0": name} if attrs else {}


def prepared_group(name: str, attrs: dict[str, Any], version: Any, *, consolidated: bool) -> Group:
    """A group whose details are `Prepared`."""
    buffers: dict[str, Any] = {}
    zarr.create_group(
        MemoryStore(buffers), zarr_format=version, attributes=_placeholder(name, attrs)
    )
    return Group(attrs, Prepared(_as_bytes(buffers), attrs, consolidated))


def prepared_array(
    info: ArrayInfo, name: str, attrs: dict[str, Any], version: Any, *, remote: bool
) -> ArrayInfo:
    """An array whose details are `Prepared`. Raises a built-in error for a type that Zarr lacks."""
    dtype = info.dtype
    if version == 3:
        arguments = _version_3(info)
    else:
        arguments, attrs = _version_2(info, name, attrs)
    buffers: dict[str, Any] = {}
    zarr.create_array(
        MemoryStore(buffers),
        shape=info.shape,
        dtype=(str if info.is_text else VariableLengthBytes()) if dtype.hasobject else dtype,
        chunks=info.chunks or (),
        shards=info.shards,
        zarr_format=version,
        attributes=_placeholder(name, attrs),
        **arguments,
    )
    # Use the fill value as it reads back, since the metadata cannot hold a NaN's payload.
    array = zarr.open_array(MemoryStore(buffers), mode="r", zarr_format=version)
    fill = array.fill_value
    if not dtype.hasobject:
        if array.dtype.newbyteorder("<") != dtype.newbyteorder("<"):
            raise ValueError("the type would change")
        fill = None if fill is None else np.array(fill, dtype).tobytes()
    documents = _as_bytes(buffers)
    document = json.loads(documents["zarr.json" if version == 3 else ".zarray"])
    layout = layout_of(document, _item_size(info))
    prepared = Prepared(documents, attrs, metadata=array.metadata, layout=layout, remote=remote)
    return replace(info, fill=fill, details=prepared)


def _version_3(info: ArrayInfo) -> dict[str, Any]:
    """The arguments of `create_array` that are particular to Zarr 3."""
    fill, missing = _fill(info), attributes.missing_item(info.attrs, info.dtype)
    if info.fill is None:
        fill = missing
    if fill is None and not info.dtype.hasobject:
        fill = np.zeros(1, info.dtype)[0]
    arguments = {
        "fill_value": fill,
        "dimension_names": list(info.names) if any(info.names) else None,
        "compressors": _compressors_3(info) or None,
    }
    if info.dtype.byteorder == ">":
        arguments["serializer"] = {"name": "bytes", "configuration": {"endian": "big"}}
    if source_details := _source_details(info, 3):
        arguments["chunk_key_encoding"] = source_details.document["chunk_key_encoding"]
    return arguments


def _version_2(
    info: ArrayInfo, name: str, attrs: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments for Zarr 2, and the attributes with xarray's list of axes.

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
    nested = info.nested_keys or (
        source_details and source_details.document.get("dimension_separator") == "/"
    )
    arguments = {
        "fill_value": fill,
        "compressors": _compressor_2(info),
        "chunk_key_encoding": {"name": "v2", "separator": "/" if nested else "."},
    }
    return arguments, attrs


def _records_names(info: ArrayInfo, name: str, source_details: ZarrDetails | None) -> bool:
    """Whether a Zarr 2 array gets xarray's list of axes, which a scalar needs too."""
    if source_details is None or NAMES in source_details.attrs:
        return any(info.names) or not info.ndim
    # The axes of a level of an OME-Zarr 0.4 image are named by its group, so none are added.
    is_level = not info.named_by_user and name and (info.nested_keys or name == source_details.key)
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


def _compressor_2(info: ArrayInfo) -> Any:
    assert info.compression
    name, settings = _settings(info.compression)
    before = stored.layout if (stored := ZarrDetails.find(info)) else None
    if name == "gzip" and before and "zlib" in before.names:  # the same but for its framing
        name = "zlib"
    return None if name == "none" else numcodecs.get_codec({"id": name, **settings})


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


def _as_bytes(buffers: dict[str, Any]) -> dict[str, bytes]:
    return {key: value.to_bytes() for key, value in buffers.items()}
