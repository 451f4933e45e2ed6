"""PyTorch's checkpoints: a zip file with the pickle `data.pkl`, and each storage as `data/KEY`.

PyTorch is not needed, and a checkpoint is only data: see `pickles.py`.
"""

from __future__ import annotations

import contextlib
import functools
import zipfile

from tpose.arrays.contiguous import contiguous_access
from tpose.core.access import Access
from tpose.core.damage import report_as_damaged
from tpose.core.errors import TposeError, brief, listing
from tpose.core.frozen import replace
from tpose.core.ml_floats import name_of
from tpose.core.model import ArrayInfo, Dataset, Extra, Group, Node, ancestors, with_groups
from tpose.core.options import EXCLUDE, MEMORY
from tpose.core.sizes import MIB, format_size, memory_option
from tpose.formats.adapting import values_only
from tpose.formats.base import Format, Losses, Reading, Sink, Source
from tpose.formats.file_source import file_source
from tpose.formats.pytorch import pickles, tensors, tree
from tpose.formats.zips import open_zip, pickle_member
from tpose.publish.place import Place
from tpose.storage.bytes import Bytes
from tpose.storage.files import File
from tpose.storage.locations import Location
from tpose.storage.options import Storage

MAX_PICKLE = 32 * MIB  # a tensor takes some 200 bytes of it
_MEMORY_PER_BYTE = 20  # of a pickle, while it is read


class PyTorch(Format):
    name = "pytorch"
    holds_many = True
    holds_separate_arrays = True

    def open(self, location: Location, file: Bytes | None, reading: Reading) -> Source:
        assert file is not None
        dataset = _read(file, reading.memory)
        return file_source(location, file, dataset, array=functools.partial(tensors.reader, file))

    def has_array(self, location: Location) -> bool:
        with contextlib.closing(File.open(location.path)) as file:
            nodes, name = _read(file).nodes, location.name or ""
        for path, node in nodes.items():
            is_in_the_way = isinstance(node, Group) if path == name else path in ancestors(name)
            if path != name and isinstance(node, Group):
                is_in_the_way = name.removeprefix(f"{path}/").partition("/")[0] in node.attrs
            if is_in_the_way or isinstance(node, Extra) or getattr(node, "problem", None):
                raise TposeError(
                    f"{name} cannot be added to {location.path} without losing what is "
                    f"{f'in {brief(path)}' if path else 'there'}.",
                    "Choose another target.",
                )
        return name in nodes

    def adapt(
        self, dataset: Dataset, storage: Storage, target: Location, losses: Losses
    ) -> Dataset:
        groups: dict[str, Node] = {} if "" in dataset.arrays else {"": Group()}
        rest = dict(dataset.nodes)
        for path, node in dataset.nodes.items():
            if not isinstance(node, Group):
                continue
            kept = tree.plain_attributes(node.attrs)
            lost = {key: value for key, value in node.attrs.items() if key not in kept}
            if dataset.format == "safetensors":  # as entries, they would fail `load_state_dict`
                kept, lost = {}, {k: v for k, v in node.attrs.items() if k != "format"}
            for key in [key for key in kept if f"{path}/{key}".removeprefix("/") in rest]:
                lost[key] = kept.pop(key)
            groups[path], rest[path] = Group(kept, tree.PickledGroup.find(node)), Group(lost)
        arrays = values_only(replace(dataset, nodes=rest), self.name, losses, fortran=False).arrays
        for name, info in arrays.items():
            if name_of(info.dtype) not in tensors.TYPES or info.packed_type:
                raise TposeError(
                    f"PyTorch cannot hold {name or 'the array'} ({brief(info.type_label)}).",
                    f"Leave it out with {EXCLUDE}, or write .npz, HDF5 or Zarr instead."
                    if len(arrays) > 1
                    else "Write .npy, HDF5 or Zarr instead.",
                )
            dtype = info.dtype if info.type_name else info.dtype.newbyteorder("<")
            own = tensors.Tensor.find(dataset.arrays[name])
            arrays[name] = replace(info, dtype=dtype, details=own)
        both = groups | arrays
        nodes = {path: both[path] for path in ("", *dataset.nodes) if path in both}
        return Dataset(self.name, with_groups(nodes) if target.name else nodes)

    def access(self, info: ArrayInfo, *, piped: bool) -> Access:
        return contiguous_access(info, writing=True)

    def create(self, place: Place, dataset: Dataset) -> Sink:
        from tpose.formats.pytorch.sink import CheckpointSink

        assert place.file is not None
        if place.existing_container is None:
            return CheckpointSink(place.file, dataset)
        with contextlib.closing(File.open(place.existing_container)) as old:
            kept = _read(old)
            new = {p: n for p, n in dataset.nodes.items() if p not in kept.nodes} | dataset.arrays
            sink = CheckpointSink(place.file, kept.updated(new))
            for name, info in kept.arrays.items():
                if name not in new:
                    sink.keep(name, tensors.reader(old, info))
        return sink


def _read(file: Bytes, memory: int | None = None) -> Dataset:
    with open_zip(file) as archive, report_as_damaged(file.label, "its list of tensors"):
        member = pickle_member(archive)
        if member is None:
            raise TposeError(f"{file.label} is not a PyTorch checkpoint.", "Choose another file.")
        _check_size(member.file_size, file.label, memory)
        folder, size = member.filename.removesuffix("data.pkl"), file.size() or 0
        members = {each.filename.removeprefix(folder): each for each in archive.infolist()}
        if any(not 0 <= m.header_offset <= size - m.compress_size - 30 for m in members.values()):
            raise ValueError("a member lies beyond the end of the file")
        storages = {k.removeprefix("data/"): m for k, m in members.items() if k.startswith("data/")}
        if any(not m.compress_type and m.file_size != m.compress_size for m in storages.values()):
            raise ValueError("a storage has two lengths")
        big = "byteorder" in members and _content(archive, members["byteorder"], 8) == b"big"
        value = pickles.loads(_content(archive, member, member.file_size))
        try:
            nodes = tree.nodes_of(value, lambda each: tensors.described(each, storages, big))
        except tree.LimitError as error:
            raise _too_large(file.label, str(error)) from None
    dataset = Dataset(PyTorch.name, nodes)
    if storages and not dataset.arrays:
        kinds = list(dict.fromkeys(node.kind for node in nodes.values() if isinstance(node, Extra)))
        raise TposeError(
            f"{file.label} has tensors only within pickled objects, which tpose never makes: "
            f"{listing(kinds, 3)}.",
            "Save the weights alone, as with torch.save(model.state_dict(), path).",
        )
    return dataset


def _content(archive: zipfile.ZipFile, member: zipfile.ZipInfo, most: int) -> bytes:
    if not member.CRC:  # PyTorch can be told to leave out the checksums
        del member.CRC
    with archive.open(member) as stream:
        return stream.read(most)


def _check_size(size: int, label: str, memory: int | None) -> None:
    if size > MAX_PICKLE:
        raise _too_large(label, f"its pickle has more than {format_size(MAX_PICKLE)}")
    if memory is not None and size * _MEMORY_PER_BYTE > max(memory, 8 * MIB):
        raise TposeError(
            f"the memory cap is too small for the list of tensors of {label}.",
            f"Raise {MEMORY} by {memory_option(size * _MEMORY_PER_BYTE - memory)} or more.",
        )


def _too_large(label: str, reason: str) -> TposeError:
    return TposeError(
        f"{label} is beyond tpose's limits for a checkpoint: {reason}.",
        "Save the tensors alone, or in several files.",
    )


FORMAT = PyTorch()
