"""What a job will do, and what it did."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from tpose.core.errors import brief
from tpose.core.frozen import frozen, replace
from tpose.core.ml_floats import numeric
from tpose.core.model import ArrayInfo
from tpose.core.sizes import format_size
from tpose.engine.transfer import Transfer
from tpose.job.run import Outcome
from tpose.job.task import Job
from tpose.text import tables
from tpose.text.array_plan import ArrayPlan
from tpose.text.arrays import counted


@frozen
class Plan:
    """What `convert` would do, as `plan` returns it. It prints as a table.

    Attributes:
        source: The source, as messages call it.
        target: The target, likewise.
        format: The name of the target's format.
        planned: What `arrays` is made from, with the types that tpose holds within a job.
        device: Where the values are permuted.
        threads: How many threads do the work.
        memory: The expected peak of memory, in bytes.
        memory_cap: The cap on that peak.
        warnings: All that the user should know before relying on the result.
        unruled: The arrays that no rule takes, though a rule takes others of their rank.
        notes: What is merely worth knowing, such as attributes that differ between sources.
        requests: About how many requests fetch the values of a source at a URL.
        bytes_fetched: About how many bytes those fetch, counted before compression.
        targets: Every target, of which a split or a size limit makes several.
        first_passes: What a split first copies to scratch, so as to read the source only once.
        arrays_shown: For a split, how many of the arrays are those of its first piece.
    """

    source: str
    target: str
    format: str
    planned: tuple[ArrayPlan, ...]
    device: str
    threads: int
    memory: int
    memory_cap: int
    warnings: tuple[str, ...]
    unruled: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    requests: int = 0
    bytes_fetched: int = 0
    targets: tuple[str, ...] = ()
    first_passes: tuple[ArrayPlan, ...] = ()
    arrays_shown: int | None = None

    @cached_property
    def arrays(self) -> tuple[ArrayPlan, ...]:
        """The plan for each array. bfloat16 and float8 are ml_dtypes' types here."""

        def typed(info: ArrayInfo) -> ArrayInfo:
            return replace(info, dtype=numeric(info.dtype))

        return tuple(
            replace(a, source=typed(a.source), target=typed(a.target)) for a in self.planned
        )

    @property
    def changed(self) -> dict[str, str]:
        """The arrays whose values are not those in the source, each with what is done to it."""
        return {array.name: array.changed for array in self.planned if array.changed}

    @property
    def passes(self) -> int:
        """The most passes that any array takes."""
        return tables.most_passes(self.planned, self.first_passes)

    @property
    def nbytes(self) -> int:
        """The size of the target's values, uncompressed."""
        return sum(array.target.nbytes for array in self.planned)

    @property
    def bytes_read(self) -> int:
        """The bytes that all passes read, uncompressed."""
        return sum(p.bytes_read for a in self.first_passes + self.planned for p in a.passes)

    @property
    def bytes_written(self) -> int:
        """The bytes that all passes write, uncompressed."""
        return sum(p.bytes_written for a in self.first_passes + self.planned for p in a.passes)

    @property
    def scratch(self) -> int:
        """The most scratch space in use at one time, in bytes."""
        return tables.most_scratch(self.planned, self.first_passes)

    def to_dict(self) -> dict[str, Any]:
        """As plain values, as `--json` prints them."""
        totals = ("passes", "nbytes", "bytes_read", "bytes_written", "scratch", "changed")
        return {
            **{k: v for k, v in vars(self).items() if k not in ("planned", "arrays_shown")},
            "arrays": [array.to_dict() for array in self.planned],
            "first_passes": [array.to_dict() for array in self.first_passes],
            **{name: getattr(self, name) for name in totals},
        }

    def lines(self, *, verbose: bool = False) -> list[str]:
        """The table, without the warnings. `verbose` adds the blocks and passes of each array."""
        head = [("source", self.source), ("target", f"{self.target} ({self.format})")]
        tail = tables.totals(self.planned, self.first_passes, self.memory, self.memory_cap)
        if self.requests:
            amount = f"{format_size(self.bytes_fetched)} before compression"
            tail.append(("fetches", f"about {counted(self.requests, 'request')}; {amount}"))
        tail.append(("device", f"{self.device}, {counted(self.threads, 'thread')}"))
        tail += [("note", text) for text in self.notes]
        if len(shown := self.planned[: self.arrays_shown]) < len(self.planned):
            head.append(("shown", "the first piece"))
        if len(shown) == 1:
            return tables.labelled([*head, *shown[0].rows(), *tail])
        arrays = [(array.name, array) for array in shown]
        return tables.dataset_plan(head, arrays, tail, self.unruled, verbose=verbose)

    def __str__(self) -> str:
        return "\n".join([*self.lines(), *(f"warning: {text}" for text in self.warnings)])

    __repr__ = __str__


@frozen
class Report:
    """What `convert` did. It prints as a summary.

    Attributes:
        plan: The plan that was carried out.
        seconds: How long the job took.
        verified: Whether the target was compared with the source.
        warnings: The plan's warnings, and those that came up during the job.
        resumed: The bytes, over all passes, that an earlier run had moved.
    """

    plan: Plan
    seconds: float
    verified: bool
    warnings: tuple[str, ...]
    resumed: int = 0

    @property
    def nbytes(self) -> int:
        """The size of the target's values, uncompressed."""
        return self.plan.nbytes

    @property
    def changed(self) -> dict[str, str]:
        """The arrays whose values are not those in the source, each with what was done to it."""
        return self.plan.changed

    def to_dict(self) -> dict[str, Any]:
        """The plan's values and the report's own, as `--json` prints them."""
        own = {name: value for name, value in vars(self).items() if name != "plan"}
        return {**self.plan.to_dict(), **own}

    def summary(self) -> list[str]:
        """The lines that the command prints when the job is done."""
        plan, first = self.plan, self.plan.planned[0]
        if len(shown := plan.planned[: plan.arrays_shown]) == 1:
            shapes = f"{first.source.true_shape} -> {first.target.true_shape}"
            parts = [f"{shapes} {brief(first.target.type_label, 40)}"]
            parts += filter(None, [first.changed, first.selection()])
        else:
            parts = [tables.changes([(array.name, array) for array in shown])]
        if len(shown) < len(plan.planned):
            parts[-1] += " in the first"
        parts.append(tables.speed(plan.nbytes, self.seconds))
        parts += [word for word in ("resumed", "verified") if getattr(self, word)]
        lines = [f"{plan.target}: {', '.join(parts)}", *tables.unruled_lines(plan.unruled)]
        return lines + [f"note: {text}" for text in plan.notes]

    def __str__(self) -> str:
        return "\n".join(self.summary())

    __repr__ = __str__


def _notes(job: Job) -> tuple[str, ...]:
    notes, changes = job.source.dataset.notes, (array.source.changed for array in job.arrays)
    if job.task.sources.unpack is None or any("unpacked" in (each or "") for each in changes):
        return notes
    return (*notes, "nothing to unpack, since no array has a scale or an offset.")


def plan_of(job: Job) -> Plan:
    """A prepared job, as the library shows it."""
    task, target, others = job.task, job.outputs[0].target, len(job.outputs) - 1
    outputs = [output for output in job.outputs if not output.is_index]
    piece = outputs[0].request.piece
    windows = [window for first in job.first_passes.values() for window in first.windows]
    shared = [first.peak_memory for first in job.first_passes.values()]
    return Plan(
        job.source.label,
        f"{target.label} and {others} more" if others else target.label,
        target.format.name,
        tuple(ArrayPlan(**vars(array)) for output in outputs for array in output.arrays),
        task.executor.device,
        task.executor.threads,
        max([*shared, *(output.peak_memory for output in job.outputs)]),
        task.options.memory,
        job.warnings,
        job.unruled,
        _notes(job),
        *_fetched([*windows, *job.arrays], len(task.sources.locations)),
        tuple(output.target.label for output in job.outputs),
        tuple(ArrayPlan(**vars(window)) for window in windows),
        sum(len(each.arrays) for each in outputs if each.request.piece is piece) if piece else None,
    )


def _fetched(arrays: list[Transfer], sources: int) -> tuple[int, int]:
    """The requests and the bytes that the values of a source at a URL take."""
    remote = [array for array in arrays if array.passes and array.passes[0].source.waiting]
    if not remote:
        return 0, 0
    from tpose.planning.traffic import fetched

    requests = nbytes = 0
    for array in remote:
        taken = tuple(map(len, array.axes.positions_read(array.source.shape)))
        count, size = fetched(array.passes[0], array.source, taken)
        requests, nbytes = requests + count, nbytes + size
    return max(requests, sources), nbytes


def report_of(outcome: Outcome) -> Report:
    """A finished job, as the library shows it."""
    job = outcome.job
    verified = job.task.options.verify
    return Report(plan_of(job), outcome.seconds, verified, outcome.warnings, outcome.resumed)
