"""Removes folders, and makes them durable."""

from __future__ import annotations

import contextlib
import os
import shutil

from tpose.core.errors import TposeError, os_errors
from tpose.storage.files import File
from tpose.storage.syscalls import sync_file_system


def remove(path: str) -> None:
    """Remove a file or a folder, if it is there."""
    with contextlib.suppress(FileNotFoundError):
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        else:
            os.unlink(path)


def sync_folder(path: str) -> None:
    """Flush a folder, so that a rename in it survives a crash. Some file systems cannot."""
    with contextlib.suppress(OSError, TposeError):
        folder = File.open(path)
        folder.sync()
        folder.close()


def sync_disk(folder: str) -> None:
    """Flush the file system that holds a folder, which is faster than flushing each chunk."""
    with contextlib.closing(File.open(folder)) as file, os_errors(f"write in {folder}"):
        sync_file_system(file.descriptor)
