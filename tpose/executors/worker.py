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
from tpose.core.access import LazyArray
from tpose.core.errors import TposeError
from tpose.core.frozen import frozen, replace
from tpose.core.options import SCRATCH, Spelling, spelled_as
from tpose.datasets.sources import Sources
from tpose.engine.crew import Pace
from tpose.engine.scheduler import run_pass
from tpose.engine.scratch import Scratch, ScratchContents
from tpose.engine.sparse import scratch_contents
from tpose.engine.transfer import Transfer
from tpose.formats.base import Source, StoreFormat
from tpose.kernels import batch
from tpose.publish.ledger import Ledger
from tpose.publish.place import Place
from tpose.storage.folders import sync_disk
from tpose.storage.locations import Location

_MOST_OPEN_JOBS = 4  # a killed client never calls `end`, so the oldest job is closed


@frozen
class RemoteJob:
    """What a worker needs to open a job's source and target for itself."""

    token: str
    sources: Sources
    fingerprint: str
    format: StoreFormat
    place: Place
    gpu: int | None
    durable: bool
    spelling: Spelling  # of the options in errors


@frozen
class RemotePass:
    """One pass of one array."""

    job: RemoteJob
    array: Transfer
    index: int
    scratch: str | None


@dataclass
class _Opened:
    source: Source
    backend: kernels.Backend
    readers: dict[str, LazyArray] = field(default_factory=dict)
    contents: ScratchContents | None = None  # of the scratch of the array in `readers`


# Tasks run one at a time: the cap is for the process, however many threads Dask gives it.
_one_at_a_time = threading.Lock()
_opened: dict[str, _Opened] = {}
_ended: deque[str] = deque(maxlen=1000)


async def in_thread(spelling: Spelling, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function on another thread, so that the worker's event loop stays free."""
    with spelled_as(spelling):
        return await asyncio.to_thread(function, *arguments)


def needs(gpu: int | None) -> kernels.Needs:
    """The memory and the limits that this worker's kernel back end puts on a plan."""
    backend = kernels.backend(gpu, compiled=True)
    return kernels.Needs(backend.buffers, backend.lanes, backend.largest_block, backend.reserve)


def check(job: RemoteJob, markers: tuple[str, ...], target: Location) -> None:
    """Fail unless this worker sees the same source as the client, and the client's markers."""
    for marker in markers:
        if not os.path.isdir(marker):
            raise _not_shared(f"{os.path.dirname(marker)} is not the same folder there.")
    with _one_at_a_time:
        _open(job)
    job.format.check_shared(target)


def _not_shared(cause: str) -> TposeError:
    remedy = f"Put the source, the target and {SCRATCH} where every worker sees them"
    return TposeError(cause, f"{remedy} by the same path.")


def _open(job: RemoteJob) -> _Opened:
    if job.token not in _opened:
        try:
            source = job.sources.open()
        except TposeError as error:
            raise _not_shared(error.cause) from None
        if source.fingerprint() != job.fingerprint:
            source.close()
            raise _not_shared(f"{source.label} is not the same there, or has changed.")
        if len(_opened) >= _MOST_OPEN_JOBS:
            _opened.pop(next(iter(_opened))).source.close()
        _opened[job.token] = _Opened(source, kernels.backend(job.gpu, compiled=True))
    return _opened[job.token]


def move(task: RemotePass, units: list[int]) -> bytes:
    """Move some units, and return the ledger's entries for the objects written to a bucket.

    This is idempotent, so Dask may repeat a task, even concurrently.
    """
    ledger = Ledger()
    place = replace(task.job.place, ledger=ledger)
    array, each = task.array, task.array.passes[task.index]

    def stop_if_ended(*_: object) -> None:
        if task.job.token in _ended:
            raise TposeError("the job has ended.")

    with _one_at_a_time, spelled_as(task.job.spelling):
        stop_if_ended()
        opened = _open(task.job)
        if array.target_name not in opened.readers:
            reader = array.reader(opened.source, task.job.sources.reading.scratch)
            opened.readers, opened.contents = {array.target_name: reader}, None
        opened.backend.prepare(each.lanes * each.block_bytes)
        if each.source.batched or each.target.batched:
            batch.load()  # a first run compiles here, before any block takes memory
        reader, scratch = opened.readers[array.target_name], None
        if task.scratch:
            opened.contents = opened.contents or scratch_contents(array, reader)
            scratch = Scratch.in_folder(task.scratch, opened.contents, *array.passes)
        writer = task.job.format.shared_writer(place, array.target_name, array.target)
        with contextlib.closing(writer):
            route = array.route(task.index, reader, array.writer(writer), scratch)
            run_pass(each, route, opened.backend, units, stop_if_ended, Pace())
        if task.job.durable and scratch and route.writer is scratch:
            for unit in units:
                scratch.seal(unit)
        written = task.scratch if route.writer is scratch else task.job.place.path
        if task.job.durable and written and os.path.isdir(written):
            sync_disk(written)
    return bytes(ledger.entries)


def end(token: str) -> None:
    """Stop the job's tasks, wait for the one that is running, and close the job's source."""
    _ended.append(token)
    with _one_at_a_time:
        if token in _opened:
            _opened.pop(token).source.close()
