"""Runs a job: plan, lock, move every array, verify, publish."""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import replace

from tpose.api.job import Job, Planner, Sources, array_reader, prepare
from tpose.api.moving import Listener, Meter, Mover
from tpose.api.options import Options
from tpose.api.results import ArrayPlan, Plan, Report
from tpose.api.resuming import take_over
from tpose.api.target import Target, check_replacement
from tpose.core.errors import TposeError, UsageError
from tpose.core.model import ArrayInfo
from tpose.core.sizes import MIB
from tpose.datasets.select import several_in_a_row
from tpose.engine.sparse import scratch_contents
from tpose.formats.base import Place
from tpose.formats.files import File, require_space
from tpose.formats.staging import Staging


def run(
    sources: Sources, target: Target, options: Options, listener: Listener | None, planner: Planner
) -> Report:
    """Write one target."""
    started, meter = time.perf_counter(), Meter(listener)
    with contextlib.closing(sources.open()) as source:
        stamp = source.stamp()
        job = planner.prepare(source, target, options)
        if target.piped:
            plan = _into_pipe(job, stamp, meter)
        else:
            plan = _through_stage(job, sources, stamp, meter)
        warnings = tuple(dict.fromkeys([*plan.warnings, *source.warnings]))
    return Report(plan, time.perf_counter() - started, options.verify, warnings, meter.resumed)


def _into_pipe(job: Job, stamp: str, meter: Meter) -> Plan:
    target = job.target
    with contextlib.closing(_open_pipe(target)) as file:
        place = Place(target.location.path, target.label, file, piped=True)
        plan = _write(Mover(job, place, meter))
    _require_same_source(job, stamp)
    return plan


def _through_stage(job: Job, sources: Sources, stamp: str, meter: Meter) -> Plan:
    target, options = job.target, job.options
    stage = target.stage(options)
    try:
        stage.lock()
        base_stamp = target.base_stamp()
        check_replacement(target, options)
        place = stage.place(folder=target.format.is_folder, base=target.base)
        if journal := take_over(stage, job, sources, stamp):
            if journal.grids:
                job = prepare(job.source, target, options, journal.grids)
                if place.file:  # recorded before the sink gives the file its full length again
                    journal.note_file_length(place.file.size() or 0)
                    stage.write_journal(journal.dump())
            place = replace(place, resuming=True, kept=lambda: stage.scratch(job.scratch_folder))
        if options.cluster:
            place = replace(place, shared=True)
            with options.cluster.working_on(job, sources, stamp, stage):
                plan = _write(Mover(job, place, meter, stage, journal))
        else:
            plan = _write(Mover(job, place, meter, stage, journal))
        if options.verify:
            from tpose.api.checking import verify

            verify(job, place, meter)
        if journal:  # a folder job that is resumed takes a target that exists for a whole one
            stage.sync()
        _require_same_source(job, stamp)
        if target.base_stamp() != base_stamp:
            raise TposeError(
                f"{target.location.file_label} was changed while tpose was working.",
                "Run again once nothing else is writing to it.",
            )
        around = target.format.publishing(target.location)
        stage.publish(place, target.location.name, around, replace=options.overwrite)
    finally:
        _release(stage)
    return plan


def _release(stage: Staging) -> None:
    try:
        stage.release()
    except BaseException:  # a signal, since removing a large store takes a while
        stage.release()
        raise


def _write(mover: Mover) -> Plan:
    """Write the job's arrays, and any that follow them in a pipe."""
    job, place = mover.job, mover.place
    if not (mover.journal and mover.journal.grids):  # else part of the room is taken already
        _check_space(job, place)
    mover.write()
    plan = job.plan
    while job.source.following():
        if job.target.format.name != "npy":
            raise several_in_a_row(plan.source)
        more = prepare(job.source, job.target, job.options)
        _check_space(more, place)
        Mover(more, place, mover.meter).write()
        plan = replace(plan, arrays=plan.arrays + more.plan.arrays)
    return plan


def _require_same_source(job: Job, stamp: str) -> None:
    if job.source.stamp() != stamp:
        raise TposeError(
            f"{job.plan.source} changed while it was being read.",
            "Run again once nothing is writing to it.",
        )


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
    scratch = max((_scratch_room(job, array) for array in job.plan.arrays), default=0)
    needs = [(job.scratch_folder, scratch, "scratch")] if scratch else []
    if job.target.folder:
        copied = os.path.getsize(place.base) if place.base and place.file else 0
        room = copied + sum(_least_room(job, array) for array in job.plan.arrays)
        needs.insert(0, (job.target.folder, room, job.target.label))
    require_space(needs)


def _scratch_room(job: Job, array: ArrayPlan) -> int:
    if not array.scratch:
        return 0
    first, ends = array.passes[0], (array.source, array.target)
    return scratch_contents(first, array_reader(job.source, array.name, *ends), *ends).nbytes(first)


def _least_room(job: Job, array: ArrayPlan) -> int:
    """How well data compresses is known only afterwards, unless the source shows it."""
    before, after = _is_compressed(array.source), _is_compressed(array.target)
    small = array.target.nbytes < MIB
    if not after and (small or not array.target.chunks):
        return array.target.nbytes
    if small or (after and not before):
        return 0
    return job.source.stored_bytes(array.name) // (2 if after else 1)


def _is_compressed(info: ArrayInfo) -> bool:
    return info.compression is not None and info.compression.name != "none"
