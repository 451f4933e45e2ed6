"""Runs a job: plan, lock, move every array, verify, publish."""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import replace

from tpose.api.job import Job, Planner, Sources, prepare
from tpose.api.moving import Listener, Meter, Mover
from tpose.api.options import Options
from tpose.api.results import ArrayPlan, Report
from tpose.api.resuming import take_over
from tpose.api.target import Target, check_replacement
from tpose.core.errors import TposeError, UsageError
from tpose.core.sizes import MIB
from tpose.datasets.selection import several_in_a_row
from tpose.formats.base import Place
from tpose.formats.files import File, require_space


def run(
    sources: Sources, target: Target, options: Options, listener: Listener | None, planner: Planner
) -> Report:
    """Write one target."""
    started, meter = time.perf_counter(), Meter(listener)
    with contextlib.ExitStack() as stack:
        source = sources.open()
        stack.callback(source.close)
        stamp = source.stamp()
        job = planner.prepare(source, target, options)
        stage = journal = None
        if target.piped:
            file = _open_pipe(target)
            stack.callback(file.close)
            place = Place(target.location.path, target.label, file, piped=True)
        else:
            stage = target.stage(options)
            stack.callback(stage.release)
            stage.lock()
            check_replacement(target, options)
            place = stage.place(folder=target.format.is_folder, base=target.base)
            if journal := take_over(stage, job, sources, stamp):
                job = prepare(source, target, options, journal.grids) if journal.grids else job
                place = replace(
                    place, resuming=True, kept=lambda: stage.scratch(job.scratch_folder)
                )
            if options.cluster:
                place = replace(place, shared=True)
                stack.enter_context(options.cluster.working_on(job, sources, stamp, stage))

        if not (journal and journal.grids):  # else part of the room is taken already
            _check_space(job, place)
        Mover(job, place, meter, stage, journal).write()
        plan = job.plan
        while source.following():
            if target.format.name != "npy":
                raise several_in_a_row(plan.source)
            _check_space(more := prepare(source, target, options), place)
            Mover(more, place, meter).write()
            plan = replace(plan, arrays=plan.arrays + more.plan.arrays)
        if options.verify:
            from tpose.api.checking import verify

            verify(job, place, meter)
        if source.stamp() != stamp:
            raise TposeError(
                f"{plan.source} changed while it was being read.",
                "Run again once nothing is writing to it.",
            )
        if stage:
            around = target.format.publishing(target.location)
            stage.publish(place, target.location.name, around, replace=options.overwrite)
        warnings = tuple(dict.fromkeys([*plan.warnings, *source.warnings]))
    return Report(plan, time.perf_counter() - started, options.verify, warnings, meter.resumed)


def _open_pipe(target: Target) -> File:
    path = "-" if target.location.path in ("/dev/stdout", "/dev/fd/1") else target.location.path
    file = File.open(path, os.O_WRONLY, target.label)
    if os.isatty(file.descriptor):
        file.close()
        raise UsageError(
            f"{target.label} is a terminal, and array data is not written to one.",
            "Redirect it, or name a file.",
        )
    file.widen_pipe()
    return file


def _check_space(job: Job, place: Place) -> None:
    if job.plan.nbytes <= MIB and not place.base:  # such a write fails as quickly as a check
        return
    needs = [(job.scratch_folder, job.plan.scratch, "scratch")] if job.plan.scratch else []
    if job.target.folder:
        copied = os.path.getsize(place.base) if place.base and place.file else 0
        room = copied + sum(_least_room(job, array) for array in job.plan.arrays)
        needs.insert(0, (job.target.folder, room, job.target.label))
    require_space(needs)


def _least_room(job: Job, array: ArrayPlan) -> int:
    """How well data compresses is known only afterwards, unless the source shows it."""
    before, after = (
        bool(info.compression and info.compression.name != "none")
        for info in (array.source, array.target)
    )
    if not after and (not array.target.chunks or array.target.nbytes < MIB):
        return array.target.nbytes
    if array.target.nbytes < MIB or (after and not before):
        return 0
    return job.source.stored_bytes(array.name) // (2 if after else 1)
