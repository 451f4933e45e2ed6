"""Respells the command's flags in a message as the library's keywords.

Every message is written once, for the command. A caller of the library gets it respelled:

    Add -f to replace it.           Add overwrite=True to replace it.
    Use --memory 256M or more.      Use memory='256M' or more.
    Give smaller --chunks.          Give smaller chunks=.

A flag needs no entry here, because its keyword is its own name with underscores. Text that is
quoted from the user or from a file (see `core/quoted.py`) is left as it is.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from tpose.core.frozen import frozen

SHORT_FLAGS = {
    "a": "axes",
    "f": "overwrite",
    "j": "threads",
    "m": "memory",
    "r": "recursive",
    "t": "target_folder",
}

_FLAG = re.compile(r"(?<![^\s(])(?:--([a-z]+(?:-[a-z]+)*)|-([a-z]))(?![\w/=-]|\.\w)")
# Our remedies also show other programs' flags, and whole command lines.
_COMMAND_LINE = re.compile(
    r"\b(?:ulimit|ls|nccopy|h5clear|python|pip|gzip|gunzip) -\w+|(?:as in|[|:]|[Rr]un) tpose .*"
)
# A value is quoted, or it runs to the next space, without the punctuation that may end it.
_VALUE = re.compile(r""" (?:('[^']*'|"[^"]*")|(\S*?\.\.\.|\S+?))(?=[.,;:]?(?:\s|\Z))""")
_PLACEHOLDER = re.compile(r"N|[A-Z]{3,}")
_WORDS_THAT_ARE_VALUES = {"reverse", "keep", "gzip", "zstd", "zarr", "cpu", "gpu", "time", "lat"}
_WORDS_THAT_END_A_CLAUSE = {"out", "too", "again", "instead", "first", "alone", "would", "does"}


@frozen
class Respelling:
    """Respells the messages of one call to the library."""

    switches: Mapping[str, bool]  # for each keyword, whether it is one that takes True
    given: Collection[str] = ()  # the strings among the call's arguments
    quoted: Collection[str] = ()

    def __call__(self, message: str) -> str:
        kept = self._kept(message)
        pieces, end = [], 0
        for flag in _FLAG.finditer(message):
            keyword = flag[1].replace("-", "_") if flag[1] else SHORT_FLAGS.get(flag[2], "")
            is_ours = flag.start() >= end and not any(flag.start() in span for span in kept)
            if keyword in self.switches and is_ours:
                value, length = self._value(keyword, message[flag.end() :])
                pieces += [message[end : flag.start()], f"{keyword}={value}"]
                end = flag.end() + length
        return "".join([*pieces, message[end:]])

    def _kept(self, message: str) -> list[range]:
        """The parts of a message in which nothing is one of our flags."""
        spans = [range(*found.span()) for found in _COMMAND_LINE.finditer(message)]
        for text in self.quoted:
            # A message may show only the start of a long name.
            for found in re.finditer(re.escape(text[:40]), message):
                spans.append(range(found.start(), found.end() + _common(text[40:], found)))
        return spans

    def _value(self, keyword: str, rest: str) -> tuple[str, int]:
        """A keyword's value as Python spells it, and how much of the text after the flag it is."""
        if self.switches[keyword]:
            return "True", 0
        own = (text for text in self.given if re.match(rf" {re.escape(text)}[.,;:]?(\s|\Z)", rest))
        if text := max(own, key=len, default=""):
            return _literal(text), 1 + len(text)
        if not (found := _VALUE.match(rest)):
            return "", 0
        if found[1]:
            return found[1], found.end()
        word = found[2]
        if _PLACEHOLDER.fullmatch(word) and keyword != "axes":
            return "", found.end()
        ends_clause = not rest[found.end() :].startswith(" ")
        is_prose = re.fullmatch(r"\(?[a-z']+", word) and word not in _WORDS_THAT_ARE_VALUES
        if _FLAG.match(word) or (
            is_prose and (word in _WORDS_THAT_END_A_CLAUSE or not ends_clause)
        ):
            return "", 0
        return _literal(word), found.end()


def _common(text: str, found: re.Match[str]) -> int:
    """How many characters of `text` follow a match."""
    pairs = zip(text, found.string[found.end() :], strict=False)
    return next((count for count, (a, b) in enumerate(pairs) if a != b), len(text))


def _literal(text: str) -> str:
    return text if re.fullmatch(r"0|-?[1-9][0-9]*", text) else repr(text)
