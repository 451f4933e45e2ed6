"""Parses `--dtype`, `--clip`, `--subtract` and `--divide`; `casts.py` applies them to a dataset."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np

from tpose.axes.words import from_one, token, words
from tpose.core.errors import UsageError, brief
from tpose.core.frozen import frozen, replace
from tpose.core.ml_floats import described, for_numpy, name_of
from tpose.core.numbers import is_real
from tpose.core.options import CLIP, DIVIDE, DTYPE, SUBTRACT, Option


@frozen
class Typed:
    """One `--dtype`. A bare type has no glob."""

    glob: str | None
    dtype: np.dtype[Any]
    text: str


@frozen
class Operand:
    """What to subtract or to divide by: one number, or one for each position along an axis."""

    axis: str | int | None
    numbers: tuple[float, ...]
    option: Option
    text: str


@frozen
class Values:
    """What a job does to values. The types with a glob come first."""

    types: tuple[Typed, ...]
    subtract: Operand | None
    divide: Operand | None
    clips: bool

    @property
    def operands(self) -> list[Operand]:
        """Those that are given."""
        return [each for each in (self.subtract, self.divide) if each]

    @property
    def texts(self) -> list[str]:
        """Each option that must reach some array, as the user typed it."""
        return [*(each.text for each in self.types), *(each.text for each in self.operands)]

    def only(self, texts: Container[str]) -> Values | None:
        """These of the options, or None if that leaves none."""
        a, b = (
            each if each and each.text in texts else None for each in (self.subtract, self.divide)
        )
        types = tuple(each for each in self.types if each.text in texts)
        return replace(self, types=types, subtract=a, divide=b) if types or a or b else None


def parse_values(
    dtype: Any, subtract: Any, divide: Any, *, clip: bool, one_based: bool = False
) -> Values:
    """The four options, of which at least one is given."""
    types = sorted(_types(dtype), key=lambda each: each.glob is None)
    if len(bare := [each.text for each in types if each.glob is None]) > 1:
        raise UsageError(
            f"{bare[0]} and {bare[1]} are for the same arrays.",
            f"Say which arrays one is for, as in {DTYPE('*.weight=bfloat16', quoted=True)}.",
        )
    found = Values(
        tuple(types),
        _operand(subtract, SUBTRACT, one_based),
        _operand(divide, DIVIDE, one_based),
        clip,
    )
    if not found.texts:
        raise UsageError(
            f"{CLIP if clip else DTYPE} is given, but no type to cast to.", f"Add {DTYPE('uint8')}."
        )
    return found


def _types(given: Any) -> Iterator[Typed]:
    if isinstance(given, Mapping):
        for glob, kind in given.items():
            dtype = _dtype(kind)
            yield Typed(str(glob).strip(), dtype, DTYPE(f"{glob}={name_of(dtype)}", quoted=True))
        return
    for each in given if isinstance(given, list | tuple) else [] if given is None else [given]:
        if isinstance(each, str) and "=" in each.strip().removeprefix("="):
            glob, _, kind = each.rpartition("=")
            yield from _types({glob: kind})
        else:
            dtype = _dtype(each)
            yield Typed(None, dtype, DTYPE(name_of(dtype)))


def _dtype(given: Any) -> np.dtype[Any]:
    if isinstance(given, str) or type(given).__module__ == "torch":
        given = re.sub(r"^(np|numpy|torch|jnp|ml_dtypes)\.", "", str(given).strip())
        given = given.lower() if len(given) > 3 else given  # "B" and "b" are two types
        given = for_numpy(given)
    with contextlib.suppress(TypeError, ValueError, SyntaxError, DeprecationWarning):
        dtype: np.dtype[Any] = described(np.dtype(given))
        if given is not None and (is_real(dtype) or dtype.str[1:] in ("c8", "c16")):
            return dtype if dtype.metadata is None else np.dtype(dtype.str)
    raise UsageError(
        f"{DTYPE(brief(given))} is not a type of numbers that tpose casts to.",
        "Use a name such as uint8, int16, float16, float32, bfloat16 or float8_e4m3fn.",
    )


def _operand(given: Any, option: Option, one_based: bool) -> Operand | None:
    if given is None:
        return None
    axis: Any = None
    if isinstance(given, Mapping) and len(given) == 1:
        ((axis, given),) = given.items()
    elif isinstance(given, str) and "=" in given:
        axis, _, given = given.rpartition("=")
    typed = given
    if isinstance(given, str):
        given = words(given)
    try:
        numbers = np.atleast_1d(np.asarray(given, np.float64).squeeze())
    except (TypeError, ValueError, OverflowError):
        numbers = np.empty(0)
    shown = ",".join(f"{number:g}" for number in numbers.flat[:8]) or brief(typed)
    shown = f"[{shown}{',...' * (numbers.size > 8)}]" if numbers.size > 1 else shown
    text = option(shown) if axis is None else option(f"{brief(axis)}={shown}", quoted=True)
    if numbers.ndim > 1 or not numbers.size or not np.isfinite(numbers).all():
        raise UsageError(
            f"{text} is not a finite number, or a list of those along one axis.",
            f"Write it like {option(255)} or {option('C=[0.5,0.4,0.4]', quoted=True)}.",
        )
    if option is DIVIDE and not numbers.all():
        raise UsageError(f"{text} divides by zero.", "Give 1 for values that are to stay.")
    if axis is not None:
        axis = token(str(axis).strip())
        axis = from_one(axis, text) if one_based else axis
    return Operand(axis, tuple(numbers.tolist()), option, text)
