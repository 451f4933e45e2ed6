"""What a checkpoint's index holds: the shard of each tensor, and the size of them all.

{"metadata": {"total_size": 96}, "weight_map": {"bias": "model-00001-of-00002.safetensors", ...}}
"""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Collection
from typing import Any

from tpose.core.errors import TposeError
from tpose.core.model import ArrayInfo
from tpose.core.sizes import MIB
from tpose.storage.locations import Location
from tpose.storage.opening import open_bytes

FETCH_AGAIN = "Fetch it or save it again."
_LARGEST = 256 * MIB  # a model of 100,000 tensors has an index of 10 MiB


def read_index(location: Location) -> dict[str, Any]:
    """An index whose `weight_map` names at least one shard."""
    with contextlib.closing(open_bytes(location)) as file:
        size = file.size() or 0
        text = file.read_at(0, size) if size <= _LARGEST else b""
    with contextlib.suppress(ValueError, RecursionError, TypeError, KeyError, AttributeError):
        index: dict[str, Any] = json.loads(text)
        names = index["weight_map"].values()
        if names and all(isinstance(name, str) for name in names):
            return index
    raise TposeError(f"{location.file_label} is not a checkpoint's index.", FETCH_AGAIN)


def totals(tensors: Collection[ArrayInfo]) -> dict[str, int]:
    """The sums in an index's `metadata`."""
    return {
        "total_parameters": sum(math.prod(info.true_shape) for info in tensors),
        "total_size": sum(info.nbytes for info in tensors),
    }
