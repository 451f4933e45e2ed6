"""A job's options as values. `api/options.py` parses them, so no unparsed text arrives here."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tpose.core import machine
from tpose.core.frozen import frozen
from tpose.datasets.request import Request
from tpose.datasets.tree import Merge
from tpose.executors.base import Executor
from tpose.executors.local import LocalExecutor
from tpose.formats.base import Items, Reading
from tpose.job.tuning import Tuning

if TYPE_CHECKING:
    from tpose.axes.splits import Split
    from tpose.datasets.join.axes import Join


@frozen
class Options:
    """The options of a command or of a call to `convert`."""

    request: Request
    format: str | None
    gpu: int | None
    memory: int
    baseline: int  # resident memory that does not count against the cap
    threads: int | None  # for each process; None means all of its cores
    scratch: str | None
    overwrite: bool
    verify: bool
    resume: bool
    scheduler: Any
    reading: Reading
    join: Join | None
    merge: Merge | None
    append: Join | None  # along which the joined sources are added to the target
    unpack: np.dtype[Any] | None
    target_folder: str | None
    recursive: bool  # whether the source is a folder tree, to be written into `target_folder`
    tuning: Tuning
    splits: tuple[Split, ...] = ()
    max_size: int | None = None  # of the values in each file of a checkpoint

    @property
    def combines(self) -> bool:
        """Whether the job makes one source of several."""
        return bool(self.join or self.merge)

    def keeps_links(self, items: Items) -> bool:
        """Whether links to other files stay links, in a target that takes such `items`.

        They do in a copy of the whole source. A link would be wrong for a join or for a part.
        """
        is_whole = not (self.combines or self.append or self.splits or self.request.extract)
        return is_whole and items is Items.STORED


def local_executor(options: Options) -> Executor:
    """The threads of this process."""
    threads, tuning = options.threads or machine.cores(), options.tuning
    return LocalExecutor(
        options.gpu, threads, options.memory, options.baseline, tuning.resident_memory, tuning.pace
    )


@contextlib.contextmanager
def executor_for(options: Options) -> Iterator[Executor]:
    """The executor that the options ask for."""
    if options.scheduler is None:
        yield local_executor(options)
        return
    from tpose.executors.dask import DaskExecutor, connected

    with connected(options.scheduler) as client:
        yield DaskExecutor(client, options.gpu, options.threads, options.memory)
