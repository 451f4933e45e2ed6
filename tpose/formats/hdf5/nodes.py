"""Describes the objects of an HDF5 file as nodes of a dataset.

A join describes thousands of files, so objects are handled by their low-level identifiers: h5py's
`Dataset` and `Group` take several times as long to make and to ask.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np
from h5py import h5, h5d, h5g, h5l, h5o, h5p, h5s, h5t

from tpose.core.errors import TposeError
from tpose.core.frozen import frozen, replace
from tpose.core.model import MAX_DEPTH, TEXT, ArrayInfo, Details, Extra, Group, Node, join
from tpose.core.sizes import KIB
from tpose.formats.hdf5 import filters, library
from tpose.formats.hdf5.datatypes import (
    has_pointers,
    item_types,
    portable_copy,
)
from tpose.formats.hdf5.links import folder_of, followed, identity
from tpose.formats.hdf5.stored_attributes import StoredAttribute, attribute_sizes
from tpose.formats.hdf5.stored_attributes import decoded as decoded
from tpose.formats.hdf5.stored_attributes import encoded as encoded

if TYPE_CHECKING:
    from tpose.formats.hdf5.remote import RemoteFiles

DIMENSION, NAMED_TYPE = "dimension", "named type"  # kinds of `Extra`
DIMENSION_MARK = "This is a netCDF dimension but not a netCDF variable."
DIMENSION_ID = "_Netcdf4Dimid"  # the attribute that numbers a dimension
DIMENSION_IDS = "_Netcdf4Coordinates"  # the attribute that lists a variable's dimensions
CLASSIC_MARK = "_nc3_strict"  # on the root of a file that keeps to the classic model
NETCDF_MARKS = ("_NCProperties", CLASSIC_MARK)  # these mean nothing in another format
# These follow the axes, so they are rebuilt rather than copied.
REBUILT = {"DIMENSION_LIST", "REFERENCE_LIST", DIMENSION_IDS, DIMENSION_ID}
_LARGE_ATTRIBUTE = 64 * KIB
_KEPT_OPEN = 128  # datasets of one file that stay open; each takes some 16 KiB


@dataclass
class Hdf5Details(Details):
    """An object in its file, for an HDF5 target to copy from."""

    file: Any
    path: str
    paths: dict[Any, str]  # of all objects that were walked, by `identity`
    attrs: dict[str, Any] = field(default_factory=dict)  # the values that the node was given
    hidden: list[str] = field(default_factory=list)  # attributes that are copied but not shown
    exact: bool = True  # whether the stored items are laid out as the node's type says
    netcdf: bool = False
    outer_scales: list[str] = field(default_factory=list)  # attached, but not in the dataset
    is_scale: bool = False
    labels: list[str] = field(default_factory=list)
    dimension_id: int | None = None
    shape: tuple[int, ...] = ()
    large_attributes: list[int] = field(default_factory=list)  # their sizes in bytes
    short_texts: list[str] = field(default_factory=list)  # attributes that may go on after a NUL
    has_scales: bool = False  # whether it has a DIMENSION_LIST
    scale_references: list[bytes] | None = None  # its content, if it has the usual type
    dimension_ids: Any = ()  # netCDF's ids of the axes of a scale that has several
    pipeline: tuple[filters.Filter, ...] = ()
    declares_fill: bool = False
    is_linked: bool = False  # whether `path` leads through an external link
    is_elsewhere: bool = False  # whether the values are linked, virtual, or in external storage
    kept_open: Any = None  # the dataset's identifier
    is_retyped: bool = False  # whether the node's items no longer have the stored type

    def retyped(self) -> Details:
        return replace(self, is_retyped=True, exact=True)

    def identifier(self) -> Any:
        """The low-level identifier of the object."""
        return self.kept_open or h5o.open(self.file.id, encoded(self.path))

    def open(self) -> Any:
        """The h5py object."""
        if self.is_linked and self.kept_open:
            kinds = {h5d.DatasetID: h5py.Dataset, h5g.GroupID: h5py.Group}
            return kinds.get(type(self.kept_open), h5py.Datatype)(self.kept_open)
        return self.file[encoded(self.path)]


@frozen
class Link(Details):
    """A link, as h5py creates it again."""

    link: Any


def is_encodable(text: str) -> bool:
    """Whether HDF5 can store text. It ends at a NUL, and JSON can spell half of a UTF-16 pair."""
    try:
        return b"\0" not in encoded(text)
    except UnicodeEncodeError:
        return False


def walk(
    root: Any,
    paths: dict[Any, str],
    *,
    verbatim: bool,
    remote: RemoteFiles | None = None,
    follows: bool = True,
) -> Iterator[tuple[str, Node]]:
    """Every name below a group, which also fills `paths`.

    If it `follows` links, that includes what lies behind those that `links.followed` allows.
    """
    file, top, base = root.file, identity(root.id), decoded(root.name).rstrip("/")
    seen, paths[top] = {top: ""}, base or "/"
    yield "", _describe(root.id, Hdf5Details(file, paths[top], paths), verbatim)
    stack = [("", root.id, _links(root.id), False)]
    while stack:
        prefix, group, links, in_other_file = stack[-1]
        if (found := next(links, None)) is None:
            stack.pop()
            continue
        link, kind = found
        name = join(prefix, decoded(link))
        item = h5o.open(group, link) if kind == h5l.TYPE_HARD else None
        # A soft link in another file means nothing in this one, so it is followed too.
        if (kind == h5l.TYPE_EXTERNAL and follows) or (kind == h5l.TYPE_SOFT and in_other_file):
            item = (
                remote.followed(group, link)
                if remote
                else followed(group, link, kind, folder_of(root.id))
            )
        key = None if item is None else identity(item)
        is_linked = key is not None and key[0] != top[0]
        if key is None or (kind != h5l.TYPE_HARD and not is_linked):
            yield name, _link(kind, group, link, prefix, base)
        elif key in seen:
            yield name, Extra("hard link", Link(h5py.HardLink()), seen[key])
        else:
            seen[key], paths[key] = name, f"{base}/{name}"
            details = Hdf5Details(file, paths[key], paths, is_linked=is_linked)
            details.kept_open = item if remote and is_linked else None  # no path leads there
            yield name, _describe(item, details, verbatim)
            if isinstance(item, h5g.GroupID):
                if len(stack) >= MAX_DEPTH:
                    raise TposeError(
                        f"{file.filename} has groups nested more than {MAX_DEPTH} deep.",
                        "Name one array in it.",
                    )
                stack.append((name, item, _links(item), is_linked))


def _links(group: Any) -> Iterator[tuple[bytes, int]]:
    """The name and the kind of each link, in the order in which h5py lists them."""
    links: list[tuple[bytes, int]] = []
    tracked = group.get_create_plist().get_link_creation_order() & h5p.CRT_ORDER_TRACKED
    group.links.iterate(
        lambda name, info: links.append((name, info.type)),
        info=True,
        idx_type=h5.INDEX_CRT_ORDER if tracked else h5.INDEX_NAME,
    )
    return iter(links)


def _link(kind: int, group: Any, link: bytes, prefix: str, base: str) -> Extra:
    """A link that is not hard, in the group `prefix` below the walk's root `base`."""
    if kind == h5l.TYPE_SOFT:
        to = decoded(group.links.get_val(link))
        to = to.removeprefix(base) if to.startswith(f"{base}/") else to
        within = to[1:] if to.startswith("/") else join(prefix, to.removeprefix("./"))
        return Extra("soft link", Link(h5py.SoftLink(to)), within)
    if kind == h5l.TYPE_EXTERNAL:
        file, to = map(decoded, group.links.get_val(link))
        return Extra(
            f"link to {file}:{to} at", Link(h5py.ExternalLink(file, to)), is_elsewhere=True
        )
    return Extra("user-defined link")


def describe(item: Any, path: str, paths: dict[Any, str], *, verbatim: bool) -> Node:
    """One object. With `verbatim`, items that NumPy has no type for are described as bytes."""
    return _describe(item.id, Hdf5Details(item.file, path, paths), verbatim)


def _describe(item: Any, details: Hdf5Details, verbatim: bool) -> Node:
    creation = item.get_create_plist()
    is_dataset = isinstance(item, h5d.DatasetID)
    is_indirect = is_dataset and (
        creation.get_layout() == h5d.VIRTUAL or creation.get_external_count() > 0
    )
    if is_indirect and details.file.driver == "fileobj":  # even its shape may be in other files
        raise TposeError(
            f"{details.path} keeps its values in other files, which HDF5 cannot read at a URL.",
            "Download the file with those others, or name another array in it.",
        )
    space = item.get_space() if is_dataset else None
    shape = None if space is None else space.shape
    is_dimension = _sort_attributes(item, creation, details, shape)
    if isinstance(item, h5g.GroupID):
        if details.is_linked:  # its members keep their `identity` only while their file is open
            details.kept_open = item
        return Group(dict(details.attrs), details)
    if space is None:
        return Extra(NAMED_TYPE, details)
    if shape is None:
        return Extra("dataset with no shape", details)
    details.shape = shape
    details.pipeline = tuple(filters.pipeline(creation))
    details.is_elsewhere = is_indirect or details.is_linked
    # While a dataset is open, HDF5 keeps its prefix for other files, and its filter plugins.
    is_settled = not is_indirect and all(each.is_built_in for each in details.pipeline)
    # Each use of a link opens its file anew, which pointers do not survive; see `opening.py`.
    is_kept = (
        has_pointers(item.get_type()) if details.is_linked else len(details.paths) <= _KEPT_OPEN
    )
    if is_settled and is_kept:
        details.kept_open = item
    if is_dimension:
        return Extra(DIMENSION, details)
    return _array(item, creation, space, details, verbatim)


def _sort_attributes(
    item: Any, creation: Any, details: Hdf5Details, shape: tuple[int, ...] | None
) -> bool:
    """Tell the user's attributes from those of HDF5 and netCDF.

    Returns whether they mark a netCDF dimension that has no values.
    """
    sizes, is_dimension = attribute_sizes(item, creation), False
    mark = StoredAttribute(item, "CLASS").value() if "CLASS" in sizes else None
    details.is_scale = isinstance(mark, str) and mark == "DIMENSION_SCALE"
    for name, size in sizes.items():
        if size > _LARGE_ATTRIBUTE:
            details.large_attributes.append(size)
        if details.is_scale and name == "CLASS":
            details.hidden.append(name)
            continue
        if name in REBUILT and _is_rebuilt_by_size(name, sizes, details.is_scale, len(shape or ())):
            continue
        stored = StoredAttribute(item, name)
        if name in REBUILT and _is_rebuilt(stored, name):
            if shape is not None:
                _note_dimensions(stored, name, details, len(shape))
            continue
        value = stored.value()
        if details.is_scale and name == "NAME":
            details.hidden.append(name)
            is_dimension = str(value).startswith(DIMENSION_MARK)
        elif name in NETCDF_MARKS and np.size(value) == 1:
            details.hidden.append(name)
        elif name == "DIMENSION_LABELS" and _are_labels(value, shape):
            details.labels = value
        else:
            details.attrs[name] = value
            if isinstance(value, str) and size > len(value) + 1:
                details.short_texts.append(name)
    return is_dimension


def _are_labels(value: Any, shape: tuple[int, ...] | None) -> bool:
    return bool(shape) and isinstance(value, list) and np.shape(value) == (len(shape or ()),)


def _is_rebuilt_by_size(name: str, sizes: dict[str, int], is_scale: bool, rank: int) -> bool:
    """Whether one of `REBUILT` can be skipped unopened, judging by the sizes of the attributes.

    These are a third of the attributes of a small netCDF file, and opening one takes time.
    """
    if name == "REFERENCE_LIST":
        return is_scale
    has_scales = "DIMENSION_LIST" in sizes and not is_scale
    if name == DIMENSION_IDS:
        return sizes[name] == 4 * rank and (has_scales or (is_scale and rank == 1))
    return name == DIMENSION_ID and sizes[name] == 4 and has_scales


def _is_rebuilt(stored: StoredAttribute, name: str) -> bool:
    """Whether an attribute is one of `REBUILT`, and not a user's that only has such a name."""
    if stored.shape is None:
        return False
    integers = stored.classes == (h5t.INTEGER,)
    if name == DIMENSION_ID:
        return integers and math.prod(stored.shape) == 1
    listed = integers if name == DIMENSION_IDS else h5t.REFERENCE in stored.classes
    return listed and len(stored.shape) == 1


def _note_dimensions(stored: StoredAttribute, name: str, details: Hdf5Details, rank: int) -> None:
    if name == "DIMENSION_LIST":
        details.has_scales, details.scale_references = True, stored.references
    elif details.is_linked:  # netCDF's ids hold within one file
        return
    elif name == DIMENSION_ID and details.is_scale:
        details.dimension_id = int(stored.items().item())
    elif name == DIMENSION_IDS and details.is_scale and rank > 1:
        details.dimension_ids = stored.items()


def _array(item: Any, creation: Any, space: Any, details: Hdf5Details, verbatim: bool) -> ArrayInfo:
    stored, shape = item.get_type(), details.shape
    dtype, details.exact, problem = item_types(stored)[verbatim]
    chunks = creation.get_chunk() if creation.get_layout() == h5d.CHUNKED else None
    limits = tuple([None if n == h5s.UNLIMITED else n for n in space.get_simple_extent_dims(True)])
    details.declares_fill = creation.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED
    is_described = details.exact or (dtype.hasobject and (dtype.metadata or not verbatim))
    return ArrayInfo(
        shape,
        dtype,
        tuple([label or None for label in details.labels or [""] * len(shape)]),
        dict(details.attrs),
        chunks=chunks,
        compression=filters.describe(list(details.pipeline)) if chunks else None,
        fill=_fill(item, creation, stored, verbatim) if details.declares_fill else None,
        limits=limits if chunks and limits != shape else None,
        stored_type=None if is_described else portable_copy(stored).encode(),
        problem=problem,
        details=details,
    )


def _fill(item: Any, creation: Any, stored: Any, verbatim: bool) -> bytes | str | None:
    """The dataset's fill value, if the node's type can express it."""
    dtype, is_exact, _ = item_types(stored)[verbatim]
    with contextlib.suppress(OSError, TypeError, ValueError, RuntimeError):
        if dtype.hasobject:  # h5py aborts the process if it is asked for that of a record
            return (
                decoded(h5py.Dataset(item).fillvalue) if dtype.metadata == TEXT.metadata else None
            )
        if is_exact or not verbatim:
            as_stored = is_exact and (verbatim or dtype.kind != "S")
            kind = stored if as_stored else h5t.py_create(stored.dtype)
            library.call("H5Pget_fill_value", creation, kind, fill := np.zeros(1, dtype))
            return fill.tobytes()
    return None
