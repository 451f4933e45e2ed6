"""The third step of a job: runs the passes of each array, and writes the unpublished target."""

from __future__ import annotations

import contextlib
import functools
import os
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from tpose.core.access import Writer
from tpose.core.errors import TposeError, os_errors
from tpose.core.frozen import frozen, replace
from tpose.datasets.select.result import several_in_a_row
from tpose.engine import sparse
from tpose.engine.kept import KeptTarget
from tpose.engine.progress import Meter
from tpose.engine.transfer import Transfer
from tpose.engine.units import Units
from tpose.executors.base import Assignment, PassWork, Session
from tpose.job.preflight import Clearance
from tpose.job.prepare import prepare_again
from tpose.job.space import check_space
from tpose.job.task import Job, Output
from tpose.storage.folders import remove

if TYPE_CHECKING:
    from tpose.engine.checkpoints import Checkpoints
    from tpose.engine.pyramid import Waiting
    from tpose.engine.scratch import Scratch, ScratchContents


def bytes_to_move(job: Job, output: Output) -> int:
    """An output's share of the job's progress."""
    verifying = job.task.options.verify
    return sum(
        array.moved_bytes * len(array.passes) + array.target.nbytes * verifying
        for array in output.arrays
    )


def write(job: Job, output: Output, clearance: Clearance, meter: Meter) -> Output:
    """Write an output's arrays, and any that follow them in a pipe. Return one that lists all."""
    _write_dataset(job, output, clearance, meter)
    while later := job.source.following():
        job = replace(job, source=later)
        if not output.target.format.holds_sequence:
            raise several_in_a_row(job.source.label)
        more = prepare_again(job, output)
        check_space(job, [more])
        meter.total += bytes_to_move(job, more)
        _write_dataset(job, more, clearance, meter)
        output = replace(output, arrays=output.arrays + more.arrays)
    return output


def _write_dataset(job: Job, output: Output, clearance: Clearance, meter: Meter) -> None:
    task, target = job.task, output.target
    assignment = Assignment(
        task.sources,
        job.fingerprint,
        target.format,
        target.location,
        clearance.place,
        output.arrays,
        output.resources,
        durable=clearance.journal is not None,
        scratch_folder=lambda: clearance.staging.scratch(target.scratch_folder(task.options)),
        compiling=meter.compiling,
    )
    checkpoints = None
    if clearance.journal:
        from tpose.engine.checkpoints import Checkpoints

        shortest = task.options.tuning.shortest_checkpoint
        checkpoints = Checkpoints(clearance.staging.sync, clearance.save_journal, shortest)
    with (
        task.executor.session(assignment) as session,
        contextlib.closing(target.format.create(clearance.place, output.dataset)) as sink,
        contextlib.ExitStack() as levels,
    ):
        passes = _Passes(job, output, clearance, session, meter, checkpoints)
        try:
            waiting = None
            for number, array in enumerate(output.arrays):
                with contextlib.closing(sink.writer(array.target_name)) as writer:
                    if array.halving or array.before:
                        waiting = passes.run_level(number, array, writer, waiting, levels)
                    elif array.passes:
                        passes.run(number, array, array.writer(writer))
        except BaseException:
            if checkpoints:
                with contextlib.suppress(TposeError):  # the first failure is the one to report
                    checkpoints.save()
            raise
        if checkpoints:
            checkpoints.save()
        sink.finish()


@frozen
class _Passes:
    """Runs the passes of one array after another. With a journal, finished units are skipped."""

    job: Job
    output: Output
    clearance: Clearance
    session: Session
    meter: Meter
    checkpoints: Checkpoints | None

    def run_level(
        self,
        number: int,
        array: Transfer,
        writer: Writer,
        own: Waiting | None,
        stack: contextlib.ExitStack,
    ) -> Waiting | None:
        """Move one level of a pyramid, from `own` if there is one. Return the next, if made."""
        from tpose.engine.pyramid import HalvingWriter, Waiting

        following = None
        if array.halving and array.halving.waits:
            following = Waiting(array.target, array.halving, self._scratch_folder)
            stack.callback(following.close)
            writer = HalvingWriter(writer, following)
        was_begun = self.run(number, replace(array, binned=own), array.writer(writer))
        for finished in filter(None, [own, following if was_begun else None]):
            finished.close()
        return None if was_begun else following

    def run(self, number: int, array: Transfer, writer: Writer) -> bool:
        """Move the `number`th array of the output. Return whether an earlier run wrote part of it.

        `wanted` and `done` each hold one set of units for each pass. A sparse array wants only the
        units that hold stored values, and a resumed job has done some already.
        """
        task, checkpoints = self.job.task, self.checkpoints
        reader = array.reader(self.job.source, task.sources.reading.scratch)
        contents = sparse.scratch_contents(array, reader) if array.scratch else None
        wanted = [contents.units] if contents else []
        wanted.append(sparse.target_units(array, reader))
        kept = self._kept_target(array, writer, wanted[-1])
        done = kept.record.done if kept else [Units() for _ in array.passes]
        was_begun = bool(done[-1])
        target_survives = self.output.target.format.resumes(array.target)
        folder = self._named_scratch_folder(number) if contents else None
        with self._scratch(array, folder, contents) as scratch:
            if scratch and not wanted[1] - done[1]:  # nothing is left that scratch is needed for
                wanted[0] &= done[0]
            elif scratch and done[0]:
                done[0] = Units.of(filter(scratch.has, done[0] & wanted[0]))
                self.clearance.save_journal()
            for index in range(len(array.passes)):
                is_last = index == len(array.passes) - 1
                recording = checkpoints if target_survives or not is_last else None
                route = array.route(index, reader, writer, scratch)
                if recording:
                    route = replace(route, writer=recording.gated(route.writer))
                self.meter.begin(index, array, wanted[index], done[index])
                self.session.run_pass(
                    PassWork(array, index, route, scratch),
                    iter(wanted[index] - done[index]),
                    functools.partial(
                        self._watch, recording, done[index], kept if is_last else None
                    ),
                )
        if folder and (target_survives or not checkpoints):
            if checkpoints:
                checkpoints.save()
            with os_errors(f"clear scratch in {folder}"):
                remove(folder)
        return was_begun

    @property
    def _scratch_folder(self) -> str:
        return self.output.target.scratch_folder(self.job.task.options)

    def _kept_target(self, array: Transfer, writer: Writer, wanted: Units) -> KeptTarget | None:
        """Load an array's record from the journal, less the units that the target has lost."""
        if not (journal := self.clearance.journal):
            return None
        record = journal.record(array.target_name, [each.block for each in array.passes])
        inventory = writer.inventory(record.file_length)
        kept = KeptTarget(record, array.passes[-1], array.block_permutation, inventory)
        claimed = len(record.done[-1])
        kept.forget_lost(wanted)
        if len(record.done[-1]) < claimed:
            self.clearance.save_journal()
        return kept

    def _named_scratch_folder(self, number: int) -> str | None:
        """A folder for an array's scratch, if a later run or another process must find it."""
        clearance = self.clearance
        if not (clearance.journal or clearance.place.shared):
            return None
        folder = os.path.join(clearance.staging.scratch(self._scratch_folder), str(number))
        with os_errors(f"write scratch in {folder}"):
            os.makedirs(folder, exist_ok=True)
        return folder

    def _scratch(
        self, array: Transfer, folder: str | None, contents: ScratchContents | None
    ) -> AbstractContextManager[Scratch | None]:
        if contents is None:
            return contextlib.nullcontext()
        from tpose.engine.scratch import Scratch

        if folder is None:
            return Scratch.unnamed(self._scratch_folder, contents, *array.passes)
        return contextlib.nullcontext(Scratch.in_folder(folder, contents, *array.passes))

    def _watch(
        self,
        recording: Checkpoints | None,
        done: Units,
        kept: KeptTarget | None,
        moved: int,
        finished: list[int],
    ) -> None:
        """Take a report from the executor: record the finished units, and show the progress."""
        # Publishing a file confirms the lock, so the last report need not.
        if recording or not self.clearance.place.file or not self.meter.ends_with(moved):
            self.clearance.staging.confirm_lock()
        if recording:
            if kept:
                for unit in finished:
                    kept.note(unit)
            recording.finished(done, finished)
        self.meter.watch(moved)
