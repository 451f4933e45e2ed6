"""What a job is: first a `Task`, whose files are not open yet, and then a planned `Job`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import TYPE_CHECKING

from tpose.core import machine
from tpose.core.errors import UsageError, merged_by_target
from tpose.core.frozen import frozen, replace
from tpose.core.model import Dataset
from tpose.core.options import RESUME
from tpose.datasets.join import Opening
from tpose.datasets.request import Request
from tpose.datasets.sources import Sources
from tpose.engine.transfer import Transfer
from tpose.executors.base import Executor, Resources
from tpose.formats.base import Source
from tpose.job.options import Options
from tpose.job.overlap import files_of, refuse_read_targets
from tpose.job.sidecars import TargetSidecars
from tpose.job.target import Target, nearest_folder
from tpose.storage.locations import Location

if TYPE_CHECKING:
    from tpose.job.first_pass import FirstPass


@frozen
class Destination:
    """A target, and what it gets of the source."""

    target: Target
    request: Request


@frozen
class Task:
    """A request to turn these sources into targets of one format. No file is open yet."""

    sources: Sources
    destinations: tuple[Destination, ...]
    options: Options
    executor: Executor

    @classmethod
    def of(
        cls, sources: list[Location], location: Location, options: Options, executor: Executor
    ) -> Task:
        """A task with one target, which gets what the options ask for."""
        return cls.of_several(sources, [(location, options.request)], options, executor)

    @classmethod
    def of_several(
        cls,
        sources: list[Location],
        wanted: Sequence[tuple[Location, Request]],
        options: Options,
        executor: Executor,
    ) -> Task:
        """Settle the targets' format, and how the sources must be read for it."""
        destinations = tuple(Destination(Target.find(at, options), what) for at, what in wanted)
        targets = [each.target for each in destinations]
        target = targets[0]
        if other := next((each for each in targets if each.format is not target.format), None):
            raise UsageError(
                f"{target.label} and {other.label} are targets of one job, and differ in format.",
                "Give all targets one suffix.",
            )
        if options.resume and len({each.path for each in targets}) < len(targets):
            raise UsageError(
                f"{RESUME} records whole files and stores, and several targets share one.",
                f"Give each target a file of its own, or leave out {RESUME}.",
            )
        if options.combines or len(sources) > 1:
            refuse_read_targets(files_of(sources), (f for each in targets for f in each.files))
        if options.resume and any(each.is_pipe for each in sources):
            raise UsageError(
                f"the source is a pipe, which {RESUME} cannot read again.",
                "Save it to a file first.",
            )
        if options.max_size is not None:
            from tpose.job.shards import check_target

            check_target(target)
        is_several = len(targets) > 1 or bool(options.splits)
        reading = replace(
            options.reading,
            for_job=True,
            items=target.format.items,
            keeps_links=options.keeps_links(target.format.items),
            joined=options.combines,
            spool=options.verify or options.resume or executor.shares_files or is_several,
            scratch=options.scratch or (target.folder and nearest_folder(target.folder)),
            memory=executor.memory_for_metadata(),
        )
        request = options.request
        join = options.join
        if join:
            join = replace(join, rules=request.all_rules, extract=request.extract)
            join = join.into(target.format, target.location)
        found = Sources(
            tuple(sources), reading, join, options.unpack, request.naming, options.merge
        )
        for each in targets:
            executor.check(found, each.format, each.location)
        if options.append:
            from tpose.job.append import appending

            found, request = appending(found, targets, options)
            destinations, options = (
                (Destination(target, request),),
                replace(options, overwrite=True),
            )
        return cls(found, destinations, options, executor)

    @property
    def has_several_targets(self) -> bool:
        """Whether the task has several targets, or may have once its source is open."""
        options = self.options
        return len(self.destinations) > 1 or bool(options.splits) or options.max_size is not None

    def open(self, opening: Opening | None = None) -> Source:
        """Open the sources as one. A join reports to `opening` how many files it has opened."""
        cores = min(self.executor.threads, machine.cores()) if self.options.join else 1
        return self.sources.open(opening, cores)


@frozen
class Output:
    """One target of a job, with the plan of each of its arrays."""

    target: Target
    request: Request
    dataset: Dataset  # describes the target
    arrays: tuple[Transfer, ...]
    complete: bool  # whether the target holds all that it would replace of the source
    warnings: tuple[str, ...]
    beside: TargetSidecars
    planned_resources: Resources | None = None  # None until its passes are planned
    is_index: bool = False  # whether it only lists the shards that the outputs before it are

    @property
    def resources(self) -> Resources:
        """The memory and the kernel that the output's passes share."""
        assert self.planned_resources is not None
        return self.planned_resources

    @property
    def peak_memory(self) -> int:
        """The most memory that writing the output is expected to take."""
        passes = (each.memory for array in self.arrays for each in array.passes)
        return self.resources.overhead + max(passes, default=0)


@frozen
class Job:
    """A task whose source is open and whose outputs are planned. They are written in turn."""

    task: Task
    source: Source
    fingerprint: str  # of the source, from before any of its values were read
    outputs: tuple[Output, ...]
    first_passes: Mapping[str, FirstPass] = field(default_factory=dict)  # of a split, by array

    @property
    def arrays(self) -> tuple[Transfer, ...]:
        """The plans of the arrays of all outputs."""
        return tuple(array for output in self.outputs for array in output.arrays)

    @property
    def warnings(self) -> tuple[str, ...]:
        """The warnings of all outputs, each once."""
        pairs = ((each.target.label, text) for each in self.outputs for text in each.warnings)
        return tuple(merged_by_target(pairs))

    @property
    def unruled(self) -> tuple[str, ...]:
        """The arrays that no `--rule` matches, although a rule matches others of their rank."""
        if not self.task.options.request.rules:
            return ()
        from tpose.datasets.select.per_source import fit

        left = {array.name for array in self.arrays if not array.axes.moves}
        return tuple(
            n for n in fit(self.source.dataset, self.task.options.request).unruled if n in left
        )
