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
from tpose.core.box import size_of
from tpose.core.errors import TposeError, UsageError, brief, os_errors
from tpose.core.model import ArrayInfo
from tpose.core.sizes import MIB
from tpose.datasets.sources import Sources
from tpose.engine.scheduler import Watch
from tpose.executors import worker
from tpose.executors.base import SLACK, Assignment, Executor, PassWork, Resources, Session
from tpose.formats.base import Format, StoreFormat, Warn
from tpose.planning.planner import Budget
from tpose.storage.locations import Location
from tpose.storage.place import Place

_WORKER_IMPORTS = 48 * MIB  # h5py, zarr and the codecs
_BATCH = 128 * MIB  # enough that a task's overhead vanishes, little enough to do again
_PATIENCE = 60.0  # seconds with no worker at all


@contextlib.contextmanager
def connected(scheduler: Any) -> Iterator[Any]:
    """A client: the one that is given, which stays open, or a new one for an address."""
    try:
        import distributed
    except ImportError:
        raise TposeError(
            "--scheduler needs dask.distributed.",
            "Install tpose's dask extra: pip install '.[dask]' in a clone.",
        ) from None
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
    """The workers, and what a plan may assume of each. `cap` binds every worker, not the client."""

    shares_files = True

    def __init__(self, client: Any, gpu: int | None, threads: int | None, cap: int) -> None:
        self._client, self._gpu, self._cap = client, gpu, cap
        if client.status in ("closing", "closed"):
            raise UsageError("the Dask client is closed.", "Give an open one, or an address.")
        with self._talking():
            if not client.nthreads():
                with contextlib.suppress(TimeoutError):
                    client.wait_for_workers(1, timeout=_PATIENCE)
            cores = client.nthreads()
            self._check_versions()
        needs = self._everywhere(worker.needs, gpu)
        if not cores or not needs:
            raise _no_workers()
        self.workers, self.threads = len(cores), threads or min(cores.values())
        self.device = f"{kernels.device_name(gpu)} on {self.workers} workers"
        self._needs: kernels.Needs = min(needs, key=lambda each: each.largest_block or 0)

    def check(self, sources: Sources, file_format: Format, target: Location) -> None:
        if not isinstance(file_format, StoreFormat):
            raise UsageError(
                f"only Zarr can be written by a cluster, and {target} is {file_format.name}.",
                "Name a .zarr target or, in a folder job, give --format zarr.",
            )
        if any(location.is_pipe for location in sources.locations):
            raise UsageError(
                "the source is a pipe, which the workers of --scheduler cannot read.",
                "Save it to a file first.",
            )

    def memory_for_metadata(self) -> None:
        return None

    def resources(self, wants_kernel: bool, warn: Warn) -> Resources:
        needs = self._needs
        overhead = _WORKER_IMPORTS + SLACK + needs.reserve
        limits = needs.buffers, needs.lanes, needs.largest_block
        return Resources(Budget(self._cap - overhead, self.threads, *limits), overhead, True)

    def wanted_block(self, target: ArrayInfo) -> int:
        """Small enough that every worker gets some."""
        return max(target.nbytes // (2 * self.workers), 32 * MIB, target.chunk_bytes)

    def _check_versions(self) -> None:
        # Asked without any code of ours, which a worker may not have.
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
    def _talking(self) -> Iterator[None]:
        from concurrent.futures import CancelledError

        from distributed import KilledWorker

        try:
            yield
        except KilledWorker:
            raise TposeError(
                "several workers died on the same task.",
                "Give a --memory below the workers' own limit, and check their logs.",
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
                "Run again once it is back; --resume keeps finished work.",
            ) from None

    def _everywhere(self, function: Any, *arguments: Any) -> list[Any]:
        with self._talking():
            answers = self._client.run(worker.in_thread, function, *arguments, on_error="return")
        for address, answer in answers.items():
            if isinstance(answer, TposeError):
                raise TposeError(f"on the worker at {address}: {answer.cause}", answer.remedy)
            # An OSError means that the worker died. Dask reschedules its tasks.
            if isinstance(answer, Exception) and not isinstance(answer, OSError):
                raise answer
        return [answer for answer in answers.values() if not isinstance(answer, Exception)]

    @contextlib.contextmanager
    def session(self, assignment: Assignment) -> Iterator[Session]:
        """Check that every worker sees the job's files. On leaving, none writes them any more."""
        token, place, target = os.urandom(12).hex(), assignment.place, assignment.target
        assert isinstance(assignment.format, StoreFormat)
        path = Location(place.path).absolute().path
        shared = [] if target.is_remote else [path]
        if any(array.scratch for array in assignment.arrays):
            shared.append(os.path.abspath(assignment.scratch_folder()))
        signs = tuple(os.path.join(folder, f".tpose-{token}") for folder in shared)
        self._job = worker.RemoteJob(
            token,
            assignment.sources.absolute(),
            assignment.fingerprint,
            assignment.format,
            Place(path, place.label, shared=True),
            self._gpu,
            assignment.durable,
        )
        try:
            with contextlib.ExitStack() as stack, os_errors(f"write {place.label}"):
                for sign in signs:
                    os.makedirs(os.path.dirname(sign), exist_ok=True)
                    os.mkdir(sign)
                    stack.callback(os.rmdir, sign)
                self._everywhere(worker.check, self._job, signs, target)
            yield self
        finally:
            with contextlib.suppress(TposeError):
                self._everywhere(worker.end, token)

    def run_pass(self, work: PassWork, units: Iterator[int], watch: Watch) -> None:
        """Units go out in batches, of which only a few exist at a time."""
        each = work.array.passes[work.index]
        folder = os.path.abspath(work.scratch.folder) if work.scratch else None
        task = worker.RemotePass(self._job, work.array.for_another_process(), work.index, folder)
        size = max(1, min(_BATCH // each.block_bytes, each.units // (4 * self.workers)))
        flying: dict[Any, list[int]] = {}
        # Not `distributed.wait`, which works through the process's default client alone.
        ended: queue.SimpleQueue[Any] = queue.SimpleQueue()
        try:
            while True:
                while len(flying) < 2 * self.workers:
                    if not (batch := list(itertools.islice(units, size))):
                        break
                    with self._talking():
                        future = self._client.submit(worker.move, task, batch, pure=False)
                    flying[future] = batch
                    future.add_done_callback(ended.put)
                if not flying:
                    return
                future = self._next_ended(ended, watch)
                with self._talking():
                    future.result()
                batch = flying.pop(future)
                items = sum(size_of(each.unit_box(unit)) for unit in batch)
                watch(2 * items * each.itemsize, batch)
        finally:
            with contextlib.suppress(Exception):
                self._client.cancel(list(flying))

    def _next_ended(self, ended: queue.SimpleQueue[Any], watch: Watch) -> Any:
        """Wait for a task for as long as there are workers."""
        seen = time.monotonic()
        while True:
            with contextlib.suppress(queue.Empty):
                return ended.get(timeout=1)
            watch(0, [])
            with self._talking():
                present = len(self._client.nthreads())
            self.workers = max(self.workers, present)
            if present:
                seen = time.monotonic()
            elif time.monotonic() - seen > _PATIENCE:
                raise _no_workers()


def _no_workers() -> TposeError:
    return TposeError(
        f"the Dask cluster has had no worker for {_PATIENCE:.0f} seconds.",
        "Start some, and run again; --resume keeps finished work.",
    )
