"""The protocol between a job and the executor that runs its passes.

A job asks the executor for its `resources` while it plans, opens a `session` when it starts to
write, and calls `run_pass` for each pass of each array. It never asks which executor it has.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol

from tpose.core.errors import Warn
from tpose.core.frozen import frozen
from tpose.core.model import ArrayInfo
from tpose.core.sizes import MIB
from tpose.datasets.sources import Sources
from tpose.engine.crew import Route, Watch
from tpose.engine.transfer import Transfer
from tpose.formats.base import Format
from tpose.planning.fitting import Budget
from tpose.publish.place import Place
from tpose.storage.locations import Location

if TYPE_CHECKING:
    from tpose.engine.scratch import Scratch

SLACK = 20 * MIB
"""Memory for the progress bar, the threads' stacks, and what the allocator keeps."""


@frozen
class Resources:
    """How the memory cap of one process is shared out."""

    budget: Budget  # for blocks and codecs
    overhead: int  # the rest: the interpreter, its libraries and the kernel
    compiled: bool  # whether the compiled kernel is loaded
    forgone: int = 0  # the compiled kernel's memory, if the cap had no room to load it


@frozen
class Assignment:
    """What an executor is told before the first pass of a job."""

    sources: Sources
    fingerprint: str  # of the source, when the job opened it
    format: Format
    target: Location
    place: Place
    arrays: tuple[Transfer, ...]
    resources: Resources
    durable: bool  # whether finished units will be recorded in a journal
    scratch_folder: Callable[[], str]  # makes the job's own folder for scratch files
    compiling: Callable[[], None]  # tells the user that the job must wait for the compiler


@frozen
class PassWork:
    """One pass of one array. `route` holds open files, so a Dask worker builds its own."""

    array: Transfer
    index: int
    route: Route
    scratch: Scratch | None


class Session(Protocol):
    """An executor at work on one job. Once the session has ended, nothing writes any more."""

    def run_pass(self, work: PassWork, units: Iterator[int], watch: Watch) -> None:
        """Move these units, and report to `watch` on the calling thread.

        In a durable job, a unit's scratch file gets its checksum before that unit is reported.
        """


class Executor(Protocol):
    """Local threads, or a Dask cluster."""

    device: str  # as the plan shows it
    threads: int  # in each process
    shares_files: bool  # whether other processes open the source, the scratch and the target

    def check(self, sources: Sources, file_format: Format, target: Location) -> None:
        """Refuse sources or a target that this executor cannot work with."""
        return

    def memory_for_metadata(self) -> int | None:
        """The bytes that this process may use to open a source, or None if it has no cap."""

    def resources(self, wants_kernel: bool, warn: Warn, *, batches: bool) -> Resources:
        """Share out the cap. `wants_kernel` is false for a small job or a straight copy.

        `batches` says whether the job has chunks that compiled code would read or write.
        """

    def wanted_block(self, target: ArrayInfo) -> int | None:
        """A size in bytes that the blocks of an array should stay below."""
        return None

    def session(self, assignment: Assignment) -> AbstractContextManager[Session]:
        """Get ready to run the passes of a job."""
