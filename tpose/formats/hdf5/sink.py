"""Writes an HDF5 or netCDF-4 file: the whole structure first, then each array's values."""

from __future__ import annotations

import contextlib
import shutil
from typing import TYPE_CHECKING, Any

import h5py

from tpose.arrays.contiguous import FileWriter
from tpose.core.access import Writer
from tpose.core.errors import os_errors
from tpose.core.model import Dataset
from tpose.formats.base import Sink
from tpose.formats.hdf5 import filters, memory
from tpose.formats.hdf5.disk import Disk
from tpose.formats.hdf5.nodes import Hdf5Details, encoded
from tpose.formats.hdf5.opening import open_file
from tpose.formats.hdf5.structure import Structure, order_flags
from tpose.publish.place import Place
from tpose.storage.files import File

if TYPE_CHECKING:
    from tpose.formats.hdf5.chunk_log import ChunkLog

# Large attributes need the file format of HDF5 1.8. HDF5 writes each object in the oldest format
# that holds it, so only a type that is new itself, such as the complex numbers of 2.0, needs a
# newer reader.
_VERSIONS = ("v108", "latest")


class Hdf5Sink(Sink):
    def __init__(self, place: Place, dataset: Dataset, user_block: bytes = b"") -> None:
        assert place.file is not None
        self._place, self._dataset = place, dataset
        self._raw, self._disk = place.file, Disk(place.file)
        self._open_files = contextlib.ExitStack()
        try:
            with self._disk.checked("the structure"):
                self._raw.truncate(0)
                self._file = (
                    self._open_copy(place.existing_container)
                    if place.existing_container
                    else self._open_new(user_block)
                )
                self._open_files.enter_context(self._file)
                memory.limit_metadata_cache(self._file)
                self._structure = Structure(self._file, dataset, self._raw.label)
                self._structure.build(adding=place.existing_container is not None)
        except BaseException:
            self.close()
            raise

    def _open_copy(self, base: str) -> Any:
        # Held open to the end, so that nobody changes the file that we are about to replace.
        self._open_files.enter_context(open_file(base, base))
        with os_errors(f"write {self._place.label}"):
            shutil.copyfile(base, self._place.path)
        return h5py.File(self._disk, "r+", libver=_VERSIONS, rdcc_nbytes=0)

    def _open_new(self, user_block: bytes) -> Any:
        root = Hdf5Details.find(self._dataset.nodes[""])
        content = user_block or _user_block(root)
        file = h5py.File(
            self._disk,
            "w",
            libver=_VERSIONS,
            rdcc_nbytes=0,
            track_order=self._dataset.format == "netcdf" or any(order_flags(root)),
            userblock_size=len(content),
        )
        self._raw.write_at(0, content)
        return file

    def writer(self, name: str) -> Writer:
        info, item = self._dataset.arrays[name], self._structure.opened(name)
        steps = filters.steps_for(info.compression, info.dtype.itemsize)
        if info.dtype.hasobject or steps is None or not info.nbytes:
            from tpose.formats.hdf5.netcdf_rules import Utf8Writer
            from tpose.formats.hdf5.writers import LibraryWriter

            writer = LibraryWriter(item, info, self._disk, self._structure.linker)
            details = Hdf5Details.find(info)
            # A netCDF source may declare another encoding, which comes along.
            into_netcdf = self._dataset.format == "netcdf" and not (details and details.netcdf)
            return Utf8Writer(writer, name) if into_netcdf and info.is_text else writer
        if info.chunks:
            from tpose.formats.hdf5.writers import RawChunkWriter

            return RawChunkWriter(item, info, steps, self._disk, self._log(name, info.ndim))
        self._raw.reserve(item.id.get_offset() + info.nbytes)
        return FileWriter(self._raw, item.id.get_offset(), info)

    def _log(self, name: str, rank: int) -> ChunkLog | None:
        """Where a resumable job keeps an array's chunks."""
        if self._place.resume_folder is None:
            return None
        import hashlib

        from tpose.formats.hdf5.chunk_log import ChunkLog

        stem = hashlib.sha256(encoded(name)).hexdigest()[:32]
        return ChunkLog(f"{self._place.resume_folder()}/{stem}.chunks", rank)

    def finish(self) -> None:
        with self._disk.checked("the structure"):
            self._file.close()

    def close(self) -> None:
        with contextlib.suppress(OSError, RuntimeError):
            self._open_files.close()


def _user_block(root: Hdf5Details | None) -> bytes:
    """What comes before HDF5's own data in a source that is copied whole."""
    if root is None or root.path != "/" or not root.file.userblock_size:
        return b""
    with contextlib.closing(File.open(root.file.filename)) as file:
        return file.read_at(0, root.file.userblock_size)
