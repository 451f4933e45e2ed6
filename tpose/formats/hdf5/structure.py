"""Makes a target's groups, links, types and datasets, with everything but their values."""

from __future__ import annotations

import functools
import posixpath
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5g, h5o, h5p, h5s, h5t

from tpose.core.errors import TposeError
from tpose.core.model import ArrayInfo, Dataset, Extra, Group, Node, join, leaf, parent
from tpose.formats.hdf5 import filters, library, stored_items
from tpose.formats.hdf5.attributes import write_attributes
from tpose.formats.hdf5.datatypes import can_be_filled, has_pointers, portable_copy
from tpose.formats.hdf5.dimensions import NOT_COORDINATE, non_coordinate_path
from tpose.formats.hdf5.nodes import CLASSIC_MARK, NAMED_TYPE, Hdf5Details, Link, encoded
from tpose.formats.hdf5.references import Linker
from tpose.formats.hdf5.scales import Scales, ScalesByAxis
from tpose.formats.hdf5.stored_attributes import decoded

_ORDERED = h5p.CRT_ORDER_TRACKED | h5p.CRT_ORDER_INDEXED
_USER_DEFINED = (h5t.ENUM, h5t.COMPOUND, h5t.VLEN, h5t.OPAQUE)  # in netCDF's words


class Structure:
    """Creates a dataset's nodes in an open file, which messages call `label`."""

    def __init__(self, file: Any, dataset: Dataset, label: str) -> None:
        self._file, self._dataset, self._label = file, dataset, label
        self._netcdf = dataset.format == "netcdf"
        self._paths = {name: self._path(name, node) for name, node in dataset.nodes.items()}
        self._named_types: list[Any] = []
        self.linker = Linker()

    def _path(self, name: str, node: Node) -> str:
        details, whole_file = Hdf5Details.find(node), self._dataset.nodes[""].details is not None
        # In a whole netCDF file, a variable and a dimension may share a name but not a path.
        stored = leaf(details.path) if details and self._netcdf and whole_file else ""
        is_aside = stored == NOT_COORDINATE + leaf(name) or leaf(name) == f"{stored} (dimension)"
        return "/" + join(parent(name), stored if is_aside else leaf(name))

    def opened(self, name: str) -> Any:
        """The h5py object of a node."""
        path = self._paths[name]
        if self._netcdf and name in self._dataset.arrays:
            aside = encoded(non_coordinate_path(path))  # once a dimension has taken its name
            if aside in self._file:
                return self._file[aside]
        return self._file[encoded(path)]

    def build(self, *, adding: bool) -> None:
        """Make every node. With `adding` the file has others, and perhaps an array to replace."""
        former: ScalesByAxis = {}
        for name, node in _types_first(self._dataset):
            if adding and isinstance(node, ArrayInfo):
                former = self._remove(name)
            self._create(encoded(self._paths[name]), node)
            if details := Hdf5Details.find(node):
                self.linker.objects[details.path] = functools.partial(self.opened, name)
                if isinstance(node, ArrayInfo) and node.moved:
                    self.linker.moved.add(details.path)
        # Attributes come last, since they may refer to any node.
        for name, node in self._dataset.nodes.items():
            details = Hdf5Details.find(node)
            if not isinstance(node, Extra):
                attrs = node.attrs
            elif details:
                attrs = details.attrs
            else:  # a link
                continue
            write_attributes(self.opened(name), attrs, details, self.linker, netcdf=self._netcdf)
        Scales(self._file, self._dataset, self.opened).attach_all(former, adding=adding)
        arrays = self._dataset.arrays.items()
        if CLASSIC_MARK in self._file.attrs and not all(_is_classic(*each) for each in arrays):
            del self._file.attrs[CLASSIC_MARK]

    def _remove(self, name: str) -> ScalesByAxis:
        """Take away the array that is being replaced, if there is one, and return its scales."""
        link = self._file.get(encoded(self._paths[name]), getlink=True)
        if not isinstance(link, h5py.HardLink):
            if link is not None:
                del self._file[encoded(name)]
            return {}
        old = self.opened(name)
        if len(old.attrs.get("REFERENCE_LIST", ())):
            raise TposeError(
                f"{name} gives other arrays of {self._label} their coordinates.",
                "Choose another name, or convert the whole file.",
            )
        former: ScalesByAxis = {}
        has_other_names = h5o.get_info(old.id).rc > 1
        for axis in old.dims:
            if scales := axis.values():
                former[axis.label or leaf(scales[0].name)] = scales
            if not has_other_names:
                for scale in scales:
                    axis.detach_scale(scale)
        del self._file[old.name]
        return former

    def _create(self, path: bytes, node: Node) -> None:
        details = Hdf5Details.find(node)
        naming = h5p.create(h5p.LINK_CREATE)
        naming.set_char_encoding(h5t.CSET_ASCII if path.isascii() else h5t.CSET_UTF8)
        link_order, attribute_order = (_ORDERED, _ORDERED) if self._netcdf else order_flags(details)
        if isinstance(node, Group):
            if path not in self._file:
                creation = h5p.create(h5p.GROUP_CREATE)
                creation.set_link_creation_order(link_order)
                creation.set_attr_creation_order(attribute_order)
                h5g.create(self._file.id, path, naming, creation)
        elif isinstance(node, ArrayInfo):
            creation, kind = _creation(node), self._type(node)
            self._declare_fill(creation, kind, node)
            creation.set_attr_creation_order(attribute_order)
            h5d.create(self._file.id, path, kind, _space(node), creation, naming)
        elif details is None:  # a link
            link = Link.of(node).link
            if isinstance(link, h5py.SoftLink) and node.points_to in self._paths:
                led_to = posixpath.normpath(posixpath.join(parent(decoded(path)) or "/", link.path))
                if led_to != f"/{node.points_to}":  # one of the two has been renamed
                    link = h5py.SoftLink(f"/{node.points_to}")
            hard = isinstance(link, h5py.HardLink)
            self._file[path] = self.opened(node.points_to or "") if hard else link
        elif node.kind == NAMED_TYPE:
            self._commit(details.open().id, path, naming)
        else:  # a dataset without values
            old = details.open().id
            kind, creation = portable_copy(old.get_type()), old.get_create_plist()
            h5d.create(self._file.id, path, kind, old.get_space(), creation, naming)

    def _declare_fill(self, creation: Any, kind: Any, info: ArrayInfo) -> None:
        """Set the fill value in the stored type `kind`, unless HDF5's own zeros will do."""
        details = Hdf5Details.find(info)
        if isinstance(info.fill, str):
            text = np.frombuffer(encoded(info.fill) + b"\0", np.uint8)
            library.call("H5Pset_fill_value", creation, kind, np.array(text.ctypes.data, np.uintp))
        elif details and not details.exact:  # only the source has the stored form
            if not details.declares_fill or info.is_text or not can_be_filled(kind):
                return
            old = details.identifier()
            if has_pointers(kind):
                items = [stored_items.fill_value(old, details.paths).item()]
                with stored_items.packed(kind, items, self.linker, details.path) as fill:
                    library.call("H5Pset_fill_value", creation, kind, fill)
            else:
                fill = np.zeros(kind.get_size(), np.uint8)
                library.call("H5Pget_fill_value", old.get_create_plist(), kind, fill)
                library.call("H5Pset_fill_value", creation, kind, fill)
        elif info.fill and (any(info.fill) or not details or "_FillValue" in info.attrs):
            fill = np.frombuffer(info.fill.ljust(kind.get_size(), b"\0"), np.uint8)
            library.call("H5Pset_fill_value", creation, kind, fill)

    def _commit(self, kind: Any, path: bytes, naming: Any = None) -> Any:
        """Give a copy of a type a name in the file."""
        named = portable_copy(kind)
        named.commit(self._file.id, path, naming)
        self._named_types.append(named)
        return named

    def _type(self, info: ArrayInfo) -> Any:
        if (details := Hdf5Details.find(info)) is None or details.is_retyped:
            is_char = self._netcdf and info.dtype == "S1"
            return h5t.C_S1.copy() if is_char else h5t.py_create(info.dtype, logical=True)
        kind = details.open().id.get_type()
        path = h5py.Datatype(kind).name if kind.committed() else None
        if path in self.linker.objects and not details.is_linked:
            return self.linker.objects[path]().id
        # netCDF sees a variable of such a type only if the file has a name for the type.
        needs_name = self._netcdf and kind.get_class() in _USER_DEFINED
        if not needs_name or kind in self._named_types:
            return portable_copy(kind)
        name = leaf(path) if path else f"{leaf(details.path)}_type"
        while encoded(name) in self._file or name in self._dataset.nodes:
            name += "_"
        return self._commit(kind, encoded(name))


def _is_classic(name: str, info: ArrayInfo) -> bool:
    """Whether an array fits classic netCDF: no groups, six types, only axis 0 unlimited."""
    known = info.dtype.str[1:] in ("S1", "i1", "i2", "i4", "f4", "f8")
    return known and not parent(name) and None not in (info.limits or ())[1:]


def order_flags(details: Hdf5Details | None) -> tuple[int, int]:
    """Whether an object remembers the order of its links, and of its attributes."""
    if details is None:
        return 0, 0
    item = details.open()
    creation = item.id.get_create_plist()
    links = creation.get_link_creation_order() if isinstance(item, h5py.Group) else 0
    return links, creation.get_attr_creation_order()


def _types_first(dataset: Dataset) -> list[tuple[str, Node]]:
    """The nodes. Named types, and so groups, must exist before the datasets that share them."""

    def is_type(node: Node) -> bool:
        return isinstance(node, Extra) and node.kind == NAMED_TYPE

    nodes = list(dataset.nodes.items())
    if any(map(is_type, dataset.nodes.values())):
        nodes.sort(key=lambda entry: not (is_type(entry[1]) or isinstance(entry[1], Group)))
    return nodes


def _space(info: ArrayInfo) -> Any:
    if not info.ndim:
        return h5s.create(h5s.SCALAR)
    limits = tuple(h5s.UNLIMITED if most is None else most for most in info.limits or ())
    return h5s.create_simple(info.shape, limits or None)


def _creation(info: ArrayInfo) -> Any:
    """A new creation property list for an array.

    A copy of the source's list would keep its external files, and filter settings for its chunks.
    """
    creation = h5p.create(h5p.DATASET_CREATE)
    creation.set_obj_track_times(False)
    if info.chunks:
        creation.set_chunk(info.chunks)
        filters.declare(creation, filters.filters_for(info.compression, info.dtype.itemsize) or [])
    elif not info.dtype.hasobject:  # we write these bytes ourselves, all of them
        creation.set_alloc_time(h5d.ALLOC_TIME_EARLY)
        creation.set_fill_time(h5d.FILL_TIME_NEVER)
    return creation
