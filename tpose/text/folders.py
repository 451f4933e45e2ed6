"""The plan and the summary of a folder job."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from tpose.core.errors import listing, merged_by_target
from tpose.core.sizes import format_size
from tpose.job.batch.outcome import FolderOutcome
from tpose.text import tables
from tpose.text.array_plan import ArrayPlan
from tpose.text.arrays import counted


def named_arrays(folder: str, target: str, arrays: Sequence[ArrayPlan]) -> list[tables.Named]:
    """The arrays of one file, each as FILE:NAME within the target folder."""
    file = target.removeprefix(os.path.join(folder, ""))
    return [(f"{file}:{each.target_name}" if len(arrays) > 1 else file, each) for each in arrays]


def warnings(files: Sequence[tuple[str, str, Sequence[str]]]) -> list[str]:
    """Merge the (source, target, warnings) of all files: each warning once, with its files."""
    named: list[tuple[str, str]] = []
    unnamed: dict[str, list[str]] = {}
    for source, target, texts in files:
        for text in texts:
            if len(files) == 1 or source in text or target in text:
                named.append((target, text))
            else:
                unnamed.setdefault(text, []).append(source)
    shared = (f"{listing(sources, 3)}: {text}" for text, sources in unnamed.items())
    return [*shared, *merged_by_target(named)]


def counts(outcome: FolderOutcome[Any], nbytes: int, *, done: bool) -> str:
    """Such as "12 files converted, 3 GiB; 2 copied as they are, 1 KiB; 1 failed"."""
    verb = "converted" if done else "to convert"
    parts = [f"{counted(len(outcome.results), 'file')} {verb}, {format_size(nbytes)}"]
    if copies := outcome.copied:
        size = format_size(sum(each.nbytes for each in copies))
        parts.append(f"{len(copies):,} {'copied' if done else 'to copy'} unchanged, {size}")
    if outcome.skipped:
        parts.append(f"{len(outcome.skipped):,} already there")
    if outcome.failures:
        parts.append(f"{len(outcome.failures):,} {'failed' if done else 'would fail'}")
    return "; ".join(parts)


def unfitted_lines(outcome: FolderOutcome[Any]) -> list[str]:
    """A line that names the array files which are copied because no order or rule fits them."""
    names = [each.source for each in outcome.copied if each.holds_arrays]
    if not names:
        return []
    return [f"no order or rule fits {counted(len(names), 'array file')}: {listing(names, 8)}"]
