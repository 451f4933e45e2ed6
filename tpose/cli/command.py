"""The command's options and its help."""

from __future__ import annotations

import itertools
from typing import Any

import click

from tpose import __version__
from tpose.core.options import TABLE, Kind, Option

_EXAMPLES = """\
Usage: tpose [OPTIONS] SOURCE TARGET
       tpose [OPTIONS] -r SOURCE_FOLDER TARGET_FOLDER
       tpose [OPTIONS] -t FOLDER SOURCE...
       tpose [OPTIONS] (--stack | --concat AXIS | --merge) -o TARGET SOURCE...
       tpose [OPTIONS] --append AXIS -o TARGET SOURCE...
       tpose --info SOURCE...

Transpose arrays in files, inside a memory cap.

  tpose matrix.npy transposed.npy
  tpose in.npy out.npy --axes 0,2,3,1
  tpose in.h5:/images out.zarr --axes NCHW:NHWC --slice :1000 --memory 256M
  tpose in.npy out.npy --axes 'n c (h p=16) (w q=16) -> n (h w) (p q c)'
  tpose --concat time --sort -o year.zarr 'days/*.nc' --axes lat,lon,time
  tpose in.npz '{}.npz' --shuffle 0 --split 0=train:90%,val:10%
  tpose -r model/ converted/ --rule '*.weight=OIHW:HWIO' --dtype bfloat16

Formats: NumPy, HDF5, netCDF, Zarr, OME-Zarr, safetensors, PyTorch, TIFF,
NIfTI, MRC, FITS, ENVI, MATLAB and raw; as sources also PNG, JPEG and GRIB.
The target's suffix chooses its format. FILE:NAME is one array of a file,
- is a pipe, and a path may be a URL: s3://, gs:// or https://.
"""

_DASHES = "-\u2013\u2014\u2212"  # the hyphen, and what word processors turn it into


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
        groups: dict[str | None, str] = {option.keyword: option.group for option in TABLE}
        sections: dict[str, list[tuple[str, str]]] = {}
        for param in self.get_params(ctx):
            if isinstance(param, click.Option) and (record := param.get_help_record(ctx)):
                sections.setdefault(groups.get(param.name, "Other"), []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records, col_max=26)


def _once(ctx: click.Context, param: click.Parameter, values: tuple[Any, ...]) -> Any:
    """Click would let the last of several values win, although the others were meant too."""
    if len(values) > 1 and not ctx.resilient_parsing:
        raise click.UsageError(f"{param.opts[-1]} takes one value, and is given {len(values)}.")
    return values[0] if values else None


def _gathered(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> Any:
    """Named extents add up, as in ncpdq."""
    add_up = values and all("=" in value for value in values)
    return ",".join(values) if add_up else _once(ctx, param, values)


_PATH = click.Path(readable=False, allow_dash=True)  # for completion
_SETTINGS: dict[Kind, dict[str, Any]] = {
    Kind.TEXT: {"callback": _once},
    Kind.NUMBER: {"callback": _once, "type": int},
    Kind.PATH: {"callback": _once, "type": _PATH},
    Kind.REPEATED: {},
    Kind.EXTENTS: {"callback": _gathered},
}


def _parameter(option: Option) -> click.Option:
    names = [option.short, option.flag] if option.short else [option.flag]
    if not option.metavar:
        return click.Option(names, help=option.help, is_flag=True)
    settings = _SETTINGS[option.kind]
    return click.Option(names, help=option.help, metavar=option.metavar, multiple=True, **settings)


_PARAMETERS = [click.Argument(["paths"], nargs=-1, type=_PATH), *map(_parameter, TABLE)]


@click.command(
    cls=_Command, params=_PARAMETERS, context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(__version__, "-V", "--version", message="tpose %(version)s")
def command(**arguments: Any) -> int:
    """Run the command. NumPy is imported only from here on, so `--help` stays quick."""
    from tpose.cli.actions import act

    return act(**arguments)
