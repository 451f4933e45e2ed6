"""What became of each file of a folder job."""

from __future__ import annotations

from typing import Generic, TypeVar

from tpose.core.errors import TposeError
from tpose.core.frozen import frozen
from tpose.job.batch.steps import Copy

T = TypeVar("T")


@frozen
class FolderOutcome(Generic[T]):
    """What became of each file."""

    folder: str
    written: bool  # False for a dry run
    results: tuple[T, ...]
    failures: tuple[tuple[str, TposeError], ...]  # by source
    skipped: tuple[str, ...]  # targets that `resume` found finished by this same job
    copied: tuple[Copy, ...]
    unruled: tuple[str, ...]  # as `Plan.unruled`, over the whole job, each as FILE:NAME
    folder_warnings: tuple[str, ...]  # those that belong to no result
