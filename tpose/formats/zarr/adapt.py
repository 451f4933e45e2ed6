"""What Zarr can hold, and how it stores it by default."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.recfunctions import repack_fields

from tpose.core.errors import TposeError, UsageError, brief
from tpose.core.model import ArrayInfo, Compression, Dataset, Group, Node, with_groups
from tpose.core.storage import Storage, usual_chunks
from tpose.formats.base import Losses, check_names, fallback_codec
from tpose.formats.zarr.attributes import MISSING, UNLIMITED, to_json
from tpose.formats.zarr.documents import prepared_array, prepared_group
from tpose.formats.zarr.source import DOCUMENTS, Origin

_USUAL = Compression("zstd", 3)


def adapt(
    dataset: Dataset, version: int, storage: Storage, losses: Losses, remote: bool
) -> Dataset:
    """See `Format.adapt`."""
    check_names(dataset.nodes, "Zarr", lambda part: part in DOCUMENTS or "\\" in part)
    if storage.shards and version == 2:
        raise UsageError("Zarr 2 has no shards.", "Add --zarr-format 3, or leave out --shards.")
    nodes: dict[str, Node] = {}
    with warnings.catch_warnings(action="ignore"):  # that a type has no standard yet
        for name, node in with_groups(dataset.nodes).items():
            if isinstance(node, ArrayInfo):
                nodes[name] = _array(node, name, version, storage, losses, remote)
            elif isinstance(node, Group):
                nodes[name] = _group(node, name, version, dataset, losses)
            elif isinstance(node.origin, Origin):  # a file that lies in the source's store
                nodes[name] = node
            elif node.kind != "dimension":
                losses.metadata.append(f"the {node.kind} {name}")
    return Dataset("zarr", nodes, version)


def _attributes(node: ArrayInfo | Group, name: str, losses: Losses) -> dict[str, Any]:
    attrs, lost = to_json(node.attrs)
    losses.metadata.extend(f"the attribute {key} of /{name}" for key in lost)
    return attrs


def _group(group: Group, name: str, version: int, dataset: Dataset, losses: Losses) -> Group:
    attrs = _attributes(group, name, losses)
    consolidated = isinstance(group.origin, Origin) and group.origin.consolidated
    if not name and "" in dataset.nodes:  # the root of a whole dataset
        if unlimited := _unlimited_axes(dataset):
            attrs[UNLIMITED] = unlimited
        if dataset.format != "zarr":  # xarray looks for consolidated metadata first
            consolidated = any(any(info.names) for info in dataset.arrays.values())
    return prepared_group(attrs, version, consolidated=consolidated)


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
    attrs = _attributes(info, name, losses)
    # In Zarr 3, xarray rejects a missing value for strings.
    if version == 3 and info.dtype.hasobject and attrs.pop(MISSING, None) is not None:
        losses.metadata.append(f"the attribute {MISSING} of /{name}")
    info = _stored(_typed(info, name, version, losses), name, version, storage, losses)
    try:
        return prepared_array(info, name, attrs, version, remote=remote)
    except (ValueError, TypeError, KeyError, NotImplementedError) as error:
        raise _refusal(info, name, version, "Write HDF5 or .npy instead.") from error


def _refusal(info: ArrayInfo, name: str, version: int, remedy: str) -> TposeError:
    subject = name or "the array"
    return TposeError(
        f"Zarr {version} cannot hold {subject}, of type {brief(info.type_label)}.", remedy
    )


def _typed(info: ArrayInfo, name: str, version: int, losses: Losses) -> ArrayInfo:
    dtype = info.dtype
    if dtype.hasobject:
        if info.marks.get("vlen") not in (str, bytes):
            raise _refusal(info, name, version, "Write HDF5 instead.")
        return info
    if "enum" in info.marks:
        losses.metadata.append(f"the enumeration names of /{name}")
    dtype = np.lib.format.drop_metadata(dtype)
    if info.type_name:
        dtype = np.dtype(f"<u{dtype.itemsize}")
        losses.metadata.append(f"the type {info.type_name} (its bits are written as {dtype})")
        return replace(info, dtype=dtype, type_name=None)
    if dtype.names:
        if version == 3 and dtype != dtype.newbyteorder("<"):
            raise _refusal(info, name, 3, "It has no big-endian records: use --zarr-format 2.")
        if (packed := repack_fields(dtype, recurse=True)) != dtype:
            losses.metadata.append(f"the padding between the fields of /{name}")
            dtype = packed
    elif version == 3 and dtype.kind not in "iufc":
        dtype = dtype.newbyteorder("<")
    if isinstance(info.fill, bytes) and info.fill:
        info = replace(info, fill=np.frombuffer(info.fill, info.dtype).astype(dtype).tobytes())
    return replace(info, dtype=dtype)


def _stored(
    info: ArrayInfo, name: str, version: int, storage: Storage, losses: Losses
) -> ArrayInfo:
    codec = _codec(info, name, version, storage, losses)
    if info.dtype.names and storage.shards:
        raise _refusal(info, name, version, "zarr-python cannot shard records: drop --shards.")
    shards = info.shards if version == 3 and not info.dtype.names else None
    chunks = (info.chunks or usual_chunks(info)) if info.ndim else None
    return replace(info, chunks=chunks, shards=shards, compression=codec, limits=None)


def _codec(
    info: ArrayInfo, name: str, version: int, storage: Storage, losses: Losses
) -> Compression:
    codec = info.compression or _USUAL
    if codec.name == "lz4":
        codec = Compression("blosc-lz4", 5, int(info.dtype.itemsize > 1), codec.checksum)
        if storage.compress:
            losses.warn("not every reader of Zarr has bare lz4, so blosc-lz4 is written.")
    blosc = codec.name.startswith("blosc-") and codec.name != "blosc-snappy"
    readable = blosc or codec.name in ("none", "gzip", "zstd")
    codec = fallback_codec(codec, readable, _USUAL, name, losses)
    # Zarr's standard has a shuffle only within Blosc, and a checksum only in version 3.
    return replace(
        codec, shuffle=codec.shuffle if blosc else 0, checksum=codec.checksum and version == 3
    )
