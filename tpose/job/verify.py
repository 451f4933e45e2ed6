"""The fourth step, for `--verify`: compares the unpublished target with the source."""

from __future__ import annotations

import contextlib
import os

from tpose import formats
from tpose.core.errors import TposeError
from tpose.core.frozen import replace
from tpose.core.model import leaf
from tpose.core.options import OVERWRITE, RESUME, VERIFY
from tpose.engine.progress import Meter
from tpose.engine.transfer import Transfer
from tpose.engine.verify import find_difference
from tpose.formats.base import Reading, Source
from tpose.job.task import Job, Output
from tpose.publish.place import Place
from tpose.storage.locations import Location


def _with_levels(written: Source, output: Output) -> Source:
    """The target, in which the levels within an image are arrays like any other."""
    found, full = {}, ""
    for array in output.arrays:
        full = full if array.level else array.target_name
        if array.level and (own := written.levels(full)[array.level - 1 : array.level]):
            found[array.target_name] = own[0]
        elif array.level:  # a level that is lost differs in its shape
            found[array.target_name] = written.array(full)
    dataset = written.dataset.updated({name: each.info for name, each in found.items()})
    return replace(written, dataset=dataset, array=lambda n: found.get(n) or written.array(n))


def _after_written(array: Transfer, written: Source) -> Transfer:
    """A level is compared with the bins of the one before, which has been found right."""
    if not (array.before and (halving := array.before.halving)):
        return array
    from tpose.arrays.binned import binned

    before = written.array(array.before.target_name)
    return replace(array, binned=binned(before, halving.sizes, halving.reduction))


def verify(job: Job, output: Output, place: Place, meter: Meter) -> None:
    """Raise if any item of the target differs from its item of the source."""
    task, target, named = job.task, output.target, output.target.location.name
    meter.stage = "verifying"
    raw = output.arrays[0].target if target.format.headerless else None
    if raw and not raw.nbytes and not os.path.getsize(place.path):
        return  # an empty file is the right result, and cannot be opened as a source
    levels = {array.target_name for array in output.arrays if array.level}
    within = levels if target.format.holds_levels(target.location) else ()
    shapes = {n: info.shape for n, info in output.dataset.arrays.items() if n not in within}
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
    with contextlib.closing(formats.open_source(Location(place.path, named), reading)) as opened:
        written = _with_levels(opened, output) if within else opened
        for planned in output.arrays:
            array = _after_written(planned, written)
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
