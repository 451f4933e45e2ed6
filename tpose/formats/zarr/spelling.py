"""The standard ways to write a chunk's index as a key."""

from __future__ import annotations

import re
from collections.abc import Callable

from tpose.core.box import Shape
from tpose.core.frozen import frozen
from tpose.kernels.batch import KeyedFiles
from tpose.storage.stores import Store

_NUMBER = r"(0|[1-9][0-9]{0,18})"

Spell = Callable[[Shape], str]


@frozen
class Spelling:
    """A standard way to write a chunk's index as a key: `1.2`, `1/2`, `c.1.2` or `c/1/2`."""

    prefixed: bool
    separator: str

    def __call__(self, index: Shape) -> str:
        parts = ["c", *map(str, index)] if self.prefixed else map(str, index)
        return self.separator.join(parts) or "0"

    def pattern(self, ndim: int, *, with_folders: bool = False) -> re.Pattern[str]:
        """Matches the keys of an array of that rank, with a group for each number.

        With `with_folders`, `c/1` matches as well as `c/1/2`.
        """
        if with_folders and self.separator == "/":
            return re.compile("c/" * self.prefixed + _NUMBER + f"(?:/{_NUMBER})?" * (ndim - 1))
        parts = ["c"] * self.prefixed + [_NUMBER] * ndim
        return re.compile(re.escape(self.separator).join(parts) or "0")

    def files(self, store: Store, folder: str) -> KeyedFiles | None:
        """The objects in a folder of a store, if they are local files."""
        if (root := store.local_folder()) is None:
            return None
        prefix = (f"{folder}/" if folder else "") + (f"c{self.separator}" if self.prefixed else "")
        return KeyedFiles(root, prefix, self.separator)


def standard_spellings(ndim: int) -> dict[str, Spelling]:
    """Each spelling, by its key for the index (0, 1, ...). On one axis, some coincide."""
    spellings = (Spelling(prefixed, separator) for prefixed in (False, True) for separator in "./")
    return {each(tuple(range(ndim))): each for each in spellings}
