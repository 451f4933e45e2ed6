"""An image that is stored in pages, as in ImageJ and OME-TIFF, where each axis has a letter.

`Found` collects what a flavour says about a source, and `Wanted` what it writes for a target.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

from tpose.core.errors import Warn
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo
from tpose.core.placement import CHANNEL_NAMES, Placement, Sampling
from tpose.metadata.imaging import CHANNELS, PLANES, RecordTable, channel_records, forwards

DESCRIPTION, COLOUR_MAP = "ImageDescription", "ColorMap"


def number(value: Any) -> float | None:
    """A finite number from a header, which may hold anything."""
    try:
        return float(value) if math.isfinite(float(value)) else None
    except (TypeError, ValueError, OverflowError):
        return None


class _Losses(Protocol):
    @property
    def metadata(self) -> list[str]: ...

    @property
    def warn(self) -> Warn: ...


@dataclass
class Found:
    """The metadata of a source's series, whose axes tifffile calls `letters`."""

    letters: str
    shape: tuple[int, ...]
    samplings: dict[str, Sampling | None] = field(default_factory=dict)  # by letter
    attrs: dict[str, Any] = field(default_factory=dict)

    def axes(self, letters: str) -> list[int]:
        """The axes that have one of these letters."""
        return [axis for axis, letter in enumerate(self.letters) if letter in letters]

    def add_table(self, key: str, axes: list[int], records: list[dict[str, Any]]) -> bool:
        """Keep records that say anything. False if they are not one for each position."""
        table = RecordTable.of(axes, records, self.shape)
        if table and any(records):
            self.attrs[key] = table.attribute
        return table is not None or not any(records)


@dataclass
class Wanted:
    """An array on its way into a target, which calls its axes `letters`.

    Whatever a flavour writes, it takes out of `attrs`. The rest is named in a warning.
    """

    info: ArrayInfo
    letters: str
    attrs: dict[str, Any]
    losses: _Losses
    of: str  # " of NAME" in messages, if the target has several arrays
    stored: dict[str, Sampling] = field(default_factory=dict)  # by letter, as readers find them
    stores_channel_names: bool = False

    def lose(self, what: str) -> None:
        """Name something that the target cannot hold."""
        self.losses.metadata.append(what + self.of)

    def name(self, letter: str) -> str:
        """The name by which the user knows an axis."""
        return self.info.names[self.letters.index(letter)] or letter

    @property
    def samplings(self) -> dict[str, Sampling]:
        """By letter, the samplings that are known, with positive steps."""
        pairs = zip(self.letters, forwards(self.info), strict=True)
        return {letter: sampling for letter, sampling in pairs if sampling and sampling.step}

    @property
    def placement(self) -> Placement | None:
        """What a reader of the target will find."""
        found = Placement.aligned(tuple(map(self.stored.get, self.letters)))
        if not (self.stores_channel_names and self.info.placement):
            return found
        lists = tuple(each for each in self.info.placement.lists if each.name == CHANNEL_NAMES)
        return replace(found or Placement(self.info.ndim), lists=lists)

    @property
    def page_axes(self) -> list[int]:
        """The axes that count the pages."""
        return [axis for axis, letter in enumerate(self.letters) if letter in "TZC"]

    def channels(self) -> list[dict[str, Any]]:
        """A record for each channel, or none at all."""
        axes = [self.letters.index("C")] if "C" in self.letters else []
        return self._taken(CHANNELS, channel_records(self.info, axes))

    def planes(self) -> list[dict[str, Any]]:
        """A record for each page, or none at all."""
        table = RecordTable.find(self.info, PLANES)
        return self._taken(PLANES, table.spread(self.page_axes, self.info.shape) if table else None)

    def _taken(self, key: str, records: list[dict[str, Any]] | None) -> list[dict[str, Any]]:
        if records is not None:
            self.attrs.pop(key, None)
        return records or []

    def lose_other_keys(self, records: list[dict[str, Any]], kept: Iterable[str], of: str) -> None:
        """Name the keys of a table that are not written."""
        keys = {key for record in records for key in record if not key.endswith("Unit")}
        for key in sorted(keys - set(kept)):
            self.lose(f"the {of}' {key}")
