"""Runs passes on a Dask cluster. Tasks carry unit numbers; data moves through storage alone."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import os
import pkgutil
import queue
import time
from collections.abc import Iterator
from typing import Any

from tpose import __version__, kernels
from tpose.core import extras
from tpose.core.box import size_of
from tpose.core.errors import TposeError, UsageError, Warn, brief, os_errors
from tpose.core.model import ArrayInfo
from tpose.core.options import FORMAT, MEMORY, RESUME, SCHEDULER, SPELLING
from tpose.core.sizes import MIB
from tpose.datasets.sources import Sources
from tpose.engine.crew import Watch
from tpose.executors import worker
from tpose.executors.base import SLACK, Assignment, Executor, PassWork, Resources, Session
from tpose.formats.base import Format, StoreFormat
from tpose.planning.fitting import Budget
from tpose.publish.place import Place
from tpose.storage.locations import Location

_WORKER_IMPORTS = 48 * MIB  # h5py, zarr and the codecs
# Bytes in one task: enough to hide Dask's overhead, and few enough to repeat if a worker dies.
_BATCH = 128 * MIB
# Seconds to wait while there is no worker, which gives a batch system time to start one.
_PATIENCE = 60.0


@contextlib.contextmanager
def connected(scheduler: Any) -> Iterator[Any]:
    """Yield a Dask client: the given one, which is left open, or a new one for an address."""
    extras.require("distributed", "a job on a cluster")
    import distributed

    with contextlib.ExitStack() as stack:
        client = scheduler
        if not isinstance(scheduler, distributed.Client):
            shown = Location(scheduler).file_label if isinstance(scheduler, str) else "the cluster"
            try:
                client = stack.enter_context(distributed.Client(scheduler, set_as_default=False))
            except (OSError, ValueError, TypeError):
                raise TposeError(
                    f"no Dask scheduler answers at {shown}.",
                    "Check the address, as in tcp://host:8786, and that the scheduler runs.",
                ) from None
        yield client


class DaskExecutor(Executor, Session):
    """Runs passes on Dask workers. `cap` applies to each worker, and not to the client.

    One plan serves all workers, so it assumes the fewest threads and the smallest GPU among them.
    """

    shares_files = True

    def __init__(self, client: Any, gpu: int | None, threads: int | None, cap: int) -> None:
        self._client, self._gpu, self._cap = client, gpu, cap
        if client.status in ("closing", "closed"):
            raise UsageError("the Dask client is closed.", "Give an open one, or an address.")
        with self._cluster_errors():
            if not client.nthreads():
                with contextlib.suppress(TimeoutError):
                    client.wait_for_workers(1, timeout=_PATIENCE)
            cores = client.nthreads()
            self._check_versions()
        needs = self._on_every_worker(worker.needs, gpu)
        if not cores or not needs:
            raise _no_workers()
        self.workers, self.threads = len(cores), threads or min(cores.values())
        self.device = f"{kernels.device_name(gpu)} on {self.workers} workers"
        self._needs: kernels.Needs = min(needs, key=lambda each: each.largest_block or 0)

    def check(self, sources: Sources, file_format: Format, target: Location) -> None:
        if not isinstance(file_format, StoreFormat):
            raise UsageError(
                f"only Zarr can be written by a cluster, and {target} is {file_format.name}.",
                f"Name a .zarr target or, in a folder job, give {FORMAT('zarr')}.",
            )
        if any(location.is_pipe for location in sources.locations):
            raise UsageError(
                f"the source is a pipe, which the workers of {SCHEDULER} cannot read.",
                "Save it to a file first.",
            )

    def memory_for_metadata(self) -> None:
        return None

    def resources(self, wants_kernel: bool, warn: Warn, *, batches: bool) -> Resources:
        needs = self._needs
        overhead = _WORKER_IMPORTS + SLACK + needs.reserve
        limits = needs.buffers, needs.lanes, needs.largest_block
        return Resources(Budget(self._cap - overhead, self.threads, *limits), overhead, True)

    def wanted_block(self, target: ArrayInfo) -> int:
        """Keep blocks small enough that every worker gets about two."""
        return max(target.nbytes // (2 * self.workers), 32 * MIB, target.chunk_bytes)

    def _check_versions(self) -> None:
        # The question uses the standard library alone, since a worker may not have tpose.
        asking = functools.partial(pkgutil.resolve_name, "tpose:__version__")
        for address, version in self._client.run(asking, on_error="return").items():
            # An OSError means that the worker died. Dask reschedules its tasks.
            if version != __version__ and not isinstance(version, OSError):
                has = "no tpose" if isinstance(version, Exception) else f"tpose {brief(version)}"
                raise TposeError(
                    f"the worker at {address} has {has}, and this is tpose {__version__}.",
                    "Install the same version on every worker.",
                )

    @contextlib.contextmanager
    def _cluster_errors(self) -> Iterator[None]:
        """Report Dask's own failures as a `TposeError` with a remedy."""
        from concurrent.futures import CancelledError

        from distributed import KilledWorker

        try:
            yield
        except KilledWorker:
            raise TposeError(
                "several workers died on the same task.",
                f"Give a {MEMORY} below the workers' own limit, and check their logs.",
            ) from None
        except TposeError:
            raise
        except (Exception, asyncio.CancelledError) as error:
            # A client that has lost its scheduler fails in many ways.
            lost = isinstance(error, OSError | CancelledError | asyncio.CancelledError)
            if not lost and self._client.status == "running":
                raise
            raise TposeError(
                f"the Dask cluster stopped answering ({type(error).__name__}).",
                f"Run again once it is back; {RESUME} keeps finished work.",
            ) from None

    def _on_every_worker(self, function: Any, *arguments: Any) -> list[Any]:
        """Call a function on all workers, and return the answers of those that are alive."""
        with self._cluster_errors():
            answers = self._client.run(
                worker.in_thread, SPELLING.get(), function, *arguments, on_error="return"
            )
        for address, answer in answers.items():
            if isinstance(answer, TposeError):
                raise TposeError(f"on the worker at {address}: {answer.cause}", answer.remedy)
            # An OSError means that the worker died. Dask reschedules its tasks.
            if isinstance(answer, Exception) and not isinstance(answer, OSError):
                raise answer
        return [answer for answer in answers.values() if not isinstance(answer, Exception)]

    @contextlib.contextmanager
    def session(self, assignment: Assignment) -> Iterator[Session]:
        """Check that every worker sees the job's files, and stop their tasks at the end.

        The client makes an empty marker folder in each shared folder, which the workers must find.
        """
        token, place, target = os.urandom(12).hex(), assignment.place, assignment.target
        assert isinstance(assignment.format, StoreFormat)
        path = Location(place.path).absolute().path
        shared = [] if target.is_remote else [path]
        if any(array.scratch for array in assignment.arrays):
            shared.append(os.path.abspath(assignment.scratch_folder()))
        markers = tuple(os.path.join(folder, f".tpose-{token}") for folder in shared)
        self._ledger = place.ledger
        self._job = worker.RemoteJob(
            token,
            assignment.sources.absolute(),
            assignment.fingerprint,
            assignment.format,
            Place(path, place.label, shared=True),
            self._gpu,
            assignment.durable,
            SPELLING.get(),
        )
        try:
            with contextlib.ExitStack() as stack, os_errors(f"write {place.label}"):
                for marker in markers:
                    os.makedirs(os.path.dirname(marker), exist_ok=True)
                    os.mkdir(marker)
                    stack.callback(os.rmdir, marker)
                self._on_every_worker(worker.check, self._job, markers, target)
            yield self
        finally:
            with contextlib.suppress(TposeError):
                self._on_every_worker(worker.end, token)

    def run_pass(self, work: PassWork, units: Iterator[int], watch: Watch) -> None:
        """Submit the units in batches. Two at a time for each worker keep Dask's graph small."""
        each = work.array.passes[work.index]
        folder = os.path.abspath(work.scratch.folder) if work.scratch else None
        task = worker.RemotePass(self._job, work.array.for_another_process(), work.index, folder)
        size = max(1, min(_BATCH // each.block_bytes, each.units // (4 * self.workers)))
        running: dict[Any, list[int]] = {}
        # Not `distributed.wait`, which works through the process's default client alone.
        ended: queue.SimpleQueue[Any] = queue.SimpleQueue()
        try:
            while True:
                while len(running) < 2 * self.workers:
                    if not (batch := list(itertools.islice(units, size))):
                        break
                    with self._cluster_errors():
                        future = self._client.submit(worker.move, task, batch, pure=False)
                    running[future] = batch
                    future.add_done_callback(ended.put)
                if not running:
                    return
                future = self._next_ended(ended, watch)
                with self._cluster_errors():
                    written = future.result()
                if self._ledger:
                    self._ledger.entries.extend(written)
                batch = running.pop(future)
                items = sum(size_of(each.unit_box(unit)) for unit in batch)
                watch(2 * items * each.itemsize, batch)
        finally:
            with contextlib.suppress(Exception):
                self._client.cancel(list(running))

    def _next_ended(self, ended: queue.SimpleQueue[Any], watch: Watch) -> Any:
        """Return the next future that ends. Fail if the cluster stays without workers too long."""
        seen = time.monotonic()
        while True:
            with contextlib.suppress(queue.Empty):
                return ended.get(timeout=1)
            watch(0, [])
            with self._cluster_errors():
                present = len(self._client.nthreads())
            self.workers = max(self.workers, present)
            if present:
                seen = time.monotonic()
            elif time.monotonic() - seen > _PATIENCE:
                raise _no_workers()


def _no_workers() -> TposeError:
    return TposeError(
        f"the Dask cluster has had no worker for {_PATIENCE:.0f} seconds.",
        f"Start some, and run again; {RESUME} keeps finished work.",
    )
