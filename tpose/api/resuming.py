"""Says what a resumable job is, and picks up the work that an earlier run of it kept."""

from __future__ import annotations

import os

from tpose.api.job import Job, Sources
from tpose.core.errors import TposeError, listing
from tpose.engine.journal import Journal
from tpose.formats.staging import Staging


def take_over(stage: Staging, job: Job, sources: Sources, stamp: str) -> Journal | None:
    """The journal to work with, if any. Whatever is not resumed is cleared away."""
    options, label, stored = job.options, job.target.label, stage.read_journal()
    if stored is not None and not options.resume and not options.overwrite:
        raise TposeError(
            f"an earlier run kept unfinished work for {label}.",
            "Add --resume to go on with it, or -f to discard it.",
        )
    journal = Journal(_identity(job, sources, stamp)) if options.resume else None
    if journal and stored is not None:
        journal.load(stored, label)
    else:
        stage.clear()
    return journal


def _identity(job: Job, sources: Sources, stamp: str) -> dict[str, tuple[object, str]]:
    """All that decides the target's bytes. Threads, device and memory do not."""
    arrays = job.plan.arrays
    places = [str(each) for each in sources.absolute().locations]
    base = job.target.base if not job.target.format.is_folder else None
    found: dict[str, tuple[object, str]] = {
        "the source": (places, listing(places, 3)),
        "the source's content": (stamp, ""),
        "the rest of the target's file": (base and os.stat(base).st_mtime_ns, ""),
    }
    settings: dict[str, list[object]] = {
        "the format": [f"{job.dataset.format} {job.dataset.version or ''}".strip()],
        "the list of arrays": [f"{a.name}>{a.target_name}" for a in arrays],
        "the source's layout": [f"{a.source.dtype} {a.source.shape}" for a in arrays],
        "--offset": [sources.reading.offset],
        "the order of axes": [",".join(map(str, a.permutation)) for a in arrays],
        "--chunks": [a.target.chunks for a in arrays],
        "--shards": [a.target.shards for a in arrays],
        "--compress": [a.target.compression for a in arrays],
        "--order": ["CF"[a.target.fortran] for a in arrays],
    }
    for name, values in settings.items():
        texts = list(map(str, values))
        found[name] = texts, listing(list(dict.fromkeys(texts)), 3)
    return found
