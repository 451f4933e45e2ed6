"""Sound HDF5 files and usual environments that take special care."""

import errno
import shutil
import subprocess
import sys

import h5py
import hdf5plugin
import netCDF4
import numpy as np
import pytest
from h5py import h5a, h5d, h5p, h5s, h5t

import tpose
from tests.formats.oracles import load_hdf5, load_zarr
from tests.support import assert_same, random_array

VALUES = random_array((40, 50), "i2") % 7


def store(file, name, values, kind, chunks=None):
    """A dataset of the type `kind` that holds exactly the bytes of `values`."""
    creation = h5p.create(h5p.DATASET_CREATE)
    if chunks:
        creation.set_chunk(chunks)
    made = h5d.create(file.id, name.encode(), kind, h5s.create_simple(values.shape), creation)
    made.write(h5s.ALL, h5s.ALL, values, kind)
    return h5py.Dataset(made)


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.EOPNOTSUPP, 524])
def test_a_file_system_without_locks(monkeypatch, code):
    layout = h5py.VirtualLayout(VALUES.shape, VALUES.dtype)
    layout[:] = h5py.VirtualSource("part.h5", "data", VALUES.shape)
    with h5py.File("part.h5", "w") as part, h5py.File("in.h5", "w") as file:
        part["data"] = VALUES
        file.create_virtual_dataset("data", layout)
    real = h5py.h5f.open

    def open_without_locks(name, flags, fapl):
        if fapl.get_file_locking()[0] and fapl.get_driver() == h5py.h5fd.SEC2:
            raise OSError(code, f"Unable to open file (unable to lock file, errno = {code})")
        return real(name, flags, fapl=fapl)

    with monkeypatch.context() as patch:
        patch.setattr(h5py.h5f, "open", open_without_locks)
        tpose.convert("in.h5", "out.h5", "1,0", verify=True)
        tpose.convert("in.h5", "out.h5:again", "1,0")
    assert_same(load_hdf5("out.h5", "again"), VALUES.T)


@pytest.mark.parametrize("locking", [False, True, "best-effort"])
def test_a_file_that_the_caller_has_open_with_locking_of_its_own(locking):
    with h5py.File("in.h5", "w") as file:
        file["data"] = VALUES
    with h5py.File("in.h5", locking=locking):
        tpose.convert("in.h5", "out.npy", "1,0")
    assert_same(np.load("out.npy"), VALUES.T)


def test_plugin_codecs_after_importing_netcdf4():
    with h5py.File("in.h5", "w") as file:
        for codec in (hdf5plugin.Zstd, hdf5plugin.Blosc, hdf5plugin.BZip2):
            file.create_dataset(codec.filter_name, data=VALUES, **codec())
    code = "import netCDF4, tpose; tpose.convert('in.h5', 'out.h5', '1,0', verify=True)"
    subprocess.run([sys.executable, "-c", code], check=True)
    for name in ("zstd", "blosc", "bzip2"):
        assert_same(load_hdf5("out.h5", name), VALUES.T)


def test_types_from_the_latest_format_stay_readable_by_older_tools():
    mode = h5py.enum_dtype({"off": 0, "on": 300}, ">i2")
    record = np.dtype([("flag", "?"), ("mode", mode), ("pair", "f4", 2), ("z", "c8")], align=True)
    with h5py.File("in.h5", "w", libver="latest") as file:
        file["named"], file["nothing"] = record, h5py.Empty("?")
        for name, dtype in {"flags": "?", "modes": mode, "records": record}.items():
            file.create_dataset(name, (2, 3), dtype, compression="gzip")[0, 1] = np.ones((), dtype)
            file.attrs.create(name, np.zeros(2, dtype), dtype=dtype)
        file.create_dataset("ragged", (2, 3), h5py.vlen_dtype("?"))
    tpose.convert("in.h5", "out.h5", "1,0", verify=True)
    with h5py.File("in.h5") as old, h5py.File("out.h5") as new:
        for name in old.attrs:
            assert new[name].id.get_type() == old[name].id.get_type()
            assert new.attrs.get_id(name).get_type() == old.attrs.get_id(name).get_type()
            assert np.array_equal(new[name][...], old[name][...].T)
        with h5py.File("old.h5", "w", libver=("v108", "v110")) as limited:
            limited.copy(new["/"], "all")  # HDF5 refuses an object that 1.10 cannot read
    if shutil.which("h5dump"):
        subprocess.run(["h5dump", "out.h5"], check=True, capture_output=True)


@pytest.mark.skipif(not hasattr(h5t, "COMPLEX_IEEE_F32LE"), reason="needs HDF5 2.0")
@pytest.mark.parametrize("chunks", [None, (2, 2)])
def test_the_native_complex_type(chunks):
    values, kind = random_array((3, 5), "c8"), h5t.COMPLEX_IEEE_F32LE
    with h5py.File("in.h5", "w", libver="latest") as file:
        data = store(file, "data", values, kind, chunks)
        h5a.create(data.id, b"gain", kind, h5s.create(h5s.SCALAR)).write(values[0, :1], kind)
    tpose.convert("in.h5", "out.h5", "1,0", verify=True)
    tpose.convert("in.h5", "out.npy", "1,0", verify=True)
    with h5py.File("out.h5") as file:
        assert file["data"].id.get_type() == kind
        assert_same(file["data"][...], values.T)
        assert file["data"].attrs["gain"].tobytes() == values[0, 0].tobytes()
    assert_same(np.load("out.npy"), values.T)


@pytest.mark.parametrize("chunks", [None, (1, 2)])
@pytest.mark.parametrize("padding", [h5t.STR_NULLTERM, h5t.STR_SPACEPAD, h5t.STR_NULLPAD])
def test_a_string_that_ends_before_its_field_does(padding, chunks):
    kind = h5t.C_S1.copy()
    kind.set_size(5)
    kind.set_strpad(padding)
    third = b"one" if padding == h5t.STR_NULLPAD else b"\0junk"
    second = b"ab\0xy" if padding == h5t.STR_NULLTERM else b"ab   "
    stored = np.array([[b"whole", second, b"a b  "], [b"     ", b"x", third]], "S5")
    stored[1, 2] = b"" if padding == h5t.STR_SPACEPAD else stored[1, 2]
    with h5py.File("in.h5", "w") as file:
        data = store(file, "data", stored, kind, chunks)
        h5a.create(data.id, b"labels", kind, h5s.create_simple((3,))).write(stored[0], kind)
        shown, labels = data[...], [label.decode() for label in data.attrs["labels"]]
    for target in ("out.npy", "out.zarr", "out.nc", "out.h5"):
        tpose.convert("in.h5", target, "1,0", verify=True)
    assert_same(np.load("out.npy"), shown.T)
    assert load_zarr("out.zarr").tolist() == shown.T.tolist()
    with netCDF4.Dataset("out.nc") as file:
        assert file["data"][...].tolist() == np.strings.decode(shown.T).tolist()
        assert file["data"].labels == labels
    with h5py.File("out.h5") as file:  # the same type, and so the same bytes
        file["data"].id.read(h5s.ALL, h5s.ALL, found := np.empty((3, 2), "S5"), kind)
        assert_same(found, stored.T)
    with tpose.open("in.h5") as view:
        assert_same(view[...], shown)
