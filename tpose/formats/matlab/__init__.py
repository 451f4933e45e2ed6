"""MATLAB files. Versions 5 to 7.3 are read, and 7.3 is written.

Arrays have MATLAB's shapes and types, so `--axes 2,3,1 --one-based` is `permute(x, [2 3 1])`.
Version 7.3 is HDF5, whose library is imported only for that version.
"""

from __future__ import annotations

from tpose.core.access import Access
from tpose.core.errors import TposeError
from tpose.core.model import ArrayInfo, Dataset
from tpose.core.options import AXES, CHUNKS, COMPRESS
from tpose.formats.base import Format, Losses, Reading, Sink, Source
from tpose.publish.place import Place
from tpose.storage.bytes import Bytes
from tpose.storage.files import File
from tpose.storage.locations import Location
from tpose.storage.options import Storage


class Matlab(Format):
    name = "matlab"
    holds_many = True
    options = (CHUNKS, COMPRESS)

    def open(self, location: Location, file: Bytes | None, reading: Reading) -> Source:
        assert file is not None
        if _is_hdf5(file):
            from tpose.formats.matlab.version7_3 import open_source
        else:
            from tpose.formats.matlab.version5 import open_source
        return open_source(location, file, reading)

    def has_array(self, location: Location) -> bool:
        from tpose.formats import hdf5

        if not _is_hdf5(File.open(location.path)):
            raise TposeError(
                f"tpose adds arrays only to MATLAB files of version 7.3, and {location.path} "
                "is not one.",
                f"Convert it first: tpose {location.path} NEW.mat {AXES.flag} ...",
            )
        return hdf5.FORMAT.has_array(location)

    def node(self, location: Location) -> str | None:
        from tpose.formats import hdf5

        return hdf5.FORMAT.node(location) if self.has_array(location) else None

    def resumes(self, info: ArrayInfo) -> bool:
        from tpose.formats.matlab import writing

        return writing.resumes(info)

    def adapt(
        self, dataset: Dataset, storage: Storage, target: Location, losses: Losses
    ) -> Dataset:
        from tpose.formats.matlab import writing

        return writing.adapt(dataset, storage, target, losses)

    def access(self, info: ArrayInfo, *, piped: bool) -> Access:
        from tpose.formats.matlab import writing

        return writing.access(info)

    def create(self, place: Place, dataset: Dataset) -> Sink:
        from tpose.formats.matlab import writing

        return writing.MatlabSink(place, dataset)


def _is_hdf5(file: Bytes) -> bool:
    return file.read_at(124, 2) != b"\x00\x01" and file.read_at(512, 4) == b"\x89HDF"


FORMAT = Matlab()
