"""Takes each array of a job through its passes, here or on a cluster."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from tpose.api.job import Job, array_reader
from tpose.api.results import ArrayPlan, Progress
from tpose.core.access import Writer
from tpose.core.errors import TposeError, attempt
from tpose.engine import sparse
from tpose.engine.checkpoints import Checkpoints
from tpose.engine.journal import Journal
from tpose.engine.kept import KeptTarget
from tpose.engine.scheduler import run_pass
from tpose.engine.scratch import Contents, Scratch, route_for
from tpose.engine.units import Tiling, Units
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

    def begin(self, index: int, array: ArrayPlan, wanted: Units, done: Units) -> None:
        """Start a pass, and count the units that it does not have to move."""
        each = array.passes[index]
        tiling = Tiling.of(each)
        self.stage = f"pass {index + 1}/{len(array.passes)}"
        self.skipped += array.target.nbytes - tiling.items(wanted) * each.itemsize
        self.resumed += tiling.items(done & wanted) * each.itemsize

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
        if not array.passes:
            return
        job, last = self.job, array.passes[-1]
        reader = array_reader(job.source, array.name, array.source, array.target)
        ends = reader, array.source, array.target
        contents = sparse.scratch_contents(array.passes[0], *ends) if array.scratch else None
        wanted = [*([contents.units] if contents else []), sparse.target_units(last, *ends)]
        kept = self._kept(array, writer, wanted[-1])
        done = kept.record.done if kept else [Units() for _ in array.passes]
        survives = job.target.format.resumes(array.target)
        folder = self._scratch_folder(number) if contents else None
        with self._scratch(array, folder, contents) as scratch:
            if scratch and not wanted[1] - done[1]:  # nothing is left that scratch is needed for
                wanted[0] &= done[0]
            elif scratch and done[0]:
                done[0] = Units.of(filter(scratch.has, done[0] & wanted[0]))
                self._record()
            for index, each in enumerate(array.passes):
                self.meter.begin(index, array, wanted[index], done[index])
                units = iter(wanted[index] - done[index])
                recorded = checkpoints if survives or each is not last else None
                if each is last:
                    seal = kept.note if kept else None
                else:  # a worker seals the scratch files that it writes
                    seal = scratch.seal if scratch and not job.options.cluster else None
                watch = functools.partial(self._watch, recorded, done[index], seal)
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
            if checkpoints:
                checkpoints.save()
            with attempt(f"clear scratch in {folder}"):
                remove(folder)

    def _kept(self, array: ArrayPlan, writer: Writer, wanted: Units) -> KeptTarget | None:
        """A resumable job's record of an array, without the units that the target has lost."""
        if not self.journal:
            return None
        record = self.journal.record(array.target_name, [each.block for each in array.passes])
        found = writer.inventory(record.file_length)
        if found is None and self.job.target.format.is_folder:
            from tpose.formats.zarr.inventory import inventory

            found = inventory(self.place, array.target_name, array.target)
        kept = KeptTarget(record, array.passes[-1], array.permutation, found)
        claimed = len(record.done[-1])
        kept.forget_lost(wanted)
        if len(record.done[-1]) < claimed:
            self._record()
        return kept

    def _scratch_folder(self, number: int) -> str | None:
        """For scratch that another process must find."""
        if not (self.stage and (self.journal or self.job.options.cluster)):
            return None
        folder = os.path.join(self.stage.scratch(self.job.scratch_folder), str(number))
        with attempt(f"write scratch in {folder}"):
            os.makedirs(folder, exist_ok=True)
        return folder

    def _scratch(
        self, array: ArrayPlan, folder: str | None, contents: Contents | None
    ) -> AbstractContextManager[Scratch | None]:
        if contents is None:
            return contextlib.nullcontext()
        if folder is None:
            return Scratch.unnamed(self.job.scratch_folder, contents, *array.passes)
        return contextlib.nullcontext(Scratch.in_folder(folder, contents, *array.passes))

    def _watch(
        self,
        checkpoints: Checkpoints | None,
        done: Units,
        seal: Callable[[int], None] | None,
        moved: int,
        finished: list[int],
    ) -> None:
        """`seal` notes what a later run needs in order to check a finished unit."""
        if self.stage:
            self.stage.confirm_lock()
        if checkpoints:
            if seal:
                for unit in finished:
                    seal(unit)
            checkpoints.finished(done, finished)
        self.meter.watch(moved)
