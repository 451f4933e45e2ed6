"""Checks the options of a job once, before any file is touched."""

from __future__ import annotations

import numbers
import os
import re
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from tpose import formats
from tpose.axes.parse import KEEP, Order, parse_order
from tpose.axes.parse_cuts import parse_cuts
from tpose.core import machine
from tpose.core.errors import UsageError, brief
from tpose.core.frozen import replace
from tpose.core.options import (
    APPEND,
    AXES,
    CHUNKS,
    CONCAT,
    DEFAULTS,
    LIKE_FIRST,
    MAX_SIZE,
    MEMORY,
    MERGE,
    ONE_BASED,
    ORDER,
    RECURSIVE,
    SCRATCH,
    SHARDS,
    SORT,
    SPLIT,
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
from tpose.datasets.tree import Merge
from tpose.formats.headerless import parse_reading
from tpose.job.options import Options
from tpose.job.tuning import TUNING
from tpose.kernels import parse_device
from tpose.storage.locations import parse_location
from tpose.storage.options import Storage, parse_chunk_option, parse_compression

if TYPE_CHECKING:
    from tpose.axes.spacing import Spacing
    from tpose.axes.splits import Split
    from tpose.datasets.join.axes import Join
    from tpose.datasets.naming import Naming
    from tpose.datasets.value_options import Values

MAX_THREADS = 1024
# With one of these, a job that has no order keeps its axes, and does not reverse them. An empty
# selection, as `slice={}`, counts: a program that builds one does not mean a reversal.
_OTHER_WORK = (
    "slice", "range", "flip", "shuffle", "bin", "levels", "unpack", "exclude", "rename", "split",
    "max_size",
)  # fmt: skip
_LISTS = "extract", "exclude", "rename", "rule", "spacing"  # a program may have these in an array


def parse_options(values: Mapping[str, Any], baseline: int) -> Options:
    """Parse the command's options or the library's keywords. `values` has them by keyword.

    `baseline` is the resident memory that does not count against the cap.
    """
    listed = {k: v.tolist() for k in _LISTS if isinstance(v := values.get(k), np.ndarray)}
    given = SimpleNamespace(**{**DEFAULTS, **values, **listed})
    inverse, one_based = given.inverse, given.one_based
    version = _choice(given.zarr_format, ZARR_FORMAT, ("2", "3"))
    storage = Storage(
        parse_chunk_option(given.chunks, CHUNKS),
        parse_chunk_option(given.shards, SHARDS),
        parse_compression(given.compress),
        int(version) if version else None,
        _choice(given.order, ORDER, ("C", "F"), f" The order of the axes is {AXES}."),
    )
    folder = None if given.scratch is None else os.path.expanduser(given.scratch)
    if folder is not None and not os.path.isdir(folder):
        raise UsageError(f"{SCRATCH(folder)} is not a folder.", "Create it, or name another.")
    along = given.concat if isinstance(given.concat, list | tuple) else [given.concat]
    along = [each for each in along if each is not None]
    _refuse_different_jobs(given, concatenates=bool(along))
    axes_order = parse_order(given.axes, given.swap, inverse=inverse, one_based=one_based)
    rules = parse_rules(given.rule, inverse=inverse, one_based=one_based)
    cuts = parse_cuts(
        given.slice,
        given.range,
        given.flip,
        given.shuffle,
        given.seed,
        one_based=one_based,
        memory=_memory(given.memory),
    )
    if given.bin is not None or given.reduce is not None:
        from tpose.axes.bins import parse_bins

        cuts += parse_bins(given.bin, given.reduce, one_based=one_based)
    sizes = () if given.spacing in (None, ()) else _spacing(given.spacing, one_based)
    joins = given.stack or bool(along) or given.append is not None
    changes = _values(given)
    has_other_work = any(getattr(given, keyword) is not None for keyword in _OTHER_WORK)
    has_other_work |= bool(sizes or changes or joins or given.merge or given.recursive)
    if has_other_work and axes_order is None and not rules:
        axes_order = KEEP
    join = _join(along, CONCAT, axes_order, one_based) if joins else None
    append = None
    if given.append is not None:
        append = _join([given.append], APPEND, axes_order, one_based)
        append = replace(append, like_first=given.like_first)
        if join and not given.stack:  # the sources are joined along that axis first
            axes = (each for each in (join.axis, *join.others) if each is not None)
            join = replace(append, others=tuple(each for each in axes if each != append.axis))
    if given.sort and not join:
        raise UsageError(f"{SORT} orders the sources of a join.", f"Add {STACK} or {CONCAT}.")
    if given.like_first and not (join or given.merge):
        raise UsageError(f"{LIKE_FIRST} is for the sources of a join.", f"Add {STACK} or {CONCAT}.")
    globs = [given.extract] if isinstance(given.extract, str) else given.extract or ()
    extract = tuple(map(str, globs))
    reading = parse_reading(given.raw, given.offset)
    return Options(
        request=Request(
            axes_order,
            storage,
            rules,
            extract,
            is_join=join is not None,
            cuts=cuts,
            spacing=sizes,
            naming=_naming(given.exclude, given.rename),
            values=changes,
            levels=None if given.levels is None else _levels(given.levels),
        ),
        format=None if given.format is None else formats.named(given.format),
        gpu=parse_device(given.device or "cpu"),
        memory=_memory(given.memory),
        baseline=baseline,
        threads=None if given.threads is None else parse_threads(given.threads),
        scratch=folder,
        overwrite=given.overwrite,
        verify=given.verify,
        resume=given.resume,
        scheduler=given.scheduler,
        reading=replace(reading, forbidden_as_fill=given.forbidden_as_fill),
        join=replace(join, sort=given.sort, like_first=given.like_first) if join else None,
        append=append,
        merge=Merge(given.like_first, extract) if given.merge else None,
        unpack=None if given.unpack is None else _unpacked_type(given.unpack),
        target_folder=None if given.target_folder is None else parse_folder(given.target_folder),
        recursive=given.recursive,
        tuning=TUNING.get(),
        splits=() if given.split is None else _splits(given.split, one_based),
        max_size=None if given.max_size is None else parse_size(given.max_size, MAX_SIZE),
    )


def _refuse_different_jobs(given: SimpleNamespace, *, concatenates: bool) -> None:
    """Refuse two options of which each makes another kind of job."""
    folders = RECURSIVE if given.recursive else TARGET_FOLDER
    is_given = {
        STACK: given.stack,
        CONCAT: concatenates,
        MERGE: given.merge,
        APPEND: given.append is not None,
        SPLIT: given.split is not None,
        MAX_SIZE: given.max_size is not None,
        folders: given.recursive or given.target_folder is not None,
    }
    clashes = [(each, folders) for each in is_given if each is not folders]
    for one, other in *clashes, (STACK, CONCAT), (SPLIT, APPEND), (MAX_SIZE, APPEND):
        if is_given[one] and is_given[other]:
            raise UsageError(f"{one} and {other} are different jobs.", "Use one of them.")


def _naming(exclude: object, rename: object) -> Naming | None:
    if not exclude and not rename:
        return None
    from tpose.datasets.naming import parse_naming

    return parse_naming(exclude, rename)


def _values(given: SimpleNamespace) -> Values | None:
    asked = given.dtype, given.subtract, given.divide
    if not given.clip and all(each is None for each in asked):
        return None
    from tpose.datasets.value_options import parse_values

    return parse_values(*asked, clip=given.clip, one_based=given.one_based)


def _splits(value: object, one_based: bool) -> tuple[Split, ...]:
    from tpose.axes.splits import parse_splits

    return parse_splits(value, one_based=one_based)


def _levels(value: object) -> int | str:
    from tpose.axes.bins import parse_levels

    return parse_levels(value)


def _spacing(value: object, one_based: bool) -> tuple[Spacing, ...]:
    from tpose.axes.spacing import parse_spacing

    return parse_spacing(value, one_based=one_based)


def _join(along: Sequence[object], option: Option, order: Order | None, one_based: bool) -> Join:
    """A join along the axes of `--concat` or, if there are none, along a new first axis."""
    from tpose.datasets.join.axes import Join

    axes = [_axis(each, option, one_based) for each in along]
    if len(set(axes)) < len(axes):
        raise UsageError(f"{CONCAT} names one axis twice.", "Give each axis of a grid once.")
    if not axes:
        return Join(None)
    return Join(
        axes[0], (order.labels or ()) if order else (), others=tuple(axes[1:]), option=option
    )


def _axis(given: object, option: Option, one_based: bool) -> int | str:
    word = str(given).strip()
    if not re.fullmatch(r"[+-]?[0-9]{1,9}", word):
        return word
    number = int(word)
    if one_based and number == 0:
        raise UsageError(
            f"{option} is 0, but with {ONE_BASED} the first axis is 1.", "Count from 1."
        )
    return number - 1 if one_based and number > 0 else number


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
