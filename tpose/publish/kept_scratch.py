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
    """A scratch folder that outlives a run. `path` is the folder or link beside the target."""

    def __init__(self, path: str) -> None:
        self.path = path

    def make(self, folder: str, *, private: bool) -> str:
        """Create the scratch within `folder`, unless it exists already, and return its real path.

        `private` scratch gets a random name, which an earlier run that is still alive cannot know.
        """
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
        # The name is random, since two machines may have targets of one path and share a scratch
        # disk.
        real = os.path.join(folder, SCRATCH + os.urandom(12).hex())
        os.symlink(real, self.path)
        return real

    def detach(self) -> None:
        """Rename the folder and copy its files, so that an earlier run cannot change them."""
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
        """Flush the folder to the disk, if the folder exists."""
        if os.path.isdir(self.path):
            sync_disk(self.path)

    def remove(self) -> None:
        """Remove the folder and the link."""
        link = self.path
        if os.path.islink(link) and os.path.basename(os.readlink(link)).startswith(SCRATCH):
            remove(os.readlink(link))
        remove(link)
