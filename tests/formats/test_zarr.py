import json
import os
import shutil
from pathlib import Path

import h5py
import netCDF4
import numcodecs
import numpy as np
import pytest
import tensorstore
import xarray as xr
import zarr
from zarr import codecs as z

import tpose
from benchmarks.harness import measure
from tests.formats.oracles import load_zarr
from tests.support import PADDED, TPOSE, assert_same, contents, random_array
from tpose.publish import staging
from tpose.storage import codecs

pytestmark = pytest.mark.filterwarnings("ignore")

PIPELINES = {
    "none": {"compressors": None},
    "gzip crc": {"compressors": [z.GzipCodec(level=1), z.Crc32cCodec()]},
    "zstd": {"compressors": z.ZstdCodec(level=1, checksum=True)},
    "blosc": {"compressors": z.BloscCodec(cname="lz4", shuffle="bitshuffle")},
    "transposed": {
        "filters": [z.TransposeCodec(order=(1, 2, 0)), z.TransposeCodec(order=(0, 2, 1))]
    },
    "2 zlib": {"zarr_format": 2, "compressors": numcodecs.Zlib(), "order": "F"},
    "2 lz4": {"zarr_format": 2, "compressors": numcodecs.LZ4(), "filters": [numcodecs.Shuffle(1)]},
    "2 blosc": {"zarr_format": 2, "compressors": numcodecs.Blosc("zstd", 2, -1)},
    "2 lzma": {"zarr_format": 2, "compressors": numcodecs.LZMA()},
}


def by_tensorstore(path):
    driver = "zarr3" if os.path.exists(f"{path}/zarr.json") else "zarr"
    store = {"driver": "file", "path": os.path.abspath(path)}
    return tensorstore.open({"driver": driver, "kvstore": store}).result().read().result()


@pytest.mark.parametrize("name", PIPELINES)
def test_both_roads_agree_with_zarr_python_and_tensorstore(name):
    rng = np.random.default_rng(6)
    for seed in range(5):
        shape, axes = tuple(rng.integers(3, 11, 3).tolist()), rng.permutation(3)
        chunks = tuple(int(rng.integers(2, n + 1)) for n in shape)
        sharded = seed % 2 and not name.startswith("2")
        shards = {
            "shape": tuple(2 * n for n in chunks),
            "index_location": ("end", "start")[seed // 3],
        }
        array = random_array(shape, ["u1", "i2", "f4", "c16", "f2"][seed], seed).copy()
        array[: chunks[0], : chunks[1]] = 0  # so that some chunks are absent
        zarr.create_array(
            "in.zarr", data=array, chunks=chunks, shards=shards if sharded else None,
            overwrite=True, **PIPELINES[name],
        )  # fmt: skip
        report = tpose.convert(
            "in.zarr", "out.zarr", axes, chunks="keep", overwrite=True, verify=True
        )
        assert_same(load_zarr("out.zarr"), array.transpose(axes))
        assert_same(by_tensorstore("out.zarr"), array.transpose(axes))
        assert bool(report.plan.arrays[0].target.shards) == bool(sharded)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("dtype", ["?", ">i4", ">f8", "S3", "U2", "M8[s]", "V5", "<i2,<f4"])
def test_every_type_goes_to_zarr_and_back(version, dtype):
    array = (
        (np.arange(24) % 5).astype("S5").view(dtype)
        if dtype == "V5"
        else (np.arange(24) % 5).astype(dtype)
    )
    np.save("in.npy", array := array.reshape(2, 3, 4))
    tpose.convert("in.npy", "out.zarr", "1,2,0", zarr_format=version, verify=True)
    assert load_zarr("out.zarr").tolist() == array.transpose(1, 2, 0).tolist()
    tpose.convert("out.zarr", "back.npy", "2,0,1")
    assert_same(np.load("back.npy"), array)


def test_records_that_zarr_cannot_hold_as_they_are(refused):
    np.save("in.npy", array := random_array((3, 4), PADDED))
    assert "--zarr-format 2" in refused("in.npy", "out.zarr")
    assert (
        "padding"
        in tpose.convert("in.npy", "out.zarr", "1,0", zarr_format=2, verify=True).warnings[0]
    )
    for field in PADDED.names:
        assert_same(load_zarr("out.zarr")[field], array.T[field])


def test_only_chunks_with_the_bytes_of_the_fill_are_left_out():
    array = np.full((6, 2), np.nan, "f4")
    array.view("u4")[2:4] += 1  # another payload
    array[4:] = -0.0
    config = {"write_empty_chunks": True}
    zarr.create_array("in.zarr", data=array, chunks=(2, 2), fill_value=np.nan, config=config)
    tpose.convert("in.zarr", "out.zarr", "1,0", chunks="keep")
    assert sorted(os.listdir("out.zarr/c/0")) == ["1", "2"]
    assert_same(load_zarr("out.zarr"), array.T)


def test_the_engine_decodes_the_bytes_that_the_plan_predicts(tight, monkeypatch):
    tight(5 << 20)
    zarr.create_array("in.zarr", data=random_array((90, 100, 110)), chunks=(7, 30, 110))
    sizes, decode = [], codecs.decode
    monkeypatch.setattr(codecs, "decode", lambda *given: sizes.append(given[2]) or decode(*given))
    plan = tpose.convert("in.zarr", "out.zarr", "1,2,0", chunks="16,16,-1").plan
    assert sum(sizes) == plan.arrays[0].passes[0].bytes_read > plan.nbytes


def test_a_shard_larger_than_the_cap_is_streamed(tight):
    tight(4 << 20)
    np.save("in.npy", array := random_array((120, 130, 140)))
    plan = tpose.convert("in.npy", "out.zarr", "2,0,1", chunks="20,20,20", shards="-1,-1,80").plan
    assert plan.arrays[0].passes[-1].block != plan.arrays[0].passes[-1].unit
    assert_same(by_tensorstore("out.zarr"), array.transpose(2, 0, 1))


def test_lossy_filters_are_not_applied_again():
    lossy = [numcodecs.Delta("f4")]
    zarr.create_array(
        "in.zarr", data=random_array((5, 6), "u2") / np.float32(7), filters=lossy, zarr_format=2
    )
    assert "delta" in tpose.convert("in.zarr", "out.zarr").warnings[0]
    assert_same(load_zarr("out.zarr"), load_zarr("in.zarr").T)


@pytest.mark.parametrize("inside", [False, True])
def test_zipped_stores_are_read(inside):
    array = random_array((6, 7))
    zarr.create_array("in.zarr", name="g/x", data=array, chunks=(2, 2), shards=(4, 4))
    shutil.make_archive("in", "zip", *((".", "in.zarr") if inside else ("in.zarr",)))
    tpose.convert("in.zip:g/x", "out.npy", verify=True)
    assert_same(np.load("out.npy"), array.T)


@pytest.mark.parametrize("version", [2, 3])
def test_groups_keep_their_files_and_fresh_consolidated_metadata(command, refused, version):
    group = zarr.create_group(
        "a.zarr", zarr_format=version, attributes={"nested": {"a": [1, None]}}
    )
    group.create_array("g/x", data=random_array((3, 4)))
    group.create_array("y", data=random_array((5, 6)))
    zarr.consolidate_metadata("a.zarr")
    Path("a.zarr/g/notes.txt").write_text("keep me")
    command("a.zarr/", "a.zarr", "-a", "1,0", "-f")
    command("a.zarr/g/x", "a.zarr:y", "-f")
    group = zarr.open_consolidated("a.zarr")
    assert (group["g/x"].shape, group["y"].shape) == ((4, 3), (3, 4))
    assert (
        group.attrs["nested"] == {"a": [1, None]}
        and Path("a.zarr/g/notes.txt").read_text() == "keep me"
    )
    assert "notes.txt" in command("a.zarr", "a.h5", "-a", "...").err
    assert "more of it" in refused("a.zarr/g/x", "a.zarr", "-f")
    assert "not a Zarr array" in refused("a.zarr:y", "a.zarr:g", "-f")
    assert "└── y" in command("--info", "a.zarr").out


def test_only_a_store_is_ever_removed(command, refused):
    np.save("in.npy", np.eye(2))
    os.makedirs("out.zarr/photos")
    assert "not a Zarr store" in refused("in.npy", "out.zarr", "-f")
    os.rmdir("out.zarr/photos")
    command("in.npy", "out.zarr")
    shutil.copy("in.npy", "out.zarr")
    assert "holds the source" in refused("out.zarr/in.npy", "out.zarr", "-f")


def test_a_store_that_was_moved_aside_is_put_back(command, refused, monkeypatch):
    np.save("in.npy", np.eye(2))
    monkeypatch.setattr(staging, "exchange", lambda *_: False)
    command("in.npy", "out.zarr")
    command("in.npy", "out.zarr", "-f")
    before = contents()
    os.rename("out.zarr", ".out.zarr.tpose-old")  # as a kill between the two renames leaves it
    Path(".out.zarr.tpose-part").touch()
    os.mkdir(".out.zarr.tpose-store")
    assert "already exists" in command("in.npy", "out.zarr", status=1).err
    assert contents() == before


@pytest.mark.parametrize("shards", [None, (4, 8)])
@pytest.mark.parametrize("name", ["none", "gzip crc", "zstd", "blosc"])
def test_damage_is_named(refused, name, shards):
    zarr.create_array(
        "in.zarr", data=random_array((8, 8)), chunks=(4, 8), shards=shards, **PIPELINES[name]
    )
    os.truncate("in.zarr/c/1/0", os.path.getsize("in.zarr/c/1/0") - 5)
    assert "in.zarr:/ is damaged: cannot decode chunk (1, 0)" in refused("in.zarr", "out.npy")


def test_metadata_that_cannot_be_used(refused):
    zarr.create_array("in.zarr", data=np.eye(2), zarr_format=2)
    document = json.loads(Path("in.zarr/.zarray").read_text())
    for change, cause in (
        ({"dtype": "bfloat16"}, "bfloat16"),
        ({"filters": [{"id": "pickle"}]}, "never unpickles"),
    ):
        Path("in.zarr/.zarray").write_text(json.dumps(document | change))
        assert cause in refused("in.zarr", "out.npy")
    Path("in.zarr/.zarray").write_text("{")
    assert "damaged" in refused("in.zarr", "out.npy")
    assert "not a Zarr store" in refused(".", "out.npy")


@pytest.mark.parametrize("name", ["../../escaped", "/tmp/escaped", "zarr.json", "a\\b", "ok/x"])
def test_names_never_lead_outside_the_target(refused, name):
    np.savez("in.npz", **{name: np.eye(2), "ok": np.eye(2)})
    assert "cannot hold" in refused("in.npz", "out.zarr", "-a", "1,0")


def test_large_chunks_fit_a_small_cap():
    zarr.create_array("in.zarr", data=random_array((3650, 32, 128)), chunks=(50, 32, 128))
    job = [*TPOSE, "in.zarr", "out.zarr", "-a", "1,2,0", "--chunks", "24,44,-1", "-m", "256M"]
    assert measure(job).peak_mib <= 256
    assert_same(load_zarr("out.zarr"), load_zarr("in.zarr").transpose(1, 2, 0))


def test_new_axis_names_in_version_2_do_not_make_xarray_mask_zeros():
    zarr.create_group("in.zarr", zarr_format=2)["v"] = np.eye(2, 3, dtype="i2")
    tpose.convert("in.zarr", "out.zarr", "y x -> x y", verify=True)
    found = xr.open_zarr("out.zarr", consolidated=False)["v"]
    assert found.dims == ("x", "y")
    assert_same(found.values, np.eye(3, 2, dtype="i2"))


@pytest.mark.parametrize("version", [2, 3])
def test_a_complex_missing_value_stays_masked_in_the_other_version(version):
    dataset = xr.Dataset({"v": (("y", "x"), [[1j, np.nan, 0]])})
    dataset.to_zarr("in.zarr", zarr_format=version, encoding={"v": {"_FillValue": 9 + 8j}})
    tpose.convert("in.zarr", "out.zarr", "x,y", zarr_format=5 - version, verify=True)
    xr.testing.assert_identical(xr.open_zarr("out.zarr").load(), dataset.transpose())
    tpose.convert("in.zarr", "out.h5", "x,y")
    with h5py.File("out.h5") as file:
        assert file["v"].attrs["_FillValue"] == 9 + 8j


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_a_path_into_a_consolidated_store_is_refused_with_the_spelling_that_works(version):
    values = np.arange(6, dtype="u1").reshape(2, 3)
    np.save("in.npy", values)
    zarr.create_group("a.zarr", zarr_format=version).create_array("g/x", data=values)
    zarr.consolidate_metadata("a.zarr")
    with pytest.raises(tpose.TposeError, match="left wrong") as refusal:
        tpose.convert("in.npy", "a.zarr/g/x", (1, 0), format="zarr", overwrite=True)
    assert zarr.open_consolidated("a.zarr")["g/x"][...].tobytes() == values.tobytes()
    tpose.convert("in.npy", refusal.value.remedy.split()[2][:-1], (1, 0), overwrite=True)
    assert zarr.open_consolidated("a.zarr")["g/x"][...].tolist() == values.T.tolist()


@pytest.mark.parametrize("version", [2, 3])
def test_arrays_in_a_folder_that_is_no_group_are_permuted_too(version):
    cube = random_array((3, 3, 3), "i4")
    zarr.create_group("in.zarr", zarr_format=version)["a"] = cube
    zarr.create_array("in.zarr/bare/deeper/b", data=cube, zarr_format=version)
    zarr.create_array("in.zarr/.tpose-unfinished/c", data=cube, zarr_format=version)
    tpose.convert("in.zarr", "out.zarr", "1,2,0")
    assert not os.path.exists("out.zarr/.tpose-unfinished")
    assert_same(zarr.open_group("out.zarr")["bare"]["deeper"]["b"][...], cube.transpose(1, 2, 0))


def test_extensions_are_refused_or_named(command, refused):
    def extend(path, **settings):
        document = json.loads(Path(path).read_text())
        Path(path).write_text(json.dumps(document | {"tiling": {"name": "tiling", **settings}}))

    zarr.create_group("in.zarr")["a"] = np.eye(2)
    extend("in.zarr/a/zarr.json", must_understand=False)
    assert "tiling" in command("in.zarr", "out.zarr", "-a", "1,0").err
    extend("in.zarr/zarr.json")
    assert "tiling" in refused("in.zarr", "new.zarr", "-a", "1,0")


def test_netcdf_sees_the_new_order_in_a_store_that_it_wrote():
    def opened(path, mode):
        return netCDF4.Dataset(f"{Path(path).absolute().as_uri()}#mode=nczarr,file", mode)

    cube = np.arange(27.0).reshape(3, 3, 3)
    try:
        file = opened("in.zarr", "w")
    except OSError:
        pytest.skip("this netCDF-C has no NCZarr")
    with file:
        for group in (file, file.createGroup("g")):
            for name in "xyz":
                group.createDimension(name, 3)
            group.createVariable("v", "f8", tuple("xyz"))[...] = cube
    assert "NCZarr" in tpose.convert("in.zarr", "out.zarr", "y,z,x").warnings[0]
    with opened("out.zarr", "r") as file:
        for name in ("v", "g/v"):
            assert file[name].dimensions == tuple("yzx")
            assert_same(file[name][...].data, cube.transpose(1, 2, 0))
