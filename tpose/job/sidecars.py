"""Decides which files a job writes beside its target, and which it may replace or remove there."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from tpose import formats
from tpose.core.errors import TposeError, Warn, listing, os_errors
from tpose.core.frozen import frozen, replace
from tpose.core.model import ArrayInfo
from tpose.core.sidecar import Sidecar
from tpose.engine.transfer import Transfer
from tpose.formats.base import Reading, Source
from tpose.formats.sidecars import KINDS, find, stored_page
from tpose.job.overlap import OverlapError
from tpose.job.target import Target
from tpose.publish.replacing import check_writable, in_the_way
from tpose.storage.identity import Footprint, Role


@frozen
class TargetSidecars:
    """The sidecars of a target."""

    files: tuple[Sidecar, ...] = ()
    incomplete: tuple[str, ...] = ()  # the patterns of those that have lost a part of their content


def follow_sidecars(
    source: Source,
    target: Target,
    arrays: Sequence[Transfer],
    intended: dict[str, ArrayInfo],
    warn: Warn,
) -> TargetSidecars:
    """Rewrite the source's sidecars for the target, and name each that is left out."""
    if source.dataset.format not in KINDS and source.joined_with is None:
        return TargetSidecars()  # a file of many arrays has as many footprints
    unused = {each.path: None for each in source.footprints() if each.role is Role.SIDECAR}
    if not unused:
        return TargetSidecars()
    from tpose.metadata.sidecars.convention import IN_PLACEMENT, followed
    from tpose.metadata.sidecars.following import CannotFollowError, Following

    files, incomplete, left_out = [], [], dict[str, list[str]]()
    for array in arrays:
        for sidecar in array.source.sidecars:
            for each in (sidecar, *(part for part, _ in sidecar.parts if part)):
                unused.pop(each.path, None)
            result = intended.get(array.target_name) or array.axes.apply(array.source)
            result = replace(result, changed=str(array.step)) if array.step else result
            try:
                if sidecar.pattern in target.sidecars and array is arrays[0]:
                    page = stored_page(array.target) if sidecar.kind in IN_PLACEMENT else None
                    job = Following(sidecar, array.source, array.axes, result, page)
                    files.append(followed(job))
                    if job.lost:
                        incomplete.append(sidecar.pattern)
                        lost = listing(job.lost, 40)
                        warn(f"{lost} of {sidecar.path}: left out, since no longer true.")
                elif not (sidecar.kind in IN_PLACEMENT and _is_on_map(array.source)):
                    raise CannotFollowError(f"readers of {target.label} look for no such file")
            except CannotFollowError as reason:
                left_out.setdefault(str(reason), []).append(sidecar.path)
    if unused:
        left_out["the job cannot tell which part of the result is described"] = list(unused)
    for cause, paths in left_out.items():
        warn(f"{listing(paths)}: left out, since {cause}.")
    return TargetSidecars(tuple(files), tuple(incomplete))


def _is_on_map(info: ArrayInfo) -> bool:
    return bool(info.placement and info.placement.in_frame("map"))


def sidecar_changes(
    beside: TargetSidecars,
    target: Target,
    info: ArrayInfo,
    read: Iterable[Footprint],
    *,
    overwrite: bool,
    warn: Warn,
) -> dict[str, Sidecar | None]:
    """By pattern, each file to write beside the target, or None for an old one that must go.

    `info` is the target's first array, and `read` has all that the job reads.
    """
    paths, wanted = target.sidecars, {each.pattern: each for each in beside.files}
    present = {pattern for pattern, path in paths.items() if os.path.lexists(path)}
    found: dict[str, Sidecar | None] = {
        pattern: each
        for pattern, each in wanted.items()
        if pattern not in present or not _is_at(each, paths[pattern])
    }
    if not present:
        return found
    roles = {each.identity: each.role for each in read}
    is_in_place = roles.get(Footprint.of(target.path).identity) is Role.WHOLE
    stale = [each for each in _describing(target, info) if each not in wanted]
    for pattern in (each for each in (*found, *stale) if each in present):
        path = paths[pattern]
        if role := roles.get(Footprint.of(path).identity):
            is_whole = pattern in wanted and pattern not in beside.incomplete
            if not (is_in_place and is_whole and role is Role.SIDECAR):
                raise OverlapError(
                    f"{path} belongs to the source, and would not be true of {target.label}.",
                    "Choose a target with another name before the suffix, or in another folder.",
                )
        if pattern in wanted or target.exists:
            _check_replacement(path, overwrite)
    if stale and target.exists:
        found |= dict.fromkeys(stale)
        warn(f"{listing([paths[n] for n in stale])}: removed with the old {target.label}.")
    elif stale:
        warn(
            f"{listing([paths[n] for n in stale])}: not written by this job, but readers will take "
            f"it to describe {target.label}."
        )
    return found


def _describing(target: Target, info: ArrayInfo) -> list[str]:
    """The patterns of the files that describe the old target, or would seem to describe the new."""
    found = list(find(target.format.name, target.location.path, info))
    with contextlib.suppress(TposeError):  # there may be no old target, or a damaged one
        old = formats.open_source(replace(target.location, name=None), Reading())
        with contextlib.closing(old):
            found += [each for array in old.dataset.arrays.values() for each in array.sidecars]
    return list(dict.fromkeys(each.pattern for each in found if each.pattern in target.sidecars))


def _is_at(sidecar: Sidecar, path: str) -> bool:
    """Whether the file at `path` has this content already."""
    if not os.path.isfile(path):
        return False
    with os_errors(f"read {path}"):
        if sidecar.content is None:
            import filecmp

            return not sidecar.url and filecmp.cmp(sidecar.path, path, shallow=False)
        is_as_long = os.path.getsize(path) == len(sidecar.content)
        return is_as_long and Path(path).read_bytes() == sidecar.content


def _check_replacement(path: str, overwrite: bool) -> None:
    if os.path.isdir(path):
        raise TposeError(
            f"{path} is a folder, and tpose does not remove it.", "Choose another target."
        )
    if not overwrite:
        raise in_the_way(path, path)
    check_writable(path)
