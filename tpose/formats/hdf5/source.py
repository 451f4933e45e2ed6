"""An HDF5 or netCDF-4 file as a source."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from typing import TYPE_CHECKING, Any

import h5py
from h5py import h5d, h5p

from tpose.arrays.batches import can_batch
from tpose.arrays.chunked import fill_item
from tpose.arrays.contiguous import FileReader
from tpose.core.access import LazyArray
from tpose.core.damage import report_as_damaged
from tpose.core.errors import TposeError, listing
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, Dataset, Extra, leaf
from tpose.core.sizes import KIB
from tpose.formats.base import Items, Located, Reading, Source, missing_array, own_footprints
from tpose.formats.hdf5 import (
    datatypes,
    dimensions,
    filters,
    located,
    memory,
    nodes,
    outside,
    stored_items,
)
from tpose.formats.hdf5.chunk_index import DatasetChunks, chunk_grid
from tpose.formats.hdf5.nodes import Hdf5Details, Link
from tpose.formats.hdf5.opening import open_file
from tpose.formats.hdf5.readers import (
    ChunkedDataset,
    FileChunks,
    Filters,
    JobReader,
    LibraryReader,
    reads_as_fill,
)
from tpose.formats.hdf5.virtual import VirtualReader
from tpose.storage.bytes import Bytes
from tpose.storage.identity import Footprint, Role
from tpose.storage.locations import Location

if TYPE_CHECKING:
    from tpose.formats.hdf5.remote import RemoteFiles

# Past this many chunks of less than this size, a listing saves no time; see `_worth_listing`.
_MANY_CHUNKS, _SMALL_CHUNK = 100_000, 64 * KIB


class OpenHdf5:
    """A file whose nodes have been described."""

    def __init__(self, location: Location, file: Bytes, reading: Reading) -> None:
        self.location, self._raw_file = location, file
        self._reading = reading
        # A job reads everything, and may walk a chunk index for that. A view must not.
        self._for_job = reading.for_job
        # An HDF5 target gets the source's own types, so items are moved exactly as stored.
        self._verbatim = reading.items is not Items.CONVERTED
        self._closing = contextlib.ExitStack()  # the handle is shared, so it is closed just once
        self._remote: RemoteFiles | None = None
        if file.is_remote or (descriptor := file.local_descriptor()) is None:
            from tpose.formats.hdf5 import remote

            remote.fetch_structure(file, location.name or "", lists=reading.for_job)
            self._remote = remote.RemoteFiles(file, self._closing, for_job=reading.for_job)
            self._file = self._remote.first
        else:  # the library's own driver locks the file, and finds the files that it links to
            path = f"/dev/fd/{descriptor}" if location.path == "-" else location.path
            self._file = open_file(path, file.label, locking=False if reading.own else None)
        self._closing.callback(self._file.close)
        self._paths: dict[Any, str] = {}
        self._warnings: list[str] = []
        self._outside: dict[str, outside.Outside] = {}
        try:
            with report_as_damaged(file.label, "its structure"):
                self.dataset = self._describe()
        except BaseException:
            self._closing.close()
            raise

    def source(self) -> Source:
        """The open file as a `Source`."""
        return Source(
            self.location,
            self.dataset,
            array=self._lazy_array,
            footprints=self._footprints,
            fingerprint=self._fingerprint,
            close=self._close,
            warnings=self._warnings,
            located=self._located,
            stored_bytes=self._stored_bytes,
        )

    def _describe(self) -> Dataset:
        name = self.location.name or ""
        hidden = dimensions.non_coordinate_path(name)
        path = hidden if name and nodes.encoded(hidden) in self._file else f"/{name}"
        try:
            top = (self._remote.find if self._remote else self._file.__getitem__)(
                nodes.encoded(path)
            )
        except (KeyError, RuntimeError):  # the latter for a loop of links
            raise self._missing() from None
        if self._reading.memory is not None:
            memory.check_attributes(top, self._reading.memory, str(self.location))
        if isinstance(top, h5py.Group):
            follows = not self._reading.keeps_links
            found = dict(
                nodes.walk(
                    top, self._paths, verbatim=self._verbatim, remote=self._remote, follows=follows
                )
            )
        else:
            node = nodes.describe(
                top, nodes.decoded(top.name), self._paths, verbatim=self._verbatim
            )
            if isinstance(node, Extra):
                raise self._missing()
            found = {leaf(name): node}
        dataset = dimensions.resolve(found, self._paths)
        if isinstance(top, h5py.Group) and (beyond := _links_out_of_group(dataset, top)):
            self._warnings.append(
                f"{self.location} leads to {listing(beyond)}, outside it and left out."
            )
        self._is_linked = bool(name) and top.file != self._file  # through an external link
        return _with_implied_fills(dataset) if self._for_job else dataset

    def _missing(self) -> TposeError:
        every = nodes.walk(self._file["/"], {}, verbatim=False, remote=self._remote)
        return missing_array(
            self.location, [name for name, node in every if isinstance(node, ArrayInfo)]
        )

    def _label(self, name: str) -> str:
        return f"{self._raw_file.label}:{Hdf5Details.of(self.dataset.arrays[name]).path}"

    def _trace(self, name: str, item: Any) -> outside.Outside:
        if name not in self._outside:
            found = outside.trace(item, self._label(name))
            if item.file != self._file and self._remote:
                found.files[self._remote.label_of(item)] = None
            elif item.file != self._file:  # reached through an external link
                found.files[item.file.filename] = None
                found.nodes[outside.place_of(item)] = None
            self._outside[name] = found
        return self._outside[name]

    def _lazy_array(self, name: str) -> LazyArray:
        info = self.dataset.arrays[name]
        is_small_part = self._reading.joined and not self._is_linked
        if is_small_part and (small := located.small_reader(info, self._label(name))):
            return small
        stored = replace(info, shape=Hdf5Details.of(info).shape)
        with report_as_damaged(self._label(name), "its structure"):
            item = self._open(stored, name)
            index = (
                DatasetChunks(item, self._label(name)) if info.chunks and stored.nbytes else None
            )
            library = self._library_reader(name, item, stored)
            reader = self._fastest_reader(name, item, library, index)
            if self._for_job:
                library.null_text = functools.partial(self._null_text, name)
                is_sparse = bool(index and index.is_sparse and reads_as_fill(item, stored))
                reader = self._job_reader(reader, library, index, is_sparse)
            if stored.shape == info.shape:
                return reader
            holds_items = self._holds_items(info)
            fill = stored_items.fill_value(item.id, self._paths) if holds_items else fill_item(info)
        from tpose.arrays.concatenated import padded

        return padded(reader, info.shape, fill)  # it is shorter than netCDF's unlimited dimension

    def _null_text(self, name: str) -> str:
        """Only HDF5 tells a null string, such as one that was never written, from an empty one."""
        if self._verbatim:
            return stored_items.NULL
        warning = f"{self._label(name)} has null strings, which are written as empty ones."
        if warning not in self._warnings:
            self._warnings.append(warning)
        return ""

    def _holds_items(self, info: ArrayInfo) -> bool:
        """Whether an array is read as `stored_items.StoredItem`."""
        return self._verbatim and info.dtype.hasobject and not info.is_text

    def _open(self, info: ArrayInfo, name: str) -> Any:
        item = Hdf5Details.of(info).open()
        creation = item.id.get_create_plist()
        self._trace(name, item)
        if creation.get_external_count():
            access = h5p.create(h5p.DATASET_ACCESS)
            access.set_efile_prefix(os.fsencode(outside.external_prefix(item)))
            del item  # a dataset that is open already keeps its prefix
            details = Hdf5Details.of(info)
            item = h5py.Dataset(h5d.open(details.file.id, nodes.encoded(details.path), access))
        return item

    def _library_reader(self, name: str, item: Any, info: ArrayInfo) -> LibraryReader:
        creation, label, behind = item.id.get_create_plist(), self._label(name), self._outside[name]
        pipeline = filters.pipeline(creation)
        if missing := [str(each.id) for each in pipeline if not filters.available(each.id)]:
            raise TposeError(
                f"{label} needs HDF5 filter {', '.join(missing)}, which is not installed.",
                "Install its plugin, and name the folder in HDF5_PLUGIN_PATH.",
            )
        typeless = info.dtype.kind == "V" and not info.dtype.names
        raw = self._holds_items(info) or (
            not info.dtype.hasobject and (Hdf5Details.of(info).exact or self._verbatim or typeless)
        )
        if datatypes.has_padded_strings(item.id.get_type()) and not self._keeps_string_type(info):
            raw = False
        if creation.get_layout() == h5d.VIRTUAL:
            return VirtualReader(item, info, label, behind, raw=raw)
        lengths_in = self._raw_file if self._for_job and not behind.files else None
        return LibraryReader(item, info, label, info.chunks, raw=raw, file=lengths_in)

    def _fastest_reader(
        self, name: str, item: Any, library: LibraryReader, index: DatasetChunks | None
    ) -> LazyArray:
        """Choose the fastest reader that gives the right bytes for this dataset."""
        creation, label, behind = item.id.get_create_plist(), self._label(name), self._outside[name]
        info, pipeline = library.info, filters.pipeline(creation)
        if (
            isinstance(library, VirtualReader)
            or not library.raw
            or info.dtype.hasobject
            or not info.nbytes
        ):
            return library
        is_contiguous = creation.get_layout() == h5d.CONTIGUOUS and not behind.files
        if is_contiguous and item.id.get_storage_size() == info.nbytes:
            return FileReader(self._raw_file, item.id.get_offset(), info)
        steps = filters.steps(pipeline, info.dtype.itemsize)
        if index is None or steps is None:
            return library
        can_find = self._for_job and not behind.files and index.can_find
        listed = can_find and _worth_listing(index, info)
        # Batches need the listing, which compiled code makes quickly, if the cap has room for it.
        has_room = can_find and (listed or index.listing_bytes <= (self._reading.memory or 0) // 4)
        batches = has_room and can_batch(info, steps)
        chunks = FileChunks(self._raw_file, index, listed=listed, batches=batches)
        return ChunkedDataset(chunks, chunks, Filters(item, steps, library), label)

    def _job_reader(
        self,
        reader: LazyArray,
        library: LibraryReader,
        index: DatasetChunks | None,
        is_sparse: bool,
    ) -> LazyArray:
        resident = self._attribute_copies
        if index and reader is library:
            index.check_sizes()
        chunks = reader.index if isinstance(reader, ChunkedDataset) else None
        if index and (is_sparse or (isinstance(chunks, FileChunks) and chunks.makes_listing)):
            resident += index.listing_bytes
        second = functools.partial(self._job_reader, library, library, index, is_sparse)
        return JobReader(reader, resident, index if is_sparse else None, second)

    @functools.cached_property
    def _attribute_copies(self) -> int:
        """The memory that an HDF5 target takes to copy the large attributes."""
        all_details = filter(None, map(Hdf5Details.find, self.dataset.nodes.values()))
        sizes = [size for details in all_details for size in details.large_attributes]
        return memory.attribute_copies(sizes) if self._verbatim else 0

    def _keeps_string_type(self, info: ArrayInfo) -> bool:
        """Whether the target pads fixed-length strings as this array does, and takes its bytes."""
        # In a join, the other sources may be padded with NULs.
        if self._reading.joined and Hdf5Details.of(info).exact:
            return False
        into_netcdf = (
            self._reading.items is Items.STORED_BUT_STRINGS and self.dataset.format != "netcdf"
        )
        return self._verbatim and not (into_netcdf and info.dtype.itemsize > 1)

    def _located(self, name: str) -> Located | None:
        if self._is_linked:
            return None
        with report_as_damaged(self._label(name), "its list of chunks"):
            return located.locate(self.dataset.arrays[name])

    def _footprints(self) -> tuple[Footprint, ...]:
        found = list(own_footprints(self.location, self.dataset))
        for name in self.dataset.arrays:
            files = self._other_files(name)
            nodes = self._outside[name].nodes if name in self._outside else {}
            with_nodes = {path for path, _ in nodes}
            places = [Location(path, node.strip("/")) for path, node in nodes]
            places += [Location(path) for path in files if path not in with_nodes]
            found += [Footprint.at(place, Role.OUTSIDE, name) for place in places]
        folder = os.path.dirname(self.location.file_label)
        for node in self.dataset.nodes.values():
            if isinstance(node, Extra) and node.is_elsewhere:
                link = Link.of(node).link
                place = Location(os.path.join(folder, link.filename), link.path.strip("/") or None)
                found.append(Footprint.at(place, Role.LINKED))
        return tuple(found)

    def _other_files(self, name: str) -> list[str]:
        if not self._is_linked and not Hdf5Details.of(self.dataset.arrays[name]).is_elsewhere:
            return []
        if name not in self._outside:
            self._trace(name, Hdf5Details.of(self.dataset.arrays[name]).open())
        return list(self._outside[name].files)

    def _stored_bytes(self, name: str) -> int:
        info = self.dataset.arrays[name]
        return (
            int(Hdf5Details.of(info).open().id.get_storage_size()) if info.chunks else info.nbytes
        )

    def _fingerprint(self) -> str:
        others = {path for name in self.dataset.arrays for path in self._other_files(name)}
        return self._raw_file.fingerprint_with(others)

    def _close(self) -> None:
        for details in filter(None, map(Hdf5Details.find, self.dataset.nodes.values())):
            details.kept_open = None  # other sources may keep the file open
        self._closing.close()
        self._raw_file.close()


def _links_out_of_group(dataset: Dataset, top: Any) -> list[str]:
    """The targets of a group's soft links, and its arrays' scales, that are not below it."""
    found: dict[str, None] = {}
    for name, node in dataset.nodes.items():
        if isinstance(node, ArrayInfo):
            found |= dict.fromkeys(Hdf5Details.of(node).outer_scales)
        elif isinstance(node, Extra) and node.kind == "soft link" and top.name != "/":
            outside_it = node.points_to not in dataset.nodes
            if outside_it and top.get(nodes.encoded(name)) is not None:
                found[Link.of(node).link.path] = None
    return list(found)


def _worth_listing(index: DatasetChunks, info: ArrayInfo) -> bool:
    """Whether to list the chunks for reading them one by one, rather than ask HDF5 for each."""
    return index.is_sparse or index.count <= _MANY_CHUNKS or info.chunk_bytes >= _SMALL_CHUNK


def _with_implied_fills(dataset: Dataset) -> Dataset:
    """Give a fill value of zero to each array that has absent chunks and declares none."""
    changed = {}
    for name, info in dataset.arrays.items():
        details = Hdf5Details.of(info)
        if info.chunks and not details.declares_fill and not info.dtype.hasobject:
            count = math.prod(chunk_grid(details.shape, info.chunks))
            if details.identifier().get_num_chunks() < count:
                changed[name] = replace(info, fill=bytes(info.dtype.itemsize))
    return dataset.updated(changed) if changed else dataset
