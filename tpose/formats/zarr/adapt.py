"""What Zarr can hold. zarr-python makes each node's documents, in memory, to be written last."""

from __future__ import annotations

import json
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numcodecs
import numpy as np
import zarr
from numpy.lib.recfunctions import repack_fields
from zarr.storage import MemoryStore

from tpose.core.errors import TposeError, UsageError, brief
from tpose.core.model import ArrayInfo, Compression, Dataset, Extra, Group, Node, with_groups
from tpose.core.storage import Storage, usual_chunks
from tpose.formats.base import Losses, check_names, fallback_codec
from tpose.formats.zarr import attributes
from tpose.formats.zarr.attributes import MISSING, NAMES, UNLIMITED
from tpose.formats.zarr.layout import SHUFFLES, Layout, layout_of
from tpose.formats.zarr.source import DOCUMENTS, Origin

_USUAL = Compression("zstd", 3)


@dataclass(frozen=True)
class Prepared:
    """A node of the target: its documents by file name, and how its chunks are written."""

    documents: dict[str, bytes]
    consolidated: bool = False
    metadata: Any = None
    layout: Layout | None = None
    remote: bool = False


def adapt(
    dataset: Dataset, version: int, storage: Storage, losses: Losses, remote: bool
) -> Dataset:
    """See `Format.adapt`."""
    check_names(dataset.nodes, "Zarr", lambda part: part in DOCUMENTS or "\\" in part)
    if storage.shards and version == 2:
        raise UsageError("Zarr 2 has no shards.", "Add --zarr-format 3, or leave out --shards.")
    nodes: dict[str, Node] = {}
    axes = (
        pair for i in dataset.arrays.values() for pair in zip(i.names, i.limits or (), strict=False)
    )
    unlimited = sorted({name for name, limit in axes if name and limit is None})
    named = any(any(info.names) for info in dataset.arrays.values())
    with warnings.catch_warnings(action="ignore"):  # that a type has no standard yet
        for name, node in with_groups(dataset.nodes).items():
            if isinstance(node, Extra):
                if isinstance(node.origin, Origin):
                    nodes[name] = node
                elif node.kind != "dimension":
                    losses.metadata.append(f"the {node.kind} {name}")
                continue
            attrs, lost = attributes.to_json(node.attrs)
            losses.metadata.extend(f"the attribute {key} of /{name}" for key in lost)
            if isinstance(node, ArrayInfo):
                if version == 3 and node.dtype.hasobject and attrs.pop(MISSING, None) is not None:
                    losses.metadata.append(
                        f"the attribute {MISSING} of /{name}"
                    )  # xarray rejects it
                info = _stored(_typed(node, name, version, losses), name, version, storage, losses)
                nodes[name] = _prepared(info, name, attrs, version, remote)
                continue
            attrs |= (
                {UNLIMITED: unlimited} if unlimited and not name and "" in dataset.nodes else {}
            )
            held: dict[str, Any] = {}
            zarr.create_group(MemoryStore(held), zarr_format=version, attributes=attrs)  # type: ignore[arg-type]
            # xarray looks for consolidated metadata first.
            fresh = not name and named and dataset.format != "zarr" and "" in dataset.nodes
            kept = isinstance(node.origin, Origin) and node.origin.consolidated
            nodes[name] = Group(attrs, Prepared(_documents(held), kept or fresh))
    return Dataset("zarr", nodes, version)


def _documents(held: dict[str, Any]) -> dict[str, bytes]:
    return {key: value.to_bytes() for key, value in held.items()}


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
    fill = info.fill and np.frombuffer(info.fill, info.dtype).astype(dtype).tobytes()  # type: ignore[arg-type]
    return replace(info, dtype=dtype, fill=fill)


def _stored(
    info: ArrayInfo, name: str, version: int, storage: Storage, losses: Losses
) -> ArrayInfo:
    codec = info.compression or _USUAL
    if codec.name == "lz4":
        codec = Compression("blosc-lz4", 5, int(info.dtype.itemsize > 1), codec.checksum)
        if storage.compress:
            losses.warn("not every reader of Zarr has bare lz4, so blosc-lz4 is written.")
    blosc = codec.name.startswith("blosc-") and codec.name != "blosc-snappy"
    codec = fallback_codec(
        codec, blosc or codec.name in ("none", "gzip", "zstd"), _USUAL, name, losses
    )
    codec = replace(
        codec,
        shuffle=codec.shuffle if codec.name.startswith("blosc") else 0,
        checksum=codec.checksum and version == 3,
    )
    if info.dtype.names and storage.shards:
        raise _refusal(info, name, version, "zarr-python cannot shard records: drop --shards.")
    shards = info.shards if version == 3 and not info.dtype.names else None
    chunks = (info.chunks or usual_chunks(info)) if info.ndim else None
    return replace(info, chunks=chunks, shards=shards, compression=codec, limits=None)


def _codecs(info: ArrayInfo, version: int) -> dict[str, Any]:
    """The arguments of `create_array` that set the pipeline."""
    codec, size = info.compression or _USUAL, 1 if info.dtype.hasobject else info.dtype.itemsize
    name, _, inner = codec.name.partition("-")
    settings: dict[str, Any] = {"level": codec.level}
    if name == "blosc":
        settings = {"cname": inner, "clevel": codec.level, "shuffle": codec.shuffle, "blocksize": 0}
    if version == 2:
        was = isinstance(info.origin, Origin) and info.origin.layout and info.origin.layout.names
        name = "zlib" if name == "gzip" and "zlib" in (was or ()) else name
        return {
            "compressors": None if name == "none" else numcodecs.get_codec({"id": name, **settings})
        }
    if name == "blosc":
        settings |= {"shuffle": SHUFFLES[codec.shuffle], "typesize": size if size < 256 else 1}
    if name == "zstd":
        settings["checksum"] = False
    chain: list[Any] = [] if name == "none" else [{"name": name, "configuration": settings}]
    chain += [{"name": "crc32c"}] * codec.checksum
    big = {"serializer": {"name": "bytes", "configuration": {"endian": "big"}}}
    return {"compressors": chain or None, **(big if info.dtype.byteorder == ">" else {})}


def _prepared(
    info: ArrayInfo, name: str, attrs: dict[str, Any], version: int, remote: bool
) -> ArrayInfo:
    dtype, origin = info.dtype, info.origin if isinstance(info.origin, Origin) else None
    same = origin is not None and origin.document["zarr_format"] == version
    fill: Any = info.fill
    if not dtype.hasobject and (info.fill or version == 3):
        fill = np.frombuffer(info.fill or bytes(dtype.itemsize), dtype)[0]  # type: ignore[arg-type]
    missing = attributes.missing_item(info.attrs, dtype)
    names = list(info.names) if any(info.names) else None
    options = _codecs(info, version)
    if version == 3:
        fill = missing if missing is not None and info.fill is None else fill
        attrs |= {} if missing is None else {MISSING: attributes.encode_missing(missing)}
        options["dimension_names"] = names
    else:
        if names or (not info.ndim and not (origin and same and NAMES not in origin.attrs)):
            attrs[NAMES] = [axis or f"dim_{n}" for n, axis in enumerate(names or ())]
        if missing is not None and not (origin and same and MISSING in origin.attrs):
            del attrs[MISSING]
        # xarray masks whatever equals a Zarr 2 fill value, so only a declared one is safe.
        masks = NAMES in attrs and not (dtype.kind == "f" and fill is not None and np.isnan(fill))
        if not same:
            fill = missing if missing is not None else None if masks else fill
        nested = origin and same and origin.document.get("dimension_separator") == "/"
        separator = "/" if nested or info.nested_keys else "."
        options["chunk_key_encoding"] = {"name": "v2", "separator": separator}
    if origin and same and version == 3:
        options["chunk_key_encoding"] = origin.document["chunk_key_encoding"]

    held: dict[str, Any] = {}
    try:
        array = zarr.create_array(
            MemoryStore(held),
            shape=info.shape,
            dtype=(str if info.is_text else "variable_length_bytes") if dtype.hasobject else dtype,
            chunks=info.chunks or (),
            shards=info.shards,
            fill_value=fill,
            zarr_format=version,  # type: ignore[arg-type]
            attributes=attrs,
            **options,
        )
        # As it reads back: the metadata has no room for a NaN's payload.
        array = zarr.open_array(MemoryStore(held), mode="r", zarr_format=version)  # type: ignore[arg-type]
        if not dtype.hasobject and array.dtype.newbyteorder("<") != dtype.newbyteorder("<"):
            raise ValueError("the type would change")
    except (ValueError, TypeError, KeyError, NotImplementedError) as error:
        raise _refusal(info, name, version, "Write HDF5 or .npy instead.") from error
    documents = _documents(held)
    document = json.loads(documents["zarr.json" if version == 3 else ".zarray"])
    layout = layout_of(document, 1 if dtype.hasobject else dtype.itemsize)
    stored = array.fill_value
    if stored is not None and not dtype.hasobject:
        stored = np.array(stored, dtype).tobytes()
    return replace(
        info, fill=stored, origin=Prepared(documents, False, array.metadata, layout, remote)
    )
