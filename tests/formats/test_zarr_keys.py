"""Every object in an array's folder is read, named in a warning, or a reason to refuse."""

import json
import os
import shutil
from contextlib import closing
from pathlib import Path

import numcodecs
import numpy as np
import pytest
import zarr

import tpose
from tests.support import assert_same, random_array
from tpose import formats
from tpose.formats.base import Reading
from tpose.formats.zarr import keys
from tpose.storage.locations import Location
from tpose.storage.stores import Folder

pytestmark = pytest.mark.filterwarnings("ignore")

VALUES = random_array((6, 8), "u2").copy()
VALUES[:2, :4] = 0  # so the first chunk is absent
SPELLINGS = {"flat": "{}.{}", "nested": "{}/{}", "c flat": "c.{}.{}", "c nested": "c/{}/{}"}


def store(version=2, spelling=None, path="in.zarr", **options):
    """A store with the default keys declared, and its chunks renamed to `spelling`."""
    array = zarr.create_array(
        path, data=VALUES, chunks=(2, 4), zarr_format=version, fill_value=0, **options
    )
    for index in np.ndindex(3, 2) if spelling else ():
        if (old := Path(path, array.metadata.encode_chunk_key(index))).exists():
            os.renames(old, Path(path, spelling.format(*index)))


@pytest.mark.parametrize("spelling", SPELLINGS.values(), ids=SPELLINGS)
@pytest.mark.parametrize(
    ("version", "options"),
    [(2, {}), (3, {}), (3, {"shards": (2, 8)}), (2, {"compressors": numcodecs.BZ2()})],
    ids=["2", "3", "shards", "bz2"],
)
def test_plain_spellings_are_read_whatever_is_declared(version, options, spelling):
    store(version, spelling, **options)
    shutil.make_archive("in", "zip", "in.zarr")
    for source in ("in.zip", "in.zarr"):
        with tpose.open(source) as view:
            assert_same(view[4:], VALUES[4:])
            assert_same(view[...], VALUES)
        report = tpose.convert(source, "in.zarr" if source == "in.zarr" else "out.zarr", "1,0",
                               verify=True, overwrite=True)  # fmt: skip
        assert not report.warnings
    assert_same(zarr.open_array("out.zarr")[...], VALUES.T)
    assert_same(zarr.open_array("in.zarr")[...], VALUES.T)


def test_each_array_of_a_group_has_its_own_spelling():
    zarr.create_group("in.zarr", zarr_format=2)
    store(2, "{}/{}", "in.zarr/a")
    store(2, None, "in.zarr/ab")
    tpose.convert("in.zarr", "out.npz", "1,0", verify=True)
    for name in ("a", "ab"):
        assert_same(np.load("out.npz")[name], VALUES.T)


@pytest.mark.parametrize(("version", "old", "new"), [(2, "0", "c"), (3, "c", "0")])
def test_a_scalar_under_the_key_of_the_other_version(version, old, new):
    zarr.create_array("in.zarr", data=np.array(7.5), zarr_format=version)
    os.rename(f"in.zarr/{old}", f"in.zarr/{new}")
    tpose.convert("in.zarr", "out.npy", "...", verify=True)
    assert np.load("out.npy") == 7.5


@pytest.mark.parametrize("spelling", ["{}_{}", "{}.{}.0", "0{}.0{}", "{}.{}.gz", "data/{}.{}"])
def test_keys_that_cannot_be_placed_are_refused(refused, spelling):
    store(2, spelling)
    assert "does not fit" in refused("in.zarr", "in.zarr", "-f", "-a", "1,0")
    with tpose.open("in.zarr") as view, pytest.raises(tpose.TposeError, match="does not fit"):
        view[...]


@pytest.mark.parametrize(
    ("name", "cause"), [("2/1", "two spellings"), (".2.1.icloud", "fit"), ("2.1 (copy)", "fit")]
)
@pytest.mark.parametrize("sample", [1, 200])
def test_one_chunk_under_another_name_is_refused(refused, monkeypatch, name, cause, sample):
    monkeypatch.setattr(keys, "SAMPLE_ENTRIES", sample)
    store()
    os.renames("in.zarr/2.1", f"in.zarr/{name}")
    assert cause in refused("in.zarr", "out.npy")
    if sample > 1 or name == "2/1":
        with tpose.open("in.zarr") as view, pytest.raises(tpose.TposeError, match=cause):
            view[...]


@pytest.mark.parametrize("name", ["notes.txt", "3.0", "2.1.bak", "0.3fa9.partial"])
def test_what_is_left_out_is_named_and_never_deleted(command, refused, name):
    store()
    shutil.copy("in.zarr/2.1", f"in.zarr/{name}")
    assert name in command("in.zarr", "out.npy").err
    assert_same(np.load("out.npy"), VALUES.T)
    assert "more of it" in refused("in.zarr", "in.zarr", "-f")


def test_leftovers_beside_a_complete_array_are_only_named(command):
    zarr.create_array("in.zarr", data=VALUES | 1, chunks=(2, 4), zarr_format=2)
    os.mkdir("in.zarr/0")
    shutil.copy("in.zarr/2.1", "in.zarr/0/0")
    assert "0/0" in command("in.zarr", "out.npy").err
    assert_same(np.load("out.npy"), VALUES.T | 1)


def test_litter_is_no_obstacle(command):
    store(3)
    for name in (".DS_Store", "c/1/.DS_Store", "c/1/._0", "c/0/0.lock"):
        Path("in.zarr", name).write_text("4711")
    assert "warning" not in command("in.zarr", "in.zarr", "-f").err
    assert_same(zarr.open_array("in.zarr")[...], VALUES.T)


@pytest.mark.parametrize("name", ["c", "c/1", "c/1/1"])
def test_a_broken_link_is_no_absent_chunk(command, name):
    store(3)
    os.rename(f"in.zarr/{name}", "elsewhere")
    os.symlink("nowhere", f"in.zarr/{name}")
    assert "no such file" in command("in.zarr", "out.zarr", status=1).err


def test_a_view_and_info_list_only_the_start_of_a_store(command, monkeypatch):
    zarr.create_array("in.zarr", data=np.arange(50) % 25, chunks=(1,), zarr_format=2)
    listed, entries = [], Folder.entries
    monkeypatch.setattr(keys, "SAMPLE_ENTRIES", 5)
    monkeypatch.setattr(Folder, "entries", lambda *a: (listed.append(e) or e for e in entries(*a)))
    command("--info", "in.zarr")
    with tpose.open("in.zarr") as view:
        assert view[1:25].tolist() == list(range(1, 25))
        assert not listed
        assert (view[0], view[25]) == (0, 0)
    assert len(listed) == 5


TWO_CHUNKS = [(0, 10, 10, 20), (99_990, 99_995, 40, 45)]


@pytest.mark.parametrize("second", [False, True])
@pytest.mark.parametrize(
    ("options", "boxes"),
    [
        ({}, TWO_CHUNKS),
        ({"zarr_format": 2, "compressors": numcodecs.LZMA()}, TWO_CHUNKS),
        ({"shards": (20, 20)}, [(0, 20, 0, 20), (99_980, 99_995, 40, 45)]),
    ],
)  # fmt: skip
def test_stored_boxes_are_the_stored_objects(options, boxes, second):
    array = zarr.create_array("in.zarr", shape=(99_995, 45), chunks=(10, 10), dtype="u1", **options)
    array[3, 12] = array[-1, -1] = 1
    assert stored_boxes(second) == boxes


def test_a_large_shard_gives_only_the_chunks_that_it_holds():
    array = zarr.create_array(
        "in.zarr", shape=(4000, 3000), chunks=(1000, 1000), shards=(4000, 4000), dtype="f8"
    )
    array[2500, 1500] = 1
    assert stored_boxes(False) == [(2000, 3000, 1000, 2000)]


def stored_boxes(second):
    with closing(formats.open_source(Location("in.zarr"), Reading())) as source:
        array = source.array("")
        boxes = (array.second_opinion() if second else array).stored_boxes()
        return sorted((a.start, a.stop, b.start, b.stop) for a, b in boxes)


def rectilinear(edges, codecs, encode):
    """Writes the store by hand, as the zarr-python of Python 3.11 cannot."""
    os.mkdir("in.zarr")
    grid = {"name": "rectilinear", "configuration": {"kind": "inline", "chunk_shapes": edges}}
    document = {
        "zarr_format": 3, "node_type": "array", "shape": [6, 8], "data_type": "uint16",
        "chunk_grid": grid,
        "chunk_key_encoding": {"name": "v2"}, "fill_value": 0, "codecs": codecs,
    }  # fmt: skip
    Path("in.zarr/zarr.json").write_text(json.dumps(document))
    padded = np.pad(VALUES, ((0, 2), (0, 0)))
    for i, rows in enumerate([slice(0, 2), slice(2, 4), slice(4, 8)]):
        for j in range(2):
            if (block := padded[rows, 4 * j : 4 * j + 4]).any():
                Path(f"in.zarr/{i}.{j}").write_bytes(encode(block))


def shard(block):
    chunks = [block[row : row + 2].tobytes() for row in range(0, len(block), 2)]
    return b"".join(chunks) + np.array([(16 * n, 16) for n in range(len(chunks))], "<u8").tobytes()


BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
SHARDED = {"chunk_shape": [2, 4], "codecs": [BYTES], "index_codecs": [BYTES]}


@pytest.mark.parametrize(
    ("codecs", "encode"),
    [
        ([BYTES], np.ndarray.tobytes),
        ([{"name": "sharding_indexed", "configuration": SHARDED}], shard),
    ],
    ids=["chunks", "shards"],
)
def test_a_rectilinear_grid_is_read(codecs, encode):
    rectilinear([[[2, 2], 4], 4], codecs, encode)
    with tpose.open("in.zarr") as view:
        assert_same(view[1:5, 3:], VALUES[1:5, 3:])
    tpose.convert("in.zarr", "out.zarr", "1,0", verify=True)
    assert_same(zarr.open_array("out.zarr")[...], VALUES.T)


def test_a_rectilinear_grid_that_does_not_cover_the_array(refused):
    rectilinear([[2, 2], 4], [BYTES], np.ndarray.tobytes)
    assert "do not cover" in refused("in.zarr", "out.npy")
