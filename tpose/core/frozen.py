"""Frozen dataclasses that take no time to define.

`dataclass(frozen=True)` writes and compiles six methods for every class, which takes a millisecond.
The command defines some seventy such classes before it moves a byte, and that took two thirds as
long as importing NumPy. `@frozen` gives a class the same methods as closures, and compiles only
`__init__`, once many instances have been made. The class is still a dataclass to
`dataclasses.fields` and type checkers. A subclass that adds fields must use `@frozen` too, and
`replace` makes a changed copy.

A `NamedTuple` takes three times as long to define. Use one only for a record that is unpacked,
sorted, or made and hashed for each piece of a job.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import MISSING, Field, FrozenInstanceError, dataclass, field, fields
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, cast, dataclass_transform

T = TypeVar("T")
_FEW = 30  # instances; compiling `__init__` takes as long as it saves on so many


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
        if type(other) is not type(self):
            return NotImplemented
        return self is other or key(self) == key(other)

    def text(self: T) -> str:
        values = ", ".join(f"{name}={getattr(self, name)!r}" for name in shown)
        return f"{type(self).__qualname__}({values})"

    calls = itertools.count()

    def initialise(self: T, /, *positional: Any, **named: Any) -> None:
        if next(calls) < _FEW and (state := _bound(every, positional, named)) is not None:
            vars(self).update(state)
            if hasattr(cls, "__post_init__"):
                cast(Any, self).__post_init__()
        else:  # wrong arguments come here too, to get Python's own message
            own.__init__ = _initialiser(cls, every)
            own.__init__(self, *positional, **named)

    if "__init__" not in vars(cls):
        own.__init__ = initialise
    own.__setattr__ = own.__delattr__ = _refuse
    methods = {"__eq__": equals, "__hash__": lambda self: hash(key(self)), "__repr__": text}
    for name, method in methods.items():
        if vars(cls).get(name) is None:
            setattr(cls, name, method)
    return cls


if TYPE_CHECKING:  # type checkers know the fields only for the function of this name
    from dataclasses import replace as replace
else:

    def replace(record, /, **changes):
        """As `dataclasses.replace`, in half the time, for code that runs for each of many files."""
        state, names = record.__dict__, record.__dataclass_fields__
        if state.keys() != names.keys():  # a cached property is kept there too
            state = {name: value for name, value in state.items() if name in names}
        return type(record)(**(state | changes))


def _bound(
    every: Sequence[Field[Any]], positional: Sequence[Any], named: dict[str, Any]
) -> dict[str, Any] | None:
    """The value of each field, or None if the arguments do not fit."""
    state, left = dict(zip((each.name for each in every), positional, strict=False)), dict(named)
    for each in every[len(positional) :]:
        value = left.pop(each.name, each.default)
        if value is MISSING:
            if each.default_factory is MISSING:
                return None
            value = cast(Any, each).default_factory()
        state[each.name] = value
    return None if left or len(positional) > len(every) else state


def _initialiser(cls: type, every: Sequence[Field[Any]]) -> Callable[..., None]:
    """An `__init__` that names each field, since one with `**named` takes five times as long."""
    scope: dict[str, Any] = {"MISSING": MISSING, "fields": {each.name: each for each in every}}
    parameters, body = ["self", "/"], ["_state = self.__dict__"]
    for each in every:
        name = value = each.name
        is_required = each.default is MISSING and each.default_factory is MISSING
        parameters.append(name if is_required else f"{name}=fields['{name}'].default")
        if each.default_factory is not MISSING:
            scope[f"_new_{name}"] = each.default_factory
            value = f"_new_{name}() if {name} is MISSING else {name}"
        body.append(f"_state['{name}'] = {value}")
    if hasattr(cls, "__post_init__"):
        body.append("self.__post_init__()")
    exec(f"def __init__({', '.join(parameters)}): {'; '.join(body)}", scope)
    made: Callable[..., None] = scope["__init__"]
    made.__qualname__ = f"{cls.__qualname__}.__init__"
    return made


def _refuse(_self: object, name: str, *_value: object) -> NoReturn:
    raise FrozenInstanceError(f"cannot change field {name!r}")
