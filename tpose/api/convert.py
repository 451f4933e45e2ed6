"""`convert` and `plan`: the command as functions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, Literal, Unpack, overload

from tpose.api.batch import Batch, T, complete
from tpose.api.boundary import LOGGER, library_call, public_error
from tpose.api.jobs import convert_with, plan_with
from tpose.api.keywords import (
    Axes,
    Keywords,
    Path,
    Source,
    lists_keywords,
)
from tpose.api.options import parse_options
from tpose.api.reports import Plan, Report
from tpose.core.errors import UsageError, printable
from tpose.core.frozen import replace
from tpose.core.options import DEFAULTS
from tpose.job.options import Options
from tpose.job.tuning import TUNING


@overload
def convert(
    source: Source | Iterable[Source],
    target: Path,
    axes: Axes | None = None,
    *,
    target_folder: None = None,
    recursive: Literal[False] = False,
    **keywords: Unpack[Keywords],
) -> Report: ...
@overload
def convert(
    source: Source | Iterable[Source],
    target: None = None,
    axes: Axes | None = None,
    *,
    target_folder: Path,
    recursive: bool = False,
    **keywords: Unpack[Keywords],
) -> Batch[Report]: ...
@overload
def convert(
    source: Path,
    target: Path,
    axes: Axes | None = None,
    *,
    recursive: Literal[True],
    **keywords: Unpack[Keywords],
) -> Batch[Report]: ...
@lists_keywords
def convert(
    source: Source | Iterable[Source],
    target: Path | None = None,
    axes: Axes | None = None,
    *,
    target_folder: Path | None = None,
    recursive: bool = False,
    **keywords: Unpack[Keywords],
) -> Report | Batch[Report]:
    """Permute the axes of the arrays at `source` into `target`, and return a report.

    `convert("in.npy", "out.zarr", "NCHW:NHWC")` turns the shape (1000, 3, 224, 224) into
    (1000, 224, 224, 3). The keywords are the command's options, with underscores for hyphens.

    Args:
        source: A path or URL, with `:NAME` for one array or group in it, or an array object,
            such as a tensor or an xarray array, or a mapping of those. A list of sources goes with
            `stack`, `concat`, `merge`, `append` or `target_folder`.
        target: The path to write. Its suffix says the format.
        axes: The new order, as `(0, 2, 3, 1)`, `("lat", "lon", "time")` or `"NCHW:NHWC"`.
            A lone array is reversed if no order is given.
        swap: Two axes to exchange, or a list of such pairs, in place of `axes`.
        inverse: Undo the given order.
        one_based: Count axes from 1.
        rule: Orders for the arrays whose names match, as `{"*.weight": "OIHW:HWIO"}`.
        slice: The positions to take, as `np.s_[:1000, ::2]` or `{"time": slice(0, 100)}`. An
            axis may have a list, a mask or the `Path` of either, as in `{"channel": [3, 1, 2]}`.
        range: The coordinate values to take, both ends included, as `{"lat": (30, 60)}`. Text
            may list values or names, as `{"level": "[200, 850]"}`, or be `"near:48.85"`.
        flip: The axes to reverse, as `1` or `("lat", "lon")`.
        shuffle: The axes to put in the order `numpy.random.default_rng(seed).permutation(n)`.
        seed: By default 0.
        spacing: Voxel sizes by the source's axes, as `{"z": "2um", "y": "0.5um", "x": "0.5um"}`.
        extract: Write only the arrays that these globs match, with their coordinates.
        exclude: Leave out the arrays and groups that these globs match, and references to them.
        rename: New names for arrays, groups and axes, as `{"valid_time": "time"}` or
            `{"module.*": "*"}`. The other options use the new names.
        stack: Join the sources along a new first axis. A path with fields, such as
            `"img_t{t}_{c}.tif"`, gives an axis for each field.
        concat: Join the sources along this axis, or along a scalar coordinate of this name.
            With a list of axes, the sources form a grid.
        merge: Put the arrays of all sources into one dataset. With `concat`, sources that have
            the same arrays are sorted and joined first.
        append: Add the sources to the end of the existing target, along this axis of theirs.
        sort: Join them in the order of their coordinate, or else by name, with 2 before 10.
        like_first: Give them all the coordinates and the geometry of the first, uncompared.
        dtype: The type to cast to, as `"float16"` or `{"*.weight": "bfloat16"}`.
        clip: Give values that do not fit that type its nearest finite value, rather than fail.
        subtract: A number to subtract, or numbers along an axis, as `{"C": [124, 116, 104]}`.
        divide: What to divide by after that, spelled like `subtract`.
        bin: The length of the runs to reduce along each axis, as `{"z": 2}`; -1 is a whole axis.
        reduce: What a run becomes: `"mean"` (the default), `"sum"`, `"min"`, `"max"` or `"mode"`.
        levels: The levels of a pyramid in OME-Zarr or OME-TIFF, with the full image; or `"auto"`.
        split: Axes of the result to share among several targets, as `"C"`, `{0: 10000}`,
            `{0: "train:90%,val:10%"}` or `{"time": "year"}`. `target` has fields, as `"{C}.tif"`.
        max_size: Share whole arrays among numbered files of this size, as `"5GB"`, with an index.
        unpack: `"float32"` or `"float64"`: apply each array's scale and offset, with NaN for
            missing values.
        target_folder: Convert each source into this folder, in place of `target`.
        recursive: Convert the folder tree `source` into the folder `target`. Files that no order
            or rule fits are copied.
        raw: The type and the shape of a source without a header, as `"i2:-1,385"`.
        offset: Bytes to skip at the start of such a source.
        forbidden_as_fill: Read a chunk that the server forbids (403) as the fill value.
        format: The target's format, if its suffix does not say.
        chunks: The target's chunks, as `(16, 16, -1)`, `{"lat": 16}`, `"4M"` or `"keep"`.
        shards: The shards of a Zarr 3 target, spelled like `chunks`.
        compress: The target's codec, as `"zstd:3"`, `"gzip:4"`, `"blosc-lz4"` or `"none"`.
        zarr_format: 2 or 3. By default the source's, or else 3.
        order: The memory order of a `.npy` or raw target.
        device: `"cpu"`, `"gpu"` or `"gpu:1"`.
        memory: A cap on what tpose adds to the process. By default 1G, or less on a small machine.
        threads: By default, every core.
        scratch: The folder where a second pass keeps its data. By default the target's.
        overwrite: Replace an existing target.
        verify: Compare the result with the source before publishing it.
        resume: Keep finished work when stopped, and go on from it.
        scheduler: A Dask client, or the address of a scheduler, to run on.
        progress: Called on this thread with a `Progress`, several times a second.

    Returns:
        A `Report`. With `target_folder` or `recursive`, a batch whose `results` are reports.

    Raises:
        TposeError: The job was refused or failed, and an existing target is as it was. Wrong
            arguments give a `UsageError`, which is a `ValueError`. A missing source is also a
            `FileNotFoundError`, and an existing target a `FileExistsError`.
    """
    start = functools.partial(convert_with, progress=keywords.get("progress") or None)
    given = {"axes": axes, "target_folder": target_folder, "recursive": recursive, **keywords}
    return _call("convert", start, source, target, given)


@overload
def plan(
    source: Source | Iterable[Source],
    target: Path,
    axes: Axes | None = None,
    *,
    target_folder: None = None,
    recursive: Literal[False] = False,
    **keywords: Unpack[Keywords],
) -> Plan: ...
@overload
def plan(
    source: Source | Iterable[Source],
    target: None = None,
    axes: Axes | None = None,
    *,
    target_folder: Path,
    recursive: bool = False,
    **keywords: Unpack[Keywords],
) -> Batch[Plan]: ...
@overload
def plan(
    source: Path,
    target: Path,
    axes: Axes | None = None,
    *,
    recursive: Literal[True],
    **keywords: Unpack[Keywords],
) -> Batch[Plan]: ...
@lists_keywords
def plan(
    source: Source | Iterable[Source],
    target: Path | None = None,
    axes: Axes | None = None,
    *,
    target_folder: Path | None = None,
    recursive: bool = False,
    **keywords: Unpack[Keywords],
) -> Plan | Batch[Plan]:
    """Return what `convert` would do, and write nothing. `convert` describes the arguments."""
    given = {"axes": axes, "target_folder": target_folder, "recursive": recursive, **keywords}
    return _call("plan", plan_with, source, target, given)


def _call(
    name: str,
    start: Callable[[Any, Any, Options], T | Batch[T]],
    source: object,
    target: object,
    given: dict[str, Any],
) -> T | Batch[T]:
    progress = given.pop("progress", None)
    if unknown := [keyword for keyword in given if keyword not in DEFAULTS]:
        raise TypeError(f"{name}() got an unexpected keyword argument {unknown[0]!r}")
    with library_call():
        if progress and not callable(progress):
            raise UsageError("progress= is not a function.", "Give one that takes a Progress.")
        result = start(source, target, parse_options(given, TUNING.get().resident_memory()))
    for warning in result.warnings:
        LOGGER.warning("%s", printable(warning))
    if not isinstance(result, Batch):
        return result
    failures = tuple((path, public_error(error)) for path, error in result.failures)
    return complete(replace(result, failures=failures))
