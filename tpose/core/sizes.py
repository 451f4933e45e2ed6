"""Sizes in bytes, as people write them."""

from __future__ import annotations

import re

from tpose.core.errors import UsageError, brief
from tpose.core.options import Option

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_PREFIXES = "KMGTPE"
_SIZE = re.compile(
    rf"([0-9]{{1,20}}(?:\.[0-9]{{0,20}})?|\.[0-9]{{1,20}}) ?(?:([{_PREFIXES}])(IB?|B)?|B)?"
)


def ceil_div(a: int, b: int) -> int:
    """`a / b`, rounded up."""
    return -(-a // b)


def parse_size(value: object, option: Option) -> int:
    """As in coreutils: K, M, G and KiB, MiB, GiB count in 1024s; KB, MB, GB in 1000s."""
    match = _SIZE.fullmatch(str(value).strip().upper())
    if not match:
        raise UsageError(
            f"{option(brief(value))} is not a size.", "Write it like 512M, 1.5GiB or 800MB."
        )
    number, prefix, suffix = match.groups()
    unit: int = (1000 if suffix == "B" else 1024) ** (_PREFIXES.index(prefix) + 1) if prefix else 1
    whole, _, fraction = number.partition(".")
    scale: int = 10 ** len(fraction)
    return int(whole + fraction) * unit // scale


def memory_option(nbytes: int) -> str:
    """A value for `--memory` that is at least `nbytes`."""
    return f"{ceil_div(nbytes, 16 * MIB) * 16}M"


def format_size(count: float) -> str:
    """A size to three figures, in binary units."""
    for prefix in ("", *(f"{letter}i" for letter in _PREFIXES)):
        if count < 1024 or prefix == "Ei":
            break
        count /= 1024
    return f"{count:.0f} {prefix}B" if count >= 100 else f"{count:.3g} {prefix}B"
