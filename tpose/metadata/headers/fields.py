"""A header with fixed fields, each of which becomes one attribute, such as `nifti_sform`."""

from __future__ import annotations

import dataclasses
import functools
import typing
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

import numpy as np

from tpose.core.box import Shape
from tpose.core.encoding import decode_field
from tpose.core.frozen import frozen, replace
from tpose.core.model import ArrayInfo
from tpose.core.placement import Placement, Sampling

_SAME_SIZE = 1e-5  # relative; headers hold float32


@frozen
class Header(ABC):
    """A field that has its default value gives no attribute."""

    PREFIX: ClassVar[str]
    RANK: ClassVar[int]  # how many axes the header describes, whether or not the array has them

    # For each axis of the array, the header's axis that it is, counted from 1; 0 for any other.
    axes: tuple[int, ...] = ()
    # The array that the header describes. It differs from the array's own after a join.
    shape: Shape = ()

    @classmethod
    def keys(cls) -> list[str]:
        """The names of all attributes that a header may have."""
        return [cls.PREFIX + field.name for field in dataclasses.fields(cls)]

    @classmethod
    def find(cls, info: ArrayInfo) -> Self | None:
        """The header in an array's attributes, or None if there is none or it is malformed."""
        if f"{cls.PREFIX}axes" not in info.attrs:
            return None
        try:
            found = cls(
                **{
                    field.name: _parsed(info.attrs[key], _type_hints(cls)[field.name], field)
                    for field in dataclasses.fields(cls)
                    if (key := cls.PREFIX + field.name) in info.attrs
                }
            )
            found.check()
        except (ValueError, TypeError, OverflowError):
            return None
        stacked = info.ndim - len(found.axes)  # a stack has new first axes
        if stacked < 0:
            return None
        return replace(found, axes=(0,) * stacked + found.axes, shape=(1,) * stacked + found.shape)

    def check(self) -> None:
        """Raise a ValueError if the fields contradict each other."""
        used = [number for number in self.axes if number]
        valid = len(set(used)) == len(used) and all(0 < n <= self.RANK for n in used)
        if not valid or len(self.shape) != len(self.axes):
            raise ValueError("the axes do not fit the header")

    def attributes(self) -> dict[str, Any]:
        """The header as numbers, text and lists, which HDF5 and JSON both hold."""
        return {
            self.PREFIX + field.name: np.array(value, object).tolist()
            for field in dataclasses.fields(self)
            if (value := getattr(self, field.name)) != field.default
        }

    @abstractmethod
    def placement(self) -> Placement | None:
        """Where the header says that the values lie."""


def same_size(given: Sampling, own: Sampling | None) -> bool:
    """Whether two samplings have steps of one length, whatever their directions and units."""
    if own is None:
        return False
    converted = given.converted(own.unit) if given.unit and own.unit else given
    if converted is None or (given.unit and not own.unit):
        return False
    return abs(abs(converted.step) - abs(own.step)) <= _SAME_SIZE * abs(own.step)


def number(value: Any) -> float:
    """A header's number in its shortest spelling, 2.2 and not 2.2000000477; 0 if not finite."""
    return float(str(value)) if np.isfinite(value) else 0.0


def text(value: bytes) -> str:
    """A header's text, up to its first NUL. Latin-1 gives every byte back unchanged."""
    return decode_field(value.partition(b"\0")[0])


def as_tuples(values: Any) -> Any:
    """An array or a list as nested tuples."""
    values = values.tolist() if isinstance(values, np.ndarray) else values
    return tuple(map(as_tuples, values)) if isinstance(values, list) else values


_type_hints = functools.cache(typing.get_type_hints)


def _parsed(value: Any, hint: Any, field: dataclasses.Field[Any]) -> Any:
    """netCDF flattens a matrix, and gives a list of one item as that item."""
    while arguments := typing.get_args(hint):
        hint = arguments[0]
    items = np.array(value, object).ravel().tolist()
    items = [text(item) if isinstance(item, bytes) else item for item in items]
    if any(isinstance(item, str) != (hint is str) for item in items):
        raise TypeError(f"{field.name} has the wrong type")
    if hint is not str and not all(abs(item) < 1e300 for item in items):
        raise ValueError(f"{field.name} is not finite")
    shape = -1 if field.default == () else np.shape(typing.cast(Any, field.default))
    return as_tuples(np.array(list(map(hint, items)), object).reshape(shape))
