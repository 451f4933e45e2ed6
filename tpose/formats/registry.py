"""The table of formats: enough to recognise and choose each one without importing it.

A new format is one module in this package, with a `FORMAT` (see `base.py`), and one row in `ROWS`.
A source's format is that of the first row whose probe accepts the file's content. A target's is
that of the row which lists its suffix.
"""

from __future__ import annotations

import enum

from tpose.core.frozen import frozen
from tpose.formats import probes
from tpose.formats.probes import Probe, starts_with


class Container(enum.Enum):
    """What holds a format's data on a disk."""

    FILE = "file"
    FOLDER = "folder"
    PAIR = "pair of files"  # a header, and a data file beside it


@frozen
class Traits:
    """How a format's datasets differ from a simple tree of named arrays."""

    sequence: bool = False  # its arrays have no names, and follow each other as in a pipe
    trailing_axes: bool = False  # every array has any number of last axes of length 1
    dimensions: bool = False  # an axis name is a dimension that the arrays of a group share
    store: bool = False  # its attributes are JSON, and its root may be an array or a group
    file_sets: bool = False  # a source may span several files, any of which stands for them all
    pickled: bool = False  # it may hold any of Python's objects, and no arrays at all
    named_only: bool = False  # it is a source where the user names it, and not within a tree


@frozen
class Row:
    """One format. Its first suffix is the one that new files get."""

    name: str
    module: str  # "hdf5" stands for `formats.hdf5.FORMAT`, and "hdf5:NETCDF" for another name
    suffixes: tuple[str, ...] = ()
    probe: Probe | None = None  # None if another row's module recognises it, or the user must
    container: Container = Container.FILE
    traits: Traits = Traits()
    aliases: tuple[str, ...] = ()  # what else `--format` may call it
    written_as: str | None = None  # if tpose cannot write it, the format that takes its place
    # Whether files in other formats have its suffixes too, as `model.st` may be safetensors.
    shares_suffixes: bool = False
    needs_suffix: bool = False  # whether `--format` cannot ask for it under another name


_NETCDF, _ZARR, _TIFF = Traits(dimensions=True), Traits(store=True), Traits(file_sets=True)
_PICTURE = Traits(named_only=True)
_FITS = (".fits", ".fit", ".fts")
_MRC = (".mrc", ".map", ".rec", ".st", ".mrcs")

# Rows with a sure signature come first, since the first probe that accepts a file decides.
ROWS: tuple[Row, ...] = (
    Row(
        "npy",
        "npy",
        (".npy",),
        starts_with(b"\x93NUMPY"),
        traits=Traits(sequence=True),
        aliases=("numpy",),
    ),
    Row("matlab", "matlab", (".mat",), probes.is_matlab, traits=Traits(trailing_axes=True)),
    Row(
        "netcdf3",
        "netcdf3",
        probe=starts_with(b"CDF\x01", b"CDF\x02", b"CDF\x05"),
        traits=_NETCDF,
        written_as="netcdf",
    ),
    Row(
        "tiff",
        "tiff",
        (".tif", ".tiff", ".btf"),
        starts_with(b"II*\0", b"MM\0*", b"II+\0\x08\0\0\0", b"MM\0+\0\x08\0\0"),
        traits=_TIFF,
        shares_suffixes=True,
    ),
    Row(
        "ome-tiff",
        "tiff",
        (".ome.tif", ".ome.tiff", ".ome.btf"),
        traits=_TIFF,
        needs_suffix=True,
        shares_suffixes=True,
    ),
    Row(
        "png",
        "pictures:PNG",
        (".png",),
        starts_with(b"\x89PNG\r\n\x1a\n"),
        traits=_PICTURE,
        written_as="tiff",
        shares_suffixes=True,
    ),
    Row(
        "jpeg",
        "pictures:JPEG",
        (".jpg", ".jpeg"),
        probes.is_jpeg,
        traits=_PICTURE,
        written_as="tiff",
        shares_suffixes=True,
    ),
    Row(
        "pytorch",
        "pytorch",
        (".pt", ".pth", ".ckpt"),
        probes.is_pytorch,
        traits=Traits(pickled=True),
        aliases=("torch",),
        shares_suffixes=True,
    ),
    Row("zarr", "zarr", (".zarr",), probes.is_zipped_zarr, Container.FOLDER, _ZARR),
    Row("ome-zarr", "zarr", (".ome.zarr",), None, Container.FOLDER, _ZARR, needs_suffix=True),
    Row("npz", "npz", (".npz",), probes.is_zip),
    # A volume of 123 sections begins as safetensors does, with a length and a brace.
    Row("mrc", "mrc", _MRC, probes.is_mrc, shares_suffixes=True),
    Row(
        "mrc-gz",
        "mrc",
        tuple(f"{suffix}.gz" for suffix in _MRC),
        needs_suffix=True,
        shares_suffixes=True,
    ),
    Row("safetensors", "safetensors", (".safetensors",), probes.is_safetensors),
    Row("hdf5", "hdf5", (".h5", ".hdf5", ".hdf", ".he5", ".nxs", ".nx5"), probes.is_hdf5),
    Row(
        "netcdf",
        "hdf5:NETCDF",
        (".nc", ".nc4", ".netcdf", ".cdf"),
        traits=_NETCDF,
        aliases=("netcdf4",),
    ),
    Row("nifti", "nifti", (".nii",), probes.is_nifti, shares_suffixes=True),
    Row("nifti-gz", "nifti", (".nii.gz",), needs_suffix=True, shares_suffixes=True),
    Row("fits", "fits", _FITS, probes.is_fits, shares_suffixes=True),
    Row(
        "fits-gz",
        "fits",
        tuple(f"{suffix}.gz" for suffix in _FITS),
        needs_suffix=True,
        shares_suffixes=True,
    ),
    Row(
        "grib",
        "grib",
        (".grib", ".grib1", ".grib2", ".grb", ".grb2"),
        probes.is_grib,
        traits=Traits(dimensions=True, named_only=True),
        written_as="netcdf",
        shares_suffixes=True,
    ),
    Row("envi", "envi", (".hdr",), probes.is_envi, Container.PAIR, shares_suffixes=True),
    Row("raw", "raw", (".bin", ".raw", ".dat")),
    Row("array", "objects", written_as="npy"),
    Row("mapping", "objects", written_as="npz"),
    Row("xarray", "objects", traits=_NETCDF, written_as="netcdf"),
)

BY_NAME = {row.name: row for row in ROWS}
BY_SUFFIX = {suffix: row for row in ROWS for suffix in row.suffixes}
