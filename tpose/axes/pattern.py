"""Patterns, which name the source's axes on the left and the target's on the right.

They are those of `einops.rearrange`, with lengths written inline, and three shorter spellings:

    n c (h p=16) w -> n h (p c) w     einops
    NCHW:NHWC, NCHW:N(HW)C            a letter for each axis, if neither side has a space
    (a, b) -> (b, a)                  lists, in which parentheses do not group
    h w -> h w c                      a name on the right only is a new axis of length 1
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Container, Iterable, Mapping
from typing import NoReturn

from tpose.axes.words import ARROW, REST, words
from tpose.core.errors import UsageError, brief
from tpose.core.frozen import frozen, replace
from tpose.core.model import MAX_RANK
from tpose.core.options import FLIP, SLICE

Parts = tuple[str, ...]
"""The names of the parts of one axis, slowest first. An axis written `1` or `()` has none."""

Side = tuple[Parts | str, ...]
"""The axes on one side of a pattern. The only plain string is `...` outside parentheses."""

_WORD = re.compile(r"\.\.\.|[()]|[^\s()=.]+(?:\s*=\s*[^\s()]*)?|\S")
_LETTER = re.compile(r"\.\.\.|[^()=]=[0-9]*|\S")
_LENGTH = re.compile("[0-9]{1,18}")
_LENGTHS_BEHIND = re.compile(r"\b(\w+=[0-9]+)$")  # as the keywords of `einops.rearrange` are pasted
_EXAMPLE = "Write it like NCHW:NHWC or 'n c (h p=16) w -> n h w (p c)'."


@frozen
class Pattern:
    """A pattern that is sound in itself, and is not yet tied to an array."""

    left: Side
    right: Side
    lengths: tuple[tuple[str, int], ...] = ()  # those written inline, on either side
    word: str | None = None  # `time -> time` has four axes, or else one of this name

    @property
    def labels(self) -> tuple[str, ...]:
        """The name of each axis on the left, with "" for an axis that is split or dropped."""
        return tuple(
            axis if isinstance(axis, str) else axis[0] if len(axis) == 1 else ""
            for axis in self.left
        )

    @property
    def source_names(self) -> list[str]:
        """Every name on the left, those of parts included."""
        return [name for name in names_in(self.left) if name != REST]

    @property
    def new_names(self) -> list[str]:
        """The names that are on the right only."""
        left = set(names_in(self.left))
        return [name for name in names_in(self.right) if name not in left]

    @property
    def splits(self) -> bool:
        """Whether an axis on the left has several parts."""
        return any(len(axis) > 1 for axis in self.left if not isinstance(axis, str))

    def inverse(self) -> Pattern:
        """The pattern with its sides exchanged."""
        return replace(self, left=self.right, right=self.left)

    def without(self, names: Container[str]) -> Pattern:
        """The pattern for an array that has lost these axes or parts to an integer index."""

        def kept(side: Side) -> Side:
            axes: list[Parts | str] = []
            for axis in side:
                if isinstance(axis, str) or not axis:
                    axes.append(axis)
                elif parts := tuple(name for name in axis if name not in names):
                    axes.append(parts)
            return tuple(axes)

        lengths = tuple(pair for pair in self.lengths if pair[0] not in names)
        return Pattern(kept(self.left), kept(self.right), lengths, self.word)

    def with_lengths(self, lengths: Mapping[str, int]) -> Pattern:
        """The pattern with these inline lengths changed."""
        return replace(self, lengths=tuple((dict(self.lengths) | dict(lengths)).items()))


def names_in(side: Side) -> list[str]:
    """The names of one side in their order, `...` included."""
    return [name for axis in side for name in ((axis,) if isinstance(axis, str) else axis)]


def parse_pattern(written: str, text: str) -> Pattern:
    """The pattern `written`, which messages call `text`."""
    parser, sides = _Parser(text), [side.strip() for side in ARROW.split(written)]
    # As in einops, a side with no axes stands for an array of rank 0.
    if len(sides) != 2 or (not all(sides) and "->" not in written):
        parser.fail("needs names on each side of one colon or arrow")
    if stray := _LENGTHS_BEHIND.search(sides[1]):
        parser.fail(
            "has a length outside parentheses",
            f"Write each length inside the group that it splits, as in (h {brief(stray[1])}).",
        )
    grouped = any("(" in side and "," not in side for side in sides)
    items = [_WORD.findall(side) if grouped else words(side) for side in sides]
    if "," in written and any("(" in item for side in items for item in side):
        parser.fail("has both commas and groups", "Put spaces between the axes, and no commas.")
    names = [{item.partition("=")[0].strip() for item in side} - set("()1") for side in items]
    same_word = names[0] == names[1] and _is_one_word(items)
    word = min(names[0] - {REST}, default=None) if same_word else None
    if grouped:  # `(row)(col)->col(row)` is einops' own
        by_letter = not re.search(r"\s", "".join(sides)) and (names[0] != names[1] or same_word)
    else:
        by_letter = all(len(side) == 1 for side in items)
    if by_letter:
        letters = [_LETTER.findall("".join(side)) for side in items]
        with contextlib.suppress(*[UsageError] if word else []):  # as for `level -> level`
            return replace(parser.pattern(letters), word=word)
    return parser.pattern(items)


def _is_one_word(sides: list[list[str]]) -> bool:
    return all(len(side) == 1 or (len(side) == 3 and side[::2] == ["(", ")"]) for side in sides)


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._lengths: dict[str, int] = {}

    def fail(self, cause: str, remedy: str = _EXAMPLE) -> NoReturn:
        raise UsageError(f"{self._text} {cause}.", remedy)

    def pattern(self, sides: Iterable[list[str]]) -> Pattern:
        left, right = map(self._side, sides)
        before, after = names_in(left), names_in(right)
        if dropped := [name for name in before if name not in after]:
            self.fail(
                f"drops {brief(', '.join(dropped))}",
                "Put every name of the left on the right too. To drop an axis of length 1, write "
                f"1 for it; to take one position of a longer axis, use {SLICE}.",
            )
        if REST in after and REST not in before:
            self.fail("has ... on the right only", "Put it on both sides.")
        for name, length in self._lengths.items():
            if name not in before and length != 1:
                self.fail(
                    f"would repeat the values along {brief(name)}",
                    "Leave out its length: a name on the right only is a new axis of length 1.",
                )
        return Pattern(left, right, tuple(self._lengths.items()))

    def _side(self, items: list[str]) -> Side:
        axes: list[Parts | str] = []
        group: list[str] | None = None
        for item in items:
            if item == "(":
                if group is not None:
                    self.fail("has parentheses within parentheses", "Keep only the outer pair.")
                group = []
            elif item == ")":
                if group is None:
                    self.fail("closes a parenthesis that it has not opened")
                axes.append(tuple(group))
                group = None
            elif group is not None:
                group += self._parts(item, grouped=True)
            else:
                axes.append(REST if item == REST else self._parts(item, grouped=False))
        if group is not None:
            self.fail("opens a parenthesis that it does not close")
        names = names_in(tuple(axes))
        if max(len(axes), len(names)) > MAX_RANK + 1:
            self.fail(f"names more than {MAX_RANK} axes", "No array has that many.")
        for name in names:
            if names.count(name) > 1:
                self.fail(f"has {brief(name)} twice on one side")
        return tuple(axes)

    def _parts(self, item: str, *, grouped: bool) -> Parts:
        name, equals, length = (each.strip() for each in item.partition("="))
        if item in ("1", REST):
            return () if item == "1" else (REST,)
        if _LENGTH.fullmatch(item) and grouped:
            self.fail(f"has a part with no name, {item}", f"Give it one, as in (h p={item}).")
        if not name.replace(" ", "_").isidentifier():
            flips = name.startswith("-") and name[1:].isidentifier()
            raise UsageError(
                f"{brief(item)!r} in {self._text} is not an axis name.",
                f"Leave out the minus, and add {FLIP(brief(name[1:]))}." if flips else _EXAMPLE,
            )
        if equals:
            if not _LENGTH.fullmatch(length):
                self.fail(
                    f"gives {brief(name)} the length {brief(length)!r}",
                    "Write a whole number, as in (h p=16); one part of an axis needs none.",
                )
            if not grouped:
                self.fail("has a length outside parentheses", f"Write ({brief(name)}={length}).")
            if self._lengths.setdefault(name, int(length)) != int(length):
                self.fail(f"gives {brief(name)} two lengths", "Give one of them.")
        return (name,)
