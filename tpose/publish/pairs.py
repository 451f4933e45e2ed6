"""Stages a target that has other files beside it, so that none of those describes the wrong data.

The data file is built like any other target. A header or a sidecar waits in memory, and is
published in steps:

    1. The new header is written as `.NAME.tpose-next-header`.
    2. An old header is renamed to `.NAME.tpose-old-header`, so that it never describes new data.
    3. The data file is renamed into place.
    4. The new header is renamed into place, and the old one is removed.

After a kill, the next run on the target goes back if step 3 was not done, and forward if it was.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from typing import NamedTuple

from tpose.core.errors import TposeError, os_errors
from tpose.core.frozen import replace as replaced
from tpose.core.sidecar import Sidecar
from tpose.publish.permissions import copy_permissions
from tpose.publish.place import Place
from tpose.publish.protocol import Added
from tpose.publish.staging import LocalStaging, is_at
from tpose.storage.files import File
from tpose.storage.folders import remove
from tpose.storage.locations import Location
from tpose.storage.opening import open_bytes

HEADER = "header"
"""The key under which a sink leaves the header in `Place.deferred_metadata`."""


class _Names(NamedTuple):
    own: str
    next: str
    old: str


def write_sidecar(sidecar: Sidecar, file: File) -> None:
    """Write a sidecar's content to an empty file. One that was not read is copied."""
    if sidecar.content is not None:
        file.write_at(0, sidecar.content)
        return
    with contextlib.closing(open_bytes(Location(sidecar.url or sidecar.path))) as source:
        for offset, data in source.pieces(0, source.size() or 0):
            file.write_at(offset, data)


class SidecarStaging(LocalStaging):
    """The staging of a data file, and of the files that may lie `beside` it, by their keys."""

    def __init__(self, data: str, label: str, beside: Mapping[str, str]) -> None:
        super().__init__(data, label)
        name, self._beside = os.path.basename(self._part).removesuffix("part"), {}
        for key, path in beside.items():
            prefix = os.path.join(os.path.dirname(path), name)
            word = "".join(filter(str.isalnum, key))
            self._beside[key] = _Names(path, f"{prefix}next-{word}", f"{prefix}old-{word}")

    def lock(self) -> None:
        super().lock()
        self._settle(data_is_new=not self._part_is_inherited)

    def _contents(self, place: Place) -> Mapping[str, Sidecar | None]:
        return place.sidecars

    def publish(self, place: Place, added: Added | None, *, replace: bool) -> None:
        if not (contents := self._contents(place)):
            super().publish(place, added, replace=replace)
            return
        self.confirm_lock()
        try:
            with os_errors(f"write {self._label}"):
                for key, new in contents.items():
                    if new:
                        self._write(new, self._beside[key].next)
                old = [key for key in contents if self._occupied(self._beside[key].own, replace)]
                if old:
                    self._locked.sync()  # may take long, so it comes while the old files still open
                for key in old:
                    names = self._beside[key]
                    if contents[key] and os.path.exists(names.own):
                        copy_permissions(names.own, names.next)
                    os.rename(names.own, names.old)
            super().publish(place, added, replace=replace)
        except BaseException:
            with contextlib.suppress(TposeError):
                self._settle(data_is_new=self._is_published())
            raise
        self._settle(data_is_new=True)

    def _write(self, new: Sidecar, path: str) -> None:
        with contextlib.closing(File.create(path, self._label)) as file:
            write_sidecar(new, file)
            file.sync()

    def _is_published(self) -> bool:
        return self._file is None or is_at(self._file, self._target)

    def _settle(self, *, data_is_new: bool) -> None:
        """Give the data file the files that describe it, and remove the others."""
        for own, new, old in self._beside.values():
            wanted, unwanted = (new, old) if data_is_new else (old, new)
            with os_errors(f"write {self._label}"):
                if os.path.lexists(wanted):
                    os.rename(wanted, own)
                remove(unwanted)


class PairStaging(SidecarStaging):
    """The staging of a header and its data file. The caller has resolved links in both paths."""

    def __init__(self, header: str, data: str, label: str) -> None:
        super().__init__(data, label, {HEADER: header})
        self._header = header

    def is_finished(self) -> bool:
        return super().is_finished() and os.path.exists(self._header)

    def place(self, *, folder: bool, base: str | None) -> Place:
        return replaced(super().place(folder=folder, base=base), deferred_metadata={})

    def _contents(self, place: Place) -> Mapping[str, Sidecar | None]:
        assert place.deferred_metadata is not None
        return {HEADER: Sidecar(HEADER, HEADER, self._header, place.deferred_metadata[HEADER])}
