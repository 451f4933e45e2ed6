"""TIFF: plain, BigTIFF, ImageJ and OME. tifffile handles the headers, and we the values."""

from __future__ import annotations

from collections.abc import Sequence

from tpose.core.access import Access
from tpose.core.box import Shape
from tpose.core.model import ArrayInfo, Dataset
from tpose.core.options import CHUNKS, COMPRESS
from tpose.formats.base import Format, Losses, Reading, Sink, Source
from tpose.publish.place import Place
from tpose.storage.bytes import Bytes
from tpose.storage.locations import Location
from tpose.storage.options import Storage

_OME_SUFFIXES = (".ome.tif", ".ome.tiff", ".ome.btf")


class Tiff(Format):
    name = "tiff"
    holds_series = True
    keeps_geometry = True
    holds_maps = True
    options = (CHUNKS, COMPRESS)

    def open(self, location: Location, file: Bytes | None, reading: Reading) -> Source:
        assert file is not None
        from tpose.formats.tiff.source import open_source

        return open_source(location, file, reading)

    def resumes(self, info: ArrayInfo) -> bool:
        from tpose.formats.tiff.adapt import PageLayout

        return not PageLayout.of(info).spooled

    def nearest_order(self, info: ArrayInfo, target: Location) -> Sequence[int]:
        from tpose.formats.tiff import letters
        from tpose.formats.tiff.rasters import scene_axes

        if info.ndim == 3 and scene_axes(info) == [0, 2]:  # a page must hold the whole scene
            return 1, 0, 2
        return letters.nearest_order(info) if _is_ome(target) else range(info.ndim)

    def adapt(
        self, dataset: Dataset, storage: Storage, target: Location, losses: Losses
    ) -> Dataset:
        from tpose.formats.tiff.adapt import adapt

        return adapt(dataset, storage, losses, is_ome=_is_ome(target))

    def holds_levels(self, target: Location) -> bool:
        return _is_ome(target)

    def level_axes(self, info: ArrayInfo) -> Sequence[int]:
        from tpose.formats.tiff import levels

        return levels.level_axes(info)

    def with_levels(
        self, dataset: Dataset, name: str, shapes: Sequence[Shape]
    ) -> tuple[Dataset, list[str]]:
        from tpose.formats.tiff import levels

        return levels.with_levels(dataset, name, shapes)

    def access(self, info: ArrayInfo, *, piped: bool) -> Access:
        from tpose.formats.tiff import sink

        return sink.access(info)

    def create(self, place: Place, dataset: Dataset) -> Sink:
        from tpose.formats.tiff import sink

        return sink.TiffSink(place, dataset)


def _is_ome(target: Location) -> bool:
    return target.path.lower().endswith(_OME_SUFFIXES)


FORMAT = Tiff()
