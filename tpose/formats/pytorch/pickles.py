"""Reads a pickle as data, and writes such data as a pickle.

A pickle is a program: it names functions, and calls them. Here a name becomes a `Global` and a call
becomes a `Call`, which only record what was asked. Nothing is imported or run.

Python's own unpickler is not used, even with `find_class` replaced: a few bytes make it allocate
gigabytes for its memo, or overflow the stack by hashing a deeply nested key.
"""

from __future__ import annotations

import pickle
import pickletools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tpose.core.frozen import frozen

SCALARS = (type(None), bool, int, float, str)

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = {
    "INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "FLOAT", "BINFLOAT", "STRING",
    "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8",
    "BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8",
}  # fmt: skip


@frozen
class Global:
    """A class, a function or a constant that the pickle names."""

    module: str
    name: str


@dataclass(eq=False, repr=False, slots=True)
class Call:
    """The object that a call would make, with what the pickle then puts into it."""

    function: object
    arguments: tuple[Any, ...] = ()
    entries: dict[Any, Any] = field(default_factory=dict)
    state: object = None


PERSISTENT = Global("", "persistent_load")
"""The function of a reference to something outside the pickle, such as a storage."""
ORDERED_DICT = Global("collections", "OrderedDict")


def loads(data: bytes) -> object:
    """The value of a pickle. A damaged one raises ValueError or a LookupError."""
    stack: list[Any] = []
    outer: list[list[Any]] = []  # the stacks below each mark
    memo: dict[int, Any] = {}
    argument: Any
    for opcode, argument, _ in pickletools.genops(data):
        name = opcode.name
        if name in _LITERALS:
            stack.append(argument)
        elif name in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
        elif name in _CONSTANTS:
            stack.append(_CONSTANTS[name])
        elif name == "MARK":
            outer.append(stack)
            stack = []
        elif pickletools.markobject in opcode.stack_before:
            marked, stack = stack, outer.pop()
            _apply(name, marked, stack)
        elif name in ("GLOBAL", "STACK_GLOBAL"):
            parts = argument.split(" ", 1) if argument else [stack.pop(-2), stack.pop()]
            if not all(isinstance(each, str) for each in parts):
                raise ValueError("a name is not text")
            stack.append(Global(*parts))
        elif name == "STOP":
            break
        elif name not in ("PROTO", "FRAME"):
            count = len(opcode.stack_before) - (name in ("APPEND", "SETITEM", "BUILD"))
            _apply(name, [stack.pop() for _ in range(count)][::-1], stack)
    return stack.pop()


def _apply(name: str, operands: list[Any], stack: list[Any]) -> None:
    """Carry out an instruction, whose operands have been taken from the stack."""
    match name, operands:
        case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3", _:
            stack.append(tuple(operands))
        case "EMPTY_LIST" | "LIST", _:
            stack.append(operands)
        case "EMPTY_DICT", _:
            stack.append({})
        case "EMPTY_SET" | "FROZENSET", _:
            stack.append(Call(Global("builtins", "set")))
        case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX", [function, tuple(arguments), *_]:
            stack.append(Call(function, arguments))
        case "BINPERSID", [reference]:
            stack.append(Call(PERSISTENT, (reference,)))
        case "APPEND" | "APPENDS", _ if isinstance(stack[-1], list):
            stack[-1] += operands
        case "APPEND" | "APPENDS" | "ADDITEMS" | "BUILD", _ if isinstance(stack[-1], Call):
            stack[-1].state = operands[0] if name == "BUILD" else operands
        case "SETITEM" | "SETITEMS", _ if isinstance(stack[-1], dict | Call):
            entries = stack[-1].entries if isinstance(stack[-1], Call) else stack[-1]
            entries.update(zip(map(_key, operands[::2]), operands[1::2], strict=True))
        case "POP" | "POP_MARK", _:
            pass
        case _:
            raise ValueError(f"the instruction {name} is out of place")


def _key(value: object) -> object:
    """A key if it is a small scalar. Hashing any other could collide or take for ever."""
    is_huge = isinstance(value, int) and value.bit_length() > 64
    return value if isinstance(value, SCALARS) and not is_huge else Call(None)


def dumps(value: object) -> bytes:
    """A pickle of protocol 2, in the instructions that `torch.load` allows with `weights_only`."""
    return b"".join([pickle.PROTO, b"\x02", *_instructions(value), pickle.STOP])


def _instructions(value: object) -> Iterator[bytes]:
    if isinstance(value, SCALARS):
        yield pickle.dumps(value, 2)[2:-1]
    elif isinstance(value, Global):
        yield pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode()
    elif isinstance(value, tuple):
        yield from _marked(value, pickle.TUPLE)
    elif isinstance(value, list):
        yield pickle.EMPTY_LIST
        yield from _marked(value, pickle.APPENDS)
    elif isinstance(value, dict):
        yield pickle.EMPTY_DICT
        yield from _entries(value)
    elif isinstance(value, Call) and value.function == PERSISTENT:
        yield from _instructions(value.arguments[0])
        yield pickle.BINPERSID
    else:
        assert isinstance(value, Call)
        yield from _instructions(value.function)
        yield from _instructions(value.arguments)
        yield pickle.REDUCE
        yield from _entries(value.entries)
        if value.state is not None:
            yield from _instructions(value.state)
            yield pickle.BUILD


def _entries(entries: dict[Any, Any]) -> Iterator[bytes]:
    if entries:
        yield from _marked([each for pair in entries.items() for each in pair], pickle.SETITEMS)


def _marked(items: list[Any] | tuple[Any, ...], last: bytes) -> Iterator[bytes]:
    yield pickle.MARK
    for item in items:
        yield from _instructions(item)
    yield last
