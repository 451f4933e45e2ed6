"""The table of a dry run, and the summary of a finished job."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from tpose.core.errors import brief, listing
from tpose.core.sizes import format_size
from tpose.text.array_plan import ArrayPlan
from tpose.text.arrays import counted

Named = tuple[str, ArrayPlan]
"""An array, with the name that it is shown under."""

_HEADINGS = ("array", "type", "before", "after", "chunks", "passes", "change")
_MOST_COPIED_ROWS = 8  # beyond this, the arrays that are merely copied share one line
_NUMBER = re.compile(r"([0-9]+)")
_NAMES_WIDTH = 36


def labelled(rows: Iterable[tuple[str, str]]) -> list[str]:
    """Lines whose texts begin in one column."""
    rows = list(rows)
    width = max((len(label) for label, _ in rows), default=0)
    return [f"{label:{width}}  {text}".rstrip() for label, text in rows]


def array_table(arrays: Sequence[Named]) -> list[str]:
    """One row for all the arrays that are alike in everything that the table shows."""
    changed: dict[tuple[str, ...], list[str]] = {}
    copied: dict[tuple[str, ...], list[str]] = {}
    for name, array in arrays:
        is_copy = not (array.steps or array.changed) and array.source.chunks == array.target.chunks
        (copied if is_copy else changed).setdefault(_cells(array), []).append(name)
    if len(copied) <= _MOST_COPIED_ROWS or not changed:
        changed, copied = {**changed, **copied}, {}
    rows = [_HEADINGS, *((_alike(names), *cells) for cells, names in changed.items())]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if rest := [name for names in copied.values() for name in names]:
        lines.append(f"and {counted(len(rest), 'array')} copied: {listing(rest, 3)}")
    return lines


def _cells(array: ArrayPlan) -> tuple[str, ...]:
    before, after, order = array.source, array.target, array.order()
    if order and all(after.names) and "->" not in order:
        order = ",".join(map(str, after.names))
    phrases = [array.changed, array.selection(), f"axes {order}" if order else None]
    otherwise = "copy" if before.chunks == after.chunks else "rechunk"
    return (
        brief(after.type_label, 20),
        str(before.true_shape),
        str(after.true_shape),
        str(after.chunks or "-"),
        str(len(array.passes)),
        "; ".join(filter(None, phrases)) or otherwise,
    )


def _alike(names: list[str]) -> str:
    """Several names in little room: "layers.*.q.weight (32)", or "tas, pr and 3 more"."""
    if len(together := ", ".join(names)) <= _NAMES_WIDTH or len(names) == 1:
        return brief(together, 100) or "/"
    pieces = [_NUMBER.split(name) for name in names]
    if all(each[::2] == pieces[0][::2] for each in pieces):
        pattern = (c[0] if len(set(c)) == 1 else "*" for c in zip(*pieces, strict=True))
        return f"{brief(''.join(pattern), 100)} ({len(names):,})"
    return listing(names, 2 if len(", ".join(names[:2])) <= _NAMES_WIDTH - 12 else 1)


def array_details(arrays: Sequence[Named]) -> list[str]:
    """The lines of `--verbose`: a paragraph for each array."""
    lines = []
    for name, array in arrays:
        lines += ["", name or "/", *(f"  {line}" for line in labelled(array.rows()))]
    return lines


def most_passes(arrays: Sequence[ArrayPlan], windows: Sequence[ArrayPlan]) -> int:
    """The most passes of any array, with those of a split's `windows` that come before them."""
    first = {window.name: len(window.passes) for window in windows}
    return max((len(array.passes) + first.get(array.name, 0) for array in arrays), default=0)


def most_scratch(arrays: Sequence[ArrayPlan], windows: Sequence[ArrayPlan]) -> int:
    """The most scratch space in use at one time. Each array of a split keeps its largest window."""
    kept = {
        each.name: each.target.nbytes for each in sorted(windows, key=lambda w: w.target.nbytes)
    }
    return sum(kept.values()) + max((each.scratch for each in (*arrays, *windows)), default=0)


def totals(
    arrays: Sequence[ArrayPlan], windows: Sequence[ArrayPlan], memory: int, cap: int
) -> list[tuple[str, str]]:
    """The labelled lines that end a plan."""
    passes = [each for array in (*windows, *arrays) for each in array.passes]
    most = counted(most_passes(arrays, windows), "pass", "es")
    read, written = sum(p.bytes_read for p in passes), sum(p.bytes_written for p in passes)
    count = f"{counted(len(arrays), 'array')}, " if len(arrays) != 1 else ""
    scratch = most_scratch(arrays, windows)
    return [
        ("in all", f"{count}{most}, {format_size(read)} read, {format_size(written)} written"),
        ("memory", f"up to {format_size(memory)}; the cap is {format_size(cap)}"),
        ("scratch", format_size(scratch) if scratch else "none"),
    ]


def changes(arrays: Sequence[Named]) -> str:
    """Such as "1 sliced and permuted (images), 1 sliced (labels), 2 copied"."""
    by_change: dict[str, list[str]] = {}
    for name, array in arrays:
        changed = array.changed or ""  # which may say how the array is binned
        phrases = [each for each in (changed, *array.steps) if each and f"{each} " not in changed]
        by_change.setdefault(_in_words(phrases), []).append(name)
    copied = by_change.pop("", [])
    # An array that is cut only because it shares an axis may be a surprise, so more are named.
    parts = [
        f"{len(names):,} {what} ({listing(names, 4 if 'permuted' in what else 12)})"
        for what, names in by_change.items()
    ]
    return ", ".join([*parts, f"{len(copied):,} copied"] if copied else parts)


def _in_words(steps: Sequence[str]) -> str:
    """Such as "sliced, flipped and permuted"."""
    return " and ".join(filter(None, [", ".join(steps[:-1]), *steps[-1:]]))


def unruled_lines(names: Sequence[str]) -> list[str]:
    """A line that names the arrays which no rule took. A glob that misses one breaks a model."""
    if not names:
        return []
    return [
        f"no rule takes {counted(len(names), 'array')} of a rank that the rules fit elsewhere: "
        f"{listing(list(names), 8)}"
    ]


def speed(nbytes: int, seconds: float) -> str:
    """Such as "1 GiB in 0.50 s (2 GiB/s)"."""
    return (
        f"{format_size(nbytes)} in {seconds:.2f} s ({format_size(nbytes / max(seconds, 1e-6))}/s)"
    )


def dataset_plan(
    head: Sequence[tuple[str, str]],
    arrays: Sequence[Named],
    tail: Sequence[tuple[str, str]],
    unruled: Sequence[str],
    *,
    verbose: bool,
) -> list[str]:
    """The plan of several arrays: their table between two groups of labelled lines."""
    outside = list(dict.fromkeys(path for _, array in arrays for path in array.other_files))
    around = labelled([*head, *(("also reads", path) for path in outside), *tail])
    table = [*array_table(arrays), *unruled_lines(unruled), ""] if arrays else []
    lines = [*around[: len(head)], "", *table, *around[len(head) :]]
    return lines + array_details(arrays) if verbose else lines
