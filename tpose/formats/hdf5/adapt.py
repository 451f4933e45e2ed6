"""What HDF5 and netCDF-4 can hold, and how they store it by default."""

from __future__ import annotations

import math
from dataclasses import replace

import h5py
import numpy as np

from tpose.core.errors import TposeError, UsageError
from tpose.core.model import (
    TEXT,
    ArrayInfo,
    Compression,
    Dataset,
    Extra,
    Node,
    Opaque,
    leaf,
    with_groups,
)
from tpose.core.sizes import GIB
from tpose.core.storage import Storage, usual_chunks
from tpose.formats.base import Losses, check_names, fallback_codec
from tpose.formats.hdf5 import filters
from tpose.formats.hdf5.attributes import needs_json
from tpose.formats.hdf5.nodes import Origin

_MAX_RANK = 32
_LINKS = (h5py.HardLink, h5py.SoftLink, h5py.ExternalLink)
_USUAL = Compression("gzip", 4, shuffle=1)


def adapt(dataset: Dataset, format_name: str, storage: Storage, losses: Losses) -> Dataset:
    """See `Format.adapt`."""
    # A whole netCDF file stays one under any suffix, since its marks come along.
    netcdf = format_name == "netcdf" or (dataset.format == "netcdf" and "" in dataset.nodes)
    given = dict(dataset.nodes)
    if isinstance(given.get(""), ArrayInfo):
        given = {"data": given[""]}
    check_names(given, format_name, lambda part: False)
    nodes: dict[str, Node] = {}
    for name, node in with_groups(given).items():
        if isinstance(node, Extra):
            if not isinstance(node.origin, (Origin, *_LINKS)):
                losses.metadata.append(f"the {node.kind} {name}")
                continue
        elif nested := [key for key, value in node.attrs.items() if needs_json(value)]:
            losses.warn(f"the attributes {', '.join(nested)} of /{name} are stored as JSON text.")
        foreign = netcdf and dataset.format != "netcdf"
        for key, value in node.attrs.items() if foreign and not isinstance(node, Extra) else ():
            if isinstance(value, Opaque) or getattr(value, "ndim", 0) > 1:
                what = "attribute" if isinstance(value, Opaque) else "shape of the attribute"
                losses.metadata.append(f"the {what} {key} of /{name}")
        if isinstance(node, ArrayInfo):
            node = _stored(_typed(node, name, foreign, losses), name, storage, foreign, losses)
        nodes[name] = node
    return Dataset("netcdf" if netcdf else "hdf5", nodes)


def _typed(info: ArrayInfo, name: str, netcdf: bool, losses: Losses) -> ArrayInfo:
    dtype, native = info.dtype, isinstance(info.origin, Origin)
    if info.ndim > _MAX_RANK:
        raise TposeError(
            f"{name} has {info.ndim} axes, and HDF5 holds {_MAX_RANK}.", "Write .npy or Zarr."
        )
    if native and info.origin.dimension_id is not None and info.names[0] != leaf(info.origin.path):
        raise UsageError(
            f"{name} is the coordinate of its first axis, which netCDF does not let move.",
            f"Keep it as it is with --rule '{name}=...'.",
        )
    if netcdf and dtype.kind == "b":  # as xarray does it
        attrs = {**info.attrs, "dtype": "bool"}
        return replace(info, dtype=np.dtype("i1"), attrs=attrs, origin=None)
    if netcdf and dtype.kind in "SU" and dtype != "S1":  # netCDF-C crashes on these
        losses.warn(
            f"netCDF has no strings of fixed length, so those of {name} become its own kind."
        )
        return replace(info, dtype=TEXT, fill=None, origin=None)
    plain = dtype.kind in "iuS" or (dtype.kind == "f" and dtype.itemsize in (4, 8)) or info.is_text
    holds = plain if netcdf else native or info.is_text or not dtype.hasobject
    try:
        holds = holds and (native or bool(h5py.h5t.py_create(dtype, logical=True)))
    except (TypeError, ValueError):
        holds = False
    if not holds:
        raise TposeError(
            f"{'netCDF' if netcdf else 'HDF5'} cannot hold {name}, of type {info.type_label}.",
            "Write Zarr or .npy instead; values are never converted.",
        )
    if info.type_name:
        losses.metadata.append(f"the type {info.type_name} (written as opaque bytes)")
    if netcdf and any("/" in (axis or "") for axis in info.names):
        raise TposeError(f"an axis of {name} has a / in its name.", "Write HDF5 or Zarr instead.")
    if "_FillValue" in info.attrs and dtype.kind in "iuf" and not native:
        with np.errstate(all="ignore"):  # netCDF expects the two to agree
            declared = np.ravel(info.attrs["_FillValue"])
            if declared.size == 1 and declared.dtype.kind in "iuf":
                info = replace(info, fill=declared.astype(dtype).tobytes())
    return replace(info, type_name=None)


def _stored(
    info: ArrayInfo, name: str, storage: Storage, netcdf: bool, losses: Losses
) -> ArrayInfo:
    codec, size = info.compression, info.dtype.itemsize
    if codec and not storage.compress:
        # Whoever has a file with a plugin's codec has the plugin; others may not.
        plugins = isinstance(info.origin, Origin) and not netcdf
        readable = codec.name in ("none", "gzip") or (plugins and filters.filters_for(codec, size))
        codec = fallback_codec(codec, bool(readable), _USUAL, name, losses)
    if codec and info.dtype.hasobject:  # filters see only addresses, and some refuse them
        codec = Compression("none") if codec.name != "gzip" else replace(codec, checksum=False)
    pipeline = filters.filters_for(codec, size) or []
    if missing := [each.id for each in pipeline if not filters.available(each.id)]:
        raise TposeError(
            f"HDF5 filter {missing[0]}, for {codec}, is not installed.", "Use --compress gzip."
        )
    limits = info.limits or info.shape
    chunks = info.chunks or (usual_chunks(info) if pipeline or info.limits else None)
    if not info.ndim or 0 in limits or not chunks:
        return replace(info, chunks=None, shards=None, compression=None, limits=None)
    chunks = tuple(min(size, limit or size) for size, limit in zip(chunks, limits, strict=True))
    if math.prod(chunks) * size >= 4 * GIB:
        raise UsageError(
            f"chunks of {chunks} make 4 GiB or more, which most readers of HDF5 cannot open.",
            "Give smaller --chunks.",
        )
    return replace(info, chunks=chunks, shards=None, compression=codec or Compression("none"))
