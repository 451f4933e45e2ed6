"""Relates the name of a file to its format, for folder jobs, which name their own targets."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence

from tpose import formats
from tpose.core.errors import TposeError
from tpose.formats.base import PairFormat, Reading
from tpose.formats.probes import Sample, is_zip
from tpose.formats.registry import BY_NAME, ROWS, Container, Row
from tpose.storage.files import File


def renamed(name: str, format_name: str) -> str:
    """A file's name with a suffix of this format: `a.h5` becomes `a.zarr`."""
    stem, known = formats.split_suffix(name)
    return name if known == format_name else stem + formats.usual_suffix(format_name)


def suffix_is_sure(name: str) -> bool:
    """Whether a name has a suffix that stands for one format only."""
    row = _row(name)
    return row is not None and not row.shares_suffixes


def may_span_files(name: str) -> bool:
    """Whether a name has the suffix of a format whose sources may span several files."""
    row = _row(name)
    return row is not None and (row.traits.file_sets or row.container is Container.PAIR)


def kept_format(name: str, read_as: str) -> str:
    """The format for a target of this name that keeps the format of its source.

    The suffix still chooses among a format's variants, such as `.ome.tif` or `.nii.gz`.
    """
    own, row = BY_NAME[formats.written_as(read_as)], _row(name)
    is_variant = row and row.module.partition(":")[0] == own.module.partition(":")[0]
    return row.name if row and is_variant else own.name


def format_of_pipe(reading: Reading) -> str:
    """The format of a source that cannot be looked at before its job."""
    return "raw" if reading.raw else "npy"


def unzipped(name: str, format_name: str) -> str:
    """A store that was read from `a.zarr.zip` is written as the folder `a.zarr`."""
    is_store = BY_NAME[format_name].container is Container.FOLDER
    is_zipped = is_store and name.lower().endswith(".zip")
    return renamed(name[: -len(".zip")], format_name) if is_zipped else name


def has_headerless_suffix(name: str) -> bool:
    """Whether a name ends like `.bin`, which says nothing of what the file holds."""
    row = _row(name)
    return row is not None and row.name == "raw"


def promises_arrays(path: str) -> bool:
    """Whether a path is a store, or has the suffix of a format that tpose recognises."""
    row = _row(path)
    is_sure = row is not None and not (row.traits.pickled or row.traits.named_only)
    return (is_sure and not has_headerless_suffix(path)) or os.path.isdir(path)


def is_source_only_if_named(path: str) -> bool:
    """Whether a path has the suffix of a format that is merely copied within a tree."""
    row = _row(path)
    return row is not None and row.traits.named_only


def resembled_format(path: str) -> str | None:
    """The format of a tree's sources that a file begins like. A zip file may hold anything."""
    with contextlib.suppress(TposeError), contextlib.closing(File.open(path)) as file:
        if (size := file.size()) and not is_zip(sample := Sample(file, size)):
            rows = (row for row in ROWS if not row.traits.named_only)
            return next((row.name for row in rows if row.probe and row.probe(sample)), None)
    return None


def _row(name: str) -> Row | None:
    known = formats.split_suffix(name)[1]
    return BY_NAME[known] if known else None


def written_files(path: str, format_name: str | None) -> tuple[str, ...]:
    """The paths that a target stands for: its own, or a header and a data file."""
    if format_name and is_pair(format_name):
        with contextlib.suppress(TposeError):  # which the target's own job reports
            if isinstance(file_format := formats.load(format_name), PairFormat):
                return file_format.files(path)
    return (path,)


def is_pair(format_name: str) -> bool:
    """Whether a source in this format is a header and a data file."""
    return BY_NAME[format_name].container is Container.PAIR


def name_that_keeps_a_pair(source: str, name: str, pair: Sequence[str]) -> str:
    """The target `scene.hdr` would get `scene.img`, while `scene.dat` gets `scene.hdr`."""
    if os.path.splitext(pair[-1])[0] == os.path.splitext(source)[0]:
        return os.path.join(os.path.dirname(name), os.path.basename(pair[-1]))
    return name


def header_beside(path: str) -> str | None:
    """If a file's name fits the header of a pair, the path of that header.

    Only the header can tell whether the file is its data file, or just shares its stem.
    """
    name = resembled_format(path)
    file_format = formats.load(name) if name and is_pair(name) else None
    with contextlib.suppress(TposeError):
        if isinstance(file_format, PairFormat) and (header := file_format.files(path)[0]) != path:
            return header
    return None
