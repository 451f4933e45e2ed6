"""The result of a folder job."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any, TypeVar, cast

from tpose.api.reports import Plan, Report
from tpose.core.errors import TposeError
from tpose.core.frozen import frozen, replace
from tpose.job.batch.outcome import FolderOutcome
from tpose.job.batch.steps import Conversion
from tpose.text import folders, tables
from tpose.text.array_plan import ArrayPlan

T = TypeVar("T", Plan, Report)


@frozen
class Batch(FolderOutcome[T]):
    """What a job with `target_folder` or `recursive` did, or would do.

    Attributes:
        results: The report or the plan of each file that is converted. Its arrays have no
            `attrs`, since those of many files would fill the memory.
        failures: Each source that failed, with its error.
        skipped: The targets that `resume` found finished by the same job.
        copied: The files that are copied as they are, with `source`, `target` and `holds_arrays`.
        unruled: As `Plan.unruled`, over all the files.
    """

    @property
    def warnings(self) -> tuple[str, ...]:
        """The warnings of all files, each once."""
        pairs: Iterable[tuple[Plan, Plan | Report]] = zip(self._plans(), self.results, strict=True)
        own: list[str] = folders.warnings([(p.source, p.target, r.warnings) for p, r in pairs])
        return (*self.folder_warnings, *own)

    def to_dict(self) -> dict[str, Any]:
        """As plain values, as `--json` prints them."""
        return {
            "files": [result.to_dict() for result in self.results],
            "failures": [{"source": name, "error": str(error)} for name, error in self.failures],
            "skipped": self.skipped,
            "copied": [asdict(each) for each in self.copied],
            "unruled": self.unruled,
            "warnings": self.warnings,
        }

    def lines(self, *, verbose: bool = False) -> list[str]:
        """The plan as one table for all files, without the warnings."""
        plans, arrays = self._plans(), self._arrays()
        head = [("target", self.folder), ("files", self._counts())]
        memory = max(((plan.memory, plan.memory_cap) for plan in plans), default=None)
        tail = tables.totals([array for _, array in arrays], (), *memory) if memory else []
        table = tables.dataset_plan(head, arrays, tail, self.unruled, verbose=verbose)
        return table + folders.unfitted_lines(self)

    def summary(self) -> list[str]:
        """The lines that the command prints when the job is done."""
        lines: list[str] = [f"{self.folder}: {self._counts()}"]
        arrays = self._arrays()
        if len(arrays) > len(self.results) or any(array.changed for _, array in arrays):
            lines.append(f"arrays: {tables.changes(arrays)}")
        return [*lines, *folders.unfitted_lines(self), *tables.unruled_lines(self.unruled)]

    def _plans(self) -> list[Plan]:
        return [each.plan if isinstance(each, Report) else each for each in self.results]

    def _arrays(self) -> list[tables.Named]:
        files = (folders.named_arrays(self.folder, p.target, p.planned) for p in self._plans())
        return [array for file in files for array in file]

    def _counts(self) -> str:
        return folders.counts(self, sum(each.nbytes for each in self.results), done=self.written)

    def __str__(self) -> str:
        return "\n".join(self.summary() if self.written else self.lines())

    __repr__ = __str__


class Trimmer:
    """Makes the result of each file small, since a batch holds them all within the memory cap."""

    def __init__(self) -> None:
        self._seen: dict[object, ArrayPlan] = {}

    def __call__(self, result: T) -> T:
        given: Any = result
        if isinstance(given, Report):
            trimmed: Any = replace(given, plan=self(given.plan))
        else:
            trimmed = replace(given, planned=tuple(map(self._shared, given.planned)))
        return cast(T, trimmed)

    def _shared(self, array: ArrayPlan) -> ArrayPlan:
        """The plan without metadata. Arrays that are alike in several files get one object."""
        source, target = (
            replace(each, attrs={}, details=None)
            if each.attrs or each.details is not None
            else each
            for each in (array.source, array.target)
        )
        array = replace(array, source=source, target=target)
        if self._seen.get(key := (array.name, source.shape)) != array:
            self._seen[key] = array
        return self._seen[key]


def repeated(result: T, step: Conversion, seconds: float) -> T:
    """The report of a file that was converted just as the one of `result` was."""
    before: Any = result
    source, target = str(step.source), str(step.target)
    plan = replace(before.plan, source=source, target=target, targets=(target,))
    return cast(T, replace(before, plan=plan, seconds=seconds))


class FolderError(TposeError):
    """Some files of a folder job failed. `report` is the `Batch` of all of them."""

    report: Any = None


def complete(batch: Batch[T]) -> Batch[T]:
    """Return the batch, or raise a `FolderError` if any file failed."""
    if not batch.failures:
        return batch
    first = batch.failures[0][1]
    error = FolderError(
        f"{len(batch.failures)} of the files failed. The first: {first.cause}",
        f"{first.remedy} The others went on; this error's report attribute lists them all.",
    )
    error.report = batch
    raise error
