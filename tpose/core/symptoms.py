"""The failures of libraries that have no type or errno of their own, and are known by their text.

A new release of a library may change its wording, so every such phrase is listed here.
"""

from __future__ import annotations

import enum


class Symptom(enum.Enum):
    """A failure, with the phrases of which any one shows it."""

    # HDF5, through h5py
    CHUNK_NOT_STORED = ("not allocated",)
    OPEN_FOR_WRITING = ("already open for write",)
    OPEN_WITH_OTHER_LOCKING = ("flag values don't match",)
    LOCK_FAILED = ("unable to lock file",)
    NEEDS_TO_WRITE = ("no write intent",)  # to fill an unwritten chunk of variable-length items
    # tifffile
    NEEDS_IMAGECODECS = ("imagecodecs",)
    # numcodecs
    BUFFER_NOT_FILLED = ("expected to decompress",)
    # obstore
    RANGE_PAST_END = ("416 Range",)
    NO_RANGES = ("NotPartial",)
    TIMED_OUT = ("TimedOut",)

    def shown_by(self, error: BaseException) -> bool:
        """Whether `error` is this failure."""
        text = str(error)
        return any(phrase in text for phrase in self.value)
