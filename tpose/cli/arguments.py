"""Reads a command line by the table of options, in GNU's syntax.

click writes the help and completes words in the shell (`command.py`), but does not read the line:
to import it and parse with it takes a tenth of a short job. It would also misread `-threads` as
`-t hreads`, and `-o=a.npy` as `-o =a.npy`, and let the last of several values win.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from tpose.core.errors import UsageError, brief
from tpose.core.options import TABLE, Kind, Option

_QUESTIONS = (Option("", "help", "", "", short="-h"), Option("", "version", "", "", short="-V"))
_OPTIONS = {
    name: option for option in (*TABLE, *_QUESTIONS) for name in (option.flag, option.short) if name
}
_DASHES = "-\u2013\u2014\u2212"  # the hyphen, and what word processors turn it into


def parse(words: Sequence[str]) -> dict[str, Any] | str:
    """The `paths` and the value of each option by its keyword, or else `--help` or `--version`."""
    given: dict[str, list[str]] = {"paths": [], **{option.keyword: [] for option in TABLE}}
    for keyword, text in _pairs(iter(words)):
        if keyword not in given:
            return f"--{keyword}"
        given[keyword].append(text)
    values = {option.keyword: _value(option, given[option.keyword]) for option in TABLE}
    return {"paths": tuple(given["paths"]), **values}


def _pairs(words: Iterator[str]) -> Iterator[tuple[str, str]]:
    """Each keyword with its text: `-fa1,0 x` gives overwrite, axes with "1,0", paths with "x"."""
    for word in words:
        if word == "--":
            yield from (("paths", path) for path in words)
            return
        name, equals, text = word.partition("=")
        _check_dashes(name)
        if word == "-" or not word.startswith("-"):
            yield "paths", word
            continue
        attached = text if equals else None
        if not word.startswith("--"):
            name, rest = word[:2], word[2:]
            while not _option(name).metavar and rest[:1] not in ("", "="):
                yield _option(name).keyword, ""
                name, rest = f"-{rest[0]}", rest[1:]
            attached = rest.removeprefix("=") if rest else None
        option = _option(name)
        if not option.metavar and attached is not None:
            raise _misuse(f"{name} takes no value.")
        if option.metavar and attached is None and (attached := next(words, None)) is None:
            raise _misuse(f"{name} needs a value, as in {name} {option.metavar}.")
        yield option.keyword, attached or ""


def _check_dashes(name: str) -> None:
    bare = name.lstrip(_DASHES)
    meant = f"--{bare}" if len(bare) > 1 else f"-{bare}"
    if meant in _OPTIONS and name not in (bare, meant):
        raise _misuse(f"{name} is no option: write {meant}, with plain hyphens.")


def _option(name: str) -> Option:
    if name in _OPTIONS:
        return _OPTIONS[name]
    from difflib import get_close_matches

    close = get_close_matches(name, [each for each in _OPTIONS if each.startswith("--")])
    hint = f" Did you mean {' or '.join(close)}?" if close else ""
    raise _misuse(f"{brief(name)} is no option.{hint}")


def _value(option: Option, texts: list[str]) -> Any:
    if not option.metavar:
        return bool(texts)
    if option.kind is Kind.REPEATED:
        return tuple(texts)
    if not texts:
        return None
    if option.kind is Kind.EXTENTS and all("=" in text for text in texts):
        return ",".join(texts)  # named extents add up, as in ncpdq
    if len(texts) > 1:
        raise _misuse(f"{option.flag} takes one value, and is given {len(texts)}.")
    try:
        return int(texts[0]) if option.kind is Kind.NUMBER else texts[0]
    except ValueError:
        raise _misuse(f"{option.flag} takes an integer, not '{brief(texts[0])}'.") from None


def _misuse(cause: str) -> UsageError:
    return UsageError(cause, "See tpose --help.")
