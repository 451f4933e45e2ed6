"""Describes arrays and the datasets that hold them, in no particular format.

Every source becomes a `Dataset`, and every target is written from one. A `.npy` file is
`{"": ArrayInfo}`, and a netCDF file is `{"": Group, "lat": ArrayInfo, "tas": ArrayInfo, ...}`.
"""

from __future__ import annotations

import abc
import math
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import field
from functools import cached_property
from typing import Any, Self

import numpy as np

from tpose.core.box import Shape
from tpose.core.frozen import frozen, replace
from tpose.core.ml_floats import is_ml_type, name_of
from tpose.core.placement import Geometry, Linear, Listed, Placement
from tpose.core.quantity import Quantity
from tpose.core.reduction import Reduction
from tpose.core.relations import Relations
from tpose.core.sidecar import Sidecar

Names = tuple[str | None, ...]
"""The name of each axis, or None where it has none."""

MAX_RANK = 64  # as in NumPy
MAX_DEPTH = 128  # of groups within groups
_MOST_LINKS = 16  # on one path; HDF5's own limit, which ends a loop

TEXT = np.dtype(object, metadata={"vlen": str})
"""Strings of any length, whose items are `str`."""


class Placeholder(str):
    """A name that a format gives an axis that it knows nothing about. A pattern may rename it."""


class Opaque:
    """The value of an attribute that only its own format can express."""


REDUCED = "reduced resolutions"


@frozen
class Reduced(Opaque):
    """The attribute `REDUCED`: the smaller levels within an image, which `Source.levels` reads."""

    shapes: tuple[Shape, ...]


class Details:
    """What a format knows about a node beyond this model, such as where its values lie.

    Each format has a subclass of its own. Other code carries the details along unread, so that a
    target of the same format can take over what the model has no words for.
    """

    @classmethod
    def find(cls, node: Node) -> Self | None:
        """The node's details, if they are of this kind."""
        return node.details if isinstance(node.details, cls) else None

    @classmethod
    def of(cls, node: Node) -> Self:
        """The details of a node that this format has described itself."""
        assert isinstance(node.details, cls)
        return node.details

    def retyped(self) -> Details | None:
        """What still holds for an array whose items have got another type, as by `--unpack`."""
        return None


class InStore(Details, abc.ABC):
    """The details of a node that was taken out of a store, whose groups may describe it."""

    @property
    @abc.abstractmethod
    def stored_rank(self) -> int:
        """The number of axes that the array has in its store."""

    @abc.abstractmethod
    def groups_above(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """The node's path within each group that holds it, and that group's attributes."""


@frozen
class Compression:
    """A lossless codec, named as `--compress` names it."""

    name: str
    level: int | None = None
    shuffle: int = 0  # 1 groups the bytes of items before compressing, 2 their bits
    checksum: bool = False
    omitted: tuple[str, ...] = ()  # filters of the source that are never applied again

    def __str__(self) -> str:
        parts = [self.name if self.level is None else f"{self.name}:{self.level}"]
        if self.shuffle:
            parts.append("shuffle" if self.shuffle == 1 else "bitshuffle")
        if self.checksum:
            parts.append("checksum")
        return " + ".join([*parts, *self.omitted])


class _HasAttributes:
    attrs: Mapping[str, Any]

    def with_attrs(self, changes: Mapping[str, Any]) -> Self:
        """The node with these attributes added or changed. The value None removes one."""
        return replace(self, attrs=with_changes(self.attrs, changes))  # type: ignore[type-var]

    def without_attrs(self, keys: Container[str]) -> Self:
        """The node without these attributes."""
        kept = {key: value for key, value in self.attrs.items() if key not in keys}
        return replace(self, attrs=kept)  # type: ignore[type-var]


@frozen
class ArrayInfo(_HasAttributes):
    """All about an array but its values. Every tuple has one entry for each axis."""

    shape: Shape
    dtype: np.dtype[Any]
    names: Names
    attrs: Mapping[str, Any] = field(default_factory=dict)
    fortran: bool = False
    chunks: Shape | None = None
    shards: Shape | None = None
    compression: Compression | None = None  # None where storage is contiguous
    fill: bytes | str | None = None  # the bytes of the item that absent chunks are full of
    limits: tuple[int | None, ...] | None = None  # how far each axis may grow; None is unlimited
    scales: tuple[tuple[str, ...], ...] | None = None  # the paths of each axis's coordinates
    placement: Placement | None = None  # where the values lie in the world
    quantity: Quantity | None = None  # what the stored numbers stand for
    sidecars: tuple[Sidecar, ...] = ()  # the files beside the source that describe it
    packed_type: str | None = None  # a type whose items are not whole bytes, such as F4
    stored_type: bytes | None = None  # tells apart types that all show as plain bytes
    packed_shape: Shape | None = None  # the true shape, where `shape` counts bytes of packed items
    problem: str | None = None  # why the values cannot be read
    is_level: bool = False  # whether it is a level of an image, whose group names its axes
    moved: bool = False  # whether its axes differ from its source's
    named_by_user: bool = False  # the names come from the order of axes, not from the file
    item_bytes: int = 0  # as in `Access`, once a variable-length array has been measured
    changed: str | None = None  # how the values differ from those in the file, as by --unpack
    details: Details | None = field(default=None, compare=False)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def geometry(self) -> Geometry | None:
        """The step and the origin along each axis."""
        return self.placement.geometry if self.placement else None

    @property
    def samplings(self) -> Geometry:
        """The same, with None for each axis if the array has no geometry."""
        return self.geometry or (None,) * self.ndim

    @property
    def rows(self) -> tuple[Linear, ...]:
        """The coordinates of its placement that have steps."""
        return self.placement.rows if self.placement else ()

    @property
    def lists(self) -> tuple[Listed, ...]:
        """The coordinates of its placement that have a value for each position."""
        return self.placement.lists if self.placement else ()

    @property
    def is_packed(self) -> bool:
        """Whether its quantity has a scale or an offset."""
        return self.quantity is not None and self.quantity.is_packed

    @property
    def missing(self) -> tuple[Any, ...]:
        """The items that stand for no value."""
        return self.quantity.missing if self.quantity else ()

    @property
    def true_names(self) -> Names:
        """A name or None for each axis of the `true_shape`."""
        return self.names if self.packed_shape is None else (None,) * len(self.packed_shape)

    @property
    def true_shape(self) -> Shape:
        """The shape in items, even where they are packed."""
        return self.shape if self.packed_shape is None else self.packed_shape

    @property
    def nbytes(self) -> int:
        """The size of the values, uncompressed."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def marks(self) -> Mapping[str, Any]:
        """What h5py records beside a NumPy type: `vlen` and `enum`."""
        return self.dtype.metadata or {}

    @property
    def is_text(self) -> bool:
        """Whether the items are strings of any length."""
        return self.marks.get("vlen") is str

    @property
    def chunk_bytes(self) -> int:
        """The size of one chunk, uncompressed; 0 where there are none."""
        return math.prod(self.chunks) * self.dtype.itemsize if self.chunks else 0

    @property
    def order(self) -> Shape:
        """The axes as they lie in memory, slowest first."""
        return tuple(range(self.ndim))[:: -1 if self.fortran else 1]

    @property
    def type_name(self) -> str | None:
        """The name of a type that NumPy itself lacks, such as bfloat16."""
        return self.packed_type or (name_of(self.dtype) if is_ml_type(self.dtype) else None)

    @property
    def type_label(self) -> str:
        """The name of the type in messages."""
        return self.type_name or ("variable-length" if self.dtype.hasobject else str(self.dtype))

    def is_own_axis(self, path: str) -> bool:
        """Whether its one axis has the name that it has itself at `path`, as in `lat (lat,)`."""
        return self.names == (leaf(path),)

    def with_lists(self, lists: Iterable[Listed]) -> ArrayInfo:
        """The array with those of the lists that it lacks. A join may have given it longer ones."""
        old, known = self.placement or Placement(self.ndim), {each.name for each in self.lists}
        new = [each for each in lists if each.name not in known]
        return replace(self, placement=replace(old, lists=(*old.lists, *new))) if new else self

    def retyped(self, **changes: Any) -> ArrayInfo:
        """The array with these fields changed, and only the details that hold for any type."""
        return replace(self, details=self.details and self.details.retyped(), **changes)

    def reduced(self, how: Reduction | None) -> ArrayInfo:
        """The array with the type, the fill value and the missing values that its bins have."""
        if not how or (how.result == how.source and how.method != "sum") or self.dtype.kind == "m":
            return self
        marks = tuple(map(how.result.type, dict.fromkeys(how.marks))) if how.implied is None else ()
        quantity = self.quantity and replace(self.quantity, missing=marks, kind=None)
        return self.retyped(dtype=how.result, fill=how.fill(self.fill), quantity=quantity)


@frozen
class Group(_HasAttributes):
    """A node that holds other nodes, as an HDF5 or Zarr group does."""

    attrs: Mapping[str, Any] = field(default_factory=dict)
    details: Details | None = None


@frozen
class Extra:
    """A node that only its own format can hold, such as a link."""

    kind: str
    details: Details | None = None
    points_to: str | None = None  # for a link, the path of the node that it leads to
    is_elsewhere: bool = False  # for a link, whether it leads to a file that is not read


Node = ArrayInfo | Group | Extra


@frozen
class Dataset:
    """Nodes by path, parents first. The root is "", and may itself be an array."""

    format: str
    nodes: Mapping[str, Node]
    version: int | None = None
    relations: Relations = field(default=Relations(), compare=False)
    # Whether it has the attributes of a join's first source, and the placements of the whole.
    is_joined: bool = False
    notes: tuple[str, ...] = ()  # what the summary says of how it was made

    @cached_property
    def arrays(self) -> dict[str, ArrayInfo]:
        """The nodes that are arrays."""
        return {name: node for name, node in self.nodes.items() if isinstance(node, ArrayInfo)}

    def attrs_of(self, path: str) -> Mapping[str, Any]:
        """The attributes of a node. One that is absent has none."""
        return getattr(self.nodes.get(path), "attrs", {})

    def updated(self, nodes: Mapping[str, Node]) -> Dataset:
        """The dataset with these nodes replaced or added."""
        return replace(self, nodes={**self.nodes, **nodes}) if nodes else self

    def related(self, more: Relations) -> Dataset:
        """The dataset with more relations between its nodes."""
        return replace(self, relations=self.relations | more)


def join(*names: str) -> str:
    """The path of a node from its parts, any of which may be the root."""
    return "/".join(name for name in names if name)


def parent(name: str) -> str:
    """The path of the group that holds a node."""
    return name.rpartition("/")[0]


def leaf(name: str) -> str:
    """A node's name within its group."""
    return name.rpartition("/")[2]


def ancestors(name: str) -> list[str]:
    """The groups above a node, the root first."""
    parts = name.split("/") if name else []
    return ["/".join(parts[:depth]) for depth in range(len(parts))]


def is_dimension(node: Node | None) -> bool:
    """Whether a node is a netCDF dimension without values, which a target makes where needed."""
    return isinstance(node, Extra) and node.kind == "dimension"


def opaque(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type that items are moved as: plain bytes, so that padding and NaN payloads survive."""
    if dtype.hasobject:
        return np.dtype(object)
    size = dtype.itemsize
    return np.dtype(f"u{size}" if size in (1, 2, 4, 8) else f"V{size}")


def with_groups(nodes: Mapping[str, Node]) -> dict[str, Node]:
    """The nodes with an empty group wherever a parent is missing."""
    complete: dict[str, Node] = {} if nodes else {"": Group()}
    for name, node in nodes.items():
        for group in ancestors(name):
            complete.setdefault(group, nodes.get(group, Group()))
        complete[name] = node
    return complete


def resolve(dataset: Dataset, name: str) -> str:
    """The node that a path leads to, through any links on the way."""
    for _ in range(_MOST_LINKS):
        for path in (*ancestors(name), name):
            node = dataset.nodes.get(path)
            if isinstance(node, Extra) and node.points_to is not None:
                name = join(node.points_to, name[len(path) + 1 :])
                break
        else:
            return name
    return name


def with_changes(attrs: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Apply changes to attributes. A change to None removes the attribute."""
    merged = {**attrs, **changes}
    return {key: value for key, value in merged.items() if value is not None or key not in changes}
