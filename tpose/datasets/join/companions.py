"""Arrays that share an unnamed first axis with a joined array, as labels go with images.

With `--concat 0`, `labels (10,)` is joined along with `images (10, 8, 8, 3)` if the two lengths
match in every source. A table that matches in some sources by chance is written once.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from tpose.core.errors import TposeError, brief
from tpose.core.model import Dataset
from tpose.datasets.compare.agreement import LEAVE_OUT


@dataclass
class Companion:
    """What the sources have shown so far about one array that may share the joined axis."""

    name: str
    leaders: list[str]  # the joined arrays whose length it has had in every source
    differs: bool = False  # whether its values differ between sources
    mismatch: str = ""  # once `leaders` is empty, says where the lengths parted

    def compare_lengths(self, lengths: Mapping[str, int], label: str) -> None:
        """Keep the leaders that are as long as the array in this source too."""
        if not self.leaders:
            return
        length, leader = lengths[self.name], self.leaders[0]
        self.leaders = [name for name in self.leaders if lengths.get(name) == length]
        if not self.leaders:
            self.mismatch = (
                f"in {label} its length is {length}, and that of {brief(leader)} is "
                f"{lengths.get(leader, 0)}"
            )

    def check(self) -> None:
        """Refuse an array that can be neither joined nor written once."""
        if self.differs and not self.leaders:
            raise TposeError(
                f"{brief(self.name)} differs between the sources, but cannot be joined: "
                f"{self.mismatch}.",
                LEAVE_OUT,
            )


def find_companions(
    dataset: Dataset, axes: Mapping[str, int | None], guessed: Iterable[str]
) -> dict[str, Companion]:
    """The first source's candidates. `axes` gives the axis along which each array is joined."""
    by_length: dict[int, list[str]] = {}
    for name, axis in axes.items():
        if axis == 0:
            by_length.setdefault(dataset.arrays[name].shape[0], []).append(name)
    lengths = ((name, dataset.arrays[name].shape[0]) for name in guessed)
    return {name: Companion(name, by_length.get(length, [])) for name, length in lengths}
