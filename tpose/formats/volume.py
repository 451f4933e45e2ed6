"""What the formats share that are a header and then bare values, in a file that may be gzipped."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from tpose.arrays import gzipped
from tpose.arrays.contiguous import StreamWriter, contiguous_access, truncated
from tpose.arrays.deferred import INFLATING
from tpose.core.access import Access, LazyArray, Writer
from tpose.core.errors import TposeError, UsageError, brief, damaged
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, Compression, Dataset
from tpose.core.options import COMPRESS, MEMORY, OFFSET, RAW
from tpose.core.quantity import SCALING
from tpose.core.sizes import MIB, format_size
from tpose.formats.base import Format, Reading, Sink, Source
from tpose.formats.file_source import ByteRun, file_source
from tpose.formats.npy import SequenceSink
from tpose.formats.probes import GZIP
from tpose.publish.place import Place
from tpose.storage.bytes import Bytes
from tpose.storage.files import take
from tpose.storage.locations import Location
from tpose.storage.options import Storage

LARGEST_HEADER = 64 * MIB
_GZIP_LEVELS = {b"\x02": 9, b"\x04": 1}  # by the XFL byte of the gzip header
_HEADER_COPIES = 8  # as read, as text in an attribute, and in the target's own encoding


class VolumeFile:
    """A source file whose header is being read."""

    def __init__(self, file: Bytes, reading: Reading) -> None:
        self._file, self._reading, self.label = file, reading, file.label
        self._is_gzipped = file.read_at(0, len(GZIP)) == GZIP

    def start(self, count: int) -> bytes:
        """The first `count` bytes of the content, all of which belong to the header."""
        if count > self._most_content:
            raise self._cut_header(count)
        check_header_size(self.label, count, self._reading)
        if self._is_gzipped:
            data = take(gzipped.Inflater(self._file).receive, count)
        else:
            data = self._file.read_at(0, count)
        if len(data) < count:
            raise self._cut_header(count)
        return data

    def source(
        self,
        location: Location,
        dataset: Dataset,
        offset: int,
        warnings: Iterable[str] = (),
    ) -> Source:
        """The source whose one array, the root of `dataset`, begins at `offset`."""
        info = replace(dataset.arrays[""], details=ByteRun(offset))
        spare = self._most_content - offset - info.nbytes
        if not self._is_gzipped:
            if spare < 0:
                raise truncated(self.label, info, max(0, self._most_content - offset))
            if spare:
                left_out = f"{self.label} has {spare} bytes after its array; they are left out."
                warnings = [*warnings, left_out]
            return file_source(location, self._file, dataset.updated({"": info}), warnings)
        if spare < 0:
            raise damaged(
                f"{self.label} is truncated or damaged: shape {info.shape} of {info.type_label} "
                f"needs {info.nbytes} bytes, which {self._file.size()} bytes of gzip cannot hold."
            )
        level = _GZIP_LEVELS.get(self._file.read_at(8, 1), 6)
        dataset = dataset.updated({"": replace(info, compression=Compression("gzip", level))})
        return gzipped_source(location, self._file, dataset, warnings, self._reading)

    @property
    def _most_content(self) -> int:
        return (self._file.size() or 0) * (gzipped.LARGEST_RATIO if self._is_gzipped else 1)

    def _cut_header(self, count: int) -> TposeError:
        return damaged(f"{self.label} is truncated: it ends within its header of {count} bytes.")


def check_header_limit(label: str, nbytes: int) -> None:
    """Refuse a header that is past our limit."""
    if nbytes > LARGEST_HEADER:
        raise TposeError(
            f"{label} has a header of {format_size(nbytes)}, and tpose reads at most "
            f"{format_size(LARGEST_HEADER)}.",
            f"If the file is not damaged, read its values alone with {RAW} and {OFFSET}.",
        )


def lacking_memory(nbytes: int, reading: Reading, weight: int = 1) -> int:
    """The bytes that the cap lacks for a header. Costly parsing has a `weight` above 1."""
    if nbytes <= MIB or reading.memory is None:
        return 0
    return max(0, nbytes * _HEADER_COPIES * weight - reading.memory)


def check_header_size(label: str, nbytes: int, reading: Reading, weight: int = 1) -> None:
    """Refuse a header that is past our limit, or that the memory cap has no room for."""
    check_header_limit(label, nbytes)
    if lacking := lacking_memory(nbytes, reading, weight):
        raise TposeError(
            f"the memory cap is too small for the header of {label}, of {format_size(nbytes)}.",
            f"Raise {MEMORY} by {lacking // MIB + 32}M or more.",
        )


def damaged_header(label: str, kind: str, reason: object) -> TposeError:
    """The error for a header that contradicts itself or its specification."""
    return damaged(f"{label} has a damaged {kind} header: {brief(reason)}.")


def gzipped_source(
    location: Location, file: Bytes, dataset: Dataset, warnings: Iterable[str], reading: Reading
) -> Source:
    """One array, whose `ByteRun` counts in the content of a gzipped file."""

    def array(info: ArrayInfo) -> LazyArray:
        offset, any_order = ByteRun.of(info).offset, reading.in_any_order
        return gzipped.GzippedReader(
            file, offset, info, any_order=any_order, folder=reading.scratch
        )

    source = file_source(location, file, dataset, warnings, array)
    return replace(source, stored_bytes=lambda _: file.size() or 0)


class VolumeFormat(Format):
    """An adapted array has a `compression` if its whole file is to be gzipped."""

    keeps_geometry = True
    options = (COMPRESS,)

    def resumes(self, info: ArrayInfo) -> bool:
        return info.compression is None

    def access(self, info: ArrayInfo, *, piped: bool) -> Access:
        if info.compression is None:
            return contiguous_access(info, writing=True)
        return replace(contiguous_access(info, writing=True, ordered=True), working=INFLATING)


def file_compression(storage: Storage, target: Location) -> Compression | None:
    """Whether a target is gzipped. Its name decides, because its readers go by the name."""
    asked, label = storage.compress, target.file_label
    named = label.lower().endswith(".gz")
    if asked is None:
        return Compression("gzip") if named else None
    if asked.name not in ("gzip", "none"):
        raise UsageError(
            f"{label} cannot hold {asked}.",
            f"Leave out {COMPRESS}; a name that ends in .gz gives gzip.",
        )
    if named != (asked.name == "gzip"):
        other = label[: -len(".gz")] if named else f"{label}.gz"
        raise UsageError(
            f"{COMPRESS(asked.name)} contradicts the name {label}.", f"Write to {other}."
        )
    return Compression("gzip", asked.level) if named else None


def packing(info: ArrayInfo) -> dict[str, float]:
    """The attributes `scale_factor` and `add_offset`, where each is one finite number."""
    found = {key: np.ravel(info.attrs[key]) for key in SCALING if key in info.attrs}
    return {
        key: float(value[0])
        for key, value in found.items()
        if value.size == 1 and value.dtype.kind in "iuf" and np.isfinite(value[0])
    }


def volume_sink(place: Place, dataset: Dataset, header: bytes) -> Sink:
    """Writes `header`, and then the dataset's one array."""
    ((name, info),) = dataset.arrays.items()
    if info.compression is None:
        return SequenceSink(place, dataset, {name: header})
    return _GzippedSink(place, info, header, info.compression.level)


class _GzippedSink(Sink):
    def __init__(self, place: Place, info: ArrayInfo, header: bytes, level: int | None) -> None:
        assert place.file is not None
        self._deflater, self._info, self._header = gzipped.Deflater(place.file, level), info, header

    def writer(self, name: str) -> Writer:
        return StreamWriter(self._deflater.send, self._info, self._header)

    def finish(self) -> None:
        self._deflater.finish()
