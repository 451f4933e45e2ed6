"""`--verify`: opens the unpublished target anew, and compares it with the source."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Iterable

from tpose import formats
from tpose.api.job import Job, array_reader
from tpose.api.moving import Meter
from tpose.api.results import ArrayPlan
from tpose.core.box import Box
from tpose.core.errors import TposeError
from tpose.core.model import leaf, opaque
from tpose.engine.verify import first_difference
from tpose.formats.base import Place, Reading, Source
from tpose.formats.locations import Location


def verify(job: Job, place: Place, meter: Meter) -> None:
    """Raise if any item differs."""
    meter.stage, named = "verifying", job.target.location.name
    raw = job.plan.arrays[0].target if job.target.format.name == "raw" else None
    if raw and not raw.nbytes and not os.path.getsize(place.path):
        return  # an empty file is the right result, and cannot be opened as a source
    reading = Reading(job.source.dataset.format, raw, own=place, scratch=job.scratch_folder)
    with contextlib.closing(formats.open_source(Location(place.path, named), reading)) as written:
        for array in job.plan.arrays:
            name = leaf(array.target_name) if named else array.target_name
            found = written.dataset.arrays[name]
            where: object = "its shape or type"
            if (found.shape, found.dtype) == (array.target.shape, array.target.dtype):
                where = first_difference(
                    array_reader(job.source, array.name, array.source, array.target, plain=True),
                    written.reader(name, plain=True),
                    array.expanded,
                    opaque(array.target.dtype),
                    array.permutation,
                    job.budget.memory,
                    lambda nbytes: meter.watch(2 * nbytes),
                    functools.partial(_stored_boxes, job.source, written, name, array),
                )
            if where is not None:
                anew = "run with -f and without --resume" if job.options.resume else "start again"
                raise TposeError(
                    f"--verify found that {array.target_name or 'the result'} differs from the "
                    f"source at {where}, so {job.target.label} was not written.",
                    f"Check the disk and the memory, and {anew}; if it repeats, report it.",
                )


def _stored_boxes(
    source: Source, written: Source, name: str, array: ArrayPlan
) -> Iterable[Box] | None:
    """The boxes that either side stores, in the source's axes, or None if a side cannot tell."""
    if not (array.source.chunks and array.target.chunks):
        return None
    read = array_reader(source, array.name, array.source, array.target).stored_boxes()
    wrote = None if read is None else written.reader(name).stored_boxes()
    if read is None or wrote is None:
        return None
    return itertools.chain(read, map(array.permutation.inverse().apply, wrote))
