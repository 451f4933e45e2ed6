"""Identifies a resumable job, and picks up the work that an earlier run of it has kept."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from tpose.axes.axis_map import AxisMap
from tpose.core.errors import TposeError, listing
from tpose.core.frozen import replace
from tpose.core.ml_floats import is_ml_type
from tpose.core.model import ArrayInfo
from tpose.core.options import CHUNKS, COMPRESS, OFFSET, ORDER, OVERWRITE, RENAME, RESUME, SHARDS
from tpose.core.positions import Binned, Picked, Positions
from tpose.job.prepare import prepare_again
from tpose.job.task import Job, Output
from tpose.publish.place import Place
from tpose.publish.protocol import Staging

if TYPE_CHECKING:
    from tpose.engine.journal import Document, Journal, Setting


def take_over(
    job: Job, output: Output, staging: Staging, place: Place
) -> tuple[Output, Journal | None]:
    """Return the output, planned again if it is resumed, and its journal if it has `--resume`.

    Unfinished work of an earlier run is cleared if this run does not resume it.
    """
    options, label, stored = job.task.options, output.target.label, staging.read_journal()
    if stored is not None and not options.resume and not options.overwrite:
        raise TposeError(
            f"an earlier run kept unfinished work for {label}.",
            f"Add {RESUME} to go on with it, or {OVERWRITE} to discard it.",
        )
    if stored is None or not options.resume:
        staging.clear()
        return output, _new_journal(job, output) if options.resume else None
    from tpose.engine.journal import parse
    from tpose.job.migration import migrate_scratch, migrated

    document = parse(stored, label)
    output, journal = _load(job, output, migrated(document, output))
    migrate_scratch(document, staging, output.target.scratch_folder(options))
    if journal.blocks:
        output = prepare_again(job, output, journal.blocks)
        # Record the length now, since the sink will extend a truncated file again.
        if place.file:
            journal.note_file_length(place.file.size() or 0)
        staging.write_journal(journal.dump())
    return output, journal


def _load(job: Job, output: Output, document: Document) -> tuple[Output, Journal]:
    """Load a stored journal, and return it with the output that it belongs to.

    The default chunks may have changed since the job began, as after an upgrade. The output is then
    prepared again with the chunks that it began with.
    """
    from tpose.engine.journal import OtherJobError

    journal = _new_journal(job, output)
    try:
        journal.load(document, output.target.label)
    except OtherJobError as error:
        request = output.request
        chosen = request.storage.chunks or request.storage.shards
        if chosen or error.setting not in (CHUNKS, SHARDS):
            raise
        request = replace(request, resumed_chunks=document["chunks"])
        output = prepare_again(job, replace(output, request=request))
        journal = _new_journal(job, output)
        journal.load(document, output.target.label)
    return output, journal


def _new_journal(job: Job, output: Output) -> Journal:
    from tpose.engine.journal import Journal

    chunks = {each.target_name: (each.target.chunks, each.target.shards) for each in output.arrays}
    return Journal(_identity(job, output), chunks)


def _identity(job: Job, output: Output) -> dict[Setting, tuple[object, str]]:
    """Everything that decides the target's bytes, which must not change between runs.

    Each setting has a value to compare and a text for messages. Threads, device and memory may
    change, so they are left out.
    """
    arrays, sources, target = output.arrays, job.task.sources, output.target
    places = [str(each) for each in sources.absolute().locations]
    base = target.copied_container
    found: dict[Setting, tuple[object, str]] = {
        "the source": (places, listing(places, 3)),
        "the source's content": (job.fingerprint, ""),
        "the rest of the target's file": (os.stat(base).st_mtime_ns if base else None, ""),
    }
    settings: dict[Setting, list[object]] = {
        "the format": [f"{output.dataset.format} {output.dataset.version or ''}".strip()],
        "the list of arrays": [f"{a.name}>{a.target_name}" for a in arrays],
        "the source's layout": [_layout(a.source) for a in arrays],
        OFFSET: [sources.reading.offset],
        "the order of axes": [_spelled(a.axes) for a in arrays],
        CHUNKS: [a.target.chunks for a in arrays],
        SHARDS: [a.target.shards for a in arrays],
        COMPRESS: [a.target.compression for a in arrays],
        ORDER: ["CF"[a.target.fortran] for a in arrays],
    }
    if sources.naming:  # two arrays that are alike could exchange their names
        settings[RENAME] = [f"{old}={new}" for old, new in sources.naming.renamed]
    if any(a.step for a in arrays):
        settings["the change to values"] = [a.step and a.step.identity for a in arrays]
    for name, values in settings.items():
        texts = list(map(str, values))
        found[name] = texts, listing(list(dict.fromkeys(texts)), 3)
    return found


def _layout(info: ArrayInfo) -> str:
    """The type and the shape as text, and `--unpack`, which may leave the type as it was."""
    dtype = info.dtype.str if is_ml_type(info.dtype) else info.dtype  # as stored journals have it
    return f"{dtype} {info.shape} {info.changed or ''}".rstrip()


def _spelled_positions(taken: Positions | None) -> str:
    if isinstance(taken, Binned):
        return f"{_spelled_positions(taken.taken)} in bins of {taken.size} {taken.reduction}"
    if isinstance(taken, Picked):
        return f"the list {taken.digest}"
    return ":" if taken is None else f"{taken.start}:{taken.stop}:{taken.step}"


def _spelled(axes: AxisMap) -> str:
    """An axis map as text. Stored journals hold its digest, so the spelling must not change."""
    text = ",".join(map(str, axes.permutation))
    if axes.selects:
        sides = map(_spelled_positions, axes.ranges)
        text += f" of the selection [{', '.join(sides)}]"
    if axes.part_cuts:
        text += f" and of its parts {[c and (c.lengths, c.taken) for c in axes.part_cuts]}"
    if axes.reshapes:
        text += f" split as {axes.factors} and merged as {axes.groups}"
    return text
