"""Every class of HDF5's types, as C programs write it: in values, attributes and fill values."""

import ctypes
import re
import shutil
import struct
import subprocess

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr
from h5py import h5a, h5d, h5p, h5s, h5t

import tpose

HDF5 = ctypes.CDLL(h5p.__file__)
BUFFERS = []  # that the pointers in the samples lead to


def c(name, *arguments):
    function = getattr(HDF5, name)
    function.restype = ctypes.c_int64 if "create" in name and "H5R" not in name else ctypes.c_int
    given = (
        a if isinstance(a, bytes | ctypes.Array) else ctypes.c_int64(getattr(a, "id", a))
        for a in arguments
    )
    result = function(*given)
    assert result >= 0
    return result


def pointer(data):
    BUFFERS.append(ctypes.create_string_buffer(data))
    return struct.pack("P", ctypes.addressof(BUFFERS[-1]))


def sequence(*items):
    return struct.pack("N", len(items)) + pointer(b"".join(items))


def string(size=h5t.VARIABLE, padding=h5t.STR_NULLTERM):
    kind = h5t.C_S1.copy()
    kind.set_size(size)
    kind.set_strpad(padding)
    return kind


def record(*fields, gap=0):
    kind, offset = h5t.create(h5t.COMPOUND, sum(f.get_size() + gap for f in fields)), 0
    for number, field in enumerate(fields):
        kind.insert(b"f%d" % number, offset, field)
        offset += field.get_size() + gap
    return kind


def enumeration(base):
    kind = h5t.enum_create(base)
    for number in range(8):
        kind.enum_insert(b"n%d" % number, number)
    return kind


def tagged():
    kind = h5t.create(h5t.OPAQUE, 3)
    kind.set_tag(b"sample")
    return kind


def code(n):
    return b"ab-%d" % n  # fills a field of 4


def text(n):
    return pointer(b"x" * n)


def big(n):
    return struct.pack(">i", n)


SAMPLES = {
    "terminated": (string(4), code),
    "nul-padded": (string(4, h5t.STR_NULLPAD), code),
    "space-padded": (string(6, h5t.STR_SPACEPAD), lambda n: code(n) + b"  "),
    "text": (string(), text),
    "enum": (enumeration(h5t.STD_I32BE), big),
    "little-endian enum": (enumeration(h5t.STD_I16LE), lambda n: struct.pack("<h", n)),
    "opaque": (tagged(), lambda n: bytes([n, 0, 255])),
    "bitfield": (h5t.STD_B32BE, big),
    "half": (h5t.py_create(np.dtype("f2")), lambda n: np.float16(n).tobytes()),
    "array": (h5t.array_create(h5t.STD_I32BE, (2,)), lambda n: big(n) + big(-n)),
    "array of codes": (h5t.array_create(string(4), (2,)), lambda n: code(n) + code(9)),
    "array of text": (h5t.array_create(string(), (2,)), lambda n: text(n) + text(n + 1)),
    "plain record": (
        record(string(4), record(h5t.STD_I32BE), gap=1),
        lambda n: code(n) + b"\0" + big(n) + b"\0",
    ),
    "record": (record(string(), string(4)), lambda n: text(n) + code(n)),
    "nested record": (
        record(tagged(), record(string(), h5t.STD_B32BE, gap=2), enumeration(h5t.STD_I32BE)),
        lambda n: b"abc" + text(n) + b"??" + big(n) + b"??" + big(n),
    ),
    "characters": (h5t.vlen_create(string(1)), lambda n: sequence(*[b"q"] * n)),
    "big-endian sequence": (
        h5t.vlen_create(h5t.STD_I32BE),
        lambda n: sequence(*map(big, range(n))),
    ),
    "sequence of sequences": (
        h5t.vlen_create(h5t.vlen_create(string(4))),
        lambda n: sequence(sequence(), sequence(code(n), code(0))),
    ),
    "sequence of records": (
        h5t.vlen_create(record(string(4), string())),
        lambda n: sequence(*[code(k) + text(k) for k in range(n)]),
    ),
}


def write(path, sample, *, transposed=False, chunked=True):
    """Six items in an attribute and in the first two of four rows, whose rest is the fill value."""
    kind, item = SAMPLES[sample]
    turned = (lambda shape: shape[::-1]) if transposed else tuple
    numbers = np.arange(6).reshape(2, 3)
    values = b"".join(map(item, (numbers.T if transposed else numbers).ravel().tolist()))
    creation = h5p.create(h5p.DATASET_CREATE)
    if not sample.startswith("sequence of"):  # HDF5 itself damages these if they have a fill value
        c("H5Pset_fill_value", creation, kind, item(7))
    if chunked:
        creation.set_chunk(turned((2, 3)))
    with h5py.File(path, "w") as file:
        space = h5s.create_simple(turned((4, 3)))
        array = h5d.create(file.id, b"v", kind, space, creation)
        space.select_hyperslab((0, 0), turned((2, 3)))
        c("H5Dwrite", array, kind, h5s.create_simple((6,)), space, 0, values)
        attribute = h5a.create(file.id, b"a", kind, h5s.create_simple((6,)))
        c("H5Awrite", attribute, kind, b"".join(map(item, range(6))))


def dumped(path):
    if not shutil.which("h5dump"):
        pytest.skip("h5dump is not installed")
    found = subprocess.run(
        ["h5dump", "-p", path], capture_output=True, text=True, check=True
    ).stdout
    return re.sub(
        r"(?s)STORAGE_LAYOUT.*?}|ALLOCATION_TIME.*?}|FILL_TIME \w+", "", found.partition("\n")[2]
    )


@pytest.mark.parametrize("sample", SAMPLES)
def test_every_type_goes_from_hdf5_to_hdf5_as_it_is(sample):
    write("in.h5", sample, chunked=False)
    write("right.h5", sample, chunked=False, transposed=True)
    assert tpose.convert("in.h5", "out.h5", "1,0", verify=True).warnings == ()
    assert dumped("out.h5") == dumped("right.h5")
    write("sparse.h5", sample)
    tpose.convert("sparse.h5", "filled.h5", "1,0", verify=True)
    assert dumped("filled.h5").split() == dumped("right.h5").split()


@pytest.mark.parametrize("target", ["out.nc", "out.zarr"])
@pytest.mark.parametrize("sample", SAMPLES)
def test_every_type_reaches_another_format_or_is_refused(command, sample, target):
    if sample == "sequence of sequences" and h5py.version.version_tuple < (3, 16):
        pytest.skip("older releases of h5py fail on an empty sequence within a sequence")
    write("in.h5", sample, chunked=False)
    command("--info", "in.h5")
    try:
        tpose.convert("in.h5", target, "1,0", verify=True)
    except tpose.TposeError as error:
        assert "cannot hold" in str(error) or "h5py" in str(error)
        return
    with h5py.File("in.h5") as file:
        if sample == "opaque":  # h5py does not convert it
            file["v"].id.read(h5s.ALL, h5s.ALL, expected := np.zeros((4, 3), "V3"), tagged())
        else:
            expected = file["v"][...]
        expected = expected.swapaxes(0, 1)
    if target == "out.nc":
        with netCDF4.Dataset(target) as file:
            file.set_auto_mask(False)
            found = file["v"][...]
            assert all(file.getncattr(name) is not None for name in file.ncattrs())
    else:
        found = zarr.open_group(target)["v"][...]
    found = found["value"] if found.dtype.names == ("value",) else found
    if found.dtype.kind in "OT":
        expected = np.frompyfunc(bytes.decode, 1, 1)(expected)
    assert found.tolist() == expected.tolist()


def test_records_with_text_are_joined_and_viewed():
    for name in "ab":
        write(f"{name}.h5", "record", chunked=False)
    tpose.convert(["a.h5", "b.h5"], "out.h5", "...", stack=True, verify=True)
    with h5py.File("out.h5") as file:
        assert file["v"][1, 1]["f1"].tolist() == [b"ab-3", b"ab-4", b"ab-5"]
    write("words.h5", "array of text", chunked=False)
    with tpose.open("words.h5:v") as view:
        assert [list(item[0]) for item in view[0]] == [
            [b"", b"x"],
            [b"x", b"xx"],
            [b"xx", b"xxx"],
        ]


def test_named_types_that_netcdf_lacks_are_left_out():
    with h5py.File("in.h5", "w") as file:
        file["number"], file["flag"] = np.dtype("f4"), h5py.enum_dtype({"no": 0, "yes": 1}, "i1")
        file.create_dataset("v", data=np.eye(2, 3), dtype=file["number"])
        file.create_dataset("w", data=np.eye(2, 3, dtype="i1"), dtype=file["flag"])
    assert "named type number" in tpose.convert("in.h5", "out.nc", "1,0").warnings[0]
    with netCDF4.Dataset("out.nc") as file:
        assert file["v"][...].tolist() == file["w"][...].tolist() == np.eye(3, 2).tolist()


@pytest.mark.parametrize("shape", [(), (2,)])
def test_latin_1_strings_are_refused_for_netcdf(refused, shape):
    with h5py.File("in.h5", "w") as file:
        file["town"] = np.full(shape, "Malmö".encode("latin-1"))
    assert "not UTF-8" in refused("in.h5", "out.nc", "-a", "...")


def test_attributes_of_floats_that_netcdf_lacks_are_widened_or_named():
    with h5py.File("in.h5", "w") as file:
        file["v"] = np.eye(2)
        file.attrs.update(half=np.float16(0.1), long=np.longdouble(1))
    warnings = tpose.convert("in.h5", "out.nc", "...").warnings
    with netCDF4.Dataset("out.nc") as file:
        assert file.half == np.float16(0.1)
        assert "long" in file.ncattrs() or "'long'" in warnings[0]


@pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning")
@pytest.mark.parametrize("version", [2, 3])
def test_byte_strings_with_a_short_and_an_absent_chunk_go_from_zarr_to_zarr(version):
    words = np.array([b"one", b"\xff\0", b"", b"", b"five"], object)
    kind = zarr.dtype.VariableLengthBytes()
    zarr.create_array("in.zarr", shape=(5,), chunks=(2,), dtype=kind, zarr_format=version)[:] = (
        words
    )
    tpose.convert("in.zarr", "out.zarr", "...", verify=True)
    assert list(zarr.open_array("out.zarr")[:]) == list(words)


def test_references_of_hdf5_1_12_lead_to_the_same_objects():
    kind = ctypes.c_int64.in_dll(HDF5, "H5T_STD_REF_g").value
    with h5py.File("in.h5", "w") as file:
        file["v"], file["x"] = np.eye(2, 3), np.arange(2)
        file["x"].make_scale("x")
        c("H5Rcreate_object", file.id, b"x", 0, reference := ctypes.create_string_buffer(64))
        lists = h5t.typewrap(c("H5Tvlen_create", kind))
        scales = h5a.create(file["v"].id, b"DIMENSION_LIST", lists, h5s.create_simple((2,)))
        c("H5Awrite", scales, lists, sequence(reference.raw) + sequence())
        table = h5d.create(file.id, b"table", lists, h5s.create_simple((1,)))
        c("H5Dwrite", table, lists, 0, 0, 0, sequence(reference.raw))
        c("H5Rdestroy", reference)
    tpose.convert("in.h5", "out.h5", "1,0", verify=True)
    with h5py.File("out.h5") as file:
        assert [list(axis.keys()) for axis in file["v"].dims] == [[], ["x"]]
        c("H5Dread", file["table"].id, lists, 0, 0, 0, found := (ctypes.c_int64 * 2)())
        c("H5Rget_obj_name", found[1], 0, name := ctypes.create_string_buffer(8), 8)
        c("H5Rdestroy", found[1])
        assert (found[0], name.value) == (1, b"/x")
    tpose.convert("in.h5", "out.zarr", "1,0", extract="v")
    assert zarr.open_group("out.zarr")["v"].metadata.dimension_names == ("dim_0", "x")


@pytest.mark.parametrize("sample", ["text", "record"])
def test_closing_one_reader_of_a_file_leaves_the_others_sound(sample):
    write("in.h5", sample, chunked=False)
    first, second = tpose.open("in.h5:v"), tpose.open("in.h5:v")
    expected = first[...].tolist(), second[...].tolist()
    first.close()
    first.close()
    with second, tpose.open("in.h5:v") as third:
        assert (second[...].tolist(), third[...].tolist()) == expected
    h5py.File("in.h5", "w").close()  # no handle is left


def test_a_dataset_that_the_caller_has_open_survives_a_job():
    write("in.h5", "text", chunked=False)
    with h5py.File("in.h5") as file:
        words = file["v"]
        tpose.convert("in.h5", "out.h5", "1,0")
        assert words.fillvalue == b"x" * 7


def test_more_files_with_strings_than_stay_open_are_joined_and_verified():
    names = [f"{day:02}.nc" for day in range(18)]
    for name in names:
        with netCDF4.Dataset(name, "w") as file:
            file.createDimension("time", 1)
            file.createVariable("name", str, ("time",))[0] = name
    tpose.convert(names, "all.nc", "...", concat="time", verify=True)
    with netCDF4.Dataset("all.nc") as file:
        assert list(file["name"][:]) == names


def test_a_netcdf_dataset_gains_no_type_that_netcdf_lacks(command, refused):
    """netCDF4 takes float16 for strings, and crashes as it reads them."""
    xr.Dataset({"tas": ("x", np.ones(3, "f4"))}).to_netcdf("a.nc")
    for dtype in "float16", "complex64":
        assert "netCDF cannot hold tas" in refused("a.nc", "b.nc", "--dtype", dtype)
    np.save("half.npy", np.ones(4, "f2"))
    assert "netCDF cannot hold half" in refused("--merge", "a.nc", "half.npy", "-o", "b.nc")
    np.savez("more.npz", mask=np.array([True, False]), names=np.array([b"ab", b"c"]))
    command("--merge", "a.nc", "more.npz", "-o", "b.nc", "--verify")
    command("a.nc", "c.nc", "--dtype", "bool", "--verify")
    with xr.open_dataset("b.nc") as merged, xr.open_dataset("c.nc") as cast:
        assert merged.mask.values.tolist() == [True, False]
        assert merged.names.values.tolist() == ["ab", "c"]
        assert cast.tas.dtype == bool


def test_a_field_of_text_is_a_coordinate_in_netcdf(command):
    for model in "cesm", "miroc":
        xr.Dataset({"tas": ("x", np.ones(3, "f4"))}).to_netcdf(f"tas_{model}.nc")
    command("--stack", "tas_{model}.nc", "-o", "all.nc", "--verify")
    with xr.open_dataset("all.nc") as found:
        assert found.model.values.tolist() == ["cesm", "miroc"]


def c_strings(path):
    """The dataset `names` as a C program reads it, with None for a null pointer."""
    with h5py.File(path) as file:
        item, pointers = file["names"].id, (ctypes.c_char_p * 6)()
        kind = item.get_type()
        identifiers = map(ctypes.c_int64, (item.id, kind.id, 0, 0, 0))
        assert HDF5.H5Dread(*identifiers, pointers) >= 0
        return list(pointers)


@pytest.mark.parametrize("chunks", [None, (1, 2)])
def test_null_strings_stay_null_or_are_named(chunks):
    with h5py.File("in.h5", "w") as file:
        names = file.create_dataset("names", (2, 3), h5py.string_dtype(), chunks=chunks)
        names[0, 0], names[0, 2], names[1, 1] = "a", "", "é"
    assert c_strings("in.h5") == [b"a", None, b"", None, "é".encode(), None]
    for target in ("out.h5", "out.nc"):
        assert not tpose.convert("in.h5", target, "1,0", verify=True).warnings
        assert c_strings(target) == [b"a", None, None, "é".encode(), b"", None]
    with netCDF4.Dataset("out.nc") as file:
        assert file["names"][...].tolist() == [["a", ""], ["", "é"], ["", ""]]
    assert "null strings" in tpose.convert("in.h5", "out.zarr", "1,0", verify=True).warnings[0]
    assert zarr.open_array("out.zarr")[...].tolist() == [["a", ""], ["", "é"], ["", ""]]
