"""Remembers which text in a message is not ours: the user's own words, and names from a file.

The library respells the command's flags in its messages as keywords (see `text/keywords.py`). A
file named "a -f b.npy" or an array named "--axes" must keep its name, so such text is noted here
where it enters. Only text that could be taken for a flag is kept, which is rare.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator
from contextvars import ContextVar

_LIKE_A_FLAG = re.compile(r"(?<![\w-])--?[a-z]")
_NOTED: ContextVar[set[str] | None] = ContextVar("quoted", default=None)


@contextlib.contextmanager
def noting_quoted() -> Iterator[set[str]]:
    """Collect the text that is noted within the block."""
    noted: set[str] = set()
    token = _NOTED.set(noted)
    try:
        yield noted
    finally:
        _NOTED.reset(token)


def note_quoted(values: Iterable[object]) -> None:
    """Note the strings among `values`, which are not even iterated if nobody is collecting."""
    if (noted := _NOTED.get()) is not None:
        noted.update(each for each in values if isinstance(each, str) and _LIKE_A_FLAG.search(each))
