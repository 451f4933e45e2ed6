"""Turns the value that a checkpoint holds into the nodes of a dataset, and back.

    {"epoch": 3, "model": {"fc.weight": tensor}, "args": Namespace(...)}

becomes a root with the attribute `epoch`, the group `model` with the array `model/fc.weight`, and
the `Extra` node `args`, which no format can hold. A list with tensors in it is a group too, whose
members are called 0, 1 and so on.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tpose.core.errors import brief
from tpose.core.frozen import frozen
from tpose.core.model import ArrayInfo, Details, Extra, Group, Node, ancestors, join
from tpose.formats.pytorch.pickles import ORDERED_DICT, SCALARS, Call, Global

MAX_NESTING = 32
MAX_VALUES = 2_000_000  # a value that is referred to twice counts twice
_CHARACTERS_PER_VALUE = 64

_NOT_PLAIN: Any = object()


class LimitError(ValueError):
    """A checkpoint is nested too deeply, or has too many values."""


@frozen
class PickledGroup(Details):
    """What a group was in the checkpoint, so that a checkpoint can be made of it again."""

    kind: str  # "dict", "OrderedDict", "list" or "tuple"
    keys: tuple[Any, ...]  # in their order, and as numbers where they were numbers
    state: object = None  # a state dictionary's `_metadata`, with the version of each module


def nodes_of(value: object, tensor: Callable[[object], ArrayInfo | None]) -> dict[str, Node]:
    """The nodes of a checkpoint's value. `tensor` describes a value that is one."""
    walk = _Walk(tensor)
    walk.add("", value, 0)
    return walk.nodes


class _Walk:
    def __init__(self, tensor: Callable[[object], ArrayInfo | None]) -> None:
        self._tensor, self._left = tensor, MAX_VALUES
        self.nodes: dict[str, Node] = {}

    def _count(self, value: object, depth: int) -> None:
        """A small pickle can refer to one list again and again, or to a list within itself."""
        self._left -= 1 + (len(value) // _CHARACTERS_PER_VALUE if isinstance(value, str) else 0)
        if depth > MAX_NESTING:
            raise LimitError(f"it is nested more than {MAX_NESTING} deep")
        if self._left < 0:
            raise LimitError(f"it holds more than {MAX_VALUES:,} values")

    def add(self, path: str, value: object, depth: int) -> None:
        self._count(path, depth)
        if path in self.nodes:
            raise ValueError(f"two of its entries are called {brief(path)!r}")
        entries = _entries(value)
        state = value.state if isinstance(value, Call) else None
        if entries is None or not self._is_plain(state, depth, ordered=True):
            self.nodes[path] = self._tensor(value) or Extra(f"{_class_name(value)} object")
            return
        attrs: dict[str, Any] = {}
        kind = ORDERED_DICT.name if isinstance(value, Call) else type(value).__name__
        self.nodes[path] = Group(attrs, PickledGroup(kind, tuple(entries), state))
        if len(set(map(str, entries))) < len(entries):
            raise ValueError(f"two keys of {brief(path) or 'its dictionary'} are spelled alike")
        for key, item in entries.items():
            self._count(key, depth)
            if not isinstance(item, dict) and self._is_plain(item, depth + 1):
                attrs[str(key)] = item
            else:
                self.add(join(path, str(key)), item, depth + 1)

    def _is_plain(self, value: object, depth: int, *, ordered: bool = False) -> bool:
        """Whether JSON could hold a value. With `ordered`, an OrderedDict counts as a dict."""
        self._count(value, depth)
        if ordered and isinstance(value, Call) and value.state is None:
            value = value.entries if _entries(value) is not None else value
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            value = [*value, *value.values()]
        if isinstance(value, list | tuple):
            return all(self._is_plain(each, depth + 1, ordered=ordered) for each in value)
        return isinstance(value, SCALARS)


def _entries(value: object) -> dict[Any, Any] | None:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, Call) and value.function == ORDERED_DICT and not value.arguments:
        value = value.entries
    is_dict = isinstance(value, dict) and all(isinstance(key, SCALARS) for key in value)
    return value if is_dict else None  # type: ignore[return-value]


def _class_name(value: object) -> str:
    named = value.function if isinstance(value, Call) else value
    if isinstance(named, Global):
        return brief(f"{named.module}.{named.name}")
    return "pickled" if isinstance(value, Call) else type(value).__name__


def plain_attributes(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes that a checkpoint can hold, as Python's own numbers, strings and lists."""
    found = {key: _plain(value) for key, value in attrs.items()}
    return {key: value for key, value in found.items() if value is not _NOT_PLAIN}


def _plain(value: object, depth: int = 0) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufUO":
        value = value.tolist()
    if isinstance(value, list | tuple | dict) and depth < MAX_NESTING // 2:
        items = [_plain(x, depth + 1) for x in (value.values() if type(value) is dict else value)]
        if any(each is _NOT_PLAIN for each in items):
            return _NOT_PLAIN
        if isinstance(value, dict):
            return dict(zip(map(str, value), items, strict=True))
        return tuple(items) if isinstance(value, tuple) else items
    return value if type(value) in SCALARS else _NOT_PLAIN


def value_of(nodes: Mapping[str, Node], tensor: Callable[[str], Call]) -> object:
    """The value that has these groups and arrays. `tensor` makes the array at a path.

    A slash that leads to no group stays in its key, as in the flat names of safetensors.
    """
    members: dict[str, dict[str, str]] = {}
    for path in filter(None, nodes):
        above = (each for each in reversed(ancestors(path)) if isinstance(nodes.get(each), Group))
        group = next(above)
        members.setdefault(group, {})[path.removeprefix(f"{group}/") if group else path] = path

    def built(path: str) -> object:
        if not isinstance(group := nodes[path], Group):
            return tensor(path)
        items = {**group.attrs, **{key: built(at) for key, at in members.get(path, {}).items()}}
        was = PickledGroup.find(group) or PickledGroup("dict", ())
        entries = {key: items.pop(str(key)) for key in was.keys if str(key) in items} | items
        if was.kind in ("list", "tuple") and list(entries) == list(range(len(entries))):
            return (list if was.kind == "list" else tuple)(entries.values())
        is_ordered = was.kind == ORDERED_DICT.name
        return Call(ORDERED_DICT, (), entries, was.state) if is_ordered else entries

    return built("")
