"""`.npz`: a zip file of `.npy` members, stored or deflated."""

from __future__ import annotations

import contextlib
import shutil
import zipfile
from functools import partial
from typing import IO, Any

import numpy as np

from tpose.arrays.contiguous import (
    FileReader,
    StreamReader,
    StreamWriter,
    contiguous_access,
    truncated,
)
from tpose.arrays.deferred import inflated
from tpose.core.access import Access, LazyArray, Writer
from tpose.core.damage import report_as_damaged
from tpose.core.encoding import is_unicode
from tpose.core.errors import TposeError, Warn, brief, os_errors
from tpose.core.frozen import frozen, replace
from tpose.core.model import ArrayInfo, Compression, Dataset, Details, Extra, Group, Node
from tpose.core.options import COMPRESS, EXTRACT, ORDER
from tpose.core.sizes import MIB
from tpose.formats import deflated_member
from tpose.formats.adapting import check_codec
from tpose.formats.base import Format, Losses, Reading, Sink, Source
from tpose.formats.file_source import file_source
from tpose.formats.npy import as_npy, trailing
from tpose.formats.npy_header import MAGIC, header_for, read_header
from tpose.formats.zip_members import METHODS, MemberStream, MemberWriter
from tpose.formats.zips import data_offset, open_zip
from tpose.publish.place import Place
from tpose.storage.bytes import Bytes
from tpose.storage.files import File, spool
from tpose.storage.locations import Location
from tpose.storage.options import Storage

_DEFLATED = Compression("gzip", 6)


@frozen
class _Member(Details):
    """An array's `.npy` file within the zip file."""

    entry: zipfile.ZipInfo
    header_bytes: int


class Npz(Format):
    name = "npz"
    holds_many = True
    holds_separate_arrays = True
    options = (COMPRESS, ORDER)

    def open(self, location: Location, file: Bytes | None, reading: Reading) -> Source:
        assert file is not None
        return _open(location, file, reading)

    def resumes(self, info: ArrayInfo) -> bool:
        return False

    def has_array(self, location: Location) -> bool:
        with contextlib.closing(File.open(location.path)) as file, open_zip(file) as archive:
            return f"{location.name}.npy" in archive.namelist()

    def adapt(
        self, dataset: Dataset, storage: Storage, target: Location, losses: Losses
    ) -> Dataset:
        check_codec(storage, ".npz")
        nodes: dict[str, Node] = {}
        for name, info in as_npy(dataset, self.name, storage, losses).arrays.items():
            # NumPy takes any name, such as ONNX's /conv/output. But .. could lead unzip astray.
            if ".." in name.split("/") or "\0" in name or not is_unicode(name):
                raise TposeError(
                    f".npz cannot hold an array named {brief(name)!r}.",
                    f"Convert that array alone, with {EXTRACT} and a target like out.npz:x.",
                )
            codec = dataset.arrays[name].compression
            deflated = Compression("gzip", codec.level) if codec and codec.name == "gzip" else None
            nodes[name or "data"] = replace(info, compression=deflated)
        return Dataset(self.name, nodes)

    def access(self, info: ArrayInfo, *, piped: bool) -> Access:
        if deflated_member.suits(info):
            return deflated_member.access(info)
        return contiguous_access(info, writing=True, ordered=True)  # a checksum runs over it

    def create(self, place: Place, dataset: Dataset) -> Sink:
        return _Sink(place, dataset)


def _describe(archive: zipfile.ZipFile, member: zipfile.ZipInfo, label: str, warn: Warn) -> Node:
    """Describe one member of the zip file. One that is not a `.npy` array is an `Extra`."""
    try:
        with report_as_damaged(label, "its header"), archive.open(member) as stream:
            if stream.read(len(MAGIC)) != MAGIC:
                name = member.filename.rpartition("/")[2]
                if name.endswith(".npy") and not name.startswith("._"):  # macOS adds those
                    raise ValueError("it does not start as a .npy file does")
                return Extra("zip member")
            info, length = read_header(stream.read, label)
        present = member.file_size - length
        if present < info.nbytes:
            raise truncated(label, info, present)
    except TposeError as error:  # the other members may be good
        return ArrayInfo((0, 0), np.dtype("u1"), (None, None), problem=error.cause.rstrip("."))
    if present > info.nbytes:
        warn(trailing(label, f"{present - info.nbytes} bytes"))
    codec = None if member.compress_type == zipfile.ZIP_STORED else _DEFLATED
    return replace(info, compression=codec, details=_Member(member, length))


def _open(location: Location, file: Bytes, reading: Reading) -> Source:
    archive = open_zip(file)
    nodes: dict[str, Node] = {"": Group()}
    warnings: list[str] = []
    for member in archive.infolist():
        if member.filename and not member.is_dir():
            name = member.filename.removesuffix(".npy") or member.filename
            label = f"{file.label}:{member.filename}"
            nodes[name] = _describe(archive, member, label, warnings.append)
    dataset = Dataset("npz", nodes)
    if not dataset.arrays:
        raise TposeError(
            f"{file.label} is a zip file with no .npy arrays and no Zarr store in it.",
            "Unpack it, and name a file from it.",
        )

    def array(info: ArrayInfo) -> LazyArray:
        ordered = info.compression is not None and not reading.in_any_order
        return inflated(info, partial(_values, archive, file, info, reading), ordered=ordered)

    def close() -> None:
        archive.close()
        file.close()

    return replace(file_source(location, file, dataset, warnings, array), close=close)


def _values(
    archive: zipfile.ZipFile, file: Bytes, info: ArrayInfo, reading: Reading, ordered: bool
) -> LazyArray:
    """What follows a member's header. The checksum is tested when the stream ends."""
    member, length = _Member.of(info).entry, _Member.of(info).header_bytes
    is_usual = member.compress_type in METHODS
    stream: Any = MemberStream(file, member) if is_usual else archive.open(member)
    receive = report_as_damaged(file.label, member.filename)(stream.readinto)
    receive(memoryview(bytearray(length)))
    if ordered:
        return StreamReader(receive, info, file.label)
    if info.compression:
        return FileReader(spool(receive, reading.scratch, file.label), 0, info)
    if reading.for_job:  # a view must not read so much only to test the checksum
        memory = memoryview(bytearray(MIB))
        while receive(memory):
            pass
    return FileReader(file, data_offset(file, member) + length, info)


class _Sink(Sink):
    def __init__(self, place: Place, dataset: Dataset) -> None:
        assert place.file is not None
        self._arrays, self._action = dataset.arrays, f"write {place.label}"
        place.file.truncate(0)
        self._stream = open(place.file.descriptor, "r+b", closefd=False)  # noqa: SIM115
        self._zip = zipfile.ZipFile(self._stream, "w")
        self._member: IO[bytes] | MemberWriter | None = None
        self._base, self._place = place.existing_container, place
        self._waiting: deflated_member.DeflatedMember | None = None
        self._spool: File | None = None

    def _end_member(self) -> None:
        if self._member:
            self._member.close()
        if self._waiting:
            self._waiting.add_to(self._zip, self._stream)
        self._member = self._waiting = None

    def _begin(self, member: zipfile.ZipInfo | str) -> IO[bytes]:
        self._end_member()
        self._member = self._zip.open(member, "w", force_zip64=True)
        return self._member

    def writer(self, name: str) -> Writer:
        info = self._arrays[name]
        if not deflated_member.suits(info):
            return self._streamed(name, info)
        with os_errors(self._action):
            self._end_member()
        self._spool = self._spool or self._place.temporary()
        self._spool.truncate(0)
        head = header_for(info)
        self._waiting = deflated_member.DeflatedMember(f"{name}.npy", head, info, self._spool)
        return self._waiting

    def _streamed(self, name: str, info: ArrayInfo) -> Writer:
        member: IO[bytes] | MemberWriter
        with os_errors(self._action):
            if info.compression:
                self._zip.compression = zipfile.ZIP_DEFLATED
                self._zip.compresslevel = info.compression.level
                member = self._begin(f"{name}.npy")
            else:
                self._end_member()
                member = MemberWriter(self._zip, self._stream, f"{name}.npy", zipfile.ZIP_STORED)
                self._member = member

        def send(data: memoryview) -> None:
            with os_errors(self._action):
                member.write(data)

        return StreamWriter(send, info, header_for(info))

    def finish(self) -> None:
        with os_errors(self._action):
            if self._base:
                self._keep_others(self._base)
            self._end_member()
            self._zip.close()
            self._stream.flush()

    def _keep_others(self, path: str) -> None:
        with contextlib.closing(File.open(path)) as file, open_zip(file) as old:
            for member in old.infolist():
                if member.filename.removesuffix(".npy") in self._arrays:
                    continue
                copy = zipfile.ZipInfo(member.filename, member.date_time)
                copy.compress_type = member.compress_type
                copy.external_attr = member.external_attr
                # `os_errors` is inside, so that a full disk is not taken for a damaged member.
                with (
                    report_as_damaged(path, member.filename),
                    os_errors(self._action),
                    old.open(member) as data,
                ):
                    shutil.copyfileobj(data, self._begin(copy))

    def close(self) -> None:
        for each in (self._member, self._zip, self._stream, self._spool):
            with contextlib.suppress(OSError, ValueError):
                if each:
                    each.close()


FORMAT = Npz()
