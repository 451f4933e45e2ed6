"""Lets zarr-python read a `Remote`, with its deferred documents and our messages."""

from __future__ import annotations

import asyncio
from typing import Any

import zarr.abc.store


class ZarrAdapter(zarr.abc.store.Store):
    """One of our stores, as a store of zarr-python."""

    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, owner: Any) -> None:
        super().__init__(read_only=True)
        self.owner = owner

    def __eq__(self, other: object) -> bool:
        return self is other

    def _unsupported(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("zarr-python only gets values from a remote store")

    set = delete = exists = get_partial_values = list = list_dir = list_prefix = _unsupported

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        suffix, end = getattr(byte_range, "suffix", 0), getattr(byte_range, "end", None)
        start = getattr(byte_range, "start", getattr(byte_range, "offset", -suffix))
        data = await asyncio.to_thread(self.owner.get, key, start, end - start if end else None)
        return None if data is None else prototype.buffer.from_bytes(data)
