"""Opens an HDF5 file for reading, also where files cannot be locked."""

from __future__ import annotations

import errno
from typing import Any

import h5py

from tpose.core.errors import TposeError, brief, os_errors
from tpose.formats.hdf5 import filters, memory


def open_file(path: str, label: str, *, locking: bool | None = None) -> Any:
    """Open for reading. Where files can be locked, no other program can then open it to write."""
    try:
        file = open_to_read(path, locking=locking)
    except OSError as error:
        if error.errno == errno.EAGAIN or "already open for write" in str(error):
            raise TposeError(
                f"another program has {label} open for writing.",
                "Close it there first; if that program crashed, run h5clear -s on the file.",
            ) from None
        if _cannot_lock(error):
            raise TposeError(
                f"HDF5 is told to lock {label}, and its file system has no locks.",
                "Unset HDF5_USE_FILE_LOCKING, or set it to FALSE.",
            ) from None
        if error.errno:
            with os_errors(f"read {label}"):
                raise
        raise TposeError(
            f"{label} is damaged, or is not HDF5: {brief(error)}.",
            "Restore it from a backup, or fetch it again.",
        ) from None
    if file.mode == "r+":  # this process is writing the file, and we read its bytes directly
        file.flush()
    memory.limit_metadata_cache(file)
    return file


def open_to_read(path: str, *, locking: bool | None = None) -> Any:
    """As `open_file`, with h5py's own exceptions."""
    filters.replace_foreign_plugins()
    # HDF5 opens a file twice in one process only if both ask for the same locking, so a file that
    # the caller has open may need any of these.
    choices = [locking, *(each for each in (False, True, "best-effort") if each != locking)]
    while True:
        try:
            # No chunk cache: every chunk is read whole, and the cap could not account for one.
            return h5py.File(path, "r", rdcc_nbytes=0, locking=choices.pop(0))
        except OSError as error:
            if not choices or not (_cannot_lock(error) or "flag values don't match" in str(error)):
                raise


def _cannot_lock(error: OSError) -> bool:
    """Whether a lock failed for want of locks, as on NFS or Lustre, rather than for a writer."""
    return error.errno != errno.EAGAIN and "unable to lock file" in str(error)
