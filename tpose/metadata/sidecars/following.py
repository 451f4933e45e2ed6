"""What each kind of sidecar is told of a job, and the steps that the kinds share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import field
from typing import TypeVar

from tpose.axes.axis_map import AxisMap
from tpose.core.frozen import frozen
from tpose.core.model import ArrayInfo
from tpose.core.positions import Positions, entries_at, stride_of
from tpose.core.sidecar import Sidecar

T = TypeVar("T")


class CannotFollowError(Exception):
    """A sidecar would be false beside the result. The text completes "it is left out, since"."""


@frozen
class Following:
    """One sidecar, with all that happens to its array."""

    sidecar: Sidecar
    source: ArrayInfo
    axis_map: AxisMap
    result: ArrayInfo
    page: tuple[int | None, int | None] | None  # the result's rows and columns, if it is an image
    lost: list[str] = field(default_factory=list)  # the keys that a kind leaves out of the file

    def parts(self, parse: Callable[[str], T]) -> list[tuple[T, int]]:
        """The file of each source, with that source's length along the joined axis."""
        parts = self.sidecar.parts or ((self.sidecar, 1),)
        if any(each is None for each, _ in parts):
            raise CannotFollowError("not every source has one")
        try:
            return [(parse(text_of(each)), length) for each, length in parts if each]
        except (ValueError, RecursionError):
            raise CannotFollowError("it is not written as such files are") from None

    def same(self, values: Sequence[T]) -> T:
        """The one value that all sources have."""
        if any(each != values[0] for each in values):
            raise CannotFollowError("it differs between the sources")
        return values[0]

    def taken(self, parts: Sequence[tuple[Sequence[T], int]], axis: int | None) -> list[T]:
        """The entries of lists along an axis of the source that the result has, in its order.

        If there is no such axis, as in a scan of one volume, a list has one entry.
        """
        if axis is None or axis != self.sidecar.joined_axis:
            length = 1 if axis is None else self.source.shape[axis]
            parts = [(self.same([list(entries) for entries, _ in parts]), length)]
        for entries, length in parts:
            if len(entries) != length:
                raise CannotFollowError(f"it has {len(entries)} entries for an axis of {length}")
        joined = [entry for entries, _ in parts for entry in entries]
        if (found := joined if axis is None else entries_at(joined, self.positions(axis))) is None:
            raise CannotFollowError("its entries differ within a bin")
        return found

    def positions(self, axis: int) -> Positions:
        """The positions that the result takes along an axis of the source."""
        cuts = self.axis_map.part_cuts
        if axis in self.axis_map.regrouped_axes or (cuts and cuts[axis]):
            raise CannotFollowError("an axis that it describes is split or merged")
        return self.axis_map.positions(self.source.shape)[axis]

    def step(self, axis: int) -> int:
        """How many positions of the source lie between neighbours in the result."""
        if (stride := stride_of(self.positions(axis))) is None:
            raise CannotFollowError("an axis that it describes is no longer evenly spaced")
        return stride.step

    def place_of(self, axis: int | None) -> int | None:
        """Where the result has an axis of the source. None if it does not have that axis."""
        sources = self.axis_map.sources
        return sources.index(axis) if axis is not None and axis in sources else None


def text_of(sidecar: Sidecar) -> str:
    """The content as text. Bytes that are not UTF-8 come back from `encode_text` as they were."""
    if sidecar.content is None:
        raise CannotFollowError("tpose cannot rewrite it for the result")
    is_wide = sidecar.content[:2] in (b"\xff\xfe", b"\xfe\xff")
    return sidecar.content.decode("utf-16" if is_wide else "utf-8-sig", "surrogateescape")


def numbers_in(text: str) -> list[str]:
    """The numbers as they are spelled, so that none is rounded. Raises `ValueError` for a word."""
    words = text.replace(",", " ").split()
    for word in words:
        float(word)
    return words
