"""Runs the first passes of a split, each just before the first piece that needs its window."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tpose.core.errors import TposeError
from tpose.core.frozen import replace
from tpose.core.options import VERIFY
from tpose.engine.progress import Meter
from tpose.engine.verify import find_difference
from tpose.job.first_pass import TARGET, FirstPass, redirected, used_by
from tpose.job.preflight import Clearance
from tpose.job.task import Job, Output
from tpose.job.write import bytes_to_move, write
from tpose.publish.place import Place
from tpose.storage.files import File


def bytes_of_windows(job: Job, outputs: Sequence[Output]) -> int:
    """The share of the job's progress that the windows of these outputs have."""
    needed = {
        (name, first.number(output.request.piece)): output
        for output in outputs
        for name, first in used_by(job.first_passes, output.arrays).items()
    }
    windows = (_as_output(job.first_passes[name], n, like) for (name, n), like in needed.items())
    return sum(bytes_to_move(job, window) for window in windows)


def through_windows(
    job: Job, output: Output, clearance: Clearance, meter: Meter
) -> tuple[Job, Output]:
    """Fill the windows of an output, and return the job and the output that read from those."""
    piece = output.request.piece
    for first in used_by(job.first_passes, output.arrays).values():
        if first.held != (number := first.number(piece)):
            _fill(job, first, number, _as_output(first, number, output), clearance, meter)
    source, arrays = redirected(job.first_passes, job.source, output.arrays, piece)
    return replace(job, source=source), replace(output, arrays=arrays)


def _as_output(first: FirstPass, number: int, like: Output) -> Output:
    return replace(
        like,
        target=replace(like.target, format=TARGET.format),
        dataset=first.dataset(number),
        arrays=(first.windows[number],),
        planned_resources=first.resources,
    )


def _fill(
    job: Job, first: FirstPass, number: int, window: Output, clearance: Clearance, meter: Meter
) -> None:
    """With `--verify`, a window is compared with the source, and its pieces with the window."""
    folder = window.target.scratch_folder(job.task.options)
    if first.held is None:
        first.file = File.temporary(folder)
    place = Place(folder, first.file.label, first.file, resuming=True)  # from the file's start
    write(job, window, replace(clearance, place=place, journal=None), meter)
    first.held = number
    if not job.task.options.verify:
        return
    meter.stage = "verifying"
    written = replace(job.source, dataset=window.dataset, array=lambda _: first.stored(number))
    compare = functools.partial(find_difference, window.arrays[0], job.source, written, "")
    if compare(window.resources.budget.memory, lambda n: meter.watch(2 * n), folder) is not None:
        raise TposeError(
            f"{VERIFY} found that {first.file.label} differs from the source, "
            f"so {window.target.label} was not written.",
            "Check the disk and the memory, and start again; if it repeats, report it.",
        )
