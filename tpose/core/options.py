"""The table of options, from which the command is built and by which a message names an option.

A message is written once, and reads right for the command and for the library:

    f"Add {OVERWRITE} to replace it."    Add -f to ...           Add overwrite=True to ...
    f"Use {MEMORY('256M')} or more."     Use --memory 256M ...   Use memory='256M' ...
    f"Give smaller {CHUNKS}."            Give smaller --chunks.  Give smaller chunks=.

The spelling is chosen when the text is made, so such text cannot be a module's constant. Options
print as keywords, unless the command has chosen flags with `spelled_as`.
"""

from __future__ import annotations

import contextlib
import enum
import re
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Literal

from tpose.core.frozen import frozen

Spelling = Literal["flags", "keywords"]

SPELLING: ContextVar[Spelling] = ContextVar("spelling", default="keywords")
"""A new thread needs a copy of its starter's context, and a new process needs this value."""


@contextlib.contextmanager
def spelled_as(spelling: Spelling) -> Iterator[None]:
    """Within the block, options print in this spelling."""
    token = SPELLING.set(spelling)
    try:
        yield
    finally:
        SPELLING.reset(token)


class Kind(enum.Enum):
    """How the command reads an option's value."""

    TEXT = enum.auto()
    NUMBER = enum.auto()
    PATH = enum.auto()  # text that the shell completes
    REPEATED = enum.auto()  # a tuple, with one text for each time that the option is given
    EXTENTS = enum.auto()  # text in which the named extents of several occurrences add up


@frozen
class Option:
    """One option of the command, which is also a keyword of the library unless `command_only`."""

    group: str  # its heading in the help
    keyword: str
    metavar: str  # what the help calls its value; a switch has none
    help: str
    kind: Kind = Kind.TEXT
    short: str = ""
    prints_short: bool = False  # whether messages use the short flag, as people do
    command_only: bool = False

    @property
    def flag(self) -> str:
        """The long flag, whichever spelling is in force."""
        return f"--{self.keyword.replace('_', '-')}"

    @property
    def usage(self) -> str:
        """The option with a placeholder for its value: `-t FOLDER`, or `target_folder=`."""
        return f"{self} {self.metavar}" if self._prints_as_flag else str(self)

    def __str__(self) -> str:
        if self._prints_as_flag:
            return self.short if self.prints_short else self.flag
        return f"{self.keyword}={'' if self.metavar else True}"

    def __call__(self, value: object, *, quoted: bool = False, short: bool = False) -> str:
        """The option with a value: `--slice 0:5`, or `slice='0:5'`.

        The command shows the value in quotes if it is `quoted`, and the short flag if `short`.
        """
        text = str(value)
        if self._prints_as_flag:
            return f"{self.short if short else self} {repr(text) if quoted else text}"
        return f"{self}{text if re.fullmatch(r'0|-?[1-9][0-9]*', text) else repr(text)}"

    @property
    def _prints_as_flag(self) -> bool:
        return self.command_only or SPELLING.get() == "flags"


_ORDER = "Which order"
AXES = Option(
    _ORDER,
    "axes",
    "ORDER",
    "The new order: 0,2,3,1 or lat,lon,time or NCHW:NHWC, an einops pattern, or reverse. "
    "Three dots (...) keep the order.",
    short="-a",
)
SWAP = Option(_ORDER, "swap", "A,B", "Exchange two axes; may be repeated.", Kind.REPEATED)
INVERSE = Option(_ORDER, "inverse", "", "Undo the given order.")
ONE_BASED = Option(_ORDER, "one_based", "", "Count axes from 1.")
RULE = Option(
    _ORDER, "rule", "GLOB=ORDER", "An order for matching arrays; may be repeated.", Kind.REPEATED
)

_PART = "Which part"
SLICE = Option(
    _PART,
    "slice",
    "INDEX",
    "As in NumPy: '::2, :100', time=0:100, '0=[3,1,2]' or 1=@map.npy.",
    Kind.REPEATED,
)
RANGE = Option(
    _PART,
    "range",
    "AXIS=A..B",
    "By coordinate: lat=30..60, time=2020-03, 'lev=[200,850]', lat=near:48.85.",
    Kind.REPEATED,
)
FLIP = Option(_PART, "flip", "AXES", "Reverse these axes: lat, or 0,2.", Kind.REPEATED)
SHUFFLE = Option(_PART, "shuffle", "AXES", "Put these axes in a random order.", Kind.REPEATED)
SEED = Option(_PART, "seed", "N", f"The seed of {SHUFFLE.flag}. Default: 0.")
EXTRACT = Option(
    _PART, "extract", "GLOB", "Only these arrays, with their coordinates.", Kind.REPEATED
)
EXCLUDE = Option(_PART, "exclude", "GLOB", "Leave out these arrays or groups.", Kind.REPEATED)
RENAME = Option(
    _PART, "rename", "OLD=NEW", "Rename arrays, groups or axes; * may stand in both.", Kind.REPEATED
)

_MANY = "Several sources"
RECURSIVE = Option(
    _MANY,
    "recursive",
    "",
    "Convert a folder tree; files that no order fits are copied.",
    short="-r",
    prints_short=True,
)
TARGET_FOLDER = Option(
    _MANY,
    "target_folder",
    "FOLDER",
    "Convert each source into this folder.",
    Kind.PATH,
    short="-t",
    prints_short=True,
)
STACK = Option(_MANY, "stack", "", "Join the sources along a new first axis.")
CONCAT = Option(
    _MANY, "concat", "AXIS", "Join them along an axis; repeat it for a grid.", Kind.REPEATED
)
MERGE = Option(_MANY, "merge", "", "Put the arrays of all sources into one dataset.")
APPEND = Option(_MANY, "append", "AXIS", "Add the sources to the end of the existing target.")
SORT = Option(_MANY, "sort", "", "Sort the joined sources by coordinate, or else by name.")
LIKE_FIRST = Option(_MANY, "like_first", "", "Give all joined sources the first one's coordinates.")
OUTPUT = Option(
    _MANY,
    "output",
    "TARGET",
    "The target, when every path is a source.",
    Kind.PATH,
    short="-o",
    prints_short=True,
    command_only=True,
)

_PIECES = "Several targets"
SPLIT = Option(
    _PIECES,
    "split",
    "AXIS[=HOW]",
    "A target for each piece, named by {} or {AXIS}: C, 0=10000, 0=train:90%,val:10% or time=year.",
    Kind.REPEATED,
)
MAX_SIZE = Option(_PIECES, "max_size", "SIZE", "Whole arrays in files of this size, with an index.")

_VALUES = "Values, only on request"
DTYPE = Option(
    _VALUES, "dtype", "[GLOB=]TYPE", "Cast: float16, or '*.weight=bfloat16'.", Kind.REPEATED
)
CLIP = Option(_VALUES, "clip", "", "Clip values that do not fit the type, rather than fail.")
SUBTRACT = Option(_VALUES, "subtract", "NUMBERS", "Subtract a number, or 'C=[124,116,104]'.")
DIVIDE = Option(_VALUES, "divide", "NUMBERS", "Then divide by a number, or by such a list.")
BIN = Option(
    _VALUES, "bin", "AXIS=N", "Reduce runs: z=2,y=2,x=2; -1 is a whole axis.", Kind.REPEATED
)
REDUCE = Option(_VALUES, "reduce", "HOW", "mean (the default), sum, min, max or mode.")
LEVELS = Option(_VALUES, "levels", "N|auto", "Write a pyramid in OME-Zarr or OME-TIFF.")

_READ = "How sources are read"
UNPACK = Option(_READ, "unpack", "TYPE", "Apply scale and offset, giving float32 or float64.")
RAW = Option(_READ, "raw", "TYPE:SHAPE", "Read a headerless source, as in i2:-1,385.")
OFFSET = Option(_READ, "offset", "N", f"Bytes to skip at the start of a {RAW.flag} source.")
FORBIDDEN_AS_FILL = Option(
    _READ, "forbidden_as_fill", "", "Read a chunk that a server forbids (403) as the fill value."
)

_STORED = "How the result is stored"
CHUNKS = Option(
    _STORED, "chunks", "SHAPE", "16,16,-1 or lat=16,lon=16 or 4M or keep.", Kind.EXTENTS
)
SHARDS = Option(_STORED, "shards", "SHAPE", "Zarr 3 shards, spelled like chunks.", Kind.EXTENTS)
COMPRESS = Option(_STORED, "compress", "CODEC", "zstd:3, gzip:4, blosc-lz4, lz4 or none.")
ZARR_FORMAT = Option(_STORED, "zarr_format", "2|3", "Default: the source's, else 3.")
FORMAT = Option(_STORED, "format", "NAME", "The target's format, if its suffix does not say.")
SPACING = Option(
    _STORED, "spacing", "SIZES", "Voxel sizes, as in z=2um,y=0.5um,x=0.5um.", Kind.REPEATED
)
ORDER = Option(_STORED, "order", "C|F", "Memory order of a .npy, .npz or raw target.")

_RUNS = "How it runs"
MEMORY = Option(_RUNS, "memory", "SIZE", "Cap on the process's memory. Default: 1G.", short="-m")
THREADS = Option(_RUNS, "threads", "N", "Default: every core.", Kind.NUMBER, short="-j")
DEVICE = Option(_RUNS, "device", "cpu|gpu[:N]", "Default: cpu.")
SCRATCH = Option(_RUNS, "scratch", "DIR", "Folder for the data between two passes.", Kind.PATH)
OVERWRITE = Option(
    _RUNS, "overwrite", "", "Replace an existing target.", short="-f", prints_short=True
)
DRY_RUN = Option(
    _RUNS, "dry_run", "", "Print the plan and write nothing.", short="-n", command_only=True
)
VERIFY = Option(_RUNS, "verify", "", "Compare the result with the source before publishing.")
RESUME = Option(_RUNS, "resume", "", "Keep finished work if stopped; run again to go on.")
SCHEDULER = Option(_RUNS, "scheduler", "ADDRESS", "Run on a Dask cluster.")

_OTHER = "Other"
INFO = Option(
    _OTHER, "info", "", "Show the arrays and attributes of each source.", command_only=True
)
JSON = Option(
    _OTHER, "json", "", "Print the plan, information or report as JSON.", command_only=True
)
VERBOSE = Option(
    _OTHER, "verbose", "", "Show all the detail, and the summary.", short="-v", command_only=True
)
QUIET = Option(_OTHER, "quiet", "", "No progress and no summary.", short="-q", command_only=True)
PROGRESS = Option(
    _OTHER, "progress", "", "Show progress even without a terminal.", command_only=True
)

TABLE = tuple(each for each in globals().values() if isinstance(each, Option))
"""Every option above, in the order of `--help`."""

DEFAULTS = {
    each.keyword: None if each.metavar else False for each in TABLE if not each.command_only
}
"""Each keyword of the library, with the value that stands for an option that is not given."""
