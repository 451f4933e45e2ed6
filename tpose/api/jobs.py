"""Starts a job whose options are parsed. The command and the library meet here."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tpose.api.options import parse_folder
from tpose.api.reports import Plan, Report, plan_of, report_of
from tpose.core.frozen import replace
from tpose.engine.progress import Listener
from tpose.job.ends import locate
from tpose.job.options import Options, executor_for
from tpose.job.prepare import Preparer
from tpose.job.run import dry_run, run
from tpose.job.task import Task
from tpose.publish.place import Notice

if TYPE_CHECKING:
    from tpose.api.batch import Batch, T


def convert_with(
    source: Any,
    target: Any,
    options: Options,
    progress: Listener | None,
    publishing: Notice | None = None,
) -> Report | Batch[Report]:
    """`convert`, with its options parsed. A folder job does not call `publishing`."""
    if options.recursive or options.target_folder is not None:
        publishing = None

    def work(
        task: Task, listener: Listener | None, preparer: Preparer, notice: Notice | None
    ) -> Report:
        return report_of(run(task, listener, preparer, notice or publishing))

    return _start(source, target, options, work, progress, writes=True)


def plan_with(source: Any, target: Any, options: Options) -> Plan | Batch[Plan]:
    """`plan`, with its options parsed."""

    def work(task: Task, _: Listener | None, preparer: Preparer, __: Notice | None) -> Plan:
        return plan_of(dry_run(task, preparer))

    return _start(source, target, options, work, None, writes=False)


def _start(
    source: Any,
    target: Any,
    options: Options,
    work: Callable[[Task, Listener | None, Preparer, Notice | None], T],
    progress: Listener | None,
    *,
    writes: bool,
) -> T | Batch[T]:
    if options.recursive and options.target_folder is None and target is not None:
        options, target = replace(options, target_folder=parse_folder(target)), None
    sources, place = locate(source, target, options)
    with executor_for(options) as executor:
        if options.target_folder is None:
            return work(Task.of(sources, place, options, executor), progress, Preparer(), None)
        from tpose.api.batch import Batch, Trimmer, repeated
        from tpose.job.batch.run import each_file

        trim = Trimmer()

        def trimmed(
            task: Task, listener: Listener | None, preparer: Preparer, notice: Notice | None
        ) -> T:
            return trim(work(task, listener, preparer, notice))

        outcome = each_file(
            sources, place, options, executor, trimmed, repeated, progress, writes=writes
        )
        return Batch(**vars(outcome))
