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
from dataclasses import replace
from typing import Any

from tpose import __version__
from tpose.api import worker
from tpose.api.job import Job, Sources
from tpose.api.results import ArrayPlan
from tpose.core.box import size_of
from tpose.core.errors import TposeError, UsageError, attempt, brief
from tpose.core.sizes import MIB
from tpose.engine.scheduler import Watch
from tpose.formats.base import Place
from tpose.formats.locations import Location
from tpose.formats.staging import Staging

_BATCH = 128 * MIB  # enough that a task's overhead vanishes, little enough to do again
_PATIENCE = 60.0  # seconds with no worker at all


@contextlib.contextmanager
def connected(scheduler: Any, gpu: int | None) -> Iterator[Cluster]:
    """A cluster from a `Client`, which stays open, or from an address."""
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
        yield Cluster(client, gpu)


class Cluster:
    """The workers, and what a plan may assume of each."""

    def __init__(self, client: Any, gpu: int | None) -> None:
        self._client, self._gpu = client, gpu
        if client.status in ("closing", "closed"):
            raise UsageError("the Dask client is closed.", "Give an open one, or an address.")
        with self._talking():
            if not client.nthreads():
                with contextlib.suppress(TimeoutError):
                    client.wait_for_workers(1, timeout=_PATIENCE)
            threads = client.nthreads()
            self._check_versions()
        needs = self._everywhere(worker.needs, gpu)
        if not threads or not needs:
            raise _no_workers()
        self.workers, self.threads = len(threads), min(threads.values())
        self.backend = min(needs, key=lambda each: each.largest_block or 0)

    def _check_versions(self) -> None:
        # Asked without any code of ours, which a worker may not have.
        asking = functools.partial(pkgutil.resolve_name, "tpose:__version__")
        for address, version in self._client.run(asking, on_error="return").items():
            if version != __version__ and not isinstance(version, OSError):  # which: it died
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
            if isinstance(answer, Exception) and not isinstance(answer, OSError):  # not: it died
                raise answer
        return [answer for answer in answers.values() if not isinstance(answer, Exception)]

    @contextlib.contextmanager
    def working_on(self, job: Job, sources: Sources, stamp: str, stage: Staging) -> Iterator[None]:
        """Check that every worker sees this job's files. On leaving, none writes them any more."""
        token = os.urandom(12).hex()
        place = stage.place(folder=True, base=None)
        shared = [place.path] if job.target.folder else []
        shared += [stage.scratch(job.scratch_folder)] if job.plan.scratch else []
        signs = tuple(os.path.join(os.path.abspath(folder), f".tpose-{token}") for folder in shared)
        self._job = worker.RemoteJob(
            token, sources.absolute(), stamp, self._gpu, job.options.resume
        )
        try:
            with contextlib.ExitStack() as stack, attempt(f"write {job.target.label}"):
                for sign in signs:
                    os.makedirs(os.path.dirname(sign), exist_ok=True)
                    os.mkdir(sign)
                    stack.callback(os.rmdir, sign)
                self._everywhere(worker.check, self._job, signs)
            if job.target.location.is_remote:
                self._everywhere(worker.check_bucket, job.target.location)
            yield
        finally:
            with contextlib.suppress(TposeError):
                self._everywhere(worker.end, token)

    def run_pass(
        self,
        job: Job,
        place: Place,
        array: ArrayPlan,
        index: int,
        scratch: str | None,
        units: Iterator[int],
        watch: Watch,
    ) -> None:
        """As `engine.scheduler.run_pass`. Only a few batches exist at a time."""
        each, local = array.passes[index], job.target.folder is not None
        path = os.path.abspath(place.path) if local else place.path
        bare = replace(
            array,
            source=replace(array.source, origin=None, attrs={}),
            target=replace(array.target, attrs={}),
        )
        folder = scratch and os.path.abspath(scratch)
        task = worker.Task(self._job, Place(path, place.label, shared=True), bare, index, folder)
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
