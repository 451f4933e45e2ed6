"""Recognises a file that differs from a known one only in its values, without interpreting it.

A microscope writes 10,000 planes with one header, and a script saves 2,000 arrays of one shape.
Such a file is a *twin* of the first: it has the same size, and the same bytes everywhere but in
the runs of its arrays. All that was found out about the first one's header holds for it too, and
comparing a few hundred bytes is far quicker than parsing them.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable

from tpose.core.errors import TposeError
from tpose.core.frozen import frozen
from tpose.core.sizes import KIB
from tpose.formats import sidecars
from tpose.formats.base import Source
from tpose.formats.file_source import ByteRun
from tpose.storage.files import File, fingerprint_of
from tpose.storage.locations import Location

_LARGEST_HEADER = 64 * KIB


@frozen
class Original:
    """The file that others are compared with."""

    format: str
    name: str | None  # as in its location
    size: int
    header: tuple[tuple[int, bytes], ...]  # all bytes around the runs, with their offsets

    @classmethod
    def of(cls, source: Source, runs: Iterable[tuple[ByteRun, int]], seen: str) -> Original | None:
        """None if a source can have no twins.

        `runs` are the arrays whose values may differ, each with its number of bytes. `seen` is the
        fingerprint that the source had when it was described.
        """
        location = source.location
        if not source.may_have_twins or source.warnings or not location.is_local_file:
            return None
        spans = sorted((run.offset, run.offset + size) for run, size in runs if not run.pitch)
        with contextlib.suppress(TposeError), contextlib.closing(File.open(location.path)) as file:
            size = file.size() or 0
            starts, ends = [0, *(end for _, end in spans)], [*(at for at, _ in spans), size]
            gaps = [(at, end - at) for at, end in zip(starts, ends, strict=True) if end > at]
            if sum(count for _, count in gaps) <= _LARGEST_HEADER:
                header = tuple((at, file.read_at(at, count)) for at, count in gaps)
                if file.fingerprint() == seen:
                    return cls(source.dataset.format, location.name, size, header)
        return None

    def twin(self, location: Location) -> tuple[File, str] | None:
        """The open file at `location` and its fingerprint, if it is a twin.

        A file that cannot be read is none, so whoever opens it in the usual way reports why.
        """
        if location.name != self.name or not location.is_local_file:
            return None
        if sidecars.present(self.format, location.path):
            return None
        try:
            file = File(os.open(location.path, os.O_RDONLY), location.path)
            status = os.fstat(descriptor := file.descriptor)
            if status.st_size == self.size and all(
                os.pread(descriptor, len(data), at) == data for at, data in self.header
            ):
                return file, fingerprint_of(status)
        except OSError:
            return None
        file.close()
        return None
