"""Makes a NIfTI header follow the axes, so that every voxel keeps its place in the world.

The affines and the steps are written from the result's placement (see `fields.py`). What is left
for this module is the timing of slices, the intent and the extensions.
"""

from __future__ import annotations

from tpose.axes.axis_map import AxisMap
from tpose.core.errors import Warn, listing
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo
from tpose.core.positions import Positions, stride_of
from tpose.metadata.headers.convention import HeaderConvention, regrouped
from tpose.metadata.nifti.fields import CIFTI_EXTENSION, SPACE, NiftiHeader

_COMMENT_EXTENSION = 6
_GRID_EXTENSIONS = {4: "AFNI", CIFTI_EXTENSION: "CIFTI"}  # these hold a grid of their own
_COMPONENTS = 5  # the axis of a vector's or a matrix's components
_DIRECTED_INTENTS = (1004, 1005, 1006, 1007, 1010)  # matrices, vectors and quaternions
_INTENTS_WITH_COMPONENTS = (*_DIRECTED_INTENTS, 1008, 1009, 2003, 2004)  # points, triangles, RGB
_MIRRORED_SLICE_CODES = {1: 2, 2: 1, 3: 4, 4: 3, 5: 6, 6: 5}
_BLANK = NiftiHeader()
_Taken = dict[int, Positions]  # by the number of the axis


class Nifti(HeaderConvention[NiftiHeader]):
    kind = NiftiHeader

    def followed(
        self, header: NiftiHeader, info: ArrayInfo, axis_map: AxisMap, result: ArrayInfo, warn: Warn
    ) -> NiftiHeader:
        is_changed = axis_map.changes or header.shape != info.shape  # the latter in a join
        if not is_changed and header.placement() == result.placement:
            return header
        is_lost = bool(regrouped(header.axes, axis_map) & set(SPACE))
        positions = axis_map.positions(info.shape)
        taken = {n: each for n, each in zip(header.axes, positions, strict=True) if n}
        axes = axis_map.follow(header.axes, 0)
        header = _with_slice_timing(header, info, taken, is_lost, warn)
        header = _with_intent(header, axes, taken, is_lost, warn)
        if is_changed:
            header = _with_extensions(header, warn)
        if is_lost:
            header, axes = replace(header, dim_info=_BLANK.dim_info), (0,) * len(axes)
        return replace(header.renumbered(axes), shape=result.shape).with_placement(result.placement)


def _with_intent(
    header: NiftiHeader, axes: tuple[int, ...], taken: _Taken, is_lost: bool, warn: Warn
) -> NiftiHeader:
    """Some programs give components along the world's axes, and others along the grid's.

    Nothing says which, so once the grid is turned they cannot be called vectors any more.
    """
    order = [number for number in axes if number in SPACE]
    strides = (stride_of(each) for number, each in taken.items() if number in SPACE)
    is_flipped = any(not each or each.step < 0 for each in strides)
    is_turned = is_lost or is_flipped or order != sorted(order)
    count = dict(zip(header.axes, header.shape, strict=True)).get(_COMPONENTS)
    is_cut = count and (_COMPONENTS not in axes or taken[_COMPONENTS] != range(count))
    if header.intent_code in _INTENTS_WITH_COMPONENTS and is_cut:
        cause = "are cut or moved"
    elif header.intent_code in _DIRECTED_INTENTS and is_turned:
        cause = "may count along the source's axes"
    else:
        return header
    warn(
        f"the intent {header.intent_code} (vectors or matrices) is left out, since the components "
        f"{cause}."
    )
    blank = _BLANK.intent_parameters
    return replace(header, intent_code=0, intent_name="", intent_parameters=blank)


def _with_slice_timing(
    header: NiftiHeader, info: ArrayInfo, taken: _Taken, is_lost: bool, warn: Warn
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
