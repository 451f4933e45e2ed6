"""Stages a target that is a header and a data file, so that both appear, or neither opens.

The data file is built like any other target. The header waits in memory, and is published in steps:

    1. The new header is written as `.NAME.tpose-next-header`.
    2. An old header is renamed to `.NAME.tpose-old-header`, so that it never describes new data.
    3. The data file is renamed into place.
    4. The new header is renamed into place, and the old one is removed.

After a kill, the next run on the target goes back if step 3 was not done, and forward if it was.
"""

from __future__ import annotations

import contextlib
import os
from contextlib import AbstractContextManager
from dataclasses import replace as replaced

from tpose.core.errors import TposeError, os_errors
from tpose.publish.permissions import copy_permissions
from tpose.publish.place import Place
from tpose.publish.staging import LocalStaging, is_at
from tpose.storage.files import File
from tpose.storage.folders import remove

HEADER = "header"
"""The key under which a sink leaves the header in `Place.deferred_metadata`."""


class PairStaging(LocalStaging):
    """The staging of a header and its data file. The caller has resolved links in both paths."""

    def __init__(self, header: str, data: str, label: str) -> None:
        super().__init__(data, label)
        name = os.path.basename(self._part).removesuffix("part")
        prefix = os.path.join(os.path.dirname(header), name)
        self._header = header
        self._next_header, self._old_header = prefix + "next-header", prefix + "old-header"

    def is_finished(self) -> bool:
        return super().is_finished() and os.path.exists(self._header)

    def lock(self) -> None:
        super().lock()
        self._settle_header(data_is_new=not self._part_is_inherited)

    def place(self, *, folder: bool, base: str | None) -> Place:
        return replaced(super().place(folder=folder, base=base), deferred_metadata={})

    def publish(
        self,
        place: Place,
        name: str | None,
        around: AbstractContextManager[object],
        *,
        replace: bool,
    ) -> None:
        assert place.deferred_metadata is not None
        self.confirm_lock()
        try:
            flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
            with contextlib.closing(File.open(self._next_header, flags, self._label)) as file:
                file.write_at(0, place.deferred_metadata[HEADER])
                file.sync()
            with os_errors(f"write {self._label}"):
                if self._occupied(self._header, replace):
                    copy_permissions(self._header, self._next_header)
                    self._locked.sync()  # may take long, so it comes while the old pair still opens
                    os.rename(self._header, self._old_header)
            super().publish(place, name, around, replace=replace)
        except BaseException:
            with contextlib.suppress(TposeError):
                self._settle_header(data_is_new=self._is_published())
            raise
        self._settle_header(data_is_new=True)

    def _is_published(self) -> bool:
        return self._file is None or is_at(self._file, self._target)

    def _settle_header(self, *, data_is_new: bool) -> None:
        """Give the data file the header that describes it, and remove the other."""
        wanted, unwanted = self._next_header, self._old_header
        if not data_is_new:
            wanted, unwanted = unwanted, wanted
        with os_errors(f"write {self._label}"):
            if os.path.exists(wanted):
                os.rename(wanted, self._header)
            remove(unwanted)
