"""FITS: a row of HDUs, each a header and big-endian data. Images are arrays; tables are copied."""

from __future__ import annotations

import contextlib

from tpose.arrays.mapped_writer import PIECE_BYTES
from tpose.core import extras
from tpose.core.access import Access
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, Dataset
from tpose.formats.base import Losses, Reading, Sink, Source
from tpose.formats.volume import VolumeFormat
from tpose.publish.place import Place
from tpose.storage.bytes import Bytes
from tpose.storage.files import File
from tpose.storage.locations import Location
from tpose.storage.options import Storage


class Fits(VolumeFormat):
    """Its modules import astropy, so they are loaded only once that is known to be there."""

    name = "fits"
    holds_many = True
    holds_tables = True
    keeps_attributes = True

    def open(self, location: Location, file: Bytes | None, reading: Reading) -> Source:
        assert file is not None
        extras.require("astropy", f"reading {file.label}, which is FITS,")
        from tpose.formats.fits.source import OpenFits

        return OpenFits(location, file, reading).source()

    def has_array(self, location: Location) -> bool:
        from tpose.formats.fits.hdus import Hdus

        with contextlib.closing(Hdus(File.open(location.path), Reading())) as hdus:
            return hdus.place_for(location.name or "") < len(hdus.all)

    def node(self, location: Location) -> str | None:
        from tpose.formats.fits.hdus import Hdus

        with contextlib.closing(Hdus(File.open(location.path), Reading())) as hdus:
            number = hdus.find(location.name or "")
        return None if number is None else str(number)

    def adapt(
        self, dataset: Dataset, storage: Storage, target: Location, losses: Losses
    ) -> Dataset:
        extras.require("astropy", f"writing {target.file_label}, which is FITS,")
        from tpose.formats.fits.adapt import adapted

        return adapted(dataset, storage, target, losses)

    def access(self, info: ArrayInfo, *, piped: bool) -> Access:
        access = super().access(info, piped=piped)
        return replace(access, working=access.working + PIECE_BYTES)  # for the sign flip

    def create(self, place: Place, dataset: Dataset) -> Sink:
        from tpose.formats.fits.sink import FitsSink

        return FitsSink(place, dataset)


FORMAT = Fits()
