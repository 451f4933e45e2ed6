"""Which of a file's pages are in none of its series.

tifffile takes the shape of a series from a description, and passes over any pages beyond it: an
ImageJ header that says 4 slices makes shape (4, Y, X) of a file with 6 pages.
"""

from __future__ import annotations

import itertools
from typing import Any

from tpose.core.errors import listing

_LISTED = ("ome", "mmstack", "ndtiff")  # these name each page, in any order and in any file


def planes(series: Any) -> int:
    """The number of pages that the shape of a series takes."""
    return int(series.size // series.keyframe.size) if series.size else len(series)


def left_out(tiff: Any, pages: int) -> list[int]:
    """The numbers of those pages, from 0, in a file that has `pages` in all."""
    levels = [each for series in tiff.series for each in series.levels]
    levels = [each for each in levels if not each.keyframe.is_subifd]
    counts = [1 if each.is_truncated else min(len(each), planes(each)) for each in levels]
    # Counting spares a plain stack the parsing of all its pages.
    if sum(counts) >= pages and not any(each.kind in _LISTED for each in levels):
        return []
    if len(levels) == 1 and levels[0].kind == "imagej":
        return list(range(counts[0], pages))
    taken = (level[n] for level, count in zip(levels, counts, strict=True) for n in range(count))
    offsets = {page.offset for page in taken if page is not None and page.parent is tiff}
    if len(offsets - {0}) >= pages:
        return []
    return [number for number, page in enumerate(tiff.pages) if page.offset not in offsets]


def in_words(numbers: list[int]) -> str:
    """For [2, 5, 6, 7], "2, 5 to 7"."""
    runs = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    ends = ([number for _, number in run] for _, run in runs)
    return listing([f"{run[0]} to {run[-1]}" if run[1:] else str(run[0]) for run in ends], 6)
