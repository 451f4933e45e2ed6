"""A Zarr 2 or 3 store as a source."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tpose.core.access import LazyArray
from tpose.core.damage import report_as_damaged
from tpose.core.errors import MissingError, TposeError, brief
from tpose.core.frozen import frozen
from tpose.core.model import (
    MAX_DEPTH,
    TEXT,
    ArrayInfo,
    Dataset,
    Extra,
    Group,
    InStore,
    Names,
    Node,
    ancestors,
    join,
    leaf,
    parent,
)
from tpose.core.options import RECURSIVE
from tpose.formats.base import Source, missing_array, own_footprints
from tpose.formats.zarr import attributes
from tpose.formats.zarr.consolidated import listed_nodes
from tpose.formats.zarr.grid import grid_of, on_regular_grid
from tpose.formats.zarr.header import Header, as_unsigned, usual_header
from tpose.formats.zarr.keys import ChunkKeys, regions_of, with_surveys
from tpose.formats.zarr.layout import ChunkLayout, layout_of
from tpose.formats.zarr.readers import ZarrArray
from tpose.formats.zarr.shards import StoredChunks
from tpose.formats.zarr.survey import DOCUMENTS, LITTER
from tpose.storage.locations import Location
from tpose.storage.stores import Store, fingerprint_of

_NOT_CONTENT = (*DOCUMENTS, *LITTER)
_GROUP_FIELDS = ("zarr_format", "node_type", "attributes")
_BYTES = np.dtype(object, metadata={"vlen": bytes})


@frozen
class ZarrDetails(InStore):
    """A node in its store."""

    store: Store
    key: str
    document: dict[str, Any]
    consolidated: bool = False
    header: Header | None = None
    layout: ChunkLayout | None = None

    @property
    def attrs(self) -> dict[str, Any]:
        """The attributes as they are stored."""
        stored: dict[str, Any] = self.document["attributes"]
        return stored

    @property
    def stored_rank(self) -> int:
        return len(self.document["shape"])

    def groups_above(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for group in reversed(ancestors(self.key)):
            if document := read_document(self.store, group, "the store"):
                yield self.key.removeprefix(group).lstrip("/"), document["attributes"]


def read_document(store: Store, key: str, label: str) -> dict[str, Any] | None:
    """A node's metadata, or None. Zarr 2 gets Zarr 3's keys `attributes` and `node_type` too."""
    with report_as_damaged(label, f"the metadata of /{key}"):
        for name, kind in (("zarr.json", None), (".zarray", "array"), (".zgroup", "group")):
            if (text := store.get(join(key, name))) is not None:
                document = dict(json.loads(bytes(text)))
                if kind:
                    attrs = json.loads(bytes(store.get(join(key, ".zattrs")) or b"{}"))
                    document |= {"node_type": kind, "attributes": attrs}
                document["attributes"] = dict(document.get("attributes") or {})
                if document["zarr_format"] not in (2, 3) or not document["node_type"]:
                    raise ValueError(f"it has version {document['zarr_format']}")
                return document
    return None


def is_consolidated(store: Store, key: str, document: dict[str, Any]) -> bool:
    """Whether a group keeps a copy of all the metadata below it."""
    if document["zarr_format"] == 3:
        return bool(document.get("consolidated_metadata"))
    return store.get(join(key, ".zmetadata")) is not None


class OpenZarr:
    """A store whose nodes have been described."""

    def __init__(self, location: Location, store: Store) -> None:
        self.location, self._store, self._label = location, store, location.file_label
        self._warnings: list[str] = []
        self._unlimited: Any = ()
        self._keys: dict[str, ChunkKeys] = {}  # by the array's key in the store
        self._retyped: set[str] = set()  # the keys of arrays whose type zarr-python lacks
        self._surveyed = False
        key = location.name or ""
        document = read_document(store, key, self._label)
        if document is None:
            root = read_document(store, "", self._label) if key else None
            if root is None:
                raise _no_store(location)
            self._document = {"zarr_format": root["zarr_format"]}  # of the absent node
            every = self._walk("", "", root)
            raise missing_array(location, [n or "/" for n, i in every if isinstance(i, ArrayInfo)])
        self._document = document
        name = leaf(key) if document["node_type"] == "array" else ""
        self.dataset = Dataset(
            "zarr", dict(self._walk(key, name, document)), document["zarr_format"]
        )

    def source(self) -> Source:
        """As a job or a view takes it."""
        return Source(
            self.location,
            self.dataset,
            array=self._lazy_array,
            footprints=lambda: own_footprints(self.location, self.dataset, is_file=False),
            fingerprint=self._fingerprint,
            close=self._store.close,
            warnings=self._warnings,
            stored_bytes=self._stored_bytes,
            narrow=self._narrow,
        )

    def _walk(self, key: str, name: str, document: dict[str, Any]) -> Iterator[tuple[str, Node]]:
        store = self._store
        self._note_nczarr(document["attributes"])
        self._check_extensions(key, document)
        if document["node_type"] == "array":
            yield name, self._array(key, document)
            return
        if key.count("/") >= MAX_DEPTH:
            raise TposeError(
                f"{self._label} has groups nested more than {MAX_DEPTH} deep.", "Name one array."
            )
        attrs = attributes.without_nczarr(document["attributes"])
        if not name and isinstance(attrs.get(attributes.UNLIMITED), list):
            self._unlimited = attrs.pop(attributes.UNLIMITED)
        consolidated = is_consolidated(store, key, document)
        yield name, Group(attrs, ZarrDetails(store, key, document, consolidated))
        children = store.children(key)
        for child, is_folder in self._listed(key) if children is None else children:
            below = join(key, child)
            if is_folder and (found := self._node_in(below, document["zarr_format"])):
                yield from self._walk(below, join(name, child), found)
            elif child not in _NOT_CONTENT and not child.startswith(".tpose-"):
                kind = "folder" if is_folder else "file"
                yield join(name, child), Extra(kind, ZarrDetails(store, below, {}))

    def _node_in(self, folder: str, version: int) -> dict[str, Any] | None:
        """A folder's metadata. Some writers give none to the folders above their arrays."""
        if document := read_document(self._store, folder, self._label):
            return document
        if leaf(folder).startswith((".", "__")):  # hidden, or reserved for extensions
            return None
        if any(leaf(key) in ("zarr.json", ".zarray") for key, _, _ in self._store.listing(folder)):
            return {"zarr_format": version, "node_type": "group", "attributes": {}}
        return None

    def _note_nczarr(self, attrs: dict[str, Any]) -> None:
        warning = f"NCZarr's own records in {self._label} are left out; axes keep their names."
        if (
            attributes.without_nczarr(attrs).keys() != attrs.keys()
            and warning not in self._warnings
        ):
            self._warnings.append(warning)

    def _check_extensions(self, key: str, document: dict[str, Any]) -> None:
        """Warn of optional Zarr 3 extensions, and refuse those that a group requires.

        None is copied, since any may depend on the axes. zarr-python refuses those an array
        requires.
        """
        if document["zarr_format"] == 2:
            return
        for field, value in document.items():
            if field in (*_GROUP_FIELDS, "consolidated_metadata"):
                continue
            subject = f"the Zarr extension {brief(field)} of {self._label}:/{key}"
            if isinstance(value, dict) and value.get("must_understand") is False:
                self._warnings.append(f"{subject} is left out.")
            elif document["node_type"] != "array":
                raise TposeError(
                    f"{subject} must be understood, and tpose does not know it.",
                    f"Name one array, as in {self._label}:NAME.",
                )

    def _listed(self, key: str) -> list[tuple[str, bool]]:
        """A group's children from consolidated metadata, for a web server that lists nothing."""
        if self._consolidated_nodes is None:
            raise TposeError(
                f"{self.location} cannot be listed, and has no consolidated metadata.",
                f"Name one array, as in {self._label}:NAME.",
            )
        names = (leaf(path) for path in self._consolidated_nodes if parent(path) == key)
        return sorted((name, True) for name in names if name not in ("", ".", ".."))

    @functools.cached_property
    def _consolidated_nodes(self) -> set[str] | None:
        top = self.location.name or ""
        with report_as_damaged(self._label, f"the consolidated metadata of /{top}"):
            return listed_nodes(self._store, top, self._document)

    def _array(self, key: str, document: dict[str, Any]) -> ArrayInfo:
        try:
            if unsigned := as_unsigned(document):
                document = unsigned
                self._retyped.add(key)
            array = usual_header(document) or Header.of(self._open_array(key, document))
            layout = layout_of(document, array.dtype.itemsize)
            grid = grid_of(document, array)
            for shape in (array.shape, array.chunks, array.shards or ()):
                nbytes = math.prod(filter(None, shape)) * array.dtype.itemsize
                if nbytes >= 2**63:
                    raise ValueError(f"no array or chunk can have the shape {shape}")
        except (TposeError, MemoryError):
            raise
        except Exception as error:  # zarr-python raises every kind for metadata that it rejects
            kind = document.get("data_type", document.get("dtype"))
            problem = f"zarr-python cannot open it (type {brief(kind, 40)}): {brief(error)}"
            return ArrayInfo((0, 0), np.dtype("u1"), (None, None), problem=problem)

        label = f"{self._label}:/{key}"
        self._keys[key] = ChunkKeys(self._store, key, array.spell, grid, label)
        dtype, fill = _type_and_fill(array, layout)
        if dtype.hasobject and "transpose" in layout.names:
            self._warnings.append(
                f"{self._label}:{key} has strings under a transpose codec, which zarr-python "
                "writes in the wrong order; check the result."
            )
        names, attrs = _names_and_attributes(document, array, dtype)
        sides = zip(names, array.shape, strict=True)
        limits = tuple(None if name in self._unlimited else extent for name, extent in sides)
        return ArrayInfo(
            array.shape,
            dtype,
            names,
            attrs,
            chunks=tuple(max(1, size) for size in array.chunks) or None,
            shards=array.shards or None,
            compression=layout.compression,
            fill=fill,
            limits=limits if None in limits else None,
            details=ZarrDetails(self._store, key, document, header=array, layout=layout),
        )

    def _open_array(self, key: str, document: dict[str, Any]) -> Any:
        if "pickle" in layout_of(document, 1).names:
            raise ValueError("it is pickled, and tpose never unpickles")
        from tpose.formats.zarr import library

        if (regular := on_regular_grid(document)) or key in self._retyped:
            return library.array_in_memory(regular or document, {})
        array = library.opened(*self._store.for_library(key), document["zarr_format"])
        if 0 in array.chunks and array.size:
            raise ValueError("its chunks are empty")
        return array

    def _lazy_array(self, name: str) -> LazyArray:
        info = self.dataset.arrays[name]
        details, label = ZarrDetails.of(info), f"{self._label}:/{ZarrDetails.of(info).key}"
        layout, keys = details.layout, self._keys[details.key]
        assert layout is not None  # only a group has none
        keys.require_placeable()
        stored = StoredChunks(keys, info, layout, label)
        opened = functools.partial(self._open_array, details.key, details.document)
        whole = None if details.key in self._retyped else opened
        return ZarrArray(stored, info, layout, label, details.document, whole)

    def _stored_bytes(self, name: str) -> int:
        key = ZarrDetails.of(self.dataset.arrays[name]).key
        if survey := self._keys[key].survey:
            return survey.stored_bytes
        return sum(size for _, size, _ in self._store.listing(key))

    def _narrow(self, wanted: Callable[[], Mapping[str, Sequence[range]]]) -> None:
        positions = wanted()
        for name, info in self.dataset.arrays.items():
            if stored := ZarrDetails.find(info):
                self._keys[stored.key].narrow(positions.get(name, [range(0)] * info.ndim))

    def _fingerprint(self) -> str:
        """List the store.

        The first listing, which a job asks for early, also surveys each array.
        """
        entries = self._store.entries(self.location.name or "", regions_of(self._keys))
        if self._surveyed:
            return fingerprint_of(entries)
        fingerprint, self._surveyed = fingerprint_of(with_surveys(entries, self._keys)), True
        self._warnings += [text for keys in self._keys.values() for text in keys.warnings]
        return fingerprint


def _type_and_fill(array: Header, layout: ChunkLayout) -> tuple[np.dtype[Any], bytes | str | None]:
    """The stored type and fill value. zarr-python shows Zarr 3 arrays in native byte order."""
    dtype, fill = array.dtype, array.fill_value
    if dtype.hasobject:
        dtype = _BYTES if "vlen-bytes" in layout.names else TEXT
        return dtype, fill if isinstance(fill, str | bytes) else None
    if layout.big_endian:
        dtype = dtype.newbyteorder(">")
    return dtype, None if fill is None else np.array(fill, dtype).tobytes()


def _names_and_attributes(
    document: dict[str, Any], array: Header, dtype: np.dtype[Any]
) -> tuple[Names, dict[str, Any]]:
    """The axis names and the attributes, with xarray's encoding of both undone."""
    version, attrs = document["zarr_format"], attributes.without_nczarr(document["attributes"])
    names = document.get("dimension_names") or attributes.listed_names(document["attributes"])
    if isinstance(names, list) and len(names) == len(array.shape):
        attrs.pop(attributes.NAMES, None)
        if version == 2 and array.fill_value is not None and dtype.kind in "iufc":
            attrs.setdefault(attributes.MISSING, dtype.type(array.fill_value))
    else:
        names = [None] * len(array.shape)
    if version == 3 and attributes.MISSING in attrs:
        attrs[attributes.MISSING] = attributes.decode_missing(attrs[attributes.MISSING], dtype)
    return tuple(str(name) if name else None for name in names), attrs


def _no_store(location: Location) -> TposeError:
    label = location.file_label
    cause = f"{label} is not a Zarr store: it has no zarr.json, .zarray or .zgroup."
    if location.is_remote:
        return MissingError(cause, "Check the spelling of the URL.", label)
    return TposeError(
        cause,
        f"Name a folder's files, as in '{label}/*', or add {RECURSIVE} to convert each.",
    )
