"""What an append writes: a copy of a file with the new steps, or only the tails of a store."""

from __future__ import annotations

from tpose.axes.axis_map import AxisMap
from tpose.axes.parse import KEEP
from tpose.core.box import Box
from tpose.core.errors import MissingError, TposeError, UsageError, listing
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, Dataset
from tpose.core.options import APPEND, CONCAT, DRY_RUN
from tpose.datasets.append.checks import anew
from tpose.datasets.append.sources import Append, Appending, Extended
from tpose.datasets.request import Request
from tpose.datasets.select.result import select
from tpose.datasets.sources import Sources
from tpose.engine.transfer import Transfer
from tpose.formats.base import Losses, Source, StoreFormat
from tpose.job.options import Options
from tpose.job.overlap import refuse_read_targets
from tpose.job.target import Target
from tpose.publish.growth import GrowthStaging
from tpose.storage.bucket.clients import scheme_of
from tpose.storage.options import Storage


def appending(new: Sources, targets: list[Target], options: Options) -> tuple[Sources, Request]:
    """The sources and the request of a job that writes the target and the new sources as one."""
    target, request = targets[0], options.request
    # Only S3 can be told to replace a file if no other run has. A store grows by renames.
    is_on_s3 = target.is_uploaded and not target.pair and scheme_of(target.location) == "s3"
    is_out_of_reach = target.piped or (target.location.is_remote and not is_on_s3)
    if len(targets) > 1 or is_out_of_reach or target.format.headerless:
        raise UsageError(
            f"{APPEND} needs one local file or store, or one file on S3, that describes its "
            f"arrays, which {target.label} is not.",
            f"Join it and the sources into a new target, with {CONCAT}.",
        )
    if given := request.storage.given:
        raise UsageError(
            f"{given[0]} does not apply to {APPEND}, since {target.label} stays stored as it is.",
            "Leave it out.",
        )
    if not target.exists:
        raise MissingError(
            f"{target.label} does not exist, so nothing can be appended to it.",
            f"Make it first, with {CONCAT} in place of {APPEND}.",
            target.location.path,
        )
    assert options.append is not None
    append = Append(new, request, options.append, target.location, target.format, options.overwrite)
    return Appending.of(append), Request(KEEP, Storage())


def recover(target: Target, *, writes: bool) -> None:
    """Undo an append that was killed while it changed the shapes of a store."""
    if target.is_uploaded:
        return
    staging = GrowthStaging(target.path, target.label)
    if writes:
        staging.recover()
    elif staging.was_interrupted:
        raise TposeError(
            f"an append to {target.label} is under way, or was interrupted.",
            f"Run that command again, without {DRY_RUN}.",
        )


def guard_append(source: Source, target: Target) -> None:
    """Refuse an append whose new steps come from the target itself."""
    assert isinstance(source, Extended)
    refuse_read_targets(source.new.footprints(), target.files)


def check_copy(source: Source, lost: list[str], *, has_every_array: bool) -> None:
    """Refuse to replace a file with a copy that lacks anything of it."""
    assert isinstance(source, Extended)
    if reasons := [*source.old.warnings, *lost, *["some arrays"] * (not has_every_array)]:
        raise TposeError(
            f"a copy of {source.old.label} would not keep all of it: "
            f"{listing([each.rstrip('.') for each in reasons], 3)}.",
            anew(source.old.label),
        )


def tails(
    source: Source, sources: Sources, target: Target, request: Request
) -> tuple[Target, Dataset, tuple[Transfer, ...]]:
    """For a store: the target that grows, the dataset of the tails, and how each is moved."""
    assert isinstance(source, Extended)
    assert isinstance(target.format, StoreFormat)
    old, location = source.old, target.location
    check_copy(source, [], has_every_array=True)
    before, after = (
        select(each, sources, request, target.format, location, Losses([], lambda _: None)).dataset
        for each in (old, source)
    )
    arrays = source.dataset.arrays
    boxes = {
        p: _tail(i, arrays[p]) for p, i in old.dataset.arrays.items() if i.shape != arrays[p].shape
    }
    dataset, keys, growth = target.format.grown(target.path, old.dataset, boxes, before, after)
    transfers = []
    for path, box in boxes.items():
        info, key = arrays[path], keys[path]
        taken = AxisMap.selecting(info.shape, info.names, [range(s.start, s.stop) for s in box])
        tail = replace(dataset.arrays[key], item_bytes=after.arrays.get(key, info).item_bytes)
        transfers.append(Transfer(path, key, info, tail, taken))
    return (
        replace(target, location=replace(location, name=None), growth=growth),
        dataset,
        tuple(transfers),
    )


def _tail(old: ArrayInfo, whole: ArrayInfo) -> Box:
    """The new steps, and before them the old ones that share a chunk or a shard with the first."""
    sides = zip(old.shape, whole.shape, old.shards or old.chunks or old.shape, strict=True)
    return tuple(slice(0 if a == b else a - a % size, b) for a, b, size in sides)
