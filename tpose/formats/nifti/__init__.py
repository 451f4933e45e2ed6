"""NIfTI 1 and 2 in a single file, plain or gzipped. The first axis is the fastest."""

from __future__ import annotations

from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, Dataset
from tpose.formats.base import Losses, Reading, Sink, Source
from tpose.formats.nifti.adapt import adapted
from tpose.formats.nifti.header import encode_header, read_header
from tpose.formats.volume import VolumeFile, VolumeFormat, file_compression, volume_sink
from tpose.metadata.nifti.target import nearest_order
from tpose.publish.place import Place
from tpose.storage.bytes import Bytes
from tpose.storage.locations import Location
from tpose.storage.options import Storage


class Nifti(VolumeFormat):
    name = "nifti"

    def open(self, location: Location, file: Bytes | None, reading: Reading) -> Source:
        assert file is not None
        opened = VolumeFile(file, reading)
        info, version, offset = read_header(opened)
        return opened.source(location, Dataset(self.name, {"": info}, version), offset)

    def nearest_order(self, info: ArrayInfo, target: Location) -> list[int | None]:
        return nearest_order(info)

    def adapt(
        self, dataset: Dataset, storage: Storage, target: Location, losses: Losses
    ) -> Dataset:
        compression = file_compression(storage, target)
        return Dataset(self.name, {"": replace(adapted(dataset, losses), compression=compression)})

    def create(self, place: Place, dataset: Dataset) -> Sink:
        return volume_sink(place, dataset, encode_header(dataset.arrays[""]))


FORMAT = Nifti()
