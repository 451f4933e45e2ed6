"""Runs a job: lock, plan, move every array, verify, publish."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from tpose import formats
from tpose.api.job import Job, Sources, array_reader, prepare
from tpose.api.options import Options
from tpose.api.results import ArrayPlan, Progress, Report
from tpose.api.target import Target, check_replacement
from tpose.core.access import Reader, Writer
from tpose.core.box import size_of
from tpose.core.errors import TposeError, UsageError
from tpose.core.model import ancestors, leaf, opaque
from tpose.core.permutation import Permutation
from tpose.core.sizes import MIB
from tpose.datasets.selection import several_in_a_row
from tpose.engine.scheduler import Route, run_pass
from tpose.formats.base import Place, Reading
from tpose.formats.files import File, require_space
from tpose.formats.locations import Location
from tpose.formats.staging import Stage
from tpose.planning.passes import Pass

Listener = Callable[[Progress], object]


class _Meter:
    """Adds up progress over the passes of all arrays."""

    def __init__(self, listener: Listener | None) -> None:
        self._listener = listener
        self._halves = 0  # the engine reports each byte as it is read, and again as it is written
        self.skipped = 0  # counted by the engine's threads, under its lock
        self.total = 0
        self.stage = ""

    def watch(self, moved: int, _finished: object = None) -> None:
        self._halves += moved
        if self._listener:
            self._listener(
                Progress(
                    min((self._halves + self.skipped) // 2, self.total), self.total, self.stage
                )
            )


def run(sources: Sources, target: Target, options: Options, listener: Listener | None) -> Report:
    """Write one target."""
    started = time.perf_counter()
    with contextlib.ExitStack() as stack:
        source = sources.open()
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
            role, file = ("store", None) if target.format.is_folder else ("part", stage.file)
            place = Place(stage.path(role), target.label, file, base=target.base)

        meter, plan = _Meter(listener), job.plan
        _write(job, place, meter)
        while source.following():
            if target.format.name != "npy":
                raise several_in_a_row(plan.source)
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
            _publish(stage, target, place, options)
        warnings = tuple(dict.fromkeys([*plan.warnings, *source.warnings]))
    return Report(plan, time.perf_counter() - started, options.verify, warnings)


def _publish(stage: Stage, target: Target, place: Place, options: Options) -> None:
    name = target.location.name
    if not target.format.is_folder:
        stage.publish_file(replace=options.overwrite or place.base is not None)
    elif name is None or place.base is None:
        stage.publish_folder(place.path, "", replace=options.overwrite)
    else:  # move in the array, or the first of its groups that the store lacks
        missing = (g for g in ancestors(name) if not os.path.exists(os.path.join(place.base, g)))
        inner = next(missing, name)
        with target.format.publishing(target.location):
            stage.publish_folder(os.path.join(place.path, inner), inner, replace=options.overwrite)


def _room_needed(job: Job, place: Place) -> int:
    """The least that the target will take. How well data compresses is known only afterwards."""
    total = os.path.getsize(place.base) if place.base and place.file else 0
    for array in job.plan.arrays:
        before, after = (
            bool(i.compression and i.compression.name != "none")
            for i in (array.source, array.target)
        )
        if not array.target.chunks or array.target.nbytes < MIB:
            total += array.target.nbytes
        elif before or not after:
            total += job.source.stored_bytes(array.name) // (2 if after else 1)
    return total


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
    needs = [(target.folder, _room_needed(job, place), target.label)] if target.folder else []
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
            units = _units(array, each, reader, meter, last=number == len(routes))
            run_pass(each, route, job.backend, units, meter.watch)


def _units(
    array: ArrayPlan, each: Pass, reader: Reader, meter: _Meter, *, last: bool
) -> Iterator[int]:
    """The units of a pass, without those that are all fill and that would read so unwritten."""
    zero = bytes(array.source.dtype.itemsize)
    unwritten = array.target.fill or zero if last else zero
    same = array.source.dtype == array.target.dtype and (array.source.fill or zero) == unwritten
    skips = same and array.source.chunks and (each.target.sparse or not last)
    for unit in range(each.units):
        if not skips or reader.holds(box := each.unit_box(unit)):
            yield unit
        else:
            meter.skipped += 2 * size_of(box) * each.itemsize


def _verify(job: Job, place: Place, meter: _Meter) -> None:
    from tpose.engine.verify import first_difference

    meter.stage = "verifying"
    raw = job.plan.arrays[0].target if job.target.format.name == "raw" else None
    reading = Reading(
        job.source.dataset.format, raw, own=True, scratch=job.target.scratch_folder(job.options)
    )
    written = formats.open_source(Location(place.path, job.target.location.name), reading)
    with contextlib.closing(written):
        for array in job.plan.arrays:
            name = leaf(array.target_name) if job.target.location.name else array.target_name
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
                )
            if where is not None:
                raise TposeError(
                    f"--verify found that {array.target_name or 'the result'} differs from the "
                    f"source at {where}, so {job.target.label} was not written.",
                    "Check the disk and the memory, and run again; if it repeats, report it.",
                )
