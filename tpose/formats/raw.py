"""Headerless binary. The user supplies the type and shape."""

from __future__ import annotations

import math

from tpose.arrays.contiguous import contiguous_access
from tpose.core.access import Access
from tpose.core.errors import TposeError
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, Dataset
from tpose.core.options import OFFSET, ORDER, RAW
from tpose.core.sizes import MIB
from tpose.formats.adapting import values_only
from tpose.formats.base import Format, Losses, Reading, Sink, Source
from tpose.formats.file_source import ByteRun, file_source, pipe_source
from tpose.formats.npy import SequenceSink
from tpose.publish.place import Place
from tpose.storage.bytes import Bytes
from tpose.storage.files import File
from tpose.storage.locations import Location
from tpose.storage.options import Storage


class Raw(Format):
    name = "raw"
    can_pipe = True
    headerless = True
    options = (ORDER,)

    def open(self, location: Location, file: Bytes | None, reading: Reading) -> Source:
        assert file is not None and reading.raw is not None
        if isinstance(file, File) and file.size() is None:
            if -1 not in reading.raw.shape:
                return _open_pipe(location, file, reading.raw, reading.offset)
            file = file.spooled(reading.scratch)  # its length is known only at its end
        size = file.size() or 0
        start = file.start() + reading.offset
        info = _fitted(reading.raw, max(0, size - start), file.label, reading.offset)
        return file_source(
            location, file, Dataset("raw", {"": replace(info, details=ByteRun(start))})
        )

    def adapt(
        self, dataset: Dataset, storage: Storage, target: Location, losses: Losses
    ) -> Dataset:
        return values_only(dataset, self.name, losses, fortran=storage.order == "F")

    def access(self, info: ArrayInfo, *, piped: bool) -> Access:
        return contiguous_access(info, writing=True, ordered=piped)

    def create(self, place: Place, dataset: Dataset) -> Sink:
        return SequenceSink(place, dataset, dict.fromkeys(dataset.arrays, b""))


def _open_pipe(location: Location, pipe: File, info: ArrayInfo, offset: int) -> Source:
    source = pipe_source(location, pipe, Dataset("raw", {"": info}))
    while offset and (skipped := len(pipe.take(min(offset, MIB)))):
        offset -= skipped

    def refuse_more() -> None:
        if more := len(pipe.take(MIB)):
            raise TposeError(
                f"{pipe.label} has at least {info.nbytes + more} bytes, but shape "
                f"{info.shape} of {info.type_label} takes {info.nbytes}.",
                f"Check {RAW}; one extent may be -1.",
            )

    return replace(source, following=refuse_more)


def _fitted(info: ArrayInfo, size: int, label: str, offset: int) -> ArrayInfo:
    """The layout with its -1 filled in, if the size fits exactly."""
    unit = abs(math.prod(info.shape)) * info.dtype.itemsize
    count, left_over = divmod(size, unit)
    free = -1 in info.shape
    if not left_over and (count > 0 if free else count == 1):
        return replace(info, shape=tuple(count if n == -1 else n for n in info.shape))
    after = f" after an offset of {offset}" if offset else ""
    wanted = f"a multiple of {unit} ({left_over} are left over)" if free else unit
    raise TposeError(
        f"{label} has {size} bytes{after}, but shape {info.shape} of {info.type_label} "
        f"takes {wanted}.",
        f"Check the type and shape in {RAW}; {OFFSET.usage} skips a header.",
    )


FORMAT = Raw()
