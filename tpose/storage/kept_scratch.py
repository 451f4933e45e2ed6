"""The scratch folder of a job that can be resumed, or that runs on a cluster.

The folder may be on another disk. Beside the target lies either the folder itself or a link to it,
so that any later run can find and clear it.
"""

from __future__ import annotations

import os
import shutil

from tpose.storage.folders import remove, sync_disk

SCRATCH = ".tpose-scratch-"


class KeptScratch:
    """`path` is its name beside the target."""

    def __init__(self, path: str) -> None:
        self.path = path

    def make(self, folder: str, *, private: bool) -> str:
        """The real path, made within `folder` unless it exists. A `private` one has a new name."""
        if not os.path.isdir(self.path):
            self.remove()
            is_beside = os.path.samefile(folder, os.path.dirname(self.path))
            real = self.path
            try:
                if private or not is_beside:
                    real = self._link_into(os.path.realpath(folder))
            except OSError:  # a file system without links
                if not is_beside:
                    raise
            os.mkdir(real)
        return os.path.realpath(self.path)

    def _link_into(self, folder: str) -> str:
        # At random, since targets on two machines may have one path and one scratch.
        real = os.path.join(folder, SCRATCH + os.urandom(12).hex())
        os.symlink(real, self.path)
        return real

    def detach(self) -> None:
        """Keep the content, out of reach of a run that knows its path or has its files open."""
        if not os.path.isdir(self.path):
            return
        if os.path.islink(self.path):
            old = os.path.realpath(self.path)
            os.unlink(self.path)
            os.rename(old, self._link_into(os.path.dirname(old)))
        for folder, _, names in os.walk(self.path):
            for path in (os.path.join(folder, name) for name in names):
                os.rename(shutil.copyfile(path, f"{path}.copy"), path)
        self.sync()

    def sync(self) -> None:
        """Make it durable, if it exists."""
        if os.path.isdir(self.path):
            sync_disk(self.path)

    def remove(self) -> None:
        """Remove the folder and the link."""
        link = self.path
        if os.path.islink(link) and os.path.basename(os.readlink(link)).startswith(SCRATCH):
            remove(os.readlink(link))
        remove(link)
