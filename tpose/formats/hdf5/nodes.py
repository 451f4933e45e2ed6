"""Describes the objects of an HDF5 file as nodes of a dataset."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5l, h5t

from tpose.core.errors import TposeError
from tpose.core.model import MAX_DEPTH, TEXT, ArrayInfo, Details, Extra, Group, Node, Opaque, join
from tpose.core.sizes import KIB
from tpose.formats.hdf5 import filters
from tpose.formats.hdf5.datatypes import parts

DIMENSION, NAMED_TYPE = "dimension", "named type"  # kinds of `Extra`
DIMENSION_MARK = "This is a netCDF dimension but not a netCDF variable."
DIMENSION_ID = "_Netcdf4Dimid"  # the attribute that numbers a dimension
DIMENSION_IDS = "_Netcdf4Coordinates"  # and the one that lists a variable's
CLASSIC_MARK = "_nc3_strict"  # on the root of a file that keeps to the classic model
NETCDF_MARKS = ("_NCProperties", CLASSIC_MARK)  # these mean nothing in another format
# These follow the axes, so they are rebuilt rather than copied.
REBUILT = {"DIMENSION_LIST", "REFERENCE_LIST", DIMENSION_IDS, DIMENSION_ID}
_LARGE_ATTRIBUTE = 64 * KIB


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

    def open(self) -> Any:
        """The h5py object."""
        return self.file[encoded(self.path)]


@dataclass(frozen=True)
class Link(Details):
    """A link, as h5py creates it again."""

    link: Any


def decoded(name: str | bytes) -> str:
    """A name or a string as text, keeping bytes that are not UTF-8."""
    return name.decode(errors="surrogateescape") if isinstance(name, bytes) else name


def encoded(name: str) -> bytes:
    """The inverse of `decoded`."""
    return name.encode(errors="surrogateescape")


def is_encodable(text: str) -> bool:
    """Whether HDF5 can store text. It ends at a NUL, and JSON can spell half of a UTF-16 pair."""
    try:
        return b"\0" not in encoded(text)
    except UnicodeEncodeError:
        return False


def identity(item: Any) -> tuple[Any, Any]:
    """Equal for all names of one object."""
    status = h5g.get_objinfo(item.id)
    return status.fileno, status.objno


def path_of(item: Any, paths: dict[Any, str]) -> str:
    """An object's path. `paths` spares HDF5 a search of the file for those that were walked."""
    return paths.get(identity(item)) or decoded(item.name or "")


def walk(root: Any, paths: dict[Any, str], *, verbatim: bool) -> Iterator[tuple[str, Node]]:
    """Every name below a group; soft and external links are not followed. Fills `paths`."""
    seen = {identity(root): ""}
    paths[identity(root)] = decoded(root.name)
    base = decoded(root.name).rstrip("/")
    yield "", describe(root, base or "/", paths, verbatim=verbatim)
    stack = [("", root, iter(list(root)))]
    while stack:
        prefix, group, names = stack[-1]
        if (stored := next(names, None)) is None:
            stack.pop()
            continue
        name, link = join(prefix, decoded(stored)), encoded(decoded(stored))
        kind = group.id.links.get_info(link).type
        if kind != h5l.TYPE_HARD:
            yield name, _link(kind, group, link, prefix, base)
        elif (key := identity(item := group[link])) in seen:
            yield name, Extra("hard link", Link(h5py.HardLink()), seen[key])
        else:
            seen[key], paths[key] = name, f"{base}/{name}"
            yield name, describe(item, paths[key], paths, verbatim=verbatim)
            if isinstance(item, h5py.Group):
                if len(stack) >= MAX_DEPTH:
                    raise TposeError(
                        f"{root.file.filename} has groups nested more than {MAX_DEPTH} deep.",
                        "Name one array in it.",
                    )
                stack.append((name, item, iter(list(item))))


def _link(kind: int, group: Any, link: bytes, prefix: str, base: str) -> Extra:
    """A link that is not hard, in the group `prefix` below the walk's root `base`."""
    if kind == h5l.TYPE_SOFT:
        to = decoded(group.id.links.get_val(link))
        to = to.removeprefix(base) if to.startswith(f"{base}/") else to
        within = to[1:] if to.startswith("/") else join(prefix, to.removeprefix("./"))
        return Extra("soft link", Link(h5py.SoftLink(to)), within)
    if kind == h5l.TYPE_EXTERNAL:
        file, to = map(decoded, group.id.links.get_val(link))
        return Extra(f"link to {file}:{to} at", Link(h5py.ExternalLink(file, to)))
    return Extra("user-defined link")


def describe(item: Any, path: str, paths: dict[Any, str], *, verbatim: bool) -> Node:
    """One object. With `verbatim`, items that NumPy has no type for are described as bytes."""
    origin = _origin(item, path, paths)
    if isinstance(item, h5py.Group):
        return Group(dict(origin.attrs), origin)
    if isinstance(item, h5py.Datatype):
        return Extra(NAMED_TYPE, origin)
    if item.shape is None:
        return Extra("dataset with no shape", origin)
    origin.shape = item.shape
    if origin.is_scale and DIMENSION_ID in item.attrs and DIMENSION_ID not in origin.attrs:
        origin.dimension_id = int(np.ravel(item.attrs[DIMENSION_ID])[0])
    if origin.is_scale and str(attribute(item, "NAME")).startswith(DIMENSION_MARK):
        return Extra(DIMENSION, origin)
    return _array(item, origin, verbatim)


def _origin(item: Any, path: str, paths: dict[Any, str]) -> Hdf5Details:
    """Sorts an object's attributes into the user's own and those of HDF5 and netCDF."""
    origin = Hdf5Details(item.file, path, paths)
    names = [decoded(name) for name in item.attrs]
    origin.is_scale = "CLASS" in names and _is_text(attribute(item, "CLASS"), "DIMENSION_SCALE")
    if "DIMENSION_LABELS" in names and isinstance(item, h5py.Dataset):
        labels = attribute(item, "DIMENSION_LABELS")
        if isinstance(labels, list) and np.shape(labels) == (item.ndim,):
            origin.labels = labels
    for name in names:
        if (size := h5a.get_info(item.id, encoded(name)).data_size) > _LARGE_ATTRIBUTE:
            origin.large_attributes.append(size)
        is_mark = name in NETCDF_MARKS and np.size(attribute(item, name)) == 1
        if is_mark or (origin.is_scale and name in ("CLASS", "NAME")):
            origin.hidden.append(name)
        elif not _is_rebuilt(item, name) and not (origin.labels and name == "DIMENSION_LABELS"):
            origin.attrs[name] = value = attribute(item, name)
            if isinstance(value, str) and size > len(value) + 1:
                origin.short_texts.append(name)
    return origin


def _is_rebuilt(item: Any, name: str) -> bool:
    """Whether an attribute is one of `REBUILT`, and not a user's that only has such a name."""
    if name not in REBUILT:
        return False
    stored = h5a.open(item.id, encoded(name))
    classes = [part.get_class() for part in parts(stored.get_type())]
    if stored.shape is None:
        return False
    if name == DIMENSION_ID:
        return classes == [h5t.INTEGER] and math.prod(stored.shape) == 1
    listed = classes == [h5t.INTEGER] if name == DIMENSION_IDS else h5t.REFERENCE in classes
    return listed and len(stored.shape) == 1


def _is_text(value: Any, text: str) -> bool:
    return isinstance(value, str) and value == text  # an array would compare item by item


def attribute(item: Any, name: str) -> Any:
    """An attribute as text, numbers or lists of them, which every format understands."""
    try:
        value = item.attrs[encoded(name)]
    except (OSError, TypeError, ValueError, KeyError):  # a type that h5py cannot convert
        return Opaque()
    if isinstance(value, h5py.Empty):
        return "" if h5py.check_string_dtype(value.dtype) else np.empty(0, value.dtype)
    if isinstance(value, str | bytes):
        return decoded(value)
    kind = np.asarray(value).dtype
    if h5py.check_string_dtype(kind):
        return np.frompyfunc(decoded, 1, 1)(value).tolist()
    return value if kind.kind in "biuf" else Opaque()


def netcdf_text(item: Any, name: str) -> str | None:
    """An attribute of characters as netCDF4 shows it: all of them but the NULs.

    HDF5 would end the text at the first NUL. None if the attribute is of another type.
    """
    stored = h5a.open(item.id, encoded(name))
    kind = stored.get_type()
    if kind.is_variable_str() or stored.shape is None:
        return None
    data = np.zeros(stored.shape, f"V{kind.get_size()}")
    stored.read(data, kind)
    return decoded(data.tobytes().replace(b"\0", b""))


def _array(item: Any, origin: Hdf5Details, verbatim: bool) -> ArrayInfo:
    creation, stored = item.id.get_create_plist(), item.id.get_type()
    dtype, origin.exact = _type(stored, verbatim)
    chunks = item.chunks
    return ArrayInfo(
        item.shape,
        dtype,
        tuple(label or None for label in origin.labels or [""] * item.ndim),
        dict(origin.attrs),
        chunks=chunks,
        compression=filters.describe(filters.pipeline(creation)) if chunks else None,
        fill=_fill(item, creation, dtype, as_stored=verbatim and not origin.exact),
        limits=item.maxshape if chunks and item.maxshape != item.shape else None,
        stored_type=None if origin.exact or dtype.hasobject else stored.encode(),
        problem=_problem(stored),
        details=origin,
    )


def _fill(item: Any, creation: Any, dtype: np.dtype[Any], *, as_stored: bool) -> bytes | str | None:
    """h5py converts a fill value, so there is none for items that are wanted `as_stored`."""
    if creation.fill_value_defined() != h5d.FILL_VALUE_USER_DEFINED:
        return None
    with contextlib.suppress(OSError, TypeError, ValueError, RuntimeError):
        if dtype.hasobject:
            return decoded(item.fillvalue) if isinstance(item.fillvalue, bytes) else None
        if not as_stored:
            return np.array(item.fillvalue, dtype).tobytes()
    return None


def _problem(stored: Any) -> str | None:
    """h5py hands out big-endian sequences as if they were little-endian."""
    for base in (part.get_super() for part in parts(stored) if part.get_class() == h5t.VLEN):
        numeric = base.get_class() in (h5t.INTEGER, h5t.FLOAT) and base.get_size() > 1
        if numeric and base.get_order() == h5t.ORDER_BE:
            return "h5py misreads its variable-length sequences of big-endian numbers"
    return None


def _type(stored: Any, verbatim: bool) -> tuple[np.dtype[Any], bool]:
    """The type of the items that a reader gives, and whether the file lays them out so."""
    try:
        dtype = stored.dtype
    except (TypeError, ValueError):
        return np.dtype(f"V{stored.get_size()}"), False
    if dtype.hasobject:
        return (TEXT if h5py.check_string_dtype(dtype) else dtype), False
    if dtype.kind == "S":  # NumPy pads with zeros, as all of HDF5's strings do but Fortran's
        exact = stored.get_strpad() != h5t.STR_SPACEPAD
    else:
        exact = bool(stored == h5t.py_create(dtype, logical=True))
    if verbatim and not exact and (dtype.kind != "S"):
        return np.dtype(f"V{stored.get_size()}"), False
    return (np.dtype([("value", dtype)]) if dtype.subdtype else dtype), exact
