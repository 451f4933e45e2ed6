"""Refuses a job whose target and scratch would not fit on their disks."""

from __future__ import annotations

import os

from tpose.core.model import ArrayInfo
from tpose.core.sizes import MIB
from tpose.engine.sparse import scratch_contents
from tpose.engine.transfer import Transfer
from tpose.job.prepare import Job
from tpose.storage.files import require_space


def check_space(job: Job) -> None:
    """Refuse a job only if it is sure not to fit, since compressed sizes are not known yet."""
    target = job.task.target
    container = target.existing_container
    if sum(array.target.nbytes for array in job.arrays) <= MIB and not container:
        return  # so small a write fails as quickly as a check
    scratch = max((_scratch_bytes(job, array) for array in job.arrays), default=0)
    needs = [(job.task.scratch_folder, scratch, "scratch")] if scratch else []
    if target.folder:
        copied = os.path.getsize(container) if container and not target.format.is_folder else 0
        room = copied + sum(_least_target_bytes(job, array) for array in job.arrays)
        needs.insert(0, (target.folder, room, target.label))
    require_space((_nearest_existing(folder), size, purpose) for folder, size, purpose in needs)


def _nearest_existing(folder: str) -> str:
    """The folder or its closest ancestor that exists. A dry run has not made the target folder."""
    while not os.path.isdir(folder):
        folder = os.path.dirname(os.path.abspath(folder))
    return folder


def _scratch_bytes(job: Job, array: Transfer) -> int:
    if not array.scratch:
        return 0
    first, reader = array.passes[0], array.reader(job.source, None)
    return scratch_contents(first, reader, array.source, array.target).nbytes(first)


def _least_target_bytes(job: Job, array: Transfer) -> int:
    """A low estimate of the disk space that an array takes in the target.

    Values that are compressed for the first time may shrink to almost nothing. Values that were
    compressed in the source are taken to need at least half of what they take there.
    """
    was_compressed, is_compressed = _is_compressed(array.source), _is_compressed(array.target)
    small = array.target.nbytes < MIB
    if not is_compressed and (small or not array.target.chunks):
        return array.target.nbytes
    if small or (is_compressed and not was_compressed):
        return 0
    if not array.axes.is_complete(array.source.shape):
        return 0 if array.source.chunks else array.target.nbytes  # its chunks may all be absent
    return job.source.stored_bytes(array.name) // (2 if is_compressed else 1)


def _is_compressed(info: ArrayInfo) -> bool:
    return info.compression is not None and info.compression.name != "none"
