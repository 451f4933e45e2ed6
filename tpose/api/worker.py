"""What a Dask worker does for a job: the same readers, writers and engine as a local run."""

from __future__ import annotations

import asyncio
import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tpose import kernels
from tpose.api.job import Sources, array_reader
from tpose.api.results import ArrayPlan
from tpose.core.access import Reader
from tpose.core.errors import TposeError
from tpose.core.model import join
from tpose.engine.scheduler import run_pass
from tpose.engine.scratch import Contents, Scratch, route_for
from tpose.engine.sparse import scratch_contents
from tpose.formats.base import Place, Source
from tpose.formats.locations import Location
from tpose.formats.staging import sync_disk
from tpose.formats.zarr import writable_store
from tpose.formats.zarr.sink import array_writer

_SHARED = "Put the source, the target and --scratch where every worker sees them by the same path."
_OPEN_JOBS = 4  # a job whose client was killed is never ended


@dataclass(frozen=True)
class RemoteJob:
    """What a worker needs to open a job's source for itself."""

    token: str
    sources: Sources
    stamp: str
    gpu: int | None
    durable: bool


@dataclass(frozen=True)
class Task:
    """One pass of one array."""

    job: RemoteJob
    place: Place
    array: ArrayPlan
    index: int
    scratch: str | None


@dataclass
class _Opened:
    source: Source
    backend: kernels.Backend
    readers: dict[str, Reader] = field(default_factory=dict)
    contents: Contents | None = None  # of the scratch of the array in `readers`


_one_at_a_time = threading.Lock()  # the cap is for the process, however many threads Dask gives it
_opened: dict[str, _Opened] = {}
_ended: deque[str] = deque(maxlen=1000)


async def in_thread(function: Callable[..., Any], *arguments: Any) -> Any:
    """Keeps the worker's event loop free."""
    return await asyncio.to_thread(function, *arguments)


def needs(gpu: int | None) -> kernels.Needs:
    """What this worker's back end asks of a plan."""
    backend = kernels.backend(gpu, compiled=True)
    return kernels.Needs(backend.buffers, backend.lanes, backend.largest_block, backend.reserve)


def check(job: RemoteJob, signs: tuple[str, ...]) -> None:
    """Fail unless this worker sees the same source, and the folders that were just made."""
    for sign in signs:
        if not os.path.isdir(sign):
            raise TposeError(f"{os.path.dirname(sign)} is not the same folder there.", _SHARED)
    with _one_at_a_time:
        _open(job)


def check_bucket(target: Location) -> None:
    """Fail unless this worker's endpoint and credentials lead to the target that is being built."""
    from tpose.formats.zarr.remote import Remote
    from tpose.formats.zarr.remote_staging import MARK

    if Remote(target).get(join(target.name or "", MARK)) is None:
        raise TposeError(
            f"{target} is not the same place there.",
            "Give every worker the same endpoint and credentials.",
        )


def _open(job: RemoteJob) -> _Opened:
    if job.token not in _opened:
        try:
            source = job.sources.open()
        except TposeError as error:
            raise TposeError(error.cause, _SHARED) from None
        if source.stamp() != job.stamp:
            source.close()
            raise TposeError(f"{source.label} is not the same there, or has changed.", _SHARED)
        if len(_opened) >= _OPEN_JOBS:
            _opened.pop(next(iter(_opened))).source.close()
        _opened[job.token] = _Opened(source, kernels.backend(job.gpu, compiled=True))
    return _opened[job.token]


def move(task: Task, units: list[int]) -> None:
    """Move some units. Doing it twice, even at once, writes the same bytes to the same places."""
    array, each = task.array, task.array.passes[task.index]

    def go_on(*_: object) -> None:
        if task.job.token in _ended:
            raise TposeError("the job has ended.")

    with _one_at_a_time:
        go_on()
        opened = _open(task.job)
        if array.name not in opened.readers:
            reader = array_reader(opened.source, array.name, array.source, array.target)
            opened.readers, opened.contents = {array.name: reader}, None
        opened.backend.prepare(each.lanes * each.block_bytes)
        scratch = None
        if task.scratch:
            opened.contents = opened.contents or scratch_contents(
                array.passes[0], opened.readers[array.name], array.source, array.target
            )
            scratch = Scratch.in_folder(task.scratch, opened.contents, *array.passes)
        writer = array_writer(writable_store(task.place), array.target_name, array.target)
        with contextlib.closing(writer):
            ends = opened.readers[array.name], writer, scratch
            route = route_for(task.index, *ends, array.permutation, array.target.dtype)
            run_pass(each, route, opened.backend, units, go_on)
        if task.job.durable and scratch and route.writer is scratch:
            for unit in units:
                scratch.seal(unit)
        written = task.scratch if route.writer is scratch else task.place.path
        if task.job.durable and written and os.path.isdir(written):
            sync_disk(written)


def end(token: str) -> None:
    """Stop the job's tasks, wait for the one at work, and close its source."""
    _ended.append(token)
    with _one_at_a_time:
        if token in _opened:
            _opened.pop(token).source.close()
