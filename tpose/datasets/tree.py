"""The nodes of the tree in which a job's sources are put together. Each opens to one `Source`.

`--merge --concat time tas_1.nc tas_2.nc pr_1.nc pr_2.nc` is a merge of two joins. A join is a kind
of `Location`, so whatever opens, names or compares sources takes a whole branch as it takes a file.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tpose.core.frozen import frozen, replace
from tpose.storage.locations import Location

if TYPE_CHECKING:
    from tpose.datasets.join.axes import Join

INDEX = ".index.json"
"""How the name of a checkpoint's index ends."""


@frozen
class Branch(Location):
    """Sources that are joined. Its path is that of the first."""

    members: tuple[Location, ...] = ()
    join: Join = None  # type: ignore[assignment]  # `of` gives it

    @classmethod
    def of(cls, members: Sequence[Location], join: Join) -> Branch:
        """The branch of these sources."""
        return cls(members[0].path, members[0].name, members=tuple(members), join=join)

    @property
    def is_pipe(self) -> bool:
        return False


@frozen
class Merge:
    """What `--merge` asks for. It is the root of its tree."""

    like_first: bool = False  # this and the next as in `Join`
    extract: tuple[str, ...] = ()


@frozen
class Marked(Location):
    """A leaf that says more than its place, and keeps that in any working directory."""

    def absolute(self) -> Location:
        return replace(self, path=Location.absolute(self).path)


@frozen
class Index(Marked):
    """A checkpoint's index, which stands for all the shards that it lists."""


@frozen
class WithFields(Marked):
    """A match of `img_t{t}_{c}.tif`, with its fields, as `(("t", "3"), ("c", "dapi"))`."""

    fields: tuple[tuple[str, str], ...] = ()
