"""The result of a folder job."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tpose.api.reports import Plan, Report
from tpose.core.errors import TposeError, listing
from tpose.core.sizes import format_size
from tpose.job.batch import FolderOutcome

T = TypeVar("T", Plan, Report)


@dataclass(frozen=True)
class Batch(FolderOutcome[T]):
    """The plans or reports of a folder job."""

    @property
    def warnings(self) -> tuple[str, ...]:
        """Those of all files."""
        return tuple(dict.fromkeys(text for result in self.results for text in result.warnings))

    def to_dict(self) -> dict[str, Any]:
        """As plain values, for JSON."""
        return {
            "files": [result.to_dict() for result in self.results],
            "failures": [{"source": name, "error": str(error)} for name, error in self.failures],
            "skipped": self.skipped,
        }

    def lines(self) -> list[str]:
        """Each plan's table."""
        return _tables(self.results)

    def __str__(self) -> str:
        results = self.results
        nbytes = sum(each.nbytes for each in results)
        summary = [
            f"{len(results)} {'file' if len(results) == 1 else 'files'}",
            format_size(nbytes),
        ]
        if self.skipped:
            summary.append(f"{len(self.skipped)} already there")
        if self.failures:
            summary.append(f"{len(self.failures)} failed")
        return "\n".join([*self.lines(), ", ".join(summary)])

    __repr__ = __str__


def _tables(results: Sequence[object]) -> list[str]:
    return [line for each in results if isinstance(each, Plan) for line in ("", *each.lines())][1:]


class FolderError(TposeError):
    """Some files of a folder job failed. `report` tells of all of them."""

    report: Any = None


def complete(batch: Batch[T]) -> Batch[T]:
    """The batch, unless a file failed."""
    if batch.failures:
        causes = listing([error.cause.rstrip(".") for _, error in batch.failures], 3)
        error = FolderError(
            f"{len(batch.failures)} of the files failed: {causes}.",
            "The others are done; this error's report attribute lists them all.",
        )
        error.report = batch
        raise error
    return batch
