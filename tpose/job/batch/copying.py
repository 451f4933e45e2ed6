"""Copies a file or a Zarr store byte for byte, and publishes the copy whole or not at all."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable

from tpose import formats
from tpose.core.errors import TposeError, changed_while_read, os_errors
from tpose.core.options import VERIFY
from tpose.core.sizes import MIB
from tpose.job.batch import indexes
from tpose.job.batch.steps import Copy
from tpose.job.batch.tree import walk
from tpose.job.options import Options
from tpose.publish.place import Notice
from tpose.publish.protocol import released
from tpose.publish.replacing import check_writable, in_the_way, link_followed
from tpose.publish.staging import LocalStaging
from tpose.storage.files import File, require_space

Count = Callable[[int], object]
"""Is told of each number of bytes that have been copied."""


def stage_of(target: str) -> LocalStaging:
    """Where a copy is built."""
    return LocalStaging(link_followed(target), target)


def check_replacement(source: str, target: str, options: Options) -> None:
    """Refuse to replace what the user has not given up, or what is of another kind."""
    is_store = os.path.isdir(source)
    if not os.path.exists(target) or (is_store and not stage_of(target).is_finished()):
        return
    if not (formats.is_store(target) if is_store else os.path.isfile(target)):
        kind = "a Zarr store" if is_store else "a file"
        raise TposeError(
            f"{target} is in the way, and is not {kind}.", "Remove it, or choose another target."
        )
    if not options.overwrite:
        raise in_the_way(target, target)
    check_writable(target)


def copy(step: Copy, options: Options, count: Count, before_publishing: Notice | None) -> None:
    """Make one copy. With `--verify`, both sides are read again."""
    source, target, nbytes = step.source, step.target, step.nbytes
    staging = stage_of(target)
    with released(staging):
        staging.lock()
        check_replacement(source, target, options)
        staging.clear()
        if nbytes > MIB:
            require_space([(os.path.dirname(target) or ".", nbytes, target)])
        place = staging.place(folder=os.path.isdir(source), base=None)
        if place.file and step.shards is not None:
            place.file.write_at(0, indexes.rewritten(step))
        elif place.file:
            _copy_file(source, place.file, options, count)
        else:
            _copy_store(source, place.path, target, options, count)
        if before_publishing:
            staging.sync()
            before_publishing(place)
        staging.publish(place, None, replace=options.overwrite)


def _copy_store(source: str, folder: str, label: str, options: Options, count: Count) -> None:
    tree = walk(source)
    with os_errors(f"write {label}"):
        for name in tree.folders:
            os.makedirs(os.path.join(folder, name), exist_ok=True)
    for name in tree.files:
        path, flags = os.path.join(folder, name), os.O_RDWR | os.O_CREAT
        with contextlib.closing(File.open(path, flags, os.path.join(label, name))) as file:
            _copy_file(tree.path(name), file, options, count)
    if walk(source).files != tree.files:
        raise changed_while_read(source)


def _copy_file(source: str, written: File, options: Options, count: Count) -> None:
    with contextlib.closing(File.open(source)) as read:
        fingerprint, size = read.fingerprint(), 0
        buffer = memoryview(bytearray(min(MIB, (read.size() or 0) + 1)))
        while received := read.receive(buffer):
            written.write_at(size, buffer[:received])
            size += received
            count(received)
        differs = False
        for offset in range(0, size, MIB) if options.verify else ():
            differs |= read.read_at(offset, MIB) != written.read_at(offset, MIB)
            count(0)
        if read.fingerprint() != fingerprint:
            raise changed_while_read(source)
        if differs:
            raise TposeError(
                f"{VERIFY} found that the copy of {source} differs, so {written.label} "
                "was not written.",
                "Check the disk and the memory, and start again.",
            )
        _copy_mode(read, written)


def _copy_mode(read: File, written: File) -> None:
    """As `cp` does: a script stays executable and a private file private, within the umask."""
    source, default = (os.fstat(each.descriptor).st_mode & 0o777 for each in (read, written))
    mode = (source | 0o600) & (default | (default & 0o444) >> 2)
    if mode != default:
        with contextlib.suppress(OSError):  # some file systems have no modes
            os.fchmod(written.descriptor, mode)
