"""The command's options and its help."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import click

from tpose import __version__

_EXAMPLES = """\
Usage: tpose [OPTIONS] SOURCE TARGET
       tpose [OPTIONS] -r SOURCE_FOLDER TARGET_FOLDER
       tpose [OPTIONS] -t FOLDER SOURCE...
       tpose [OPTIONS] (--stack | --concat AXIS) -o TARGET SOURCE...
       tpose --info SOURCE...

Permute the axes of arrays in files, inside a memory cap.

  tpose in.npy out.npy --axes 0,2,3,1
  tpose in.h5:/images out.zarr --axes NCHW:NHWC --slice :1000 --memory 256M
  tpose in.nc out.nc --axes lat,lon,time --chunks lat=16,lon=16
  tpose in.npy out.npy --axes 'n c (h p=16) (w q=16) -> n (h w) (p q c)'
  tpose --concat time --sort -o year.zarr 'days/*.nc' --axes lat,lon,time
  tpose -r model/ converted/ --rule '*.weight=OIHW:HWIO'

Formats: NumPy, HDF5, netCDF, Zarr, OME-Zarr, safetensors, TIFF, NIfTI, MRC,
FITS, ENVI, MATLAB and raw. The target's suffix chooses its format. FILE:NAME
is one array of a file, - is a pipe, and s3://... is Zarr in a bucket.
"""

_DASHES = "-\u2013\u2014\u2212"  # the hyphen, and what word processors turn it into


class _Option(click.Option):
    def __init__(self, *args: Any, section: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.section = section


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Catch what click would misread: -threads as -t hreads, and -o=a.npy as -o =a.npy."""
        end = args.index("--") if "--" in args else len(args)
        known = {name for param in self.get_params(ctx) for name in param.opts}
        mended = []
        for before, word in itertools.pairwise(["", *args[:end]]):
            if before in ("-a", "--axes") and word[1:2] != "-":  # as in --axes -range
                mended.append(word)
                continue
            name, equals, value = word.partition("=")
            bare = name.lstrip(_DASHES)
            meant = f"--{bare}" if len(bare) > 1 else f"-{bare}"
            if meant in known and name not in (bare, meant) and not ctx.resilient_parsing:
                raise click.UsageError(f"{name} is no option: write {meant}, with plain hyphens.")
            mended += [name, value] if equals and len(name) == 2 and name in known else [word]
        return super().parse_args(ctx, mended + args[end:])

    def format_help(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write(_EXAMPLES)
        sections: dict[str, list[tuple[str, str]]] = {}
        for param in self.get_params(ctx):
            if isinstance(param, click.Option) and (record := param.get_help_record(ctx)):
                sections.setdefault(getattr(param, "section", "Other"), []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records, col_max=26)


def _gathered(_ctx: click.Context, _param: click.Parameter, values: tuple[str, ...]) -> str | None:
    """Named extents add up, as in ncpdq; otherwise the last value wins, as for any option."""
    if not values:
        return None
    return ",".join(values) if all("=" in value for value in values) else values[-1]


def _section(title: str) -> Callable[..., _Option]:
    def option(names: str, metavar: str | None, text: str, **kwargs: Any) -> _Option:
        kwargs |= {"metavar": metavar} if metavar else {"is_flag": True}
        return _Option(names.split(), section=title, help=text, **kwargs)

    return option


_order, _stored = _section("Which order"), _section("How the result is stored")
_part, _which = _section("Which part"), _section("How sources are read")
_many = _section("Several sources")
_runs, _other = _section("How it runs"), _section("Other")

_PATH: dict[str, Any] = {"type": click.Path(readable=False, allow_dash=True)}  # for completion
_CHUNK_SHAPE: dict[str, Any] = {"multiple": True, "callback": _gathered}

_PARAMETERS: list[click.Parameter] = [
    click.Argument(["paths"], nargs=-1, **_PATH),
    _order(
        "-a --axes",
        "ORDER",
        "The new order: 0,2,3,1 or lat,lon,time or NCHW:NHWC, an einops pattern, or reverse. "
        "Three dots (...) keep the order.",
    ),
    _order("--swap", "A,B", "Exchange two axes; may be repeated.", multiple=True),
    _order("--inverse", None, "Undo the given order."),
    _order("--one-based", None, "Count axes from 1."),
    _order("--rule", "GLOB=ORDER", "An order for matching arrays; may be repeated.", multiple=True),
    _part("--slice", "INDEX", "As in NumPy: '::2, :100', or time=0:100.", multiple=True),
    _part("--range", "AXIS=A..B", "By coordinate: lat=30..60, time=2020-03.", multiple=True),
    _part("--flip", "AXES", "Reverse these axes: lat, or 0,2.", multiple=True),
    _part("--extract", "GLOB", "Only these arrays, with their coordinates.", multiple=True),
    _many("-r --recursive", None, "Convert a folder tree; files that no order fits are copied."),
    _many("-t --target-folder", "FOLDER", "Convert each source into this folder.", **_PATH),
    _many("--stack", None, "Join the sources along a new first axis."),
    _many("--concat", "AXIS", "Join the sources along an axis that they have."),
    _many("--sort", None, "Sort the joined sources by coordinate, or else by name."),
    _many("-o --output", "TARGET", "The target, when every path is a source.", **_PATH),
    _which("--unpack", "TYPE", "Apply scale and offset, giving float32 or float64."),
    _which("--raw", "TYPE:SHAPE", "Read a headerless source, as in i2:-1,385."),
    _which("--offset", "N", "Bytes to skip at the start of a --raw source."),
    _which(
        "--forbidden-as-fill", None, "Read a chunk that a server forbids (403) as the fill value."
    ),
    _stored("--chunks", "SHAPE", "16,16,-1 or lat=16,lon=16 or 4M or keep.", **_CHUNK_SHAPE),
    _stored("--shards", "SHAPE", "Zarr 3 shards, spelled like chunks.", **_CHUNK_SHAPE),
    _stored("--compress", "CODEC", "zstd:3, gzip:4, blosc-lz4, lz4 or none."),
    _stored("--zarr-format", "2|3", "Default: the source's, else 3."),
    _stored("--format", "NAME", "The target's format, if its suffix does not say."),
    _stored("--spacing", "SIZES", "Voxel sizes, as in z=2um,y=0.5um,x=0.5um.", multiple=True),
    _stored("--order", "C|F", "Memory order of a .npy, .npz or raw target."),
    _runs("-m --memory", "SIZE", "Cap on the process's memory. Default: 1G."),
    _runs("-j --threads", "N", "Default: every core.", type=int),
    _runs("--device", "cpu|gpu[:N]", "Default: cpu."),
    _runs("--scratch", "DIR", "Folder for the data between two passes.", **_PATH),
    _runs("-f --overwrite", None, "Replace an existing target."),
    _runs("-n --dry-run", None, "Print the plan and write nothing."),
    _runs("--verify", None, "Compare the result with the source before publishing."),
    _runs("--resume", None, "Keep finished work if stopped; run again to go on."),
    _runs("--scheduler", "ADDRESS", "Run on a Dask cluster."),
    _other("--info", None, "Show the arrays and attributes of each source."),
    _other("--json", None, "Print the plan, information or report as JSON."),
    _other("-v --verbose", None, "Show all the detail, and the summary."),
    _other("-q --quiet", None, "No progress and no summary."),
    _other("--progress", None, "Show progress even without a terminal."),
]


@click.command(
    cls=_Command, params=_PARAMETERS, context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(__version__, "-V", "--version", message="tpose %(version)s")
def command(**arguments: Any) -> int:
    """Run the command. NumPy is imported only from here on, so `--help` stays quick."""
    from tpose.cli.actions import act

    return act(**arguments)
