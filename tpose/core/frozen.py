"""Frozen dataclasses that take no time to define.

`dataclass(frozen=True)` writes and compiles six methods for every class, which takes a millisecond.
The command defines some seventy such classes before it moves a byte, and that took two thirds as
long as importing NumPy. `@frozen` gives a class the same methods as closures, and compiles nothing.
The class is still a dataclass to `dataclasses.replace`, `dataclasses.fields` and type checkers.
A subclass that adds fields must use `@frozen` too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import MISSING, Field, FrozenInstanceError, dataclass, field, fields
from typing import Any, NoReturn, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen(cls: type[T]) -> type[T]:
    """As `dataclass(frozen=True)`. Every field must be an ordinary argument of `__init__`."""
    cls.__doc__ = cls.__doc__ or cls.__name__  # else `dataclass` takes long to make one up
    own: Any = dataclass(init=False, repr=False, eq=False)(cls)
    every = fields(own)
    assert all(each.init and not each.kw_only for each in every)
    compared = [each.name for each in every if each.compare]
    shown = [each.name for each in every if each.repr]

    def key(self: T) -> tuple[Any, ...]:
        return tuple(map(vars(self).get, compared))

    def equals(self: T, other: Any) -> Any:
        return key(self) == key(other) if type(other) is type(self) else NotImplemented

    def text(self: T) -> str:
        values = ", ".join(f"{name}={getattr(self, name)!r}" for name in shown)
        return f"{type(self).__qualname__}({values})"

    own.__init__ = _initialiser(cls, every)
    own.__setattr__ = own.__delattr__ = _refuse
    methods = {"__eq__": equals, "__hash__": lambda self: hash(key(self)), "__repr__": text}
    for name, method in methods.items():
        if vars(cls).get(name) is None:
            setattr(cls, name, method)
    return cls


def _initialiser(cls: type, every: Sequence[Field[Any]]) -> Callable[..., None]:
    names = dict.fromkeys(each.name for each in every).keys()
    defaults = {each.name: each.default for each in every if each.default is not MISSING}
    factories = [(f.name, f.default_factory) for f in every if f.default_factory is not MISSING]
    has_post_init = hasattr(cls, "__post_init__")

    def initialise(self: Any, /, *positional: Any, **named: Any) -> None:
        given = dict(zip(names, positional, strict=False), **named)
        state = vars(self)
        state.update(defaults, **given)
        for name, factory in factories:
            if name not in given:
                state[name] = factory()
        if len(given) != len(positional) + len(named) or state.keys() != names:
            raise TypeError(f"{cls.__qualname__} takes each of {', '.join(names)} once")
        if has_post_init:
            self.__post_init__()

    return initialise


def _refuse(_self: object, name: str, *_value: object) -> NoReturn:
    raise FrozenInstanceError(f"cannot change field {name!r}")
