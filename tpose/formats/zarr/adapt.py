"""What Zarr can hold, and how it stores it by default."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from tpose.core.errors import TposeError, UsageError, brief
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, Compression, Dataset, Group, Node, is_dimension, with_groups
from tpose.core.options import SHARDS, ZARR_FORMAT
from tpose.formats.adapting import check_names, fallback_codec
from tpose.formats.base import Losses
from tpose.formats.ml_types import as_bits
from tpose.formats.zarr.attributes import MISSING, NAMES, UNLIMITED, stored_missing, to_json
from tpose.formats.zarr.axis_names import with_usable_names
from tpose.formats.zarr.documents import prepared_array, prepared_group
from tpose.formats.zarr.json_text import escaped
from tpose.formats.zarr.source import ZarrDetails
from tpose.formats.zarr.survey import DOCUMENTS
from tpose.storage.options import Storage, usual_chunks

_DEFAULT_CODEC = Compression("zstd", 3)
_MAX_FILE_NAME = 255  # bytes, on nearly every file system


def adapt(
    dataset: Dataset, version: int, storage: Storage, losses: Losses, remote: bool
) -> Dataset:
    """See `Format.adapt`."""
    check_names(dataset.nodes, "Zarr", lambda part: _is_unusable(part, remote))
    dataset = with_usable_names(dataset, version, losses)
    if storage.shards and version == 2:
        raise UsageError("Zarr 2 has no shards.", f"Add {ZARR_FORMAT(3)}, or leave out {SHARDS}.")
    nodes: dict[str, Node] = {}
    # zarr-python warns of types with no standard yet.
    with warnings.catch_warnings(action="ignore"):
        for name, node in with_groups(dataset.nodes).items():
            if isinstance(node, ArrayInfo):
                nodes[name] = _array(node, name, version, storage, losses, remote)
            elif isinstance(node, Group):
                nodes[name] = _group(node, name, version, dataset, losses)
            elif ZarrDetails.find(node):  # a file that lies in the source's store
                nodes[name] = node
            elif not is_dimension(node):
                losses.metadata.append(f"the {node.kind} {name}")
    return Dataset("zarr", nodes, version)


def _is_unusable(name: str, remote: bool) -> bool:
    """Whether a part of a node's path cannot name a folder in a store."""
    if name in DOCUMENTS or name.startswith(".tpose-") or "\\" in name or escaped(name) != name:
        return True
    return not remote and len(os.fsencode(name)) > _MAX_FILE_NAME


def _attributes(
    attrs: Mapping[str, Any], name: str, version: int, losses: Losses
) -> dict[str, Any]:
    kept, lost = to_json(attrs, name, version)
    losses.metadata.extend(lost)
    return kept


def _array_attributes(info: ArrayInfo, name: str, version: int, losses: Losses) -> dict[str, Any]:
    """The attributes, without those of xarray's own that would keep it from opening the group."""
    attrs = dict(info.attrs)
    if MISSING in attrs:
        attrs[MISSING] = stored_missing(info, version)
        if attrs[MISSING] is None:
            del attrs[MISSING]
            losses.metadata.append(f"the attribute {MISSING} of /{name}")
    if version == 2 and NAMES in attrs and not _is_list_of_axes(attrs[NAMES], info):
        del attrs[NAMES]
        losses.metadata.append(f"the attribute {NAMES} of /{name}")
    return _attributes(attrs, name, version, losses)


def _is_list_of_axes(value: Any, info: ArrayInfo) -> bool:
    is_texts = isinstance(value, list) and all(isinstance(item, str) for item in value)
    return is_texts and len(value) == info.ndim


def _group(group: Group, name: str, version: int, dataset: Dataset, losses: Losses) -> Group:
    attrs = _attributes(group.attrs, name, version, losses)
    consolidated = bool((stored := ZarrDetails.find(group)) and stored.consolidated)
    if not name and "" in dataset.nodes:  # the root of a whole dataset
        if unlimited := _unlimited_axes(dataset):
            attrs[UNLIMITED] = unlimited
        if dataset.format != "zarr":  # xarray looks for consolidated metadata first
            consolidated = any(any(info.names) for info in dataset.arrays.values())
    return prepared_group(name, attrs, version, consolidated=consolidated)


def _unlimited_axes(dataset: Dataset) -> list[str]:
    found = {
        name
        for info in dataset.arrays.values()
        if info.limits
        for name, limit in zip(info.names, info.limits, strict=True)
        if name and limit is None
    }
    return sorted(found)


def _array(
    info: ArrayInfo, name: str, version: int, storage: Storage, losses: Losses, remote: bool
) -> ArrayInfo:
    info = as_bits(info, losses) if info.type_name else info
    attrs = _array_attributes(info, name, version, losses)
    info = _with_storage(
        _with_storable_type(info, name, version, losses), name, version, storage, losses
    )
    try:
        return prepared_array(info, name, attrs, version, remote=remote)
    except (ValueError, TypeError, KeyError, NotImplementedError) as error:
        raise _refusal(info, name, version, "Write HDF5 or .npy instead.") from error


def _refusal(info: ArrayInfo, name: str, version: int, remedy: str) -> TposeError:
    subject = name or "the array"
    return TposeError(
        f"Zarr {version} cannot hold {subject}, of type {brief(info.type_label)}.", remedy
    )


def _with_storable_type(info: ArrayInfo, name: str, version: int, losses: Losses) -> ArrayInfo:
    """Give an array a type that Zarr has, or refuse it if its values would change."""
    dtype = info.dtype
    if dtype.hasobject:
        if info.marks.get("vlen") not in (str, bytes):
            raise _refusal(info, name, version, "Write HDF5 instead.")
        if isinstance(info.fill, str) and escaped(info.fill) != info.fill:
            losses.metadata.append(f"the fill value of /{name}, which is not UTF-8")
            return replace(info, fill=None)
        return info
    if "enum" in info.marks:
        losses.metadata.append(f"the enumeration names of /{name}")
    dtype = np.lib.format.drop_metadata(dtype)
    if dtype.names:
        from numpy.lib.recfunctions import repack_fields  # it imports all of numpy.ma

        if version == 3 and dtype != dtype.newbyteorder("<"):
            raise _refusal(info, name, 3, f"It has no big-endian records: use {ZARR_FORMAT(2)}.")
        if (packed := repack_fields(dtype, recurse=True)) != dtype:
            losses.metadata.append(f"the padding between the fields of /{name}")
            dtype = packed
    elif version == 3 and dtype.kind not in "iufc":
        dtype = dtype.newbyteorder("<")
    if isinstance(info.fill, bytes) and info.fill:
        info = replace(info, fill=np.frombuffer(info.fill, info.dtype).astype(dtype).tobytes())
    return replace(info, dtype=dtype)


def _with_storage(
    info: ArrayInfo, name: str, version: int, storage: Storage, losses: Losses
) -> ArrayInfo:
    """Give an array the chunks, shards and codec that this version of Zarr can hold."""
    codec = _codec(info, name, version, storage, losses)
    shardable = info.dtype.kind != "V"  # zarr-python fails to read shards of records or raw bytes
    if storage.shards and info.shards and not shardable:
        raise _refusal(
            info, name, version, f"zarr-python cannot shard records or opaque items: drop {SHARDS}."
        )
    shards = info.shards if version == 3 and shardable else None
    chunks = (info.chunks or usual_chunks(info)) if info.ndim else None
    return replace(info, chunks=chunks, shards=shards, compression=codec, limits=None)


def _codec(
    info: ArrayInfo, name: str, version: int, storage: Storage, losses: Losses
) -> Compression:
    codec = info.compression or _DEFAULT_CODEC
    if codec.name == "lz4":
        codec = Compression("blosc-lz4", 5, int(info.dtype.itemsize > 1), codec.checksum)
        if storage.compress:
            losses.warn("not every reader of Zarr has bare lz4, so blosc-lz4 is written.")
    blosc = codec.name.startswith("blosc-") and codec.name != "blosc-snappy"
    readable = blosc or codec.name in ("none", "gzip", "zstd")
    codec = fallback_codec(codec, readable, _DEFAULT_CODEC, name, losses)
    # Zarr's standard has a shuffle only within Blosc, and a checksum only in version 3.
    return replace(
        codec, shuffle=codec.shuffle if blosc else 0, checksum=codec.checksum and version == 3
    )
