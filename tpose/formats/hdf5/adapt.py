"""What HDF5 and netCDF-4 can hold, and how they store it by default."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np

from tpose.core.errors import TposeError, UsageError, brief, listing
from tpose.core.frozen import replace
from tpose.core.model import (
    TEXT,
    ArrayInfo,
    Compression,
    Dataset,
    Extra,
    Group,
    Node,
    Opaque,
    leaf,
    with_groups,
)
from tpose.core.options import CHUNKS, COMPRESS, EXTRACT, RULE
from tpose.core.sizes import GIB
from tpose.formats.adapting import cast_or_write, check_names, fallback_codec
from tpose.formats.base import Losses
from tpose.formats.hdf5 import filters
from tpose.formats.hdf5.attributes import MAX_RANK, can_store, needs_json
from tpose.formats.hdf5.datatypes import can_be_filled
from tpose.formats.hdf5.nodes import NAMED_TYPE, Hdf5Details, Link, is_encodable
from tpose.formats.ml_types import as_bits
from tpose.storage.options import Storage, usual_chunks

_DEFAULT_CODEC = Compression("gzip", 4, shuffle=1)

# Attributes that tpose makes, and reads as they were from JSON text or from a flat list.
_READ_BACK = ("channel_metadata", "plane_metadata", "nifti_sform", "nifti_qform")


def adapt(dataset: Dataset, format_name: str, storage: Storage, losses: Losses) -> Dataset:
    """See `Format.adapt`."""
    # A whole netCDF file stays netCDF under any suffix, since the attributes that mark it are
    # copied.
    netcdf = format_name == "netcdf" or (dataset.format == "netcdf" and "" in dataset.nodes)
    given = dict(dataset.nodes)
    if isinstance(given.get(""), ArrayInfo):
        given = {"data": given[""]}
    check_names(given, format_name, lambda part: not is_encodable(part))
    into_netcdf = netcdf and dataset.format != "netcdf"  # its content may then break netCDF's rules
    given = with_groups(given)
    if netcdf:
        from tpose.formats.hdf5.netcdf_rules import check_netcdf_names

        check_netcdf_names(given, from_netcdf=not into_netcdf)
    nodes: dict[str, Node] = {}
    for name, node in given.items():
        if isinstance(node, Extra):
            # netCDF-C cannot open a file with a loop, a broken link or a dataset with no shape.
            fits = not into_netcdf or _is_enumeration(node)
            if fits and isinstance(node.details, Hdf5Details | Link):
                nodes[name] = node
            else:
                losses.metadata.append(f"the {node.kind} {name}")
            continue
        is_foreign = into_netcdf
        if isinstance(node, ArrayInfo):
            _check_axes(node, name)
            # A merge brings arrays of other formats into a netCDF dataset, and a cast other types.
            own, is_lone = Hdf5Details.find(node), len(dataset.arrays) == 1
            is_foreign = into_netcdf or (netcdf and not (own and own.netcdf))
            has_new_type = is_foreign or bool(netcdf and own and own.is_retyped)
            node = _with_storable_type(node, name, has_new_type, losses, is_lone=is_lone)
        node = replace(node, attrs=_attributes(node, name, netcdf, is_foreign, losses))
        _report_attribute_losses(node.attrs, name, is_foreign, losses)
        if isinstance(node, ArrayInfo):
            details = Hdf5Details.find(node) if node.dtype.hasobject else None
            if (
                details
                and details.declares_fill
                and not can_be_filled(details.identifier().get_type())
            ):
                losses.metadata.append(f"the fill value of /{name}")
            node = replace(node, fill=_fill(node))
            node = _with_storage(node, name, storage, is_foreign, losses)
        nodes[name] = node
    if links := [name for name, n in nodes.items() if isinstance(n, Extra) and n.is_elsewhere]:
        losses.warn(
            f"links to other files stay links, so their data is not converted: {listing(links)}. "
            f"{EXTRACT('*', quoted=True)} reads those that stay within the source's folder."
        )
    return Dataset("netcdf" if netcdf else "hdf5", nodes)


def _is_enumeration(node: Extra) -> bool:
    """Whether a node is the one kind of named type that an array keeps on its way into netCDF.

    netCDF-C cannot open a file that has a name for a number, an array or most records.
    """
    kind = Hdf5Details.of(node).identifier() if node.kind == NAMED_TYPE else None
    return kind is not None and kind.get_class() == h5py.h5t.ENUM and kind.dtype.isnative


def _attributes(
    node: ArrayInfo | Group, name: str, netcdf: bool, into_netcdf: bool, losses: Losses
) -> dict[str, Any]:
    """A node's attributes, without those that would make the target unreadable."""
    kept = {}
    for key, value in node.attrs.items():
        fits = can_store(key, value, from_hdf5=Hdf5Details.find(node) is not None and not netcdf)
        if isinstance(value, Opaque) and Hdf5Details.find(node) is None:
            fits = False  # only its own format could express it
        if fits and netcdf and not isinstance(value, Opaque):
            from tpose.formats.hdf5.netcdf_rules import netcdf_attribute

            fits, value = netcdf_attribute(key, value, node, from_netcdf=not into_netcdf)
        if fits:
            kept[key] = value
        else:
            losses.metadata.append(f"the attribute {brief(key, 60)!r} of /{name}")
    return kept


def _report_attribute_losses(
    attrs: Mapping[str, Any], name: str, netcdf: bool, losses: Losses
) -> None:
    attrs = {key: value for key, value in attrs.items() if key not in _READ_BACK}
    if nested := [key for key, value in attrs.items() if needs_json(value)]:
        losses.warn(f"the attributes {', '.join(nested)} of /{name} are stored as JSON text.")
    if not netcdf:
        return
    for key, value in attrs.items():
        if isinstance(value, Opaque):
            losses.metadata.append(f"the attribute {key} of /{name}")
        elif key not in nested and np.ndim(value) > 1:
            losses.metadata.append(f"the shape of the attribute {key} of /{name}")


def _check_axes(info: ArrayInfo, name: str) -> None:
    if info.ndim > MAX_RANK:
        raise TposeError(
            f"{name} has {info.ndim} axes, and HDF5 holds {MAX_RANK}.", "Write .npy or Zarr."
        )
    details = Hdf5Details.find(info)
    is_dimension = details is not None and details.dimension_id is not None
    if details and is_dimension and info.names[0] not in (leaf(details.path), leaf(name)):
        raise UsageError(
            f"{name} is the coordinate of its first axis, which netCDF does not let move.",
            f"Keep it as it is with {RULE(f'{name}=...', quoted=True)}.",
        )
    if odd := [axis for axis in info.names if axis and not is_encodable(axis)]:
        raise TposeError(
            f"HDF5 cannot hold the name of the axis {brief(odd[0], 60)!r} of {name}.",
            "Write Zarr instead.",
        )


def _with_storable_type(
    info: ArrayInfo, name: str, netcdf: bool, losses: Losses, *, is_lone: bool
) -> ArrayInfo:
    """Give an array a type that the format has, or refuse it if its values would change."""
    dtype = info.dtype
    if info.type_name:
        return as_bits(info, losses)
    if netcdf and dtype.kind == "b":  # as xarray does it
        attrs = {**info.attrs, "dtype": "bool"}
        return replace(info, dtype=np.dtype("i1"), attrs=attrs, details=None)
    if netcdf and dtype.kind in "SU" and dtype != "S1":  # netCDF-C crashes on these
        losses.warn(
            f"netCDF has no strings of fixed length, so those of {name} become its own kind."
        )
        return replace(info, dtype=TEXT, fill=None, details=None)
    if not (_netcdf_holds(info) if netcdf else _hdf5_holds(info)):
        raise TposeError(
            f"{'netCDF' if netcdf else 'HDF5'} cannot hold {name}, of type {info.type_label}.",
            cast_or_write(info, "" if is_lone else name, "Zarr or .npy"),
        )
    return info


def _netcdf_holds(info: ArrayInfo) -> bool:
    kind, size = info.dtype.kind, info.dtype.itemsize
    if "enum" in info.marks and not info.dtype.isnative:  # netCDF-C cannot open the file
        return False
    return kind in "iuS" or (kind == "f" and size in (4, 8)) or info.is_text


def _hdf5_holds(info: ArrayInfo) -> bool:
    if Hdf5Details.find(info) or info.is_text:
        return True
    try:
        return not info.dtype.hasobject and bool(h5py.h5t.py_create(info.dtype, logical=True))
    except (TypeError, ValueError):
        return False


def _fill(info: ArrayInfo) -> bytes | str | None:
    """The dataset's fill value, which netCDF expects to agree with the attribute `_FillValue`."""
    if "_FillValue" in info.attrs and info.dtype.kind in "iuf" and not Hdf5Details.find(info):
        value = info.attrs["_FillValue"]
        declared = np.ravel(() if needs_json(value) else value)
        if declared.size == 1 and declared.dtype.kind in "iuf":
            with np.errstate(all="ignore"):
                return declared.astype(info.dtype).tobytes()
    return info.fill


def _codec(
    info: ArrayInfo, name: str, storage: Storage, netcdf: bool, losses: Losses
) -> Compression | None:
    codec = info.compression
    if codec is None:
        return None
    if not storage.compress:
        # A plugin's codec is kept only from HDF5 to HDF5, where the user is known to have the
        # plugin.
        plugins = Hdf5Details.find(info) is not None and not netcdf
        readable = codec.name in ("none", "gzip") or (
            plugins and bool(filters.filters_for(codec, info.dtype.itemsize))
        )
        codec = fallback_codec(codec, readable, _DEFAULT_CODEC, name, losses)
    if info.dtype.hasobject:  # filters would see only heap addresses, and some refuse those
        return replace(codec, checksum=False) if codec.name == "gzip" else Compression("none")
    return codec


def _with_storage(
    info: ArrayInfo, name: str, storage: Storage, netcdf: bool, losses: Losses
) -> ArrayInfo:
    """Give an array chunks and a codec that HDF5 accepts."""
    codec, size = _codec(info, name, storage, netcdf, losses), info.dtype.itemsize
    pipeline = filters.filters_for(codec, size) or []
    if missing := [each.id for each in pipeline if not filters.available(each.id)]:
        raise TposeError(
            f"HDF5 filter {missing[0]}, for {codec}, is not installed.", f"Use {COMPRESS('gzip')}."
        )
    limits = info.limits or info.shape
    chunks = info.chunks or (usual_chunks(info) if pipeline or info.limits else None)
    if not info.ndim or 0 in limits or not chunks:
        return replace(info, chunks=None, shards=None, compression=None, limits=None)
    chunks = tuple(min(side, limit or side) for side, limit in zip(chunks, limits, strict=True))
    if math.prod(chunks) * size >= 4 * GIB:
        raise UsageError(
            f"chunks of {chunks} make 4 GiB or more, which most readers of HDF5 cannot open.",
            f"Give smaller {CHUNKS}.",
        )
    return replace(info, chunks=chunks, shards=None, compression=codec or Compression("none"))
