"""What a flavour of TIFF says about one series, and what it is to say about one."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tpose.core.geometry import Sampling
from tpose.core.model import ArrayInfo
from tpose.formats.base import Losses
from tpose.metadata.imaging import CHANNELS, PLANES, RecordTable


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
    losses: Losses
    of: str  # " of NAME" in messages, if the target has several arrays

    def lose(self, what: str) -> None:
        """Name something that the target cannot hold."""
        self.losses.metadata.append(what + self.of)

    def name(self, letter: str) -> str:
        """The name by which the user knows an axis."""
        return self.info.names[self.letters.index(letter)] or letter

    @property
    def samplings(self) -> dict[str, Sampling]:
        """By letter, the samplings that are known."""
        pairs = zip(self.letters, self.info.geometry or (), strict=False)
        return {letter: sampling for letter, sampling in pairs if sampling and sampling.step}

    def unflipped(self, letter: str) -> Sampling:
        """A sampling with a positive step, which covers the same stretch of its axis."""
        sampling = self.samplings[letter]
        if sampling.step > 0:
            return sampling
        self.lose(f"the reversed direction of {self.name(letter)}")
        return sampling.taken(range(self.info.shape[self.letters.index(letter)])[::-1])

    @property
    def page_axes(self) -> list[int]:
        """The axes that count the pages."""
        return [axis for axis, letter in enumerate(self.letters) if letter in "TZC"]

    def channels(self) -> list[dict[str, Any]]:
        """A record for each channel, or none at all."""
        return self._records(CHANNELS, [self.letters.index("C")] if "C" in self.letters else [])

    def planes(self) -> list[dict[str, Any]]:
        """A record for each page, or none at all."""
        return self._records(PLANES, self.page_axes)

    def _records(self, key: str, axes: list[int]) -> list[dict[str, Any]]:
        table = RecordTable.find(self.info, key)
        records = table.spread(axes, self.info.shape) if table else None
        if records is not None:
            del self.attrs[key]
        return records or []

    def lose_other_keys(self, records: list[dict[str, Any]], kept: Iterable[str], of: str) -> None:
        """Name the keys of a table that are not written."""
        keys = {key for record in records for key in record if not key.endswith("Unit")}
        for key in sorted(keys - set(kept)):
            self.lose(f"the {of}' {key}")
