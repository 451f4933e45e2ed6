"""What a format provides: a source to read, a sink to write, and the rules of what it can hold.

A job calls `Format.open` on its source's format. On its target's it calls `adapt`, which settles
what will be stored, then `access` for the planner, and last `create`, whose `Sink` gives a `Writer`
for each array. A format never renames or locks: it writes to the `Place` that it is given.
"""

from __future__ import annotations

import abc
import enum
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from tpose.core.access import Access, LazyArray, Writer
from tpose.core.box import Box, Shape
from tpose.core.capabilities import Capabilities
from tpose.core.errors import TposeError, Warn, listing
from tpose.core.frozen import frozen, replace
from tpose.core.model import (
    ArrayInfo,
    Dataset,
    Group,
    Node,
    join,
    leaf,
)
from tpose.publish.place import Place
from tpose.publish.protocol import Staging
from tpose.storage.bytes import Bytes
from tpose.storage.identity import Footprint, Role, is_folder
from tpose.storage.locations import Location
from tpose.storage.options import Storage

if TYPE_CHECKING:
    from tpose.publish.growth import Growth


class Items(enum.Enum):
    """The form in which items are wanted whose type NumPy cannot express exactly."""

    CONVERTED = "as the nearest of NumPy's types"
    STORED = "byte for byte, with the file's own description of their type"
    STORED_BUT_STRINGS = "as stored, but for padded strings that netCDF has not written"


@frozen
class Reading:
    """How a source is to be opened."""

    for_job: bool = False  # whether all of it may be read, as against the little that a view reads
    raw: ArrayInfo | None = None  # for a headerless source; one extent may be -1
    offset: int = 0
    forbidden_as_fill: bool = False  # a chunk that a server answers with 403 counts as absent
    joined: bool = False  # it is one of several that are stacked or concatenated
    own: Place | None = None  # set if it is our own unpublished target, which we have locked
    # The names and shapes of the arrays that were written to that target. TIFF and FITS need them,
    # since they record no such names, and TIFF no axes of length 1.
    own_arrays: Mapping[str, Shape] | None = None
    format: str | None = None  # given where the content cannot tell, as for a data file alone
    spool: bool = False  # whether a pipe must be readable twice
    scratch: str | None = None
    memory: int | None = None  # the bytes of the cap that are free for loading its metadata
    items: Items = Items.CONVERTED
    keeps_links: bool = False  # whether a link to another file is described, and not followed

    @property
    def in_any_order(self) -> bool:
        """Whether a compressed stream must be inflated to a file, since one pass will not do."""
        return self.spool or self.joined


class Located(Protocol):
    """Where an array lies in its file: what a reader needs once the source has been closed.

    A join of thousands of files keeps one for each part, so it is small, hashable, and can be
    pickled. For chunks it holds a `ChunkIndex`'s places. It may also be one run of bytes, which is
    read with strides, or a picture, or any of these with a step on values.
    """

    __slots__ = ()

    @property
    def memory(self) -> int:
        """The bytes that keeping it takes."""
        return 128

    def reader(self, file: Bytes, info: ArrayInfo) -> LazyArray:
        """A reader from the file, opened anew. Of `info`, only the layout of the items counts."""


@frozen
class Source:
    """An open file. Where its location names an array, the dataset is that array alone.

    What changes a source, such as `--unpack`, uses `replace`, and so keeps the rest.
    """

    location: Location
    dataset: Dataset
    array: Callable[[str], LazyArray]  # made on demand, since a file may have 100,000
    # All that the source reads, which `job/overlap.py` keeps a job from replacing.
    footprints: Callable[[], tuple[Footprint, ...]]
    fingerprint: Callable[[], str]  # text that changes whenever the stored data does
    close: Callable[[], None]
    warnings: Sequence[str] = ()  # a format may add to its list as it learns more of the file
    # Where an array lies in the source's own file, if it can be read without the source.
    located: Callable[[str], Located | None] = lambda _: None
    # The smaller levels that the format keeps within an array, the largest first.
    levels: Callable[[str], Sequence[LazyArray]] = lambda _: ()
    # The room that an array takes on disk, if that is not simply its size.
    stored_bytes: Callable[[str], int | None] = lambda _: None
    # Lets the fingerprint of a store cover only the part that a job reads. The function that it is
    # given returns the positions along each axis of each array that is read at all.
    narrow: Callable[[Callable[[], Mapping[str, Sequence[range]]]], None] = lambda _: None
    # For a pipe whose array has been read, the source of the next array in it.
    following: Callable[[], Source | None] = lambda: None
    # The bytes that its index takes while it is open, and in addition while it is opened. A join
    # opens sources after it has planned, so it cannot measure this.
    index_memory: Callable[[], tuple[int, int]] = lambda: (0, 0)
    # If any file of a set stands for the whole set, a path that is the same for them all.
    file_set: str | None = None
    hint: str = ""  # another way to read the file, for a request that its arrays do not fit
    is_bare: bool = False  # whether a shape and a type are all that the source says
    # Whether nothing but the bytes of its file went into describing it; see `twins.py`.
    may_have_twins: bool = False
    joined_with: int | None = None  # for a join, the number of sources after the first

    @property
    def label(self) -> str:
        """The source's name in messages."""
        if self.joined_with is not None:
            return f"{self.location} and {self.joined_with} more"
        return "standard input" if self.location.path == "-" else str(self.location)


class Sink(Protocol):
    """A target that is being written. Arrays are taken one at a time, in the dataset's order."""

    def writer(self, name: str) -> Writer:
        """Begin an array."""

    def finish(self) -> None:
        """Write whatever comes last."""
        return

    def close(self) -> None:
        """Release the target, finished or not."""
        return


@frozen
class Losses:
    """Collects what a target cannot hold, so that it is named in one warning."""

    metadata: list[str]
    warn: Warn


class Readable(Protocol):
    """A format that can be a source."""

    items: Items = Items.CONVERTED  # the form in which it can take items over from a source

    def open(self, location: Location, file: Bytes | None, reading: Reading) -> Source:
        """Open a source. It owns `file`, which is None for a folder."""

    def load_libraries(self) -> None:
        """Import what only `--verify` needs. A job calls this early, so its plan counts them."""
        return


class Format(Readable, Capabilities, Protocol):
    """A format that can be a target too."""

    def resumes(self, info: ArrayInfo) -> bool:
        """Whether what was written of an adapted array survives a kill."""
        return True

    def has_array(self, location: Location) -> bool:
        """Whether an existing target has the named array. Raise if something else has that name."""
        return False

    def node(self, location: Location) -> str | None:
        """One spelling for all the names of an array in an existing file. None if it is absent."""
        return location.name if self.has_array(location) else None

    def publishing(self, location: Location) -> AbstractContextManager[object]:
        """A context around the rename that adds a named array to an existing store."""
        return nullcontext()

    def nearest_order(self, info: ArrayInfo, target: Location) -> Sequence[int | None]:
        """The order that the format allows and that is most like an array's. None adds an axis."""
        return range(info.ndim)

    def adapt(
        self, dataset: Dataset, storage: Storage, target: Location, losses: Losses
    ) -> Dataset:
        """Return the dataset as this format will store it, with its types, chunks and codecs.

        Metadata that the format cannot hold is added to `losses`. Values that it cannot hold are
        refused.
        """

    def holds_levels(self, target: Location) -> bool:
        """Whether it keeps the smaller levels of a pyramid within an array, as OME-TIFF does."""
        return False

    def level_axes(self, info: ArrayInfo) -> Sequence[int]:
        """The axes of an adapted array along which such levels shrink."""
        return ()

    def with_levels(
        self, dataset: Dataset, name: str, shapes: Sequence[Shape]
    ) -> tuple[Dataset, list[str]]:
        """An adapted dataset with an array for each such level of `name`, and their names."""
        return dataset, []

    def access(self, info: ArrayInfo, *, piped: bool) -> Access:
        """How an adapted array will be written."""

    def create(self, place: Place, dataset: Dataset) -> Sink:
        """Start writing an adapted dataset."""

    def is_container(self, path: str) -> bool:
        """Whether an existing folder is in this format, so that `-f` may remove it."""
        return False


@runtime_checkable
class StoreFormat(Format, Protocol):
    """A format of independent objects, which suits a bucket, and many processes at once."""

    def staging_in_bucket(self, location: Location, scratch_folder: str) -> Staging:
        """The staging of a target in a bucket."""

    def check_shared(self, location: Location) -> None:
        """In another process: fail unless `location` leads to the target that is being built."""

    def shared_writer(self, place: Place, name: str, info: ArrayInfo) -> Writer:
        """In another process: a writer of an adapted array."""

    def grown(
        self, folder: str, old: Dataset, tails: Mapping[str, Box], before: Dataset, after: Dataset
    ) -> tuple[Dataset, dict[str, str], Growth]:
        """Plan an append to the local store `old`, whose arrays get new values in these boxes.

        Attributes change as they do from `before` to `after`. The result is the adapted dataset of
        the tails, the path in it of each array of `old`, and the way to publish it.
        """


class PairFormat(Format, abc.ABC):
    """A format whose sink writes the data file, and leaves a header for `publish/pairs.py`."""

    @abc.abstractmethod
    def files(self, path: str) -> tuple[str, str]:
        """The header and the data file that a target of this name stands for."""


def own_footprints(
    location: Location, dataset: Dataset, *, is_file: bool = True
) -> tuple[Footprint, ...]:
    """The footprints of a source in one file or store: that place, and each array in it."""
    top, is_group = location.name or "", isinstance(dataset.nodes.get(""), Group)
    paths = {name: join(top, name) if is_group else top or name for name in dataset.arrays}
    if is_folder(location, if_url=not is_file):
        arrays = (Footprint.at(replace(location, name=p), Role.ARRAY, n) for n, p in paths.items())
        return Footprint.at(location), *arrays
    file = Footprint.of(location.file_label, Role.PART if top else Role.WHOLE)
    return file, *(
        Footprint(file.path, file.identity, path, Role.ARRAY, name)
        for name, path in paths.items()
        if path
    )


def missing_array(location: Location, present: list[str]) -> TposeError:
    """The error for a name that a file does not have."""
    return TposeError(
        f"{location.file_label} has no array named {location.name}.",
        f"It has {listing(present)}." if present else "It has no arrays at all.",
    )


def scoped(dataset: Dataset, location: Location) -> Dataset:
    """The part of a dataset that a location names: one array, or a group as the root."""
    name = location.name
    if name is None:
        return dataset
    for path in (name, f"/{name}"):  # flat formats take names like ONNX's /conv/output
        if path in dataset.arrays:
            return replace(dataset, nodes={leaf(path): dataset.arrays[path]})
    if "" in dataset.arrays:
        raise TposeError(
            f"{location.file_label} holds one array, which has no name.", f"Leave out :{name}."
        )
    inside: dict[str, Node] = {
        path.removeprefix(f"{name}/"): node
        for path, node in dataset.nodes.items()
        if path.startswith(f"{name}/")
    }
    if not inside:
        raise missing_array(location, list(dataset.arrays))
    return replace(dataset, nodes={"": dataset.nodes.get(name, Group()), **inside})
