"""Array objects as sources: those of NumPy, PyTorch, h5py, Zarr, Dask and xarray, and mappings.

An object that merely stands for an array in a local file is read from that file, on the format's
own fast path. Any other is read by indexing it, one box at a time.
"""

from __future__ import annotations

from typing import Any

from tpose.formats.base import Readable, Reading, Source
from tpose.formats.objects.describe import contents_of
from tpose.formats.objects.origins import origins_of, stored_at
from tpose.formats.objects.readers import array_of
from tpose.storage.bytes import Bytes
from tpose.storage.identity import Footprint, Role
from tpose.storage.locations import Location, ObjectLocation


def location_of(array: Any) -> Location:
    """Where a job finds an array object."""
    if stored := stored_at(array):
        return stored
    label, origins = f"the {type(array).__name__}", tuple(dict.fromkeys(origins_of(array)))
    return ObjectLocation(label, array=array, origins=origins)


class ArrayObjects(Readable):
    def open(self, location: Location, file: Bytes | None, reading: Reading) -> Source:
        assert isinstance(location, ObjectLocation)
        label, origins = str(location), location.origins
        contents = contents_of(location.array, label)
        return Source(
            location,
            contents.dataset,
            array=lambda name: array_of(
                contents.values[name], contents.dataset.arrays[name], label
            ),
            # An object may show any part of the arrays behind it, so its job is never in place.
            footprints=lambda: tuple(Footprint.at(each, Role.OUTSIDE) for each in origins),
            # It cannot tell whether it has changed, so such a job is never resumed.
            fingerprint=lambda: "",
            close=lambda: None,  # the object stays the caller's
            warnings=contents.warnings,
        )


FORMAT = ArrayObjects()
