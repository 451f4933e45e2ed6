"""Makes the `Source` of a format whose arrays lie in one file, or come through a pipe."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from tpose.arrays.contiguous import FileReader, StreamReader
from tpose.core.access import LazyArray
from tpose.core.frozen import frozen
from tpose.core.model import ArrayInfo, Dataset, Details
from tpose.formats.base import Located, Source, own_footprints, scoped
from tpose.storage.bytes import Bytes
from tpose.storage.files import File
from tpose.storage.locations import Location


@frozen
class ByteRun(Details, Located):
    """Where an array's values lie in its file."""

    offset: int
    pitch: int = 0  # bytes from one index of the slowest axis to the next, if there are gaps

    def reader(self, file: Bytes, info: ArrayInfo) -> LazyArray:
        return FileReader(file, self.offset, info, self.pitch)


def file_source(
    location: Location,
    file: Bytes,
    dataset: Dataset,
    warnings: Iterable[str] = (),
    array: Callable[[ArrayInfo], LazyArray] | None = None,
) -> Source:
    """The arrays in one file. Unless `array` reads them, the details of each are a `ByteRun`."""
    dataset = scoped(dataset, location)
    arrays = dataset.arrays
    read = array or (lambda info: ByteRun.of(info).reader(file, info))

    def located(name: str) -> Located | None:
        is_direct = array is None and file.is_at(location.path)  # `file` may be a spooled copy
        return ByteRun.of(arrays[name]) if is_direct else None

    return Source(
        location,
        dataset,
        array=lambda name: read(arrays[name]),
        footprints=lambda: own_footprints(location, dataset),
        fingerprint=file.fingerprint,
        close=file.close,
        warnings=list(warnings),
        located=located,
    )


def pipe_source(location: Location, pipe: File, dataset: Dataset) -> Source:
    """The one array whose values come next in a pipe."""
    pipe.widen_pipe()
    return file_source(
        location, pipe, dataset, array=lambda info: StreamReader(pipe, info, pipe.label)
    )
