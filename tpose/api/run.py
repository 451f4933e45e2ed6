"""Runs a job: lock, plan, move every array, verify, publish."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import replace

from tpose import formats
from tpose.api.job import Job, array_reader, prepare
from tpose.api.options import Options
from tpose.api.results import ArrayPlan, Progress, Report
from tpose.api.target import Target, check_replacement
from tpose.core.access import Writer
from tpose.core.errors import TposeError, UsageError
from tpose.core.model import opaque
from tpose.core.permutation import Permutation
from tpose.engine.scheduler import Route, run_pass
from tpose.formats.base import Place, Reading, Source
from tpose.formats.files import File, require_space
from tpose.formats.locations import Location
from tpose.formats.staging import Stage

Listener = Callable[[Progress], object]


class _Meter:
    """Adds up progress over the passes of all arrays."""

    def __init__(self, listener: Listener | None) -> None:
        self._listener = listener
        self._halves = 0  # the engine reports each byte as it is read, and again as it is written
        self.total = 0
        self.stage = ""

    def watch(self, moved: int, _finished: object = None) -> None:
        self._halves += moved
        if self._listener:
            self._listener(Progress(min(self._halves // 2, self.total), self.total, self.stage))


def run(
    open_source: Callable[[], Source], target: Target, options: Options, listener: Listener | None
) -> Report:
    """Write one target."""
    started = time.perf_counter()
    with contextlib.ExitStack() as stack:
        source = open_source()
        stack.callback(source.close)
        stamp = source.stamp()
        job = prepare(source, target, options)
        stage = None
        if target.piped:
            place = _open_pipe(target)
            stack.callback(place.file.close)  # type: ignore[union-attr]
        else:
            stage = Stage(target.location.path, target.label)
            stack.callback(stage.release, keep=False)
            stage.lock()
            check_replacement(target, options)
            stage.clear()
            place = Place(stage.path("part"), target.label, stage.file)

        meter, plan = _Meter(listener), job.plan
        _write(job, place, meter)
        while source.following():
            if target.format.name != "npy":
                raise TposeError(
                    f"{plan.source} holds several arrays in a row, which only .npy can take.",
                    "Write to a .npy target, or send one array.",
                )
            _write(more := prepare(source, target, options), place, meter)
            plan = replace(plan, arrays=plan.arrays + more.plan.arrays)
        if options.verify:
            _verify(job, place, meter)
        if source.stamp() != stamp:
            raise TposeError(
                f"{plan.source} changed while it was being read.",
                "Run again once nothing is writing to it.",
            )
        if stage:
            stage.publish_file(replace=options.overwrite)
        warnings = tuple(dict.fromkeys([*plan.warnings, *source.warnings]))
    return Report(plan, time.perf_counter() - started, options.verify, warnings)


def _open_pipe(target: Target) -> Place:
    path = "-" if target.location.path in ("/dev/stdout", "/dev/fd/1") else target.location.path
    file = File.open(path, os.O_WRONLY, target.label)
    if os.isatty(file.descriptor):
        file.close()
        raise UsageError(
            f"{target.label} is a terminal, and array data is not written to one.",
            "Redirect it, or name a file.",
        )
    file.widen_pipe()
    return Place(path, target.label, file, piped=True)


def _write(job: Job, place: Place, meter: _Meter) -> None:
    plan, target = job.plan, job.target
    needs = [(target.folder, plan.nbytes, target.label)] if target.folder else []
    if plan.scratch:
        needs.append((target.scratch_folder(job.options), plan.scratch, "scratch"))
    require_space(needs)
    passes = [each for array in plan.arrays for each in array.passes]
    job.backend.prepare(max((each.lanes * each.block_bytes for each in passes), default=0))
    meter.total += sum(a.target.nbytes * (len(a.passes) + job.options.verify) for a in plan.arrays)
    with contextlib.closing(target.format.create(place, job.dataset)) as sink:
        for array in plan.arrays:
            with contextlib.closing(sink.writer(array.target_name)) as writer:
                _move(job, array, writer, meter)
        sink.finish()


def _move(job: Job, array: ArrayPlan, writer: Writer, meter: _Meter) -> None:
    reader = array_reader(job.source, array.name, array.source, array.target)
    routes = [Route(reader, writer, array.permutation, opaque(array.target.dtype))]
    with contextlib.ExitStack() as stack:
        if array.scratch:
            from tpose.engine.scratch import Scratch

            file = File.temporary(job.target.scratch_folder(job.options))
            stack.callback(file.close)
            file.reserve(array.scratch)
            scratch, same = Scratch(file, *array.passes), Permutation(range(array.target.ndim))
            routes = [
                replace(routes[0], writer=scratch, permutation=same),
                replace(routes[0], reader=scratch),
            ]
        for number, (each, route) in enumerate(zip(array.passes, routes, strict=False), 1):
            meter.stage = f"pass {number}/{len(routes)}"
            run_pass(each, route, job.backend, range(each.units), meter.watch)


def _verify(job: Job, place: Place, meter: _Meter) -> None:
    from tpose.engine.verify import first_difference

    meter.stage = "verifying"
    written = formats.open_source(Location(place.path), Reading(job.target.format.name))
    with contextlib.closing(written):
        for array in job.plan.arrays:
            found = written.dataset.arrays[array.target_name]
            where: object = "its shape or type"
            if (found.shape, found.dtype) == (array.target.shape, array.target.dtype):
                where = first_difference(
                    array_reader(job.source, array.name, array.source, array.target, plain=True),
                    written.reader(array.target_name, plain=True),
                    array.expanded,
                    opaque(array.target.dtype),
                    array.permutation,
                    job.budget.memory,
                    lambda nbytes: meter.watch(2 * nbytes),
                )
            if where is not None:
                raise TposeError(
                    f"--verify found that {array.target_name or 'the result'} differs from the "
                    f"source at {where}, so {job.target.label} was not written.",
                    "Check the disk and the memory, and run again; if it repeats, report it.",
                )
