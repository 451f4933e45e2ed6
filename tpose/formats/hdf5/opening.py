"""Opens an HDF5 file for reading, also where files cannot be locked.

All handles of one file in a process share its open datasets, and a dataset of variable-length items
keeps a pointer to the handle that opened it or read it last. Once that handle is closed, HDF5 (up
to 2.0 at least) crashes on the others. So all our readers of a file share one handle.
"""

from __future__ import annotations

import errno
import weakref
from typing import Any, BinaryIO

import h5py
from h5py import h5f
from h5py._objects import phil

from tpose.core.errors import TposeError, brief, os_errors
from tpose.core.symptoms import Symptom
from tpose.formats.hdf5 import filters, library, memory
from tpose.formats.hdf5.datatypes import is_pointer

_open_files: weakref.WeakValueDictionary[Any, _SharedFile] = weakref.WeakValueDictionary()


class _SharedFile(h5py.File):  # type: ignore[misc]
    """A handle that stays open until each who was given it has closed it."""

    users = 0

    def close(self) -> None:
        with phil:
            self.users -= 1
            if not self.users and self.id:
                del _open_files[self.id.fileno]
                self._hand_back()
                super().close()

    def _hand_back(self) -> None:
        """Point datasets that the caller has open at the caller's handle, by reading no items."""
        for item in h5f.get_obj_ids(self.id, h5f.OBJ_DATASET):
            if is_pointer(kind := item.get_type()):
                (nothing := item.get_space()).select_none()
                library.call("H5Dread", item, kind, nothing, nothing, library.DEFAULT, bytes(16))


def _shared(path: str | BinaryIO, locking: bool | str | None) -> _SharedFile:
    with phil:
        # No chunk cache: every chunk is read whole, and the cap could not account for one.
        new = _SharedFile(path, "r", rdcc_nbytes=0, locking=locking)
        file = _open_files.setdefault(new.id.fileno, new)
        if file is not new:
            h5py.File.close(new)
        file.users += 1
        return file


def open_file(path: str | BinaryIO, label: str, *, locking: bool | None = None) -> Any:
    """Open for reading. Where files can be locked, no other program can then open it to write."""
    try:
        file = open_to_read(path, locking=locking)
    except OSError as error:
        if error.errno == errno.EAGAIN or Symptom.OPEN_FOR_WRITING.shown_by(error):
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


def open_to_read(path: str | BinaryIO, *, locking: bool | None = None) -> Any:
    """As `open_file`, with h5py's own exceptions."""
    filters.replace_foreign_plugins()
    # HDF5 opens a file twice in one process only if both ask for the same locking, so a file that
    # the caller has open may need any of these.
    choices = [locking, *(each for each in (False, True, "best-effort") if each != locking)]
    while True:
        try:
            return _shared(path, choices.pop(0))
        except OSError as error:
            if not choices or not (
                _cannot_lock(error) or Symptom.OPEN_WITH_OTHER_LOCKING.shown_by(error)
            ):
                raise


def _cannot_lock(error: OSError) -> bool:
    """Whether a lock failed for want of locks, as on NFS or Lustre, rather than for a writer."""
    return error.errno != errno.EAGAIN and Symptom.LOCK_FAILED.shown_by(error)
