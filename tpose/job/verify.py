"""The fourth step, for `--verify`: compares the unpublished target with the source."""

from __future__ import annotations

import contextlib
import os
from dataclasses import replace

from tpose import formats
from tpose.core.errors import TposeError
from tpose.core.model import leaf
from tpose.core.options import OVERWRITE, RESUME, VERIFY
from tpose.engine.progress import Meter
from tpose.engine.verify import find_difference
from tpose.formats.base import Reading
from tpose.job.prepare import Job, Output
from tpose.publish.place import Place
from tpose.storage.locations import Location


def verify(job: Job, output: Output, place: Place, meter: Meter) -> None:
    """Raise if any item of the target differs from its item of the source."""
    task, target, named = job.task, output.target, output.target.location.name
    meter.stage = "verifying"
    raw = output.arrays[0].target if target.format.headerless else None
    if raw and not raw.nbytes and not os.path.getsize(place.path):
        return  # an empty file is the right result, and cannot be opened as a source
    shapes = {name: info.shape for name, info in output.dataset.arrays.items()}
    reading = Reading(
        for_job=True,
        items=formats.load(job.source.dataset.format).items,
        raw=raw,
        own=place,
        own_arrays=shapes,
        scratch=target.scratch_folder(task.options),
    )
    if target.pair:
        reading = replace(reading, format=target.format.name)
    with contextlib.closing(formats.open_source(Location(place.path, named), reading)) as written:
        for array in output.arrays:
            name = leaf(array.target_name) if named else array.target_name
            memory = output.resources.budget.memory
            where = find_difference(
                array,
                job.source,
                written,
                name,
                memory,
                lambda nbytes: meter.watch(2 * nbytes),
                reading.scratch,
            )
            if where is not None:
                anew = (
                    f"run with {OVERWRITE} and without {RESUME}"
                    if task.options.resume
                    else "start again"
                )
                raise TposeError(
                    f"{VERIFY} found that {array.target_name or 'the result'} differs from the "
                    f"source at {where}, so {target.label} was not written.",
                    f"Check the disk and the memory, and {anew}; if it repeats, report it.",
                )
