"""Refuses a job whose targets and scratch would not fit on their disks."""

from __future__ import annotations

import os
from collections.abc import Sequence

from tpose.core.made import Made
from tpose.core.model import ArrayInfo
from tpose.core.sizes import MIB
from tpose.engine.sparse import scratch_contents
from tpose.engine.transfer import Transfer
from tpose.job.target import nearest_folder
from tpose.job.task import Job, Output
from tpose.storage.files import require_space


def check_space(job: Job, outputs: Sequence[Output]) -> None:
    """Refuse outputs only if they are sure not to fit, since compressed sizes are not known yet."""
    nbytes = sum(array.target.nbytes for output in outputs for array in output.arrays)
    if nbytes <= MIB and not any(output.target.existing_container for output in outputs):
        return  # so small a write fails as quickly as a check
    rooms: dict[str, int] = {}
    for output in outputs:
        target = output.target
        folder = target.scratch_folder(job.task.options) if target.is_uploaded else target.folder
        if folder:
            rooms[folder] = rooms.get(folder, 0) + _least_output_bytes(job, output)
    purpose = outputs[0].target.label if len(outputs) == 1 else "the targets"
    needs = [(folder, room, purpose) for folder, room in rooms.items()]
    # Arrays are moved in turn, and each gives its scratch back.
    sizes = ((_scratch_bytes(job, array), each.target) for each in outputs for array in each.arrays)
    scratch, target = max(sizes, key=lambda pair: pair[0], default=(0, outputs[0].target))
    if scratch := scratch + sum(first.scratch for first in job.first_passes.values()):
        needs.append((target.scratch_folder(job.task.options), scratch, "scratch"))
    require_space((nearest_folder(folder), size, purpose) for folder, size, purpose in needs)


def _least_output_bytes(job: Job, output: Output) -> int:
    container = output.target.copied_container
    copied = os.path.getsize(container) if container else 0
    return copied + sum(_least_target_bytes(job, array) for array in output.arrays)


def _scratch_bytes(job: Job, array: Transfer) -> int:
    if not array.scratch:
        return 0
    return scratch_contents(array, array.reader(job.source, None)).nbytes(array.passes[0])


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
    if array.step or array.level or not array.axes.is_complete(array.source.shape):
        return 0 if array.source.chunks else array.target.nbytes  # its chunks may all be absent
    stored = None if Made.find(array.source) else job.source.stored_bytes(array.name)
    return (array.source.nbytes if stored is None else stored) // (2 if is_compressed else 1)


def _is_compressed(info: ArrayInfo) -> bool:
    return info.compression is not None and info.compression.name != "none"
