import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
import pytest
from h5py import h5d, h5p, h5s, h5t

import tpose
from tests.formats.oracles import load_hdf5, load_zarr
from tests.support import PADDED, assert_same, contents, random_array, tpose_command
from tpose.formats.hdf5 import filters
from tpose.storage import codecs

FAST = {
    "none": {},
    "gzip": {"compression": "gzip", "shuffle": True, "fletcher32": True},
    "shuffle": {"shuffle": True},
    "zstd": hdf5plugin.Zstd(5),
    "blosc": hdf5plugin.Blosc("zstd", 3, hdf5plugin.Blosc.BITSHUFFLE),
    "lz4": hdf5plugin.LZ4(nbytes=64),
    "lzf": {"compression": "lzf"},
}
LIBRARY = {
    "bzip2": hdf5plugin.BZip2(),
    "bitshuffle": hdf5plugin.Bitshuffle(),
}


def save(array, path="in.h5", **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("data", data=array, **options)
    return array


def pipeline(path):
    with h5py.File(path) as file:
        return filters.describe(filters.pipeline(file["data"].id.get_create_plist()))


@pytest.mark.parametrize("name", [*FAST, *LIBRARY])
def test_both_roads_agree_with_h5py_and_the_codec_is_kept(name, monkeypatch):
    rng, decoded, decode = np.random.default_rng(5), [], codecs.decode
    monkeypatch.setattr(codecs, "decode", lambda *given: decoded.append(1) or decode(*given))
    for seed in range(8):
        shape = tuple(rng.integers(4, 14, rng.integers(2, 5)).tolist())
        chunks, axes = (
            tuple(int(rng.integers(2, n + 1)) for n in shape),
            rng.permutation(len(shape)),
        )
        array = random_array(shape, ["u1", ">i2", "f4", "c16", PADDED][seed % 5], seed)
        array.view("u1").ravel()[:: 1 + seed % 2 * 99] &= 1  # some compress and some do not
        save(array, chunks=chunks, **{**FAST, **LIBRARY}[name])
        # --verify reads both files again through h5py.
        tpose.convert("in.h5", "out.h5", axes, chunks="keep", overwrite=True, verify=True)
        assert_same(load_hdf5("out.h5"), array.transpose(axes))
        assert pipeline("out.h5") == pipeline("in.h5")
    assert bool(decoded) == (name in FAST)


@pytest.mark.skipif(not shutil.which("h5dump"), reason="h5dump is not installed")
@pytest.mark.parametrize("compress", ["none", "gzip:9"])
def test_h5dump_reads_the_result(compress):
    np.save("in.npy", array := random_array((5, 6, 7)))
    tpose.convert("in.npy", "out.h5", "1,2,0", compress=compress)
    subprocess.run(["h5dump", "-d", "data", "-b", "FILE", "-o", "dump", "out.h5"], check=True)
    assert Path("dump").read_bytes() == array.transpose(1, 2, 0).tobytes()


@pytest.mark.parametrize("maxshape", [(None, 9, 8), (7, None, 8), (7, 9, None), (None, None, 8)])
@pytest.mark.parametrize("userblock", [0, 1024])
def test_every_kind_of_chunk_index(maxshape, userblock):
    array = random_array((7, 9, 8))
    with h5py.File("in.h5", "w", libver="latest", userblock_size=userblock) as file:
        file.create_dataset("data", data=array, chunks=(2, 4, 3), maxshape=maxshape)
        file["plain"] = array
    tpose.convert("in.h5", "out.h5", "1,2,0", verify=True)
    with h5py.File("out.h5") as file:
        assert_same(file["data"][...], array.transpose(1, 2, 0))
        assert_same(file["plain"][...], array.transpose(1, 2, 0))
        assert file["data"].maxshape == (*maxshape[1:], maxshape[0])
        assert file.userblock_size == userblock


def test_chunks_follow_the_source_or_the_option():
    np.save("in.npy", random_array((40, 50, 60)))
    save(np.zeros((300, 200, 100), "f4"), chunks=(1, 200, 100))

    def chunks(*arguments, **options):
        return tpose.plan(*arguments, **options).arrays[0].target.chunks

    assert chunks("in.npy", "out.h5") is None
    assert chunks("in.h5", "out.h5", "...") == (1, 200, 100)
    assert chunks("in.h5", "out.h5", "1,2,0") == (34, 100, 300)
    assert chunks("in.h5", "out.h5", "1,2,0", chunks="keep") == (200, 100, 1)
    assert chunks("in.h5", "out.h5", "tyx:yxt", chunks="y=16,x=999") == (16, 100, 300)
    assert chunks("in.h5", "out.h5", "1,2,0", chunks="12K") == (1, 10, 300)


def test_names_fill_and_attributes_travel_with_their_types():
    with h5py.File("in.h5", "w") as file:
        data = file.create_dataset("g/x", (4, 4, 4), "i2", fillvalue=-9, chunks=(2, 2, 2))
        for axis, name in zip(data.dims, ("time", "lat", "lon"), strict=True):
            axis.label = name
        data.attrs.update(
            units="K", gain=np.float32(2), fixed=np.bytes_("ab"), none=h5py.Empty("f4")
        )
        data.attrs.create("mode", 1, dtype=h5py.enum_dtype({"off": 0, "on": 1}, "i1"))
        data.attrs["spacing"] = [1, 2, 3]
    report = tpose.convert("in.h5:/g/x", "out.h5", "lat,lon,time")
    assert "spacing" in report.warnings[0]
    with h5py.File("in.h5") as old, h5py.File("out.h5") as new:
        assert [axis.label for axis in new["x"].dims] == ["lat", "lon", "time"]
        assert new["x"].fillvalue == -9 and new["x"].id.get_num_chunks() == 0
        for name in old["g/x"].attrs:
            assert (
                new["x"].attrs.get_id(name).get_type() == old["g/x"].attrs.get_id(name).get_type()
            )
    (warning,) = tpose.convert("in.h5", "out.npy", "reverse").warnings
    assert all(word in warning for word in ("units", "axis names", "fill value"))


@pytest.mark.parametrize("target", ["out.h5", "out.zarr"])
def test_a_huge_sparse_array_stays_sparse(target):
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("data", (40_000, 40_000), "f4", chunks=(500, 500), fillvalue=-1)[
            7, 39_000
        ] = 5
    tpose.convert("in.h5", target, "1,0", chunks="keep")
    assert sum(len(data or "") for name, data in contents().items() if "out" in name) < 2e6
    with tpose.open(target) as view:
        assert view[39_000, 6:9].tolist() == [-1, 5, -1]


def test_types_that_numpy_lacks_keep_their_bits():
    twelve, spaced = h5t.STD_I16LE.copy(), h5t.C_S1.copy()
    twelve.set_precision(12)
    twelve.set_offset(3)
    spaced.set_size(2)
    spaced.set_strpad(h5t.STR_SPACEPAD)
    kinds = {"twelve": twelve, "spaced": spaced, "vectors": h5t.array_create(h5t.STD_U8LE, (2,))}
    bits = np.frombuffer(b"a bcd efg hi", "V2").reshape(2, 3)
    with h5py.File("in.h5", "w") as file:
        for name, kind in kinds.items():
            h5d.create(file.id, name.encode(), kind, h5s.create_simple((2, 3))).write(
                h5s.ALL, h5s.ALL, bits, kind
            )
    tpose.convert("in.h5", "out.h5", "1,0", compress="gzip", verify=True)
    with h5py.File("out.h5") as file:
        for name, kind in kinds.items():
            file[name].id.read(h5s.ALL, h5s.ALL, found := np.zeros((3, 2), "V2"), kind)
            assert file[name].id.get_type() == kind and found.tobytes() == bits.T.tobytes()
    for name in ("twelve", "spaced"):
        tpose.convert(f"in.h5:{name}", f"{name}.npy")
        assert_same(np.load(f"{name}.npy"), load_hdf5("in.h5", name).T)


def test_variable_length_items_convert_or_are_refused(refused):
    words = np.array([["", "\u00e9t\u00e9", "x" * 99], ["a", "b", "c"]], h5py.string_dtype())
    with h5py.File("in.h5", "w") as file:
        file["words"] = words
        file.create_dataset("ragged", (2, 3), h5py.vlen_dtype("i4"))[0, 2] = [1, 2, 3]
    tpose.convert("in.h5", "out.h5", "1,0", verify=True)
    tpose.convert("in.h5:words", "out.zarr", verify=True)
    tpose.convert("out.zarr", "back.h5", verify=True)
    assert load_hdf5("out.h5", "ragged")[2, 0].tolist() == [1, 2, 3]
    assert load_zarr("out.zarr").tolist() == words.T.tolist()
    assert load_hdf5("back.h5").tolist() == load_hdf5("out.h5", "words").T.tolist()
    assert "variable length" in refused("in.h5:words", "out.npy")
    assert "cannot hold" in refused("in.h5:ragged", "new.zarr")


@pytest.mark.parametrize("lossy", [{"scaleoffset": 1}, hdf5plugin.Zfp(accuracy=0.1)])
def test_lossy_filters_are_not_applied_again(lossy):
    save(np.random.default_rng(0).random((20, 30)), chunks=(8, 8), **lossy)
    assert "lossy" in tpose.convert("in.h5", "out.h5").warnings[0]
    assert_same(load_hdf5("out.h5"), load_hdf5("in.h5").T)
    assert pipeline("out.h5").name == "gzip"


def test_structure_arrives_as_it_was():
    with h5py.File("in.h5", "w", track_order=True, userblock_size=512) as file:
        file["z/cube"], file["a/matrix"] = random_array((3, 3, 3)), np.eye(2)
        file["kind"] = np.dtype([("p", "i4"), ("q", "f8")])
        file.create_dataset("records", (2,), file["kind"])
        file["again"], file["z/loop"] = file["z/cube"], file["z"]
        file["soft"], file["far"] = h5py.SoftLink("/z/cube"), h5py.ExternalLink("gone.h5", "/x")
        file["nothing"], file[b"caf\xe9"] = h5py.Empty("f4"), 7
        file["axis"] = [1.0, 2, 3]
        file["axis"].make_scale("depth")
        file["z/cube"].dims[0].attach_scale(file["axis"])
        file.attrs["main"], file.attrs["large"] = file["z/cube"].ref, np.arange(20_000)
        file.create_dataset("pointers", (3,), h5py.ref_dtype)[:2] = [
            file["a"].ref,
            file["axis"].ref,
        ]
        file["a"].attrs["corner"] = file["a/matrix"].regionref[:1, 1:]
    with open("in.h5", "r+b") as file:
        file.write(b"user block")
    (warning,) = tpose.convert("in.h5", "out.h5", "1,2,0", verify=True).warnings
    assert "is not converted: far." in warning
    assert Path("out.h5").read_bytes().startswith(b"user block")
    with h5py.File("in.h5") as old, h5py.File("out.h5") as new:
        assert list(new) == list(old)
        assert_same(new["soft"][...], old["z/cube"][...].transpose(1, 2, 0))
        assert new["again"] == new["z/cube"] == new[new.attrs["main"]] and new["z/loop"] == new["z"]
        assert new.get("far", getlink=True).filename == "gone.h5" and new["nothing"].shape is None
        assert new["records"].id.get_type().committed() and len(new.attrs["large"]) == 20_000
        assert [list(axis.keys()) for axis in new["z/cube"].dims] == [[], [], ["depth"]]
        assert [new[ref].name if ref else None for ref in new["pointers"][...]] == [
            "/a",
            "/axis",
            None,
        ]
        assert new["a/matrix"][new["a"].attrs["corner"]].tolist() == [[0]]
    with pytest.raises(tpose.TposeError, match="region of /a/matrix"):
        tpose.convert("in.h5", "new.h5", "1,0")
    (warning,) = tpose.convert("in.h5", "out.zarr", "1,2,0", extract=["z/*", "a"]).warnings
    assert "attribute main" in warning


def test_data_from_other_files_is_named_and_checked(command, refused):
    os.mkdir("d")
    array = save(random_array((4, 5)), "d/part.h5")
    array.tofile("d/bytes")
    layout = h5py.VirtualLayout((4, 5), "f4")
    layout[:] = h5py.VirtualSource("part.h5", "data", (4, 5))
    with h5py.File("d/in.h5", "w") as file:
        file.create_virtual_dataset("virtual", layout)
        file.create_dataset("external", (4, 5), "f4", external=[("bytes", 0, 80)])
        file["linked"] = h5py.ExternalLink("part.h5", "data")
    for name, other in (("virtual", "part.h5"), ("external", "bytes"), ("linked", "part.h5")):
        assert other in command(f"d/in.h5:{name}", "out.h5", "-n").out
        command(f"d/in.h5:{name}", f"{name}.h5", "--verify")
        assert_same(load_hdf5(f"{name}.h5", name), array.T)
    assert "holds the source" in refused("d/in.h5:virtual", "d/part.h5", "-f")
    os.remove("d/part.h5")
    os.truncate("d/bytes", 79)
    assert "part.h5:data is missing" in refused("d/in.h5:virtual", "out.npy")
    assert "too short" in refused("d/in.h5:external", "out.npy")


@pytest.mark.parametrize("name", ["gzip", "zstd", "blosc", "lz4"])
def test_a_damaged_chunk_is_named(refused, name):
    save(np.arange(4000).reshape(40, 100), chunks=(20, 100), **{**FAST, **LIBRARY}[name])
    with h5py.File("in.h5", "r+") as file:
        mask, data = file["data"].id.read_direct_chunk((20, 0))
        file["data"].id.write_direct_chunk((20, 0), data[: len(data) // 2], mask)
    assert "in.h5:/data is damaged: cannot decode chunk (1, 0)" in refused("in.h5", "out.npy")


def test_a_failed_checksum_is_reported(refused):
    save(np.arange(100).reshape(10, 10), chunks=(5, 10), fletcher32=True)
    content = Path("in.h5").read_bytes()
    Path("in.h5").write_bytes(content.replace(np.arange(60, 62).tobytes(), bytes(16)))
    assert "checksum" in refused("in.h5", "out.npy")


def test_bad_files_and_options_are_refused(refused):
    save(np.zeros((4, 4, 4)), chunks=(2, 2, 2))
    np.save("dates.npy", np.zeros((2, 2), "M8[s]"))
    Path("cut.h5").write_bytes(Path("in.h5").read_bytes()[:900])
    with h5py.File("odd.h5", "w") as file:
        creation = h5p.create(h5p.DATASET_CREATE)
        creation.set_chunk((2, 2))
        creation.set_filter(40_000, h5py.h5z.FLAG_OPTIONAL)
        h5d.create(file.id, b"filtered", h5t.STD_U8LE, h5s.create_simple((2, 2)), creation)
        file.create_dataset("g/large", (20_000, 20_000), "u1", chunks=(20_000, 20_000))
    assert "It has data" in refused("in.h5:x", "out.npy")
    assert "damaged" in refused("cut.h5", "out.npy")
    assert "filter 40000" in refused("odd.h5:filtered", "out.npy")
    assert "one chunk is 381 MiB" in refused("odd.h5:g/large", "out.npy", "-m", "256M")
    assert "filtered (2, 2), g/large" in refused("odd.h5", "out.npy", status=2)
    assert "not an array" in refused("in.h5", "odd.h5:g", "-f")
    assert "datetime64" in refused("dates.npy", "out.h5")
    assert "shape (4, 4, 4)" in refused("in.h5", "out.h5", "-a", "...", "--chunks", "2,2", status=2)
    assert "--shards" in refused("in.h5", "out.h5", "-a", "...", "--shards", "4M", status=2)


def test_a_file_that_is_being_written_is_refused(refused):
    save(np.eye(3))
    np.save("in.npy", np.eye(3))
    code = "import h5py; f = h5py.File('in.h5', 'a'); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1) as writer:
        writer.stdout.readline()
        assert "open for writing" in refused("in.h5", "out.npy")
        assert "open for writing" in refused("in.npy", "in.h5:new")
        writer.communicate(b"\n")


@pytest.mark.parametrize("limit", [2000, 200_000])
def test_hdf5_survives_a_write_that_fails(limit):
    np.save("in.npy", random_array((300, 300)))
    done = tpose_command(
        "in.npy", "out.h5", "-a", "1,0", "--chunks", "9,9",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )  # fmt: skip
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 2)
    assert list(contents()) == ["in.npy"]


def test_an_array_that_is_replaced_keeps_its_scales_and_types_stay_shared():
    with h5py.File("a.h5", "w") as file:
        file["z_type"], file["depth"] = np.dtype("i4"), [1.0, 2]
        file["depth"].make_scale()
        file.create_dataset("data", (2, 3), file["z_type"]).dims[0].attach_scale(file["depth"])
    tpose.convert("a.h5", "whole.h5", "1,0")
    tpose.convert("a.h5:data", "a.h5:data", overwrite=True)
    with h5py.File("a.h5") as file, h5py.File("whole.h5") as whole:
        assert file["data"].dims[1][0] == file["depth"] and whole["data"].id.get_type().committed()


def test_big_endian_sequences_are_never_swapped(refused):
    with h5py.File("in.h5", "w") as file:
        file["data"] = np.eye(2)
        ragged = file.create_dataset("ragged", (1, 1), h5py.vlen_dtype(">i4"))
        ragged[0, 0] = np.array([1, 2], ">i4")
        held = np.empty(1, ragged.dtype)
        held[0] = np.array([1, 2], ">i4")
        file["data"].attrs["ragged"] = held
    assert "big-endian" in refused("in.h5:ragged", "out.zarr")
    tpose.convert("in.h5:data", "out.h5")
    with h5py.File("in.h5") as old, h5py.File("out.h5") as new:
        assert new["data"].attrs["ragged"][0].tobytes() == old["data"].attrs["ragged"][0].tobytes()


def test_long_strings_far_from_the_start_count_against_the_cap():
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("data", (40, 300), h5py.string_dtype())[30:] = "x" * 2000
    assert tpose.plan("in.h5", "out.h5").arrays[0].passes[0].source.item_bytes > 2000


def test_an_attribute_called_class_may_be_anything():
    with h5py.File("in.h5", "w") as file:
        file["data"] = np.eye(2, 3)
        file["data"].attrs["CLASS"] = [1, 2, 3]
    tpose.convert("in.h5", "out.h5")
    with h5py.File("out.h5") as file:
        assert file["data"].attrs["CLASS"].tolist() == [1, 2, 3]
