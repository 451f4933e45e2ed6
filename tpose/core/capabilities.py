"""What a format can hold, for code that must not know which format it is."""

from __future__ import annotations

from typing import Protocol

from tpose.core.options import Option


class Capabilities(Protocol):
    """The facts about a target's format. Each format overrides those that differ."""

    name: str
    holds_many: bool = False
    holds_separate_arrays: bool = False  # whether none of its many arrays needs another beside it
    holds_series: bool = False  # whether it takes several arrays from a source of its own format
    keeps_attributes: bool = False
    follows_cf: bool = False  # whether its readers look for CF's attributes, as xarray does
    keeps_geometry: bool = False  # whether it has a place for voxel sizes and origins
    holds_maps: bool = False  # whether it has a place for a grid on a map, but not for coordinates
    holds_tables: bool = False  # whether it keeps the binary tables that FITS keywords refer to
    is_folder: bool = False  # whether a target is a folder of files, and not one file
    always_chunked: bool = False
    has_root_array: bool = False  # whether, though it holds many, one array may be all of it
    has_json_attributes: bool = False  # OME-Zarr and GDAL keep nested metadata in those
    can_pipe: bool = False
    holds_sequence: bool = False  # whether unnamed arrays may follow each other, as in a pipe
    headerless: bool = False  # whether reading it back takes a shape and a type
    options: tuple[Option, ...] = ()  # the storage options that it takes
