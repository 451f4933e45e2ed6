"""Arrays that share an unnamed first axis with a joined array, as labels go with images.

With `--concat 0`, `labels (10,)` is joined along with `images (10, 8, 8, 3)` if the two lengths
match in every source. A table of ten class names would match as well, by chance. Such a table is
equal in every source, so an array that is equal in every source is written once, with a warning.
"""

from __future__ import annotations

import glob
import shlex
from collections.abc import Mapping
from dataclasses import dataclass

from tpose.core.errors import TposeError, brief
from tpose.core.model import Dataset
from tpose.core.options import RULE
from tpose.datasets.join.agreement import LEAVE_OUT


@dataclass
class Companion:
    """What the sources have shown so far about one array that may share the joined axis."""

    name: str
    leaders: list[str]  # the joined arrays whose length it has had in every source
    differs: bool = False  # whether its values differ between sources
    mismatch: str = ""  # once `leaders` is empty, says where the lengths parted

    @property
    def is_joined(self) -> bool:
        """Whether the array goes with a joined array beyond doubt."""
        return bool(self.leaders) and self.differs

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

    def ambiguity(self, rank: int, *, one_based: bool, has_rules: bool) -> str:
        """The warning for an array that matches in length, but is equal in every source."""
        order = ",".join(str(axis + one_based) for axis in range(rank))
        value = f"{glob.escape(self.name)}={order}"
        rule = RULE(value, quoted=shlex.quote(value) != value)
        return (
            f"{brief(self.name)} is as long as {brief(self.leaders[0])}, but equal in every "
            f"source, so it is written once; to have it joined, add {rule}"
            f"{' before the other rules' if has_rules else ''}."
        )


def find_companions(dataset: Dataset, axes: Mapping[str, int | None]) -> dict[str, Companion]:
    """The first source's candidates. `axes` gives the axis along which each array is joined."""
    by_length: dict[int, list[str]] = {}
    for name, axis in axes.items():
        if axis == 0:
            by_length.setdefault(dataset.arrays[name].shape[0], []).append(name)
    return {
        name: Companion(name, by_length[info.shape[0]])
        for name, info in dataset.arrays.items()
        if name not in axes and info.ndim and info.packed_shape is None
        if info.names[0] is None and info.shape[0] in by_length
    }
