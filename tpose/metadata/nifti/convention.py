"""Makes a NIfTI header follow the axes, so that every voxel keeps its place in the world.

If new index `i` of an axis reads old index `s + k * i`, each affine A becomes A @ M, where
M[old, new] = k and M[old, 3] = s. The attributes are defined in `metadata/nifti/fields.py`.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tpose.axes.axis_map import AxisMap
from tpose.core.errors import Warn, listing
from tpose.core.model import ArrayInfo, Dataset, Node
from tpose.metadata.headers.convention import HeaderConvention, regrouped
from tpose.metadata.headers.fields import with_item
from tpose.metadata.nifti.fields import CIFTI_EXTENSION, SIDECARS, SPACE, TIME, NiftiHeader
from tpose.metadata.protocol import Change

_COMMENT_EXTENSION = 6
_GRID_EXTENSIONS = {4: "AFNI", CIFTI_EXTENSION: "CIFTI"}  # these hold a grid of their own
_DIRECTED_INTENTS = (1004, 1005, 1006, 1007, 1008, 1010)  # matrices, vectors, points, quaternions
_MIRRORED_SLICE_CODES = {1: 2, 2: 1, 3: 4, 4: 3, 5: 6, 6: 5}
_BLANK = NiftiHeader()


class Nifti(HeaderConvention[NiftiHeader]):
    kind = NiftiHeader

    def follow(self, change: Change, target: Dataset) -> Dataset:
        target = super().follow(change, target)
        changed: dict[str, Node] = {}
        for path, axis_map in change.axis_maps.items():
            if sidecars := change.source.arrays[path].attrs.get(SIDECARS):
                change.settle(path, [SIDECARS])
                array = target.arrays[change.paths[path]]
                attrs = {key: value for key, value in array.attrs.items() if key != SIDECARS}
                changed[change.paths[path]] = replace(array, attrs=attrs)
                if axis_map.changes:
                    change.warn(
                        f"{listing(list(sidecars))} beside the source may describe its axes, "
                        "and must be adjusted for the result."
                    )
        return target.updated(changed)

    def followed(
        self, header: NiftiHeader, info: ArrayInfo, axis_map: AxisMap, warn: Warn
    ) -> NiftiHeader:
        lost = regrouped(header.axes, axis_map)
        positions = axis_map.positions(info.shape)
        taken = {n: each for n, each in zip(header.axes, positions, strict=True) if n}
        header = _with_slice_timing(header, info, taken, bool(lost & set(SPACE)), warn)
        if axis_map.changes:
            header = _with_extensions(header, warn)
        axes = axis_map.follow(header.axes, 0)
        if lost & set(SPACE):
            warn("a spatial axis is split or merged, so the sform and the qform are left out.")
            header, axes = _without_space(header), (0,) * len(axes)
        else:
            _warn_of_new_grid(header, axes, taken, warn)
            header = _selected_in_space(header, taken)
        for number, each in taken.items():
            if number not in SPACE:
                header = _selected(header, number, each if number in axes else None)
        if lost - set(SPACE):
            warn("an axis beyond the third is split or merged, so its pixdim is left out.")
        return replace(header.renumbered(axes), shape=axis_map.target_shape(info.shape))


def _selected_in_space(header: NiftiHeader, taken: dict[int, range]) -> NiftiHeader:
    old_indices = np.eye(4)
    for number in taken.keys() & SPACE:
        old_indices[number - 1, [number - 1, 3]] = taken[number].step, taken[number].start
    return header.regridded(old_indices)


def _selected(header: NiftiHeader, number: int, taken: range | None) -> NiftiHeader:
    """Along time or a later axis. `taken` is None if the axis is gone."""
    step = header.pixdim[number - 1]
    if taken is None:
        return replace(header, pixdim=with_item(header.pixdim, number - 1, 1.0))
    if number == TIME:
        header = replace(header, toffset=header.toffset + taken.start * step)
    return replace(header, pixdim=with_item(header.pixdim, number - 1, step * taken.step))


def _without_space(header: NiftiHeader) -> NiftiHeader:
    fields = ("sform", "sform_code", "qform", "qform_code", "pixdim", "space_unit", "dim_info")
    return replace(header, **{name: getattr(_BLANK, name) for name in fields})


def _warn_of_new_grid(
    header: NiftiHeader, axes: tuple[int, ...], taken: dict[int, range], warn: Warn
) -> None:
    order = [number for number in axes if number in SPACE]
    spatial = [each for number, each in taken.items() if number in SPACE]
    is_turned = order != sorted(order) or any(each.step < 0 for each in spatial)
    if not header.affines and (is_turned or any(each.start for each in spatial)):
        warn(
            "the source has neither an sform nor a qform, so only its voxel sizes follow the "
            "axes, and not its position or orientation."
        )
    if is_turned and header.intent_code in _DIRECTED_INTENTS:
        warn("the voxels hold vectors or matrices, whose components are not reoriented.")


def _with_slice_timing(
    header: NiftiHeader, info: ArrayInfo, taken: dict[int, range], is_lost: bool, warn: Warn
) -> NiftiHeader:
    """A flip mirrors the order of acquisition. No code describes a part of the slices."""
    untimed = replace(header, slice_code=0, slice_start=0, slice_end=0)
    number = header.dim_info[2]
    if header == untimed or (number and number not in taken):
        return header
    if number:
        count = header.shape[header.axes.index(number)]
        if taken[number] == range(count) and not is_lost:
            return header
        if taken[number] == range(count)[::-1] and not is_lost:
            last = min(header.slice_end or count - 1, count - 1)
            return replace(
                header,
                slice_code=_MIRRORED_SLICE_CODES.get(header.slice_code, header.slice_code),
                slice_start=count - 1 - last,
                slice_end=max(0, count - 1 - header.slice_start),
            )
    else:  # any of the spatial axes may be the slice axis
        pairs = zip(header.axes, info.shape, strict=True)
        if not is_lost and all(taken[n] == range(size) for n, size in pairs if n in SPACE):
            return header
    if header.slice_code:
        warn("the slice timing (slice_code) does not hold for the new slices, and is left out.")
        return replace(untimed, slice_duration=0.0)
    return untimed


def _with_extensions(header: NiftiHeader, warn: Warn) -> NiftiHeader:
    pairs = list(zip(header.extension_codes, header.extensions, strict=True))
    for code in sorted(_GRID_EXTENSIONS.keys() & header.extension_codes):
        warn(f"the {_GRID_EXTENSIONS[code]} extension describes the old axes, and is left out.")
    pairs = [(code, content) for code, content in pairs if code not in _GRID_EXTENSIONS]
    if unknown := sorted({code for code, _ in pairs} - {_COMMENT_EXTENSION}):
        warn(
            f"the NIfTI extensions with code {listing(list(map(str, unknown)))} may describe the "
            "axes, but are copied as they are."
        )
    codes, contents = zip(*pairs, strict=True) if pairs else ((), ())
    return replace(header, extension_codes=codes, extensions=contents)
