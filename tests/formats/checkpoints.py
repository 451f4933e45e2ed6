"""Saves and loads checkpoints with Python's pickle and zipfile, for tests that lack PyTorch.

`tests/test_with_pytorch.py` holds these against PyTorch itself.
"""

import collections
import io
import pickle
import sys
import zipfile
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np

STORAGES = {"f4": "Float", "f8": "Double", "i2": "Short", "i4": "Int", "i8": "Long", "u1": "Byte"}
STORAGES |= {"c8": "ComplexFloat"}


class Storage(NamedTuple):
    values: np.ndarray


class Tensor:
    """A view of a flat array, whose strides are not checked."""

    def __init__(self, storage, offset, shape, strides, *more):
        self.storage, self.layout, self.more = storage, (offset, shape, strides), more


def _named(module, name):
    return type(name, (), {"__module__": module})


def save(path, value, byte_order="little"):
    names = [f"{kind}Storage" for kind in STORAGES.values()] + ["uint16", "uint32", "uint64"]
    torch = SimpleNamespace(**{name: _named("torch", name) for name in names})
    rebuilds = {n: _named("torch._utils", n) for n in ("_rebuild_tensor_v2", "_rebuild_tensor_v3")}
    untyped = _named("torch.storage", "UntypedStorage")
    modules = {"torch": torch, "torch._utils": SimpleNamespace(**rebuilds)}
    modules["torch.storage"] = SimpleNamespace(UntypedStorage=untyped)
    stored, keys = [], {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, item):
            if not isinstance(item, Storage):
                return None
            stored.append(values := item.values)
            key, kind = keys.setdefault(id(values), str(len(keys))), values.dtype.str[1:]
            if kind in STORAGES:
                return (
                    "storage",
                    getattr(torch, f"{STORAGES[kind]}Storage"),
                    key,
                    "cpu",
                    values.size,
                )
            return "storage", untyped, key, "cpu", values.nbytes

        def reducer_override(self, item):
            if isinstance(item, np.ndarray):
                strides = tuple(n // item.itemsize for n in item.copy().strides)
                item = Tensor(item.flatten(), 0, item.shape, strides)
            if not isinstance(item, Tensor):
                return NotImplemented
            given = Storage(item.storage), *item.layout, False, collections.OrderedDict()
            if (dtype := item.storage.dtype).str[1:] in STORAGES:
                return rebuilds["_rebuild_tensor_v2"], (*given, *item.more)
            return rebuilds["_rebuild_tensor_v3"], (*given, getattr(torch, dtype.name))

    with mock.patch.dict(sys.modules, modules):
        Pickler(pickled := io.BytesIO(), 2).dump(value)
    members = {f"data/{keys[id(values)]}": values.tobytes() for values in stored}
    save_members(path, {"data.pkl": pickled.getvalue(), "byteorder": byte_order, **members})


def save_members(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in {**members, "version": "3\n"}.items():
            archive.writestr(f"model/{name}", data)


def load(path):
    types = {f"{name}Storage": kind for kind, name in STORAGES.items()}

    def rebuild(storage, offset, shape, strides, _, __, dtype=None):
        dtype = np.dtype(dtype or types[storage[1]])
        data, size = archive.read(f"{folder}/data/{storage[2]}"), dtype.itemsize
        return np.ndarray(shape, dtype, data, offset * size, [n * size for n in strides]).copy()

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference):
            return reference

        def find_class(self, module, name):
            if name == "OrderedDict":
                return collections.OrderedDict
            return rebuild if module == "torch._utils" else name

    with zipfile.ZipFile(path) as archive:
        folder = archive.namelist()[0].partition("/")[0]
        return Unpickler(io.BytesIO(archive.read(f"{folder}/data.pkl"))).load()
