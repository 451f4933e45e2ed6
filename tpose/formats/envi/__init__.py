"""ENVI: a text header, and beside it a file of bare values in one of three interleaves."""

from __future__ import annotations

import contextlib
import os

from tpose.arrays.contiguous import contiguous_access, truncated
from tpose.core.access import Access
from tpose.core.errors import TposeError
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, Dataset
from tpose.formats.base import Losses, PairFormat, Reading, Sink, Source
from tpose.formats.envi import pairing
from tpose.formats.envi.header import HeaderText, adapt, described, lacking
from tpose.formats.envi.text import may_be_cut, parse
from tpose.formats.file_source import ByteRun, file_source
from tpose.formats.npy import SequenceSink
from tpose.formats.volume import check_header_size, damaged_header, gzipped_source
from tpose.publish.pairs import HEADER
from tpose.publish.place import Place
from tpose.storage.bytes import Bytes
from tpose.storage.identity import Footprint, Role
from tpose.storage.locations import Location
from tpose.storage.options import Storage


class Envi(PairFormat):
    name = "envi"
    keeps_attributes = True
    keeps_geometry = True
    holds_maps = True

    def open(self, location: Location, file: Bytes | None, reading: Reading) -> Source:
        assert file is not None
        if reading.own:  # only its data file exists so far
            assert reading.own.deferred_metadata is not None
            info, offset = described(parse(reading.own.deferred_metadata[HEADER]), file.label)
            placed = replace(info, details=ByteRun(offset))
            return file_source(location, file, Dataset(self.name, {"": placed}))
        if location.path == "-":
            raise TposeError(
                "standard input is an ENVI header, whose data file cannot be found from there.",
                "Name the file.",
            )
        if pairing.is_header(file.read_at(0, 64)):
            with contextlib.closing(file):
                return _open_pair(location, file, None, reading)
        header = pairing.open_header(file)
        with contextlib.closing(header):
            return _open_pair(location, header, file, reading)

    def files(self, path: str) -> tuple[str, str]:
        return pairing.target_files(path)

    def adapt(
        self, dataset: Dataset, storage: Storage, target: Location, losses: Losses
    ) -> Dataset:
        return Dataset(self.name, {"": adapt(dataset, str(target), losses)})

    def access(self, info: ArrayInfo, *, piped: bool) -> Access:
        return contiguous_access(info, writing=True)

    def create(self, place: Place, dataset: Dataset) -> Sink:
        assert place.deferred_metadata is not None
        place.deferred_metadata[HEADER] = HeaderText.of(dataset.arrays[""]).text
        return SequenceSink(place, dataset, {"": b""})


def _open_pair(location: Location, header: Bytes, data: Bytes | None, reading: Reading) -> Source:
    """The source that a header describes. With no `data`, its data file is sought beside it."""
    check_header_size(header.label, header.size() or 0, reading)
    try:
        fields = parse(content := header.read_at(0, header.size() or 0))
        info, offset = described(fields, header.label)
    except ValueError as error:
        raise damaged_header(header.label, "ENVI", error) from None
    is_gzipped = bool(fields.get("file compression"))
    expected = None if is_gzipped else offset + info.nbytes
    data, version = data or pairing.open_data(header, expected), header.fingerprint()
    spare = 0 if expected is None else (data.size() or 0) - expected
    if spare < 0:
        raise truncated(data.label, info, max(0, info.nbytes + spare))
    if spare and "header offset" not in fields:
        raise lacking(header.label, "header offset", "the number of bytes before the values")
    if spare and may_be_cut(content):
        raise TposeError(
            f"{header.label} may be cut short: its last line has no end, and it describes "
            f"{spare} bytes fewer than {data.label} has.",
            "Fetch it again, or end that line if it is whole.",
        )
    warning = f"{data.label} has {spare} bytes after its array; they are left out."
    dataset = Dataset("envi", {"": replace(info, details=ByteRun(offset))})
    if is_gzipped:
        source = gzipped_source(location, data, dataset, (), reading)
    else:
        source = file_source(location, data, dataset, [warning] if spare else [])

    def fingerprint() -> str:
        changed = os.path.getmtime(header.label) if os.path.exists(header.label) else version
        return f"{source.fingerprint()} {changed}"

    # No target gets the bytes that `header offset` skips, such as an instrument's own label.
    role = Role.PART if offset else Role.WHOLE
    return replace(
        source,
        footprints=lambda: (Footprint.of(header.label), Footprint.of(data.label, role)),
        fingerprint=fingerprint,
    )


FORMAT = Envi()
