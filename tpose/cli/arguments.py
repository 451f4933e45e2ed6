"""Reads a command line by the table of options, in GNU's syntax.

click writes the help and completes words in the shell (`command.py`), but getopt reads the line,
since to import click and parse with it takes a tenth of a short job.
"""

from __future__ import annotations

import getopt
import os
from collections.abc import Sequence
from typing import Any

from tpose.core.errors import UsageError, brief
from tpose.core.options import TABLE, Kind, Option

_QUESTIONS = (Option("", "help", "", "", short="-h"), Option("", "version", "", "", short="-V"))
_ALL = (*TABLE, *_QUESTIONS)
_OPTIONS = {name: option for option in _ALL for name in (option.flag, option.short) if name}
_DASHES = "-\u2013\u2014\u2212"  # the hyphen, and what word processors turn it into


def parse(words: Sequence[str]) -> dict[str, Any] | str:
    """The `paths` and the value of each option by its keyword, or else `--help` or `--version`."""
    _check_spelling(words)
    short = "".join(each.short[1] + ":" * bool(each.metavar) for each in _ALL if each.short)
    long = [each.flag[2:] + "=" * bool(each.metavar) for each in _ALL]
    os.environ.pop("POSIXLY_CORRECT", None)  # getopt would take a `--dry-run` at the end for a path
    try:
        pairs, paths = getopt.gnu_getopt(list(words), short, long)
    except getopt.GetoptError as error:
        raise _wrong_arity("-" * min(2, len(error.opt)) + error.opt) from None
    given: dict[str, list[str]] = {option.keyword: [] for option in TABLE}
    for name, text in pairs:
        if (option := _OPTIONS[name]) in _QUESTIONS:
            return option.flag
        # People write `-o=a.npy` as they write `--output=a.npy`.
        given[option.keyword].append(text.removeprefix("=") if name == option.short else text)
    values = {option.keyword: _value(option, given[option.keyword]) for option in TABLE}
    return {"paths": tuple(paths), **values}


def _check_spelling(words: Sequence[str]) -> None:
    """Refuse `-threads`, which getopt reads as `-t hreads`, and abbreviations such as `--thr`."""
    for before, word in zip(["", *words], words, strict=False):
        name = word.partition("=")[0]
        if before in _OPTIONS and _OPTIONS[before].metavar:
            # getopt would take `--dry-run` as the glob of `--exclude --dry-run`, and run the job.
            if name.startswith("--") and name in _OPTIONS:
                raise _wrong_arity(before)
            continue
        if word == "--":
            return
        bare = name.lstrip(_DASHES)
        meant = f"--{bare}" if len(bare) > 1 else f"-{bare}"
        if meant in _OPTIONS and name not in (bare, meant):
            raise _misuse(f"{name} is no option: write {meant}, with plain hyphens.")
        if name.startswith("--"):
            _option(name)


def _wrong_arity(name: str) -> UsageError:
    metavar = _option(name).metavar
    lack = f"needs a value, as in {name} {metavar}" if metavar else "takes no value"
    return _misuse(f"{name} {lack}.")


def _option(name: str) -> Option:
    if name in _OPTIONS:
        return _OPTIONS[name]
    from difflib import get_close_matches

    # The hyphens count as a likeness too, so a lower cutoff would offer --merge for --mean.
    flags = [each.flag for each in _ALL]
    close = [each for each in flags if each.startswith(name) and len(name) > 3]
    close = close or get_close_matches(name, flags, cutoff=0.8)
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
