"""What the formats share in `Format.adapt`: they leave out, or refuse, what they cannot hold."""

from __future__ import annotations

import glob
from collections.abc import Callable, Container, Iterable, Mapping

import numpy as np

from tpose.core.errors import OneArrayError, TposeError, UsageError, brief, listing
from tpose.core.frozen import replace
from tpose.core.model import (
    MAX_DEPTH,
    ArrayInfo,
    Compression,
    Dataset,
    Extra,
    Group,
    Node,
    ancestors,
)
from tpose.core.options import AXES, COMPRESS, DTYPE, EXCLUDE
from tpose.formats.base import Losses
from tpose.storage.options import Storage

_HEADERS = {"nifti": "NIfTI", "mrc": "MRC"}  # by the prefix of their attributes


def check_names(
    nodes: Mapping[str, Node], format_name: str, reserved: Callable[[str], bool]
) -> None:
    """Refuse a name that would lead out of the target, or that the format cannot hold."""
    for name in filter(None, nodes):
        odd = any(p in ("", ".", "..") or "\0" in p or reserved(p) for p in name.split("/"))
        inside = any(isinstance(nodes.get(group), ArrayInfo) for group in ancestors(name))
        if odd or inside or name.count("/") >= MAX_DEPTH:
            raise OneArrayError(
                f"{format_name} cannot hold an array or group named {brief(name)!r}.",
                "Convert that array alone, under a name of its own.",
                name,
            )


def check_codec(storage: Storage, format_label: str, *others: str) -> None:
    """Refuse a `--compress` other than gzip, none and the format's `others`."""
    if storage.compress and storage.compress.name not in ("gzip", "none", *others):
        offered = ", ".join([COMPRESS("gzip"), *others])
        raise UsageError(
            f"{format_label} cannot hold {storage.compress}.", f"Use {offered} or none."
        )


def fallback_codec(
    codec: Compression, readable: bool, usual: Compression, name: str, losses: Losses
) -> Compression:
    """The source's codec if it is `readable` in the target's format, and otherwise `usual`."""
    kept = readable and not (codec.omitted and codec.name == "none")
    chosen = replace(codec, omitted=()) if kept else replace(usual, checksum=codec.checksum)
    if codec.omitted:
        losses.warn(
            f"{name or 'the array'} was stored with {', '.join(codec.omitted)}, which is lossy or "
            f"tied to its chunks; the same values are written with {chosen}."
        )
    return chosen


def lose_attributes(lost: list[str], keys: Iterable[str], of: str) -> None:
    """Note lost attributes. Those that spell out a header are named once, as that header."""
    others = []
    for key in keys:
        prefix, _, field = key.partition("_")
        if field and prefix in _HEADERS:
            lost.append(f"the {_HEADERS[prefix]} header{of}")
        else:
            others.append(key)
    if others:
        lost.append(f"attributes{of} ({listing(others, 6)})")


def has_telling_fill(info: ArrayInfo) -> bool:
    """Whether a reader needs the fill value. Zero is the default, and NaN speaks for itself."""
    if not (info.fill and any(info.fill)):
        return False
    if info.dtype.kind == "f" and isinstance(info.fill, bytes):
        return not np.isnan(np.frombuffer(info.fill, info.dtype)).all()
    return True


def values_only(dataset: Dataset, format_name: str, losses: Losses, *, fortran: bool) -> Dataset:
    """The dataset's arrays with no metadata; what is dropped is added to `losses`."""
    arrays = {}
    for name, node in dataset.nodes.items():
        of = f" of {name}" if name and len(dataset.nodes) > 1 else ""
        if isinstance(node, Extra):
            losses.metadata.append(f"the {node.kind} {name}")
            continue
        lose_attributes(losses.metadata, node.attrs, of)
        if isinstance(node, Group):
            continue
        if node.dtype.hasobject:
            others = "HDF5 or Zarr" if node.is_text else "HDF5"
            without = EXCLUDE(glob.escape(name), quoted=True)
            raise TposeError(
                f"{name or 'the array'} has items of variable length, "
                f"which {format_name} cannot hold.",
                f"Leave it out with {without}, or write {others} instead."
                if len(dataset.arrays) > 1
                else f"Write {others} instead.",
            )
        if any(node.names) and not node.named_by_user:
            losses.metadata.append(f"axis names{of}")
        if has_telling_fill(node) and "_FillValue" not in node.attrs:
            losses.metadata.append(f"the fill value{of}")
        if "enum" in node.marks:
            losses.metadata.append(f"enumeration names{of}")
        dtype: np.dtype = np.lib.format.drop_metadata(node.dtype)
        arrays[name] = ArrayInfo(
            node.shape, dtype, (None,) * node.ndim, fortran=fortran, packed_type=node.packed_type
        )
    return Dataset(format_name, arrays)


def bare_array(
    dataset: Dataset, format_name: str, kept: Container[str], losses: Losses, *, fortran: bool
) -> ArrayInfo:
    """The one array's shape and type. Attributes other than the `kept` are added to `losses`."""
    (info,) = dataset.arrays.values()
    attrs = {key: value for key, value in info.attrs.items() if key not in kept}
    fill = None if "_FillValue" in info.attrs else info.fill  # it goes with that attribute
    unnamed = replace(info, attrs=attrs, fill=fill, names=(None,) * info.ndim)
    rest = Dataset(format_name, {"": unnamed})
    return values_only(rest, format_name, losses, fortran=fortran).arrays[""]


def wrong_type(
    format_label: str, info: ArrayInfo, types: Iterable[str], name: str = ""
) -> TposeError:
    """The error for a type that a format has no code for. A lone array needs no `name`."""
    known = list(types)
    return TposeError(
        f"{format_label} cannot hold {brief(info.type_label)}; it has {listing(known, 20)}.",
        cast_or_write(info, name, ".npy, HDF5 or Zarr", filter(np.sctypeDict.__contains__, known)),
    )


def check_shape(format_label: str, info: ArrayInfo, ranks: range) -> None:
    """Refuse an empty array, and a number of axes that the format does not have."""
    if info.ndim not in ranks:
        remedy = (
            f"Add an axis with {AXES('new,...')}, or" if info.ndim < ranks[0] else "Merge axes, or"
        )
        raise TposeError(
            f"{format_label} holds arrays of {ranks[0]} to {ranks[-1]} axes, "
            f"and the result has shape {info.shape}.",
            f"{remedy} write .npy, HDF5 or Zarr.",
        )
    if 0 in info.shape:
        raise TposeError(
            f"{format_label} cannot hold an empty array, of shape {info.shape}.",
            "Write .npy, HDF5 or Zarr instead.",
        )


def cast_or_write(
    info: ArrayInfo, name: str, formats: str, types: Iterable[str] = ("float32", "float64")
) -> str:
    """Offer the smallest of the format's `types` that holds every value, or else its widest float.

    `name` is empty for a lone array. `formats` are those that do have the array's type.
    """
    from tpose.core.numbers import holds_all, is_real

    known = sorted(map(np.dtype, types), key=lambda each: (each.itemsize, each.kind == "f"))
    if is_real(info.dtype) and not info.packed_type:
        exact = [each for each in known if is_real(each) and holds_all(each, info.dtype)]
        offered = exact[:1] or [each for each in known if each.kind == "f" and is_real(each)][-1:]
    else:
        offered = [each for each in known if each.kind == info.dtype.kind == "c"][:1]
    if not offered:
        return f"Write {formats} instead."
    option = DTYPE(f"{name}={offered[0]}", quoted=True) if name else DTYPE(offered[0])
    return f"Cast it with {option}, or write {formats} instead."
