"""Writes a checkpoint: a zip file whose members are stored, and so have places known in advance.

Tensors are written in any order, as in a `.npy` file. The checksums are taken at the end.
"""

from __future__ import annotations

import struct
import zipfile

import numpy as np
from isal import isal_zlib

from tpose.arrays.contiguous import FileWriter
from tpose.core.access import LazyArray, Workspace, Writer
from tpose.core.box import cut_box, shape_of, slab, whole
from tpose.core.errors import os_errors
from tpose.core.model import Dataset, opaque
from tpose.core.sizes import MIB
from tpose.formats.base import Sink
from tpose.formats.pytorch import pickles, tensors, tree
from tpose.kernels import reference
from tpose.storage.files import File

_ALIGNMENT = 64  # of each member's data, as PyTorch has it for `mmap=True`


class CheckpointSink(Sink):
    """Each array gets a storage of its own."""

    def __init__(self, file: File, dataset: Dataset) -> None:
        self._file, self._arrays = file, dataset.arrays
        self._members: list[tuple[zipfile.ZipInfo, int]] = []  # with the offset of each one's data
        self._end = 0
        keys = {name: str(number) for number, name in enumerate(self._arrays)}
        value = tree.value_of(dataset.nodes, lambda at: tensors.pickled(self._arrays[at], keys[at]))
        records = {"data.pkl": pickles.dumps(value), "byteorder": b"little", "version": b"3\n"}
        for name, data in records.items():
            file.write_at(self._add(name, len(data)), data)
        self._starts = {n: self._add(f"data/{keys[n]}", a.nbytes) for n, a in self._arrays.items()}
        file.reserve(self._end)

    def _add(self, name: str, size: int) -> int:
        """Give a member its place, and return the offset of its data."""
        member = zipfile.ZipInfo(f"archive/{name}")
        member.file_size = member.compress_size = size
        member.header_offset, member.CRC = self._end, 0
        start = self._end + len(member.FileHeader()) + 4
        padding = -start % _ALIGNMENT
        member.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
        self._members.append((member, start + padding))
        self._end = start + padding + size
        return start + padding

    def writer(self, name: str) -> Writer:
        return FileWriter(self._file, self._starts[name], self._arrays[name])

    def keep(self, name: str, array: LazyArray) -> None:
        """Copy a tensor of the checkpoint that an array is added to."""
        info, writer, work = self._arrays[name], self.writer(name), Workspace(reference.copy)
        step = slab(info.shape, info.order, MIB // info.dtype.itemsize) if info.nbytes else ()
        for box in cut_box(whole(info.shape), step) if info.nbytes else ():
            values = np.empty(shape_of(box), opaque(info.dtype))
            array.read(box, values, work)
            writer.write(box, values, work)

    def finish(self) -> None:
        file, buffer = self._file, memoryview(bytearray(MIB // 2))
        for member, start in self._members:
            for done in range(0, member.file_size, len(buffer)):
                part = buffer[: member.file_size - done]
                file.read_runs(part, [start + done], len(part))
                member.CRC = isal_zlib.crc32(part, member.CRC)
            file.write_at(member.header_offset, member.FileHeader())
            member.extra = b""
        file.truncate(self._end)  # a resumed job may have written the directory already
        with (
            os_errors(f"write {file.label}"),
            open(file.descriptor, "r+b", closefd=False) as stream,
        ):
            stream.seek(self._end)
            with zipfile.ZipFile(stream, "w") as archive:
                archive.filelist.extend(member for member, _ in self._members)
