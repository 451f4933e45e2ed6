"""Lets the numba code of any program call LLVM instructions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numba import extending, types
from numba.core import cgutils


def intrinsic(result: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emitter(builder, *integers)` into a function that numba code can call."""

    def decorate(emitter: Callable[..., Any]) -> Any:
        def typed(_typing: Any, *integers: Any) -> Any:
            def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
                return emitter(builder, *cgutils.unpack_tuple(builder, args[0]))

            return result(types.StarArgTuple.from_types([types.int64] * len(integers))), generate

        return extending.intrinsic(typed)

    return decorate
