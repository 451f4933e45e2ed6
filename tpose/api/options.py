"""Checks the options of a job once, before any file is touched."""

from __future__ import annotations

import numbers
import os
from dataclasses import dataclass
from typing import Any

from tpose import formats
from tpose.core import machine
from tpose.core.errors import UsageError, brief
from tpose.core.sizes import GIB, parse_size
from tpose.core.spelling import parse_order
from tpose.core.storage import Storage, parse_compression, parse_grid
from tpose.datasets.selection import Request
from tpose.kernels import parse_device

MAX_THREADS = 1024


@dataclass(frozen=True)
class Options:
    """A job's options, parsed."""

    request: Request
    format: str | None
    gpu: int | None
    memory: int
    baseline: int  # resident memory that does not count against the cap
    threads: int
    scratch: str | None
    overwrite: bool
    verify: bool


def parse_options(
    axes: Any,
    baseline: int,
    *,
    swap: Any = (),
    inverse: bool = False,
    one_based: bool = False,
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
) -> Options:
    """The keywords are the command's options."""
    version = _choice(zarr_format, "--zarr-format", ("2", "3"))
    storage = Storage(
        parse_grid(chunks, "--chunks"),
        parse_grid(shards, "--shards"),
        parse_compression(compress),
        int(version) if version else None,
        _choice(order, "--order", ("C", "F")),
    )
    folder = None if scratch is None else os.path.expanduser(scratch)
    if folder is not None and not os.path.isdir(folder):
        raise UsageError(f"--scratch {folder} is not a folder.", "Create it, or name another.")
    return Options(
        request=Request(parse_order(axes, swap, inverse=inverse, one_based=one_based), storage),
        format=None if format is None else formats.named(format),
        gpu=parse_device(device or "cpu"),
        memory=_memory(memory),
        baseline=baseline,
        threads=parse_threads(threads),
        scratch=folder,
        overwrite=overwrite,
        verify=verify,
    )


def parse_threads(threads: object) -> int:
    """The number of threads; by default, the cores that the process may use."""
    if threads is None:
        return machine.cores()
    if not isinstance(threads, numbers.Integral) or not 1 <= int(threads) <= MAX_THREADS:
        raise UsageError(
            f"--threads {brief(threads)} is not a number of threads.",
            f"Give 1 to {MAX_THREADS}, or leave it out to use every core.",
        )
    return int(threads)


def _memory(memory: object) -> int:
    if memory is None:
        return min(GIB, machine.total_memory() * 2 // 3)
    return parse_size(memory, "--memory")


def _choice(value: object, option: str, choices: tuple[str, ...]) -> str | None:
    word = None if value is None else str(value).strip().upper()
    if word is not None and word not in choices:
        raise UsageError(f"{option} {brief(value)} is not known.", f"Use {' or '.join(choices)}.")
    return word
