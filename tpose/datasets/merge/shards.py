"""A checkpoint's index, such as `model.safetensors.index.json`, as one dataset of its shards."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tpose.core.errors import TposeError, brief, listing
from tpose.core.frozen import replace
from tpose.core.model import join
from tpose.datasets.merge.agreement import check_merged
from tpose.datasets.merge.index import FETCH_AGAIN, read_index
from tpose.datasets.merge.source import merged
from tpose.formats.base import Source, scoped
from tpose.storage.fetching import visited
from tpose.storage.identity import Footprint, Role
from tpose.storage.locations import Location


def open_shards(index: Location, open_one: Callable[[Location], Source]) -> Source:
    """The tensors of all the shards that an index lists."""
    shard_of: dict[str, str] = read_index(index)["weight_map"]
    names = sorted(set(shard_of.values()))
    shards = [_beside(index, name) for name in names]

    def check(sources: Sequence[Source]) -> None:
        held = {name: each.dataset.arrays for name, each in zip(names, sources, strict=True)}
        if lacking := [path for path, name in shard_of.items() if path not in held[name]]:
            raise TposeError(
                f"{index.file_label} lists tensors that their shards lack: {listing(lacking, 3)}.",
                "Fetch the index and the shards again, from one revision.",
            )
        check_merged(sources, lambda _: None, (), like_first=False)

    whole = merged(visited(index, open_one, shards), check)
    try:
        dataset = scoped(whole.dataset, index)
    except BaseException:
        whole.close()
        raise
    top, own = index.name or "", Footprint.of(index.file_label, Role.PART)

    def path(name: str) -> str:
        return next(p for p in (join(top, name), top, f"/{top}") if p in whole.dataset.arrays)

    return replace(
        whole,
        location=index,
        dataset=dataset,
        array=lambda name: whole.array(path(name)),
        stored_bytes=lambda name: whole.stored_bytes(path(name)),
        footprints=lambda: (own, *whole.footprints()),
        narrow=lambda _: None,
        joined_with=None,
    )


def _beside(index: Location, name: str) -> Location:
    """A shard may be a link to elsewhere, as in a hub's cache, but its name may not lead there."""
    if not name.isprintable() or (shard := index.beside(name)) is None:
        raise TposeError(
            f"{index.file_label} names the shard {brief(name)!r}, which is not within its folder.",
            FETCH_AGAIN,
        )
    return shard
