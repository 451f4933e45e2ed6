"""Array objects as sources: NumPy arrays and memmaps, and h5py, Zarr, Dask and xarray arrays.

An object that merely stands for an array in a local file is read from that file, on the format's
own fast path. Any other is read by indexing it, one box at a time.
"""

from __future__ import annotations

from typing import Any

from tpose.core.access import Reader
from tpose.core.model import Dataset
from tpose.formats.base import Readable, Reading, Source
from tpose.formats.objects.describe import DescribedObject, contents_of
from tpose.formats.objects.origins import origins_of, stored_at
from tpose.formats.objects.readers import reader_of
from tpose.storage.files import File
from tpose.storage.identity import Footprint, Role
from tpose.storage.locations import Location, ObjectLocation


def location_of(array: Any) -> Location:
    """Where a job finds an array object."""
    label, origins = f"the {type(array).__name__}", tuple(dict.fromkeys(origins_of(array)))
    return stored_at(array) or ObjectLocation(label, array=array, origins=origins)


class Objects(Readable):
    def open(self, location: Location, file: File | None, reading: Reading) -> Source:
        assert isinstance(location, ObjectLocation)
        return _Source(location, contents_of(location.array, str(location)))


class _Source(Source):
    def __init__(self, location: ObjectLocation, contents: DescribedObject) -> None:
        self._origins = location.origins
        self.location, self._contents = location, contents
        self.dataset: Dataset = contents.dataset

    @property
    def warnings(self) -> list[str]:
        return list(self._contents.warnings)

    def reader(self, name: str, *, by_library: bool = False) -> Reader:
        values, info = self._contents.values[name], self.dataset.arrays[name]
        return reader_of(values, info, self.label, by_library=by_library)

    @property
    def footprints(self) -> tuple[Footprint, ...]:
        # An object may show any part of the arrays behind it, so a job on one is never in place.
        return tuple(Footprint.at(origin, Role.OUTSIDE) for origin in self._origins)

    def fingerprint(self) -> str:
        return ""  # an object cannot tell whether it has changed, so such a job is never resumed

    def close(self) -> None:
        """The object stays the caller's."""


FORMAT = Objects()
