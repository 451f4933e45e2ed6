"""HDF5 and netCDF-4, which is HDF5 with conventions for dimensions.

h5py reads and writes all metadata. Values bypass the library where they can, because it runs one
thread at a time: contiguous datasets are read and written as plain bytes, and chunks with common
filters go through our own codecs. Start at `source.py` and `sink.py`.
"""

from __future__ import annotations

import contextlib
import math

import h5py
import numpy as np

from tpose.arrays.chunked import chunked_access
from tpose.arrays.contiguous import contiguous_access
from tpose.core.access import Access
from tpose.core.errors import TposeError
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, Dataset, ancestors
from tpose.core.options import CHUNKS, COMPRESS
from tpose.formats.base import Format, Items, Losses, Reading, Sink, Source
from tpose.formats.hdf5 import filters, memory
from tpose.formats.hdf5.nodes import Hdf5Details, encoded
from tpose.formats.hdf5.opening import open_file
from tpose.publish.place import Place
from tpose.storage.bytes import Bytes
from tpose.storage.locations import Location
from tpose.storage.options import Storage


class Hdf5(Format):
    """The format named "hdf5" or "netcdf". The two differ in what a target may hold."""

    holds_many = True
    keeps_attributes = True
    follows_cf = True
    options = (CHUNKS, COMPRESS)

    def __init__(self, name: str, items: Items) -> None:
        self.name, self.items = name, items

    def open(self, location: Location, file: Bytes | None, reading: Reading) -> Source:
        assert file is not None
        from tpose.formats.hdf5.source import OpenHdf5

        return OpenHdf5(location, file, reading).source()

    def resumes(self, info: ArrayInfo) -> bool:
        steps = filters.steps_for(info.compression, info.dtype.itemsize)
        return bool(info.chunks) and steps is not None and not info.dtype.hasobject  # see ChunkLog

    def has_array(self, location: Location) -> bool:
        name = location.name or ""
        with contextlib.closing(open_file(location.path, location.path)) as file:
            for group in ancestors(name)[1:]:
                link = file.get(encoded(group), getlink=True)
                if link is None:
                    return False
                # Writing through an external link would change another file, and not safely.
                inside = None if isinstance(link, h5py.ExternalLink) else file.get(encoded(group))
                if not isinstance(inside, h5py.Group) or inside.file != file:
                    raise TposeError(
                        f"{group} in {location.path} is not a group of that file.",
                        "Choose another name.",
                    )
            link = file.get(encoded(name), getlink=True)
            if isinstance(link, h5py.HardLink) and not isinstance(
                file[encoded(name)], h5py.Dataset
            ):
                raise TposeError(
                    f"{location} is not an array, and tpose does not remove it.",
                    "Choose another name.",
                )
            return bool(file.id.links.exists(encoded(name)))

    def node(self, location: Location) -> str | None:
        name = encoded(location.name or "")
        with (
            contextlib.closing(open_file(location.path, location.path)) as file,
            contextlib.suppress(KeyError, RuntimeError),  # a dangling link, or a loop of them
        ):
            if (item := file[name]).file == file:
                return f"object {h5py.h5o.get_info(item.id).addr}"
        # Of an external link, only the link itself is replaced.
        return location.name if self.has_array(location) else None

    def adapt(
        self, dataset: Dataset, storage: Storage, target: Location, losses: Losses
    ) -> Dataset:
        from tpose.formats.hdf5.adapt import adapt

        return adapt(dataset, self.name, storage, losses)

    def access(self, info: ArrayInfo, *, piped: bool) -> Access:
        resident = memory.HEAP_CACHE if info.dtype.hasobject else 0
        # An HDF5 source counts its own attributes, including those of its groups.
        if Hdf5Details.find(info) is None:
            arrays = [value for value in info.attrs.values() if isinstance(value, np.ndarray)]
            resident += memory.attribute_copies([array.nbytes for array in arrays])
        if not info.chunks:
            return replace(contiguous_access(info, writing=True), resident=resident)
        from tpose.arrays.batches import can_batch
        from tpose.formats.hdf5.chunk_index import chunk_grid
        from tpose.formats.hdf5.writers import can_skip_fill

        steps = filters.steps_for(info.compression, info.dtype.itemsize)
        access = chunked_access(info, steps or [], writing=True)
        # The library's own filters, and the copy of a chunk that a resumable job keeps.
        working = access.working + info.chunk_bytes * (3 if steps is None else 1)
        resident += memory.index_cache(math.prod(chunk_grid(info.shape, info.chunks)))
        sparse, batched = can_skip_fill(info), can_batch(info, steps)
        return replace(access, sparse=sparse, working=working, resident=resident, batched=batched)

    def create(self, place: Place, dataset: Dataset) -> Sink:
        from tpose.formats.hdf5.sink import Hdf5Sink

        return Hdf5Sink(place, dataset)


FORMAT = Hdf5("hdf5", Items.STORED)
NETCDF = Hdf5("netcdf", Items.STORED_BUT_STRINGS)
