"""`--sort`, and the warnings for sources that seem to be out of order."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from tpose.core.box import Array
from tpose.core.errors import TposeError
from tpose.core.options import SORT
from tpose.datasets.compare.times import TimeEncoding
from tpose.datasets.globs import natural_key


class TieError(TposeError):
    """Two sources start at the same coordinate."""


class Span(NamedTuple):
    """The values of a coordinate in one source."""

    first: Any
    last: Any
    rises: bool  # whether it rises strictly, as a single value does
    falls: bool

    @classmethod
    def of(cls, pieces: Iterable[Array]) -> Span | None:
        """From the coordinate's values in order; None if it has none."""
        span = None
        for values in pieces:
            if values.dtype.kind in "mM":
                values = values.astype(values.dtype.newbyteorder("=")).view(np.int64)
            own = cls(
                values.item(0),
                values.item(-1),
                len(values) == 1 or bool((values[1:] > values[:-1]).all()),
                len(values) == 1 or bool((values[1:] < values[:-1]).all()),
            )
            span = span.followed_by(own) if span else own
        return span

    def followed_by(self, other: Span) -> Span:
        """The span of both."""
        return Span(
            self.first,
            other.last,
            self.rises and other.rises and self.last < other.first,
            self.falls and other.falls and self.last > other.first,
        )

    def as_instants(self, time: TimeEncoding) -> Span:
        """In one unit and from one epoch, so that any two times can be compared."""
        unit, epoch = time.scale or (1, 0)
        first, last = (
            Fraction(each) * unit + epoch if math.isfinite(each) else each
            for each in (self.first, self.last)
        )
        return self._replace(first=first, last=last)


def coordinate_order(name: str, spans: Sequence[Span | None], labels: Sequence[str]) -> list[int]:
    """The numbers of the sources, sorted the way in which the coordinate runs within them."""
    known = {n: span for n, span in enumerate(spans) if span and span.first == span.first}
    runs = {span.falls for span in known.values() if span.rises != span.falls}
    order = sorted(known, key=lambda number: known[number].first, reverse=runs == {True})
    for one, other in itertools.pairwise(order):
        if known[one].first == known[other].first:
            raise TieError(
                f"{labels[one]} and {labels[other]} start at the same {name}, so {SORT} cannot "
                "tell which comes first.",
                f"Leave one of them out, or give the sources in their order without {SORT}.",
            )
    return order + [number for number in range(len(spans)) if number not in known]


def coordinate_warning(
    name: str, spans: Sequence[Span | None], labels: Sequence[str], *, is_sorted: bool
) -> list[str]:
    """Names the first place where the joined coordinate is not strictly monotonic."""
    whole, before = None, ""
    for span, label in zip(spans, labels, strict=True):
        if span is None:
            continue
        if not span.rises and not span.falls:
            return [f"{name} is not strictly monotonic within {label}."]
        whole = whole.followed_by(span) if whole else span
        if not whole.rises and not whole.falls:
            cause = f"{name} is not strictly monotonic from {before} to {label}"
            if is_sorted:
                return [f"{cause}, even with {SORT}: they overlap, or run in opposite directions."]
            return [f"{cause}: they overlap, or are out of order and need {SORT}."]
        before = label
    return []


def name_warning(names: list[str]) -> list[str]:
    """For sources that a shell has sorted with 10 before 2."""

    def collated(name: str) -> str:  # as a shell sorts in most locales
        return re.sub(r"[\W_]", "", name).casefold()

    if names in (sorted(names), sorted(names, key=collated)):
        for before, after in itertools.pairwise(names):
            one, other = natural_key(before)[0], natural_key(after)[0]
            if one[::2] == other[::2] and one > other:
                return [
                    f"the sources are in alphabetical order, so {before} comes before {after}; "
                    f"for numerical order, add {SORT}."
                ]
    return []
