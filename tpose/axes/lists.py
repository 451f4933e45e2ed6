"""Reads the positions of `--slice '0=[3,1,2]'` and `--slice 0=@map.npy`, and of a Python list.

A text file is taken as programs save one: with a byte order mark, comments, a heading, quotes or
brackets, and with whole numbers written like `3.000e+00`.
"""

from __future__ import annotations

import io
import itertools
import math
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import field
from typing import IO, Any

import numpy as np

from tpose.axes.words import normalised
from tpose.core.box import Array
from tpose.core.errors import UsageError, brief, os_errors
from tpose.core.frozen import frozen, replace
from tpose.core.options import MEMORY, RANGE
from tpose.core.positions import Picked, positions_of
from tpose.core.sizes import MIB, format_size, memory_option

BYTES_PER_POSITION = 24
"""Of the cap: the list, the copy that reading or checking it takes, and the rest of the process."""

_SEPARATORS = str.maketrans(dict.fromkeys(",;[](){}\"'", " "))
_COMMENT = re.compile(r"[#%].*")
_TWO_ON_A_LINE = re.compile(r"\S[^\S\n]+\S")
_TRUTHS = {"true": True, "false": False}


@frozen
class Listing:
    """Positions as they were given: they may count from the end, or lie beyond their axis."""

    positions: range | Picked
    mask_length: int | None = None  # if they are the places where a mask is true
    may_be_mask: bool = False  # whether a file has only the numbers 0 and 1
    path: str | None = field(default=None, compare=False, repr=False)  # of the file that has them


def check_room(count: int, memory: int, text: str) -> None:
    """Refuse a list that the memory cap cannot hold."""
    if count * BYTES_PER_POSITION > memory:
        enough = memory_option(2 * count * BYTES_PER_POSITION)
        raise UsageError(
            f"{text} lists at least {count:,} positions, which is more than a memory cap of "
            f"{format_size(memory)} holds.",
            f"Use {MEMORY(enough)} or more.",
        )


def from_text(inner: str, text: str, memory: int) -> Listing:
    """The list whose brackets hold `inner`. Messages show the option as `text`."""
    return _collected(
        [_numbers(normalised(inner).translate(_SEPARATORS).split(), text)], text, memory
    )


def from_object(given: Any, text: str, memory: int) -> Listing:
    """A list, an array or a `range` of whole numbers, or of booleans."""
    check_room(len(given) * isinstance(given, range), memory, text)
    try:
        values = np.asarray(given)
    except (ValueError, TypeError):
        values = np.empty((2, 2))
    _check_array(values.shape, values.dtype, text)
    flat = values.reshape(-1)
    return _collected((flat[at : at + MIB] for at in range(0, len(flat), MIB)), text, memory)


def from_file(path: str, text: str, memory: int) -> Listing:
    """A `.npy` file or a text file, whatever its name. It is read once, so it may be a pipe."""
    found = os.path.expanduser(path)
    with os_errors(f"read the list {path}"), open(found, "rb") as file:
        start = file.peek(8)[:64]
        if start.startswith(np.lib.format.MAGIC_PREFIX):
            blocks = _npy_blocks(file, text)
        else:
            is_wide = start[:2] in (b"\xff\xfe", b"\xfe\xff")
            if not is_wide and re.search(rb"[\0-\x08]|^MATLAB ", start):
                raise UsageError(
                    f"{text} names a file that is neither .npy nor text.",
                    "Save the positions with numpy.save, or as text with one number a line.",
                )
            encoding = "utf-16" if is_wide else "utf-8-sig"
            blocks = _text_blocks(io.TextIOWrapper(file, encoding, "replace"), text)
        return replace(_collected(blocks, text, memory, is_file=True), path=found)


def _check_array(shape: tuple[int, ...], dtype: np.dtype[Any], text: str) -> None:
    """A row or a column, as MATLAB saves a list, will do."""
    if (
        dtype.kind not in "biuf"
        or sum(length != 1 for length in shape) > 1
        or min(shape, default=0) < 0
    ):
        raise UsageError(
            f"{text} is no list of whole numbers or booleans, with one axis.",
            f"Give positions, as in [3,1,2], or a mask; to select by value or name, use {RANGE}.",
        )


def _npy_blocks(file: IO[bytes], text: str) -> Iterator[Array]:
    damaged = UsageError(f"{text} names a damaged .npy file.", "Save it again.")
    try:
        is_first = np.lib.format.read_magic(file) == (1, 0)
        read = (
            np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
        )
        shape, _, dtype = read(file)
    except Exception:  # NumPy parses the header as Python, which fails in many ways
        raise damaged from None
    _check_array(shape, dtype, text)
    for start in range(0, count := math.prod(shape), MIB):
        nbytes = min(MIB, count - start) * dtype.itemsize
        if len(data := file.read(nbytes)) < nbytes:
            raise damaged
        yield np.frombuffer(data, dtype)


def _text_blocks(file: IO[str], text: str) -> Iterator[Array]:
    """Several numbers may share a line only if that is the only line, or within brackets."""
    lines, is_table, is_bracketed, rest = 0, False, False, ""
    for number, block in enumerate(itertools.chain(iter(lambda: file.read(MIB // 4), ""), ["\n"])):
        # A block ends with a line or, where the file is one long line, with a number.
        block = rest + block
        end = block.rfind("\n") + 1 or (len(block) > MIB // 8 and max(map(block.rfind, " ,")) + 1)
        block, rest = normalised(_COMMENT.sub("", block[:end])), block[end:]
        if len(rest) > MIB:
            _numbers([rest], text)
        is_bracketed |= not lines and block.startswith(("[", "(", "{"))
        block = block.translate(_SEPARATORS).strip()
        first, _, later = block.partition("\n")
        if not number and later and not any(map(_is_item, first.split())):  # a heading
            block = later.strip()
        lines += bool(block) * ((not lines) + ("\n" in block))
        is_table |= _TWO_ON_A_LINE.search(block) is not None
        if is_table and lines > 1 and not is_bracketed:
            raise UsageError(
                f"{text} names a table with several columns.",
                "Keep only the column of the positions; in pandas, save it with index=False.",
            )
        yield _numbers(block.split(), text)


def _is_item(word: str) -> bool:
    return word.lower() in _TRUTHS or re.match(r"[-+]?\.?[0-9]", word) is not None


def _numbers(words: list[str], text: str) -> Array:
    try:
        if words and words[0].lower() in _TRUTHS:
            return np.array([_TRUTHS[word.lower()] for word in words])
        return np.array(words, float)
    except (ValueError, KeyError) as error:
        word = str(error).rpartition(": ")[2].strip("'")
        raise _no_position(word, text) from None


def _no_position(item: object, text: str) -> UsageError:
    return UsageError(
        f"{text} has {brief(str(item))!r}, which is no position.",
        f"List whole numbers, or True and False for a mask; for values and names, use {RANGE}.",
    )


def _collected(
    blocks: Iterable[Array], text: str, memory: int, *, is_file: bool = False
) -> Listing:
    found, seen, count, is_mask = [np.empty(0, np.int64)], 0, 0, False
    for block in filter(len, blocks):
        if seen and is_mask != (block.dtype == bool):
            raise _no_position(block[0], text)
        if is_mask := block.dtype == bool:
            found.append(np.flatnonzero(block) + seen)
        else:
            numbers = block.astype(float)  # exact up to the limit below
            if (is_wrong := ~(abs(numbers) < 2**53) | (numbers != np.floor(numbers))).any():
                raise _no_position(block[is_wrong.argmax()], text)
            found.append(block.astype(np.int64))
        seen, count = seen + len(block), count + len(found[-1])
        check_room(count, memory, text)
    if not count:
        raise UsageError(f"{text} selects nothing.", "List at least one position.")
    numbers = np.concatenate(found)
    may_be_mask = is_file and not is_mask and count > 3 and 0 <= numbers.min() <= numbers.max() <= 1
    return Listing(positions_of(numbers), seen if is_mask else None, bool(may_be_mask))
