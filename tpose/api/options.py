"""Checks the options of a job once, before any file is touched."""

from __future__ import annotations

import numbers
import os
import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tpose import formats
from tpose.axes.cuts import parse_cuts
from tpose.axes.parse import KEEP, Order, parse_order
from tpose.core import machine
from tpose.core.errors import UsageError, brief
from tpose.core.options import (
    AXES,
    CHUNKS,
    CONCAT,
    MEMORY,
    ONE_BASED,
    ORDER,
    RECURSIVE,
    SCRATCH,
    SHARDS,
    SORT,
    STACK,
    TARGET_FOLDER,
    THREADS,
    UNPACK,
    ZARR_FORMAT,
    Option,
)
from tpose.core.sizes import GIB, parse_size
from tpose.datasets.request import Request
from tpose.datasets.select.rules import parse_rules
from tpose.formats.headerless import parse_reading
from tpose.job import tuning
from tpose.job.options import Options
from tpose.kernels import parse_device
from tpose.storage.locations import parse_location
from tpose.storage.options import Storage, parse_chunk_option, parse_compression

if TYPE_CHECKING:
    from tpose.axes.spacing import Spacing
    from tpose.datasets.join.axes import Join

MAX_THREADS = 1024


def parse_options(
    axes: Any,
    baseline: int,
    *,
    swap: Any = (),
    inverse: bool = False,
    one_based: bool = False,
    rule: Any = (),
    slice: Any = None,
    range: Any = None,
    flip: Any = None,
    spacing: Any = None,
    extract: Any = (),
    stack: bool = False,
    concat: int | str | None = None,
    sort: bool = False,
    unpack: Any = None,
    target_folder: Any = None,
    recursive: bool = False,
    raw: str | None = None,
    offset: int | str | None = None,
    forbidden_as_fill: bool = False,
    format: str | None = None,
    chunks: Any = None,
    shards: Any = None,
    compress: str | None = None,
    zarr_format: int | str | None = None,
    order: str | None = None,
    device: str | None = None,
    memory: int | str | None = None,
    threads: int | None = None,
    scratch: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    verify: bool = False,
    resume: bool = False,
    scheduler: Any = None,
) -> Options:
    """Parse the command's options, or the library's keywords, which have the same names.

    `baseline` is the resident memory that does not count against the cap.
    """
    version = _choice(zarr_format, ZARR_FORMAT, ("2", "3"))
    storage = Storage(
        parse_chunk_option(chunks, CHUNKS),
        parse_chunk_option(shards, SHARDS),
        parse_compression(compress),
        int(version) if version else None,
        _choice(order, ORDER, ("C", "F"), f" The order of the axes is {AXES}."),
    )
    folder = None if scratch is None else os.path.expanduser(scratch)
    if folder is not None and not os.path.isdir(folder):
        raise UsageError(f"{SCRATCH(folder)} is not a folder.", "Create it, or name another.")
    if sum([stack, concat is not None, recursive or target_folder is not None]) > 1:
        folders = RECURSIVE if recursive else TARGET_FOLDER
        raise UsageError(f"{STACK}, {CONCAT} and {folders} are different jobs.", "Use one of them.")
    axes_order = parse_order(axes, swap, inverse=inverse, one_based=one_based)
    rules = parse_rules(rule, inverse=inverse, one_based=one_based)
    cuts = parse_cuts(slice, range, flip, one_based=one_based)
    sizes = () if spacing in (None, ()) else _spacing(spacing, one_based)
    # An empty selection, as `slice={}`, counts: a program that builds one does not mean a reversal.
    keeps_order = any(each is not None for each in (slice, range, flip, unpack))
    if (keeps_order or sizes or recursive) and axes_order is None and not rules:
        axes_order = KEEP
    join = _join(concat, axes_order, one_based) if stack or concat is not None else None
    if sort and not join:
        raise UsageError(f"{SORT} orders the sources of a join.", f"Add {STACK} or {CONCAT}.")
    globs = (extract,) if isinstance(extract, str) else tuple(map(str, extract or ()))
    return Options(
        request=Request(
            axes_order,
            storage,
            rules,
            globs,
            needs_order=join is not None,
            cuts=cuts,
            spacing=sizes,
        ),
        format=None if format is None else formats.named(format),
        gpu=parse_device(device or "cpu"),
        memory=_memory(memory),
        baseline=baseline,
        threads=None if threads is None else parse_threads(threads),
        scratch=folder,
        overwrite=overwrite,
        verify=verify,
        resume=resume,
        scheduler=scheduler,
        reading=replace(parse_reading(raw, offset), forbidden_as_fill=forbidden_as_fill),
        join=replace(join, sort=sort) if join else None,
        unpack=None if unpack is None else _unpacked_type(unpack),
        target_folder=None if target_folder is None else parse_folder(target_folder),
        recursive=recursive,
        tuning=tuning.default(),
    )


def _spacing(value: object, one_based: bool) -> tuple[Spacing, ...]:
    from tpose.axes.spacing import parse_spacing

    return parse_spacing(value, one_based=one_based)


def _join(axis: object, order: Order | None, one_based: bool) -> Join:
    """A join along the axis of `--concat` or, if `axis` is None, along a new first axis."""
    from tpose.datasets.join.axes import Join

    if axis is None:
        return Join(None)
    word = str(axis).strip()
    if not re.fullmatch(r"[+-]?[0-9]{1,9}", word):
        return Join(word, (order.labels or ()) if order else ())
    number = int(word)
    if one_based and number == 0:
        raise UsageError(
            f"{CONCAT} is 0, but with {ONE_BASED} the first axis is 1.", "Count from 1."
        )
    return Join(number - 1 if one_based and number > 0 else number)


def _unpacked_type(given: Any) -> np.dtype[Any]:
    word = given.strip().lower() if isinstance(given, str) else given
    for dtype in (np.dtype("f4"), np.dtype("f8")):
        if any(
            word is each or str(word) == each for each in (dtype.type, dtype.name, dtype.str[1:])
        ):
            return dtype
    raise UsageError(
        f"{UNPACK(brief(given))} is not a type to unpack to.", "Use float32 or float64."
    )


def parse_folder(given: object) -> str:
    """The folder of a folder job, in whose path a colon means nothing."""
    return parse_location(given, (), any_file=False).path


def parse_threads(threads: object) -> int:
    """The number of threads; by default, the cores that the process may use."""
    if threads is None:
        return machine.cores()
    if not isinstance(threads, numbers.Integral) or not 1 <= int(threads) <= MAX_THREADS:
        raise UsageError(
            f"{THREADS(brief(threads))} is not a number of threads.",
            f"Give 1 to {MAX_THREADS}, or leave it out to use every core.",
        )
    return int(threads)


def _memory(memory: object) -> int:
    if memory is None:
        return min(GIB, machine.total_memory() * 2 // 3)
    return parse_size(memory, MEMORY)


def _choice(value: object, option: Option, choices: tuple[str, ...], hint: str = "") -> str | None:
    if value is None:
        return None
    word = str(value).strip().upper()
    if word not in choices:
        remedy = f"Use {' or '.join(choices)}.{hint}"
        raise UsageError(f"{option(brief(value))} is not known.", remedy)
    return word
