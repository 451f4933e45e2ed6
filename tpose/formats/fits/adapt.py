"""Decides which HDUs a FITS target has and what their headers say."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from tpose.core.errors import TposeError, UsageError, brief, listing
from tpose.core.frozen import frozen, replace
from tpose.core.model import MAX_RANK, ArrayInfo, Dataset, Details, Extra, Group, Node, is_dimension
from tpose.core.options import EXCLUDE, UNPACK
from tpose.core.quantity import Quantity
from tpose.formats.adapting import bare_array, check_shape, lose_attributes, wrong_type
from tpose.formats.base import Losses
from tpose.formats.fits.cards import attributes, merged
from tpose.formats.fits.hdus import TYPES
from tpose.formats.fits.signs import OFFSET_TYPES, sign_offset
from tpose.formats.fits.source import FromHdu
from tpose.formats.volume import file_compression, packing
from tpose.metadata.cf import quantities
from tpose.metadata.fits import placement
from tpose.metadata.fits.tables import StoredHdu
from tpose.metadata.fits.wcs import Wcs, is_standard_type
from tpose.metadata.imaging import lower_names
from tpose.metadata.mrc.fields import MrcHeader
from tpose.metadata.nifti.fields import NiftiHeader
from tpose.storage.locations import Location
from tpose.storage.options import Storage

_TYPES = (*map(np.dtype, TYPES.values()), *OFFSET_TYPES.values())
_OTHER_HEADERS = (*NiftiHeader.keys(), *MrcHeader.keys())  # a part of one would be misleading
_FILL = "_FillValue"
_MOST_NAMED = 20  # arrays in a remedy


@frozen
class Cards(Details):
    """The text of an HDU's cards, but for those that the sink derives from the array."""

    images: tuple[str, ...]


def adapted(dataset: Dataset, storage: Storage, target: Location, losses: Losses) -> Dataset:
    """One node for each HDU, in the file's order. A group at the root is an empty primary HDU."""
    compression = file_compression(storage, target)
    if target.name and not re.fullmatch(r"[!-~][ -~]{0,67}", target.name):
        raise UsageError(
            f"FITS cannot hold an array named {brief(target.name)!r}.",
            "Use up to 68 characters of ASCII.",
        )
    names = [name for name, node in dataset.nodes.items() if _is_hdu(name, node, losses)]
    # A gzipped file is written from start to end, so in the order in which the arrays arrive.
    if not compression and not any(FromHdu.find(dataset.nodes[name]) for name in names):
        names = _by_number(names)
    scalars = [name for name, info in dataset.arrays.items() if not info.ndim]
    if 0 < len(scalars) < len(dataset.arrays):
        options = " ".join(EXCLUDE(name, quoted=True) for name in scalars[:_MOST_NAMED])
        raise TposeError(
            f"FITS cannot hold arrays without axes: {listing(scalars)}.",
            f"Leave them out, as with {options}; or write HDF5 or Zarr.",
        )
    nodes: dict[str, Node] = {}
    root = dataset.nodes.get("")
    if isinstance(root, Group) and (root.attrs or _was_extension(names[0], dataset)):
        nodes[""] = Group({}, _cards("", root, dict(root.attrs), losses))
    elif isinstance(root, ArrayInfo):
        names = [""]
    for name in names:
        node = dataset.nodes[name]
        if isinstance(node, Extra):
            nodes[name] = node
            continue
        attrs = dict(node.attrs)
        is_named = bool(target.name) or (len(names) > 1 and "EXTNAME" not in attrs)
        if name and is_named and not name.isdecimal():
            attrs["EXTNAME"] = name
        if isinstance(node, Group):
            nodes[name] = Group({}, _cards(name, node, attrs, losses))
        else:
            image = _image(name, replace(node, attrs=attrs), dataset, losses)
            nodes[name] = replace(image, compression=compression)
    return Dataset("fits", nodes)


def _is_hdu(name: str, node: Node, losses: Losses) -> bool:
    if isinstance(node, Extra):
        if StoredHdu.find(node) is None and not is_dimension(node):
            losses.metadata.append(f"the {node.kind} {name}")
        return StoredHdu.find(node) is not None
    if isinstance(node, Group):
        return bool(name and (node.attrs or name.isdecimal() or FromHdu.find(node)))
    return True


def _by_number(names: list[str]) -> list[str]:
    """HDUs that come back from HDF5 or Zarr take the places that their names give them."""
    numbered = sorted((name for name in names if re.fullmatch("[0-9]{1,9}", name)), key=int)
    ordered, first = [name for name in names if name not in numbered], "0" not in names
    for name in numbered:
        ordered.insert(int(name) - first, name)
    return ordered


def _was_extension(name: str, dataset: Dataset) -> bool:
    """Whether the first HDU after the root needs an empty one before it, to keep its number."""
    if details := FromHdu.find(dataset.nodes[name]):
        return details.hdu.number > 0
    return "0" not in dataset.nodes and any(each.isdecimal() for each in dataset.nodes)


def _image(name: str, info: ArrayInfo, dataset: Dataset, losses: Losses) -> ArrayInfo:
    """The array with no attributes but its packing, and with the rest as cards."""
    info = quantities.written(info)
    bare = bare_array(Dataset("fits", {"": info}), "FITS", info.attrs, losses, fortran=False)
    check_shape("FITS", info, range(1, MAX_RANK + 1))
    if (dtype := bare.dtype.newbyteorder(">")) not in _TYPES:
        names = sorted(each.name for each in _TYPES)
        raise wrong_type("FITS", info, names, name * (len(dataset.arrays) > 1))
    packed: dict[str, Any] = packing(info)
    scaling = packed.get("scale_factor", 1), packed.get("add_offset", 0)
    if sign_offset(dtype) and scaling != (1, 0):
        dtype = _wider(dtype, losses)
    attrs = {key: value for key, value in info.attrs.items() if key not in (*packed, _FILL)}
    quantity = info.quantity or Quantity()
    if quantity.is_packed and not packed:  # numbers that have lost their scale are in no unit
        quantity = replace(quantity, unit=None)
        attrs.pop("BUNIT", None)
    if dtype.kind != "f" and quantity.missing:  # floats have no BLANK, and only NaN is missing
        limits, value = np.iinfo(bare.dtype), quantity.missing[0]
        if limits.min <= value <= limits.max and value == int(value):
            packed[_FILL] = int(value)
    if isinstance(unit := quantity.unit, str) and attrs.get("units", unit) == unit:
        attrs.pop("units", None)
        attrs |= {} if str(attrs.get("BUNIT")).strip() == unit else {"BUNIT": unit}
    wcs = _with_axes(info, attrs)
    is_as_given = wcs.attrs == Wcs(attrs, info.ndim).attrs  # and so keeps spellings like PC001002
    return replace(
        bare,
        dtype=dtype,
        attrs=packed,
        placement=placement.read(wcs, info.shape, dataset.nodes),
        quantity=Quantity(unit) if isinstance(unit, str) and unit.isascii() else None,
        details=_cards(name, info, attrs if is_as_given else wcs.attrs, losses),
    )


def _wider(dtype: np.dtype[Any], losses: Losses) -> np.dtype[Any]:
    """BZERO can give an offset or mark the signedness, but not both."""
    if dtype.itemsize == 8:
        raise TposeError(
            "FITS cannot hold uint64 together with a scale and offset.",
            f"Add {UNPACK('float64')}, or write HDF5 or Zarr.",
        )
    wider = np.dtype(f">i{2 * dtype.itemsize}")
    losses.warn(f"FITS cannot scale {dtype.name}, so the same values are written as {wider.name}.")
    return wider


def _with_axes(info: ArrayInfo, attrs: dict[str, Any]) -> Wcs:
    """The header, with keywords for the sizes and names of axes that have none yet."""
    wcs = Wcs(attrs, info.ndim)
    placement.write(wcs, info.placement)
    for j, name in enumerate(reversed(() if info.named_by_user else lower_names(info)), 1):
        if name and not wcs.primary.axis_type(j) and not wcs.text(f"CNAME{j}"):
            # A reader would give a CTYPE of FREQ without numbers the frequencies 1, 2, 3 Hz.
            # CDELT and CRPIX alone may count pixels, as after a flip.
            is_calibrated = f"CRVAL{j}" in wcs.attrs or f"CUNIT{j}" in wcs.attrs
            root = "CNAME" if is_standard_type(name) and not is_calibrated else "CTYPE"
            # With a hyphen, the name could be taken for a projection.
            wcs.attrs[f"{root}{j}"] = name.upper().replace("-", "_")
    return wcs


def _cards(name: str, node: ArrayInfo | Group, attrs: dict[str, Any], losses: Losses) -> Cards:
    details = FromHdu.find(node)
    foreign = [key for key in attrs if key in _OTHER_HEADERS]
    attrs = {key: value for key, value in attrs.items() if key not in foreign}
    cards = details.cards if details else ()
    moved = (
        node.moved if isinstance(node, ArrayInfo) else bool(cards) and attrs != attributes(cards)
    )
    images, lost = merged(attrs, cards, moved=moved)
    lose_attributes(losses.metadata, foreign + lost, f" of {name}" if name else "")
    return Cards(tuple(images))
