"""Takes each array of a job through its passes, here or on a cluster."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from tpose.api.job import Job, array_reader
from tpose.api.results import ArrayPlan, Progress
from tpose.core.access import Reader, Writer
from tpose.core.box import size_of
from tpose.core.errors import TposeError, attempt
from tpose.engine.checkpoints import Checkpoints
from tpose.engine.journal import Journal, Units
from tpose.engine.scheduler import run_pass
from tpose.engine.scratch import Scratch, route_for
from tpose.formats.base import Place
from tpose.formats.staging import Staging, remove

Listener = Callable[[Progress], object]


class Meter:
    """Adds up progress over the passes of all arrays."""

    def __init__(self, listener: Listener | None) -> None:
        self._listener = listener
        self._halves = 0  # the engine reports each byte as it is read, and again as it is written
        self.skipped = 0  # bytes that need no moving
        self.resumed = 0  # bytes that an earlier run moved
        self.total = 0
        self.stage = ""

    def watch(self, moved: int) -> None:
        """Tell the listener."""
        self._halves += moved
        if self._listener:
            done = self._halves // 2 + self.skipped + self.resumed
            self._listener(Progress(min(done, self.total), self.total, self.stage))


@dataclass(frozen=True)
class Mover:
    """One job on its way into one place. With a journal, finished work is kept and skipped."""

    job: Job
    place: Place
    meter: Meter
    stage: Staging | None = None
    journal: Journal | None = None

    def write(self) -> None:
        """Write the whole target, short of publishing it."""
        job, checkpoints = self.job, None
        passes = [each for array in job.plan.arrays for each in array.passes]
        if not job.options.cluster:
            job.backend.prepare(max((each.lanes * each.block_bytes for each in passes), default=0))
        for array in job.plan.arrays:
            self.meter.total += array.target.nbytes * (len(array.passes) + job.options.verify)
        with contextlib.closing(job.target.format.create(self.place, job.dataset)) as sink:
            if self.stage and self.journal:
                checkpoints = Checkpoints(self.stage.sync, self._record)
            try:
                for number, array in enumerate(job.plan.arrays):
                    with contextlib.closing(sink.writer(array.target_name)) as writer:
                        self._array(number, array, writer, checkpoints)
            except BaseException:
                if checkpoints:
                    with contextlib.suppress(TposeError):  # the first failure is the one to report
                        checkpoints.save()
                raise
            if checkpoints:
                checkpoints.save()
            sink.finish()

    def _record(self) -> None:
        if self.stage and self.journal:
            self.stage.write_journal(self.journal.dump())

    def _array(
        self, number: int, array: ArrayPlan, writer: Writer, checkpoints: Checkpoints | None
    ) -> None:
        job = self.job
        reader = array_reader(job.source, array.name, array.source, array.target)
        done = self._done(array, writer)
        survives = job.target.format.resumes(array.target)
        folder = self._scratch_folder(number) if array.scratch else None
        with self._scratch(array, folder, done) as scratch:
            for index, each in enumerate(array.passes):
                self.meter.stage = f"pass {index + 1}/{len(array.passes)}"
                for unit in done[index]:
                    self.meter.resumed += size_of(each.unit_box(unit)) * each.itemsize
                units = self._with_values(array, index, reader, done[index].missing(each.units))
                recorded = checkpoints if survives or each is not array.passes[-1] else None
                watch = functools.partial(self._watch, recorded, done[index])
                if cluster := job.options.cluster:
                    cluster.run_pass(job, self.place, array, index, folder, units, watch)
                    continue
                route = route_for(
                    index, reader, writer, scratch, array.permutation, array.target.dtype
                )
                if recorded:
                    route = replace(route, writer=recorded.gated(route.writer))
                run_pass(each, route, job.backend, units, watch)
        if folder and (survives or not checkpoints):
            if checkpoints:  # with the units that were all fill, or the first pass would be redone
                checkpoints.finished(done[1], list(done[1].missing(array.passes[1].units)))
                checkpoints.save()
            with attempt(f"clear scratch in {folder}"):
                remove(folder)

    def _done(self, array: ArrayPlan, writer: Writer) -> list[Units]:
        """The units of each pass that earlier runs finished."""
        if not self.journal:
            return [Units() for _ in array.passes]
        done = self.journal.done(array.target_name, [each.block for each in array.passes])
        if done and done[-1] and not writer.has_earlier_work:
            done[-1] = Units()
            self._record()
        return done

    def _scratch_folder(self, number: int) -> str | None:
        """For scratch that another process must find."""
        if not (self.stage and (self.journal or self.job.options.cluster)):
            return None
        folder = os.path.join(self.stage.scratch(self.job.scratch_folder), str(number))
        with attempt(f"write scratch in {folder}"):
            os.makedirs(folder, exist_ok=True)
        return folder

    def _scratch(
        self, array: ArrayPlan, folder: str | None, done: list[Units]
    ) -> AbstractContextManager[Scratch | None]:
        if not array.scratch:
            return contextlib.nullcontext()
        if folder is None:
            return Scratch.unnamed(self.job.scratch_folder, *array.passes)
        scratch = Scratch.in_folder(folder, *array.passes)
        if done[0] and len(done[1]) < array.passes[1].units:  # it may have been cleaned
            done[0] = Units.of(filter(scratch.has, done[0]))
            self._record()
        return contextlib.nullcontext(scratch)

    def _watch(
        self, checkpoints: Checkpoints | None, done: Units, moved: int, finished: list[int]
    ) -> None:
        if self.stage:
            self.stage.confirm_lock()
        if checkpoints:
            checkpoints.finished(done, finished)
        self.meter.watch(moved)

    def _with_values(
        self, array: ArrayPlan, index: int, reader: Reader, units: Iterator[int]
    ) -> Iterator[int]:
        """Without the units that are all fill, and that read so if they are never written."""
        each, source, zero = array.passes[index], array.source, bytes(array.source.dtype.itemsize)
        if index == len(array.passes) - 1:
            skips = each.target.sparse and (source.fill or zero) == (array.target.fill or zero)
        else:  # an unnamed scratch file reads as zeros
            skips = (source.fill or zero) == zero and not (self.journal or self.job.options.cluster)
        skips = skips and bool(source.chunks) and source.dtype == array.target.dtype
        for unit in units:
            if not skips or reader.holds(box := each.unit_box(unit)):
                yield unit
            else:
                self.meter.skipped += size_of(box) * each.itemsize
