"""The command's help, and its completion in the shell."""

from __future__ import annotations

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


class _Command(click.Command):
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


_PATH = click.Path(readable=False, allow_dash=True)


def _parameter(option: Option) -> click.Option:
    names = [option.short, option.flag] if option.short else [option.flag]
    if not option.metavar:
        return click.Option(names, help=option.help, is_flag=True)
    kind = _PATH if option.kind is Kind.PATH else None
    return click.Option(names, help=option.help, metavar=option.metavar, multiple=True, type=kind)


_PARAMETERS = [click.Argument(["paths"], nargs=-1, type=_PATH), *map(_parameter, TABLE)]


@click.command(
    cls=_Command, params=_PARAMETERS, context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(__version__, "-V", "--version", message="tpose %(version)s")
def command() -> None:
    """Answer `--help`, `--version` or the shell; `arguments.py` reads every other line."""
