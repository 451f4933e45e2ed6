"""Writes an HDF5 or netCDF-4 file: the whole structure first, then each array's values."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import shutil
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5g, h5p, h5s, h5t

from tpose.core.access import Workspace, Writer
from tpose.core.box import Array, Box, Shape, corner, part
from tpose.core.errors import TposeError, attempt, brief
from tpose.core.model import ArrayInfo, Dataset, Extra, Group, join, leaf, parent
from tpose.formats.base import Place, Sink
from tpose.formats.chunked import ChunkWriter, chunks_in, fill_item, is_all
from tpose.formats.codecs import Step
from tpose.formats.contiguous import FileWriter
from tpose.formats.files import File
from tpose.formats.hdf5 import filters
from tpose.formats.hdf5.attributes import write_attributes
from tpose.formats.hdf5.chunk_log import ChunkLog
from tpose.formats.hdf5.dimensions import NOT_COORDINATE, Dimensions
from tpose.formats.hdf5.nodes import Origin, encoded
from tpose.formats.hdf5.readers import spaces
from tpose.formats.hdf5.references import Linker
from tpose.formats.hdf5.source import open_file

# Attributes may be large from 1.8 on, and 1.10 is the newest format that common tools all read.
_VERSIONS = ("v108", "v110")
_ORDERED = h5p.CRT_ORDER_TRACKED | h5p.CRT_ORDER_INDEXED


def can_skip_fill(info: ArrayInfo) -> bool:
    """Whether we know the stored bytes of the fill value."""
    return not info.dtype.hasobject and (not isinstance(info.origin, Origin) or info.origin.exact)


class _Disk(io.RawIOBase):
    """The file as HDF5 sees it. A failed write is kept from HDF5, which may crash after one."""

    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0
        self.failure: TposeError | None = None

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._file.size() or 0)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._file.read_at(self._position, len(buffer)).ljust(len(buffer), b"\0")
        memoryview(buffer).cast("B")[:] = data
        self._position += len(data)
        return len(data)

    def write(self, data: Any) -> int:
        with self._holding_failure():
            self._file.write_at(self._position, memoryview(data).cast("B"))
        self._position += len(data)
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        with self._holding_failure():
            self._file.truncate(size or 0)
        return size or 0

    @contextlib.contextmanager
    def _holding_failure(self) -> Iterator[None]:
        try:
            yield
        except TposeError as error:
            self.failure = self.failure or error

    @contextlib.contextmanager
    def checked(self, what: str) -> Iterator[None]:
        """Surrounds calls to h5py."""
        try:
            yield
        except TposeError:
            raise
        except (OSError, RuntimeError, ValueError, TypeError, KeyError) as error:
            raise self.failure or TposeError(
                f"HDF5 cannot write {what} of {self._file.label}: {brief(error)}.",
                "Try other --chunks or --compress, or another format.",
            ) from error
        if self.failure:
            raise self.failure


class Hdf5Sink(Sink):
    def __init__(self, place: Place, dataset: Dataset) -> None:
        assert place.file is not None
        self._raw, self._dataset, self._disk = place.file, dataset, _Disk(place.file)
        self._netcdf = dataset.format == "netcdf"
        self._linker, self._held = Linker(), contextlib.ExitStack()
        self._paths: dict[str, str] = {}
        self._types: list[Any] = []  # those that have names
        self._kept = place.kept
        try:
            with self._disk.checked("the structure"):
                self._file = self._held.enter_context(self._open(place))
                self._build(adding=place.base is not None)
        except BaseException:
            self.close()
            raise

    def _open(self, place: Place) -> Any:
        self._raw.truncate(0)
        if place.base:
            # Held open to the end, so that nobody changes the file that we are about to replace.
            self._held.enter_context(open_file(place.base, place.base))
            with attempt(f"write {place.label}"):
                shutil.copyfile(place.base, place.path)
            return h5py.File(self._disk, "r+", libver=(_VERSIONS[0], "latest"), rdcc_nbytes=0)
        root, block = self._dataset.nodes[""].origin, b""
        if isinstance(root, Origin) and root.path == "/" and root.file.userblock_size:
            block = File.open(root.file.filename).read_at(0, root.file.userblock_size)
        ordered = self._netcdf or (isinstance(root, Origin) and any(_order_flags(root)))
        file = h5py.File(
            self._disk, "w", libver=_VERSIONS, rdcc_nbytes=0, track_order=ordered,
            userblock_size=len(block),
        )  # fmt: skip
        self._raw.write_at(0, block)
        return file

    def _opened(self, name: str) -> Any:
        path = self._paths[name]
        hidden = f"{parent(path)}/{NOT_COORDINATE}{leaf(path)}"
        moved = self._netcdf and name in self._dataset.arrays and encoded(hidden) in self._file
        return self._file[encoded(hidden if moved else path)]

    def _build(self, *, adding: bool) -> None:
        nodes = self._dataset.nodes
        former: dict[str | None, list[Any]] = {}
        ordered = list(nodes.items())
        types = {name for name, node in ordered if getattr(node, "kind", "") == "named type"}
        if types:  # they must exist before the datasets that share them
            ordered.sort(key=lambda entry: not (entry[0] in types or isinstance(entry[1], Group)))
        for name, node in ordered:
            origin = node.origin if isinstance(node.origin, Origin) else None
            # In a whole netCDF file, a variable and a dimension may share a name but not a path.
            shared = origin and self._netcdf and nodes[""].origin and name
            own = leaf(origin.path) if origin and shared else leaf(name)
            path = self._paths[name] = "/" + join(parent(name), own)
            if adding and isinstance(node, ArrayInfo):
                former = self._remove(name)
            if not (isinstance(node, Group) and encoded(path) in self._file):
                self._create(encoded(path), node, origin)
            if origin:
                self._linker.objects[origin.path] = functools.partial(self._opened, name)
                self._linker.moved |= {origin.path} if getattr(node, "moved", False) else set()
        for name, node in nodes.items():
            if isinstance(node.origin, Origin) or not isinstance(node, Extra):
                attrs = node.origin.attrs if isinstance(node, Extra) else node.attrs
                item = self._opened(name)
                write_attributes(item, attrs, node.origin, self._linker, netcdf=self._netcdf)
        Dimensions(self._file, self._dataset, self._opened).attach_all(former, adding=adding)

    def _remove(self, name: str) -> dict[str | None, list[Any]]:
        """Take away the array that is being replaced, and return its scales by axis name."""
        former: dict[str | None, list[Any]] = {}
        old = self._opened(name) if encoded(self._paths[name]) in self._file else None
        link = self._file.get(encoded(self._paths[name]), getlink=True)
        if isinstance(link, h5py.HardLink) and old is not None:
            if len(old.attrs.get("REFERENCE_LIST", ())):
                raise TposeError(
                    f"{name} gives other arrays of {self._raw.label} their coordinates.",
                    "Choose another name, or convert the whole file.",
                )
            for axis in old.dims:
                if scales := axis.values():
                    former[axis.label or leaf(scales[0].name)] = scales
                for scale in scales if h5py.h5o.get_info(old.id).rc == 1 else ():
                    axis.detach_scale(scale)
        if link is not None:
            del self._file[old.name if isinstance(link, h5py.HardLink) and old else encoded(name)]
        return former

    def _create(self, path: bytes, node: Any, origin: Origin | None) -> None:
        naming = h5p.create(h5p.LINK_CREATE)
        naming.set_char_encoding(h5t.CSET_ASCII if path.isascii() else h5t.CSET_UTF8)
        links, attributes = _order_flags(origin) if origin else (0, 0)
        links, attributes = (_ORDERED, _ORDERED) if self._netcdf else (links, attributes)
        if isinstance(node, Group):
            creation = h5p.create(h5p.GROUP_CREATE)
            creation.set_link_creation_order(links)
            creation.set_attr_creation_order(attributes)
            h5g.create(self._file.id, path, naming, creation)
        elif origin is None and isinstance(node, Extra):
            hard = isinstance(node.origin, h5py.HardLink)
            self._file[path] = self._opened(node.points_to or "") if hard else node.origin
        elif origin and isinstance(node, Extra) and node.kind == "named type":
            self._types.append(origin.open().id.copy())
            self._types[-1].commit(self._file.id, path, naming)
        elif origin and isinstance(node, Extra):  # a dataset without values
            old = origin.open().id
            kind, creation = old.get_type().copy(), old.get_create_plist()
            h5d.create(self._file.id, path, kind, old.get_space(), creation, naming)
        else:
            creation = _creation(node, origin)
            creation.set_attr_creation_order(attributes)
            limits = node.limits and tuple(h5s.UNLIMITED if n is None else n for n in node.limits)
            space = h5s.create_simple(node.shape, limits) if node.ndim else h5s.create(h5s.SCALAR)
            h5d.create(self._file.id, path, self._type(node, origin), space, creation, naming)

    def _type(self, info: ArrayInfo, origin: Origin | None) -> Any:
        if origin is None:
            kind = h5t.py_create(info.dtype, logical=True)
            if self._netcdf and info.dtype == "S1":  # netCDF's char
                kind = h5t.C_S1.copy()
            return kind
        kind = origin.open().id.get_type()
        shared = kind.committed() and self._linker.objects.get(h5py.Datatype(kind).name)
        if shared:
            return shared().id
        own = kind.get_class() in (h5t.ENUM, h5t.COMPOUND, h5t.VLEN, h5t.OPAQUE)
        if not (self._netcdf and own) or kind in self._types:
            return kind.copy()
        # netCDF sees a variable of such a type only if the file has a name for the type.
        name = leaf(h5py.Datatype(kind).name) if kind.committed() else f"{leaf(origin.path)}_type"
        while encoded(name) in self._file or name in self._dataset.nodes:
            name += "_"
        self._types.append(kind.copy())
        self._types[-1].commit(self._file.id, encoded(name))
        return self._types[-1]

    def writer(self, name: str) -> Writer:
        info, item = self._dataset.arrays[name], self._opened(name)
        steps = filters.steps_for(info.compression, info.dtype.itemsize)
        if info.dtype.hasobject or steps is None or not info.nbytes:
            return _LibraryWriter(item, info, self._disk, self._linker)
        if info.chunks:
            stem = hashlib.sha256(encoded(name)).hexdigest()[:32]
            log = self._kept and ChunkLog(f"{self._kept()}/{stem}.chunks", info.ndim)
            return _RawChunkWriter(item, info, steps, self._disk, log)
        self._raw.reserve(item.id.get_offset() + info.nbytes)
        return FileWriter(self._raw, item.id.get_offset(), info)

    def finish(self) -> None:
        with self._disk.checked("the structure"):
            self._file.close()

    def close(self) -> None:
        with contextlib.suppress(OSError, RuntimeError):
            self._held.close()


def _order_flags(origin: Origin) -> tuple[int, int]:
    """Whether an object remembers the order of its links, and of its attributes."""
    item = origin.open()
    creation = item.id.get_create_plist()
    links = creation.get_link_creation_order() if isinstance(item, h5py.Group) else 0
    return links, creation.get_attr_creation_order()


def _creation(info: ArrayInfo, origin: Origin | None) -> Any:
    """Always a fresh list: a copied one would keep external files and settings for old chunks."""
    creation = h5p.create(h5p.DATASET_CREATE)
    creation.set_obj_track_times(False)
    if info.chunks:
        creation.set_chunk(info.chunks)
        filters.declare(creation, filters.filters_for(info.compression, info.dtype.itemsize) or [])
    elif not info.dtype.hasobject:  # we write these bytes ourselves, all of them
        creation.set_alloc_time(h5d.ALLOC_TIME_EARLY)
        creation.set_fill_time(h5d.FILL_TIME_NEVER)
    fill: Any = None
    if isinstance(info.fill, str):
        fill = np.array(encoded(info.fill), h5py.string_dtype())
    elif info.fill and info.dtype.kind == "S":  # h5py takes every string as one of any length
        fill = np.array(info.fill.rstrip(b"\0"), h5py.string_dtype("ascii"))
    elif origin and not origin.exact and not info.dtype.hasobject:
        with contextlib.suppress(TypeError, ValueError):
            old = origin.open()
            if old.id.get_create_plist().fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED:
                fill = np.array(old.fillvalue, old.dtype)
    elif info.fill and (any(info.fill) or not origin or "_FillValue" in info.attrs):
        fill = np.frombuffer(info.fill, info.dtype)
    if fill is not None:
        creation.set_fill_value(fill)
    return creation


class _RawChunkWriter(ChunkWriter):
    def __init__(
        self, item: Any, info: ArrayInfo, steps: list[Step], disk: _Disk, log: ChunkLog | None
    ) -> None:
        super().__init__(info, steps, sparse=can_skip_fill(info))
        self._item, self._disk, self._name, self._log = item.id, disk, str(item.name), log
        self._replayed = False
        for index, data in log.replay() if log else ():
            self._put(index, data)
            self._replayed = True

    @property
    def has_earlier_work(self) -> bool:
        return self._replayed

    def store(self, index: Shape, data: memoryview | None) -> None:
        if data is not None:
            self._put(index, data)
            if self._log:
                self._log.add(index, data)

    def _put(self, index: Shape, data: bytes | memoryview) -> None:
        start = tuple([place * size for place, size in zip(index, self.chunks, strict=True)])
        with self._disk.checked(self._name):
            self._item.write_direct_chunk(start, data)

    def close(self) -> None:
        if self._log:
            self._log.close()


class _LibraryWriter(Writer):
    def __init__(self, item: Any, info: ArrayInfo, disk: _Disk, linker: Linker) -> None:
        self._item, self._info, self._disk, self._linker = item, info, disk, linker

    def write(self, box: Box, data: Array, work: Workspace) -> None:
        item, info = self._item, self._info
        with self._disk.checked(str(item.name)):
            if info.dtype.hasobject:
                values = np.empty(data.shape, item.dtype)
                values[...] = np.frompyfunc(encoded, 1, 1)(data) if info.is_text else data
                if info.is_text and any("\0" in text for text in data.flat):
                    raise TposeError(
                        f"{item.name} has a string with a NUL in it, which HDF5 cannot hold.",
                        "Write Zarr instead.",
                    )
                values = self._linker.attached(values, str(item.name))
                item.id.write(*spaces(item, box), values, h5t.py_create(item.dtype))
                return
            for _, piece, _ in chunks_in(box, info.chunks or info.shape):
                values = work.contiguous("chunk", part(data, piece, corner(box)))
                if not (can_skip_fill(info) and is_all(values, fill_item(info))):
                    item.id.write(*spaces(item, piece), values, item.id.get_type())
