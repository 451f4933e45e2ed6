import struct
import zlib
from pathlib import Path

import h5py
import hdf5storage
import numpy as np
import pytest
import scipy.io

from tests.support import assert_same, random_array

REAL = np.arange(27.0).reshape(3, 3, 3)
ARRAYS = {
    "real": REAL,
    "single": (REAL + 1j / (REAL + 1)).astype("c8"),
    "logical": REAL % 4 == 1,
    "large": random_array((30, 40, 50), "i2"),
    "empty": np.zeros((0, 3, 5)),
}


@pytest.fixture(params=["6", "7", "7.3"])
def _saved(_in_empty_folder, request):
    content = {**ARRAYS, "matrix": np.eye(2, 3), "cell": np.array([REAL, "x"], object)}
    if request.param == "7.3":
        hdf5storage.savemat("in.mat", content, store_python_metadata=False)
    else:
        scipy.io.savemat("in.mat", content, do_compression=request.param == "7")


@pytest.mark.parametrize("name", ARRAYS)
@pytest.mark.usefixtures("_saved")
def test_the_result_is_matlabs_permute(command, name):
    assert str(ARRAYS[name].shape) in command("--info", f"in.mat:{name}").out
    assert not command(f"in.mat:{name}", "x.npy", "-a", "2,3,1", "--one-based", "--verify").err
    assert_same(np.load("x.npy"), ARRAYS[name].transpose(1, 2, 0))


@pytest.mark.parametrize(("axes", "shape"), [("2,1,3", (3, 2)), ("3,1,2", (1, 2, 3))])
@pytest.mark.usefixtures("_saved")
def test_trailing_axes_of_length_one_are_implied(command, axes, shape):
    command("in.mat:matrix", "x.npy", "-a", axes, "--one-based")
    assert np.load("x.npy").shape == shape


@pytest.mark.usefixtures("_saved")
def test_what_cannot_be_done(command, refused):
    scipy.io.savemat("old.mat", {"x": REAL[0]}, format="4")
    assert "version 4" in refused("old.mat", "x.npy")
    assert "cell array" in refused("in.mat:cell", "x.npy")
    assert "cell array cell" in command("in.mat", "all.npz", "-a", "...").err
    assert sorted(np.load("all.npz")) == sorted([*ARRAYS, "matrix"])


@pytest.mark.usefixtures("_saved")
def test_a_whole_file_is_written_as_version_7_3(command):
    command("in.mat", "out.mat", "-a", "2,0,1", "--verify")
    assert scipy.io.matlab.matfile_version("out.mat") == (2, 0)
    found = hdf5storage.loadmat("out.mat")
    for name, array in ARRAYS.items():
        assert_same(found[name], array.transpose(2, 0, 1))
    assert_same(found["matrix"], np.eye(2, 3))


@pytest.mark.parametrize("compressed", [False, True])
def test_structs_text_and_vectors_make_the_round_trip(command, compressed):
    fields = {"image": REAL, "inner": {"z": REAL[0] * 1j}, "name": "caf", "none": np.zeros((0, 0))}
    scipy.io.savemat("in.mat", {"s": fields, "row": np.arange(4)}, do_compression=compressed)
    command("in.mat", "out.mat", "--rule", "s/image=1,2,0", "--verify")
    np.save("vector.npy", np.arange(3, dtype="i1"))
    command("vector.npy", "out.mat:vector", "--verify")
    found = hdf5storage.loadmat("out.mat", options=hdf5storage.Options(structs_as_dicts=True))
    assert_same(found["s"]["image"], REAL.transpose(1, 2, 0))
    assert_same(found["s"]["inner"]["z"], REAL[0] * 1j)
    assert found["s"]["name"].item() == "caf" and found["s"]["none"].shape == (0, 0)
    assert_same(found["row"], np.arange(4)[None])
    assert_same(found["vector"], np.arange(3, dtype="i1")[None])
    with h5py.File("out.mat") as file:  # MATLAB reads only strings of fixed length here
        assert file["s"].attrs.get_id("MATLAB_class").dtype == "S6"


def big_endian_file(real, imag, *, compressed):
    """A complex double whose parts are stored in narrower types, as MATLAB saves whole numbers."""

    def element(kind, data):
        return struct.pack(">2I", kind, len(data)) + data + bytes(-len(data) % 8)

    parts = [
        element(6, struct.pack(">2I", 0x806, 0)),
        element(5, np.array(real.shape, ">i4").tobytes()),
        struct.pack(">2H4s", 1, 1, b"z"),
        element(2, real.astype("u1").tobytes("F")),
        element(3, imag.astype(">i2").tobytes("F")),
    ]
    body = element(14, b"".join(parts))
    if compressed:
        body = struct.pack(">2I", 15, len(packed := zlib.compress(body))) + packed
    return b"MATLAB 5.0 MAT-file".ljust(124) + b"\x01\x00MI" + body


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("more", [(), ("--slice", "::-3,5:"), ("--slice", "2:,::2")])
def test_narrow_parts_are_widened_in_many_blocks(command, tight, compressed, more):
    shape = (70, 81, 130)
    real, imag = random_array(shape, "u1"), random_array(shape, "i2")
    Path("in.mat").write_bytes(big_endian_file(real, imag, compressed=compressed))
    tight(16 << 20)
    command("in.mat", "out.npy", "-a", "1,2,0", "-j", 1, *more)
    expected = scipy.io.loadmat("in.mat")["z"][eval(f"np.s_[{more[1] if more else '...'}]")]
    assert_same(np.load("out.npy"), expected.transpose(1, 2, 0).astype(">c16"))


@pytest.mark.parametrize("compressed", [False, True])
def test_damage_never_passes_for_other_values(capfd, compressed):
    from tpose import cli

    whole = big_endian_file(REAL, -REAL, compressed=compressed)
    # Without compression there is no checksum, so only the tags and the extents can be checked.
    places = range(128, len(whole)) if compressed else [131, 135, 139, 163, 167, 187, 191, 227]
    damaged = [whole[:at] + bytes([whole[at] ^ 0x41]) + whole[at + 1 :] for at in places]
    for content in [*damaged, *(whole[:length] for length in range(20, len(whole) - 8, 9))]:
        Path("in.mat").write_bytes(content)
        if cli.run(["in.mat", "out.npy", "-f", "-a", "..."]) == 0:
            assert np.array_equal(np.load("out.npy"), REAL - 1j * REAL)
        else:
            assert len(capfd.readouterr().err.splitlines()) == 2


@pytest.mark.parametrize(
    ("array", "arguments", "words"),
    [
        (np.zeros((2, 2), "f2"), ["out.mat"], "no class"),
        (np.eye(2), ["out.mat:2d.x"], "variable named"),
        (np.eye(2), ["old.mat:y"], "version 7.3"),
    ],
)
def test_what_matlab_cannot_hold(refused, array, arguments, words):
    np.save("in.npy", array)
    scipy.io.savemat("old.mat", {"x": REAL})
    assert words in refused("in.npy", *arguments, "-a", "1,0")


def test_numbered_arrays_get_names_that_matlab_takes(command, refused):
    first, second = np.arange(6.0).reshape(2, 3), np.arange(20.0).reshape(4, 5)
    np.savez("in.npz", **{"1": first, "y": first, "0": second})
    command("in.npz", "all.mat", "-a", "1,0", "--verify")
    found = hdf5storage.loadmat("all.mat")
    for name, expected in {"x1": first, "y": first, "x0": second}.items():
        assert_same(found[name], expected.T)
    command("in.npz:0", "one.mat", "-a", "1,0")
    assert_same(hdf5storage.loadmat("one.mat")["data"], second.T)
    assert "variable named '0'" in refused("in.npz:0", "out.mat:0", "-a", "1,0")


def test_a_class_has_the_type_of_string_that_matlab_writes(command):
    """matio reads it as terminated by NUL, to which HDF5 would cut a padded "double"."""
    np.save("in.npy", REAL)
    command("in.npy", "out.mat:scan/image", "-a", "...")
    with h5py.File("out.mat") as file:
        for path, name in (("scan", b"struct"), ("scan/image", b"double")):
            kind = file[path].attrs.get_id("MATLAB_class").get_type()
            assert (kind.get_strpad(), kind.get_size()) == (h5py.h5t.STR_NULLTERM, 6)
            assert file[path].attrs["MATLAB_class"] == name


@pytest.mark.parametrize(
    ("code", "value", "fits"), [(8, 127, True), (8, 128, False), (11, -1, False), (7, 300, True)]
)
def test_a_class_must_hold_what_is_stored(command, refused, code, value, fits):
    """The classes are int8, uint16 and single, and the imaginary part is stored as int16."""
    whole = big_endian_file(np.ones((2, 3)), np.full((2, 3), value), compressed=False)
    Path("in.mat").write_bytes(whole.replace(b"\x08\x06", bytes([8, code]), 1))
    if fits:
        command("in.mat", "out.npy")
        found = np.load("out.npy")
        assert ((found["imag"] if found.dtype.names else found.imag) == value).all()
    else:
        assert "cannot hold" in refused("in.mat", "out.npy")
