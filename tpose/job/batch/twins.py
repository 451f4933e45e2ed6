"""Converts a small file in the same way as the one before it, if it is that file's twin.

Opening, planning and checking a job takes several times as long as moving 20 KiB. For a twin (see
`formats/twins.py`) all of that would come out as before, so only the steps that depend on the file
are taken: the lock, the pass, the look at the source's fingerprint, and the rename. Whatever is
unusual, such as a target that exists, is left to `job/run.py`. The pass is run here and not by
`job/write.py`, whose session and lists of units would add a tenth to the time of each file.
"""

from __future__ import annotations

import contextlib
import os

from tpose import formats, kernels
from tpose.core.frozen import frozen, replace
from tpose.core.sizes import MIB
from tpose.engine.scheduler import run_pass
from tpose.executors.local import LocalExecutor
from tpose.formats.file_source import ByteRun
from tpose.formats.twins import Original
from tpose.job.batch.steps import Conversion
from tpose.job.prepare import for_source
from tpose.job.run import check_source
from tpose.job.task import Job
from tpose.publish.protocol import Staging, released
from tpose.publish.staging import LocalStaging
from tpose.storage.files import File

_LARGEST = MIB  # for more, the job's own time hardly counts, and the disk's space must be checked


@frozen
class Precedent:
    """A finished job that copied one small array in one pass, from one file to another."""

    job: Job
    original: Original
    executor: LocalExecutor

    @classmethod
    def of(cls, job: Job) -> Precedent | None:
        """None if the job did anything else, or had anything to warn of."""
        source, options, executor = job.source, job.task.options, job.task.executor
        if not source.is_bare or len(job.arrays) != 1 or job.warnings:
            return None
        if options.verify or options.resume or options.append or job.task.has_several_targets:
            return None
        if not isinstance(executor, LocalExecutor) or executor.gpu is not None:
            return None
        (array,), target = job.arrays, job.outputs[0].target
        run = ByteRun.find(array.source)
        is_small = max(array.source.nbytes, array.target.nbytes) <= _LARGEST
        is_one_file = target.folder and not (target.is_store or target.pair)
        if not (run and is_small and is_one_file) or target.sidecars or len(array.passes) != 1:
            return None
        original = Original.of(source, [(run, array.source.nbytes)], job.fingerprint)
        return cls(job, original, executor) if original else None

    def follow(self, step: Conversion) -> bool:
        """Convert a file, if it is a twin with the same options and a new target of that format."""
        path, before = step.target.path, self.job.outputs[0].target.location.path
        if step.options is not self.job.task.options or os.path.lexists(path):
            return False
        if formats.split_suffix(path)[1] != formats.split_suffix(before)[1]:
            return False
        if (twin := self.original.twin(step.source)) is None:
            return False
        (file, fingerprint), staging = twin, LocalStaging(path, path)
        with contextlib.closing(file), released(staging):
            staging.lock()
            if staging.read_journal() is not None:
                return False
            staging.clear()
            self._convert(file, fingerprint, step, staging)
        return True

    def _convert(self, file: File, fingerprint: str, step: Conversion, staging: Staging) -> None:
        (output,) = self.job.outputs
        (array,), file_format = output.arrays, output.target.format
        stored = ByteRun.of(array.source).reader(file, array.source)
        source = replace(
            self.job.source,
            location=step.source,
            array=lambda _: stored,
            fingerprint=file.fingerprint,
        )
        array = for_source(array, self.job.source, source)
        reader = array.reader(source, None)
        backend = kernels.backend(None, compiled=output.resources.compiled)
        place = staging.place(folder=False, base=None)
        with contextlib.closing(file_format.create(place, output.dataset)) as sink:
            with contextlib.closing(sink.writer(array.target_name)) as writer:
                plan, route = array.passes[0], array.route(0, reader, array.writer(writer), None)
                pace = self.executor.pace
                run_pass(plan, route, backend, range(plan.units), lambda *_: None, pace)
            sink.finish()
        check_source(source, fingerprint)
        staging.publish(place, None, replace=step.options.overwrite)
