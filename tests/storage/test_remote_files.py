"""Every format at a URL, against a server on loopback that is both a bucket and a web server."""

import itertools
import json
import os
import threading
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
import xarray as xr
import zarr
from PIL import Image
from safetensors.numpy import save_file

import tpose
from tests.faults.s3_server import serving
from tests.formats.oracles import ORACLES
from tests.formats.test_micromanager import save_stack
from tests.support import assert_same, random_array

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ARRAY, SECRET = random_array((30, 40, 50), "i2"), "sig=very-secret"


@pytest.fixture
def bucket(monkeypatch):
    os.mkdir("data")
    with serving(monkeypatch) as server:
        server.web = f"{server.url}/bucket"
        yield server


def publish(bucket):
    """Move the folder `data` to the bucket, so that no local file can be read in its place."""
    bucket.upload("data")
    os.rename("data", "moved")


@pytest.mark.parametrize("name", ORACLES)
def test_every_format_is_a_source(bucket, name):
    oracle = ORACLES[name]
    oracle.save(path := f"data/a b{oracle.suffix}", ARRAY)
    publish(bucket)
    keywords, wanted = oracle.keywords(ARRAY), oracle.shown(ARRAY)
    tpose.convert(f"s3://bucket/{path}", "out.npy", "2,0,1", verify=True, **keywords)
    assert_same(np.load("out.npy"), wanted.transpose(2, 0, 1))
    url = f"{bucket.web}/{path.replace(' ', '%20')}?{SECRET}"
    tpose.convert(url, "cut.npy", slice="3:20:2,::-1,7", **keywords)
    assert_same(np.load("cut.npy"), wanted[3:20:2, ::-1, 7])
    tpose.convert([url, url], "two.npy", stack=True, **keywords)
    assert_same(np.load("two.npy"), np.stack([wanted, wanted]).astype(wanted.dtype))
    with tpose.open(url, **keywords) as view:
        assert_same(view[:, :, 5], wanted[:, :, 5])


@pytest.mark.parametrize("name", ["npy", "hdf5 gzip", "tiff tiles", "envi", "npz deflated"])
def test_a_server_without_ranges_is_read_once(bucket, name):
    ORACLES[name].save(path := f"data/a{ORACLES[name].suffix}", ARRAY)
    publish(bucket)
    bucket.has_ranges = False
    tpose.convert(f"{bucket.web}/{path}", "out.npy", "2,0,1", verify=True)
    assert_same(np.load("out.npy"), ARRAY.transpose(2, 0, 1))
    largest = max(bucket.objects, key=lambda key: len(bucket.objects[key]))
    assert [each.key for each in bucket.requests].count(largest) <= 2  # the first is broken off


@pytest.mark.parametrize("name", ["npy", "hdf5", "hdf5 gzip", "tiff", "tiff tiles", "fits"])
def test_a_cut_fetches_little_and_a_description_no_values(bucket, command, name):
    oracle, values = ORACLES[name], random_array((1500, 2000), "i2")
    oracle.save(path := f"data/a{oracle.suffix}", values)
    publish(bucket)
    command("--info", url := f"{bucket.web}/{path}")
    assert bucket.sent < values.nbytes / 30
    bucket.sent = 0
    command(url, "cut.npy", "--slice", "700:800,900:1000")
    assert_same(np.load("cut.npy"), oracle.shown(values)[700:800, 900:1000])
    assert bucket.sent < values.nbytes / 8 and len(bucket.requests) < 60


@pytest.mark.parametrize("scheme", ["s3", "web"])
def test_a_source_that_changes_fails_the_job(bucket, refused, scheme):
    np.save("data/a.npy", random_array((300, 400), "i2"))
    publish(bucket)

    def change(_):
        if len(bucket.requests) == 2:
            bucket.objects["data/a.npy"] = bucket.objects["data/a.npy"][:-2] + b"!!"

    bucket.intercept = change
    root = bucket.web if scheme == "web" else "s3://bucket"
    assert "changed while" in refused(f"{root}/data/a.npy", "out.npy")


def test_failed_requests_are_repeated_and_secrets_stay_hidden(bucket, command, refused):
    ORACLES["hdf5 gzip"].save("data/a.h5", ARRAY)
    publish(bucket)
    bucket.intercept = lambda _: (503, "SlowDown") if len(bucket.requests) in (1, 3) else None
    url = f"{bucket.web.replace('://', '://me:very-secret@')}/data/a.h5"
    said = [command(f"{url}:data?{SECRET}", "out.npy", "--resume", "--verbose")]
    assert_same(np.load("out.npy"), ARRAY.T)
    assert all(each.query == {"sig": "very-secret"} for each in bucket.requests)
    said += [command(f"{url}?{SECRET}", "b.h5", "--dry-run", flag) for flag in ("-v", "--json")]
    said += [command("--info", "--json", f"{url}?{SECRET}")]
    texts = [each.out + each.err for each in said]
    texts += [refused(f"{url}:none?{SECRET}", "c.npy"), refused(f"{url}.nc?{SECRET}", "c.npy")]
    bucket.intercept = lambda _: (403, "AccessDenied")
    texts += [refused(f"{url}?{SECRET}", "c.npy")]
    assert "secret" not in "".join(texts)


def test_a_glob_in_a_bucket_is_joined(bucket, command, refused):
    days = [
        xr.Dataset({"t": (("time", "y", "x"), ARRAY[n : n + 1])}, {"time": [float(-n)]})
        for n in range(7)
    ]
    for number, day in enumerate(days):
        os.makedirs(f"data/m{number % 2}", exist_ok=True)
        day.to_netcdf(f"data/m{number % 2}/d{number}.nc")
    Path("data/m0/notes.txt").write_text("not a source")
    publish(bucket)
    bucket.page = 2
    job = "--concat", "time", "--sort", "--axes", "y,x,time", "--verify", "-o"
    command(*job, "s3://bucket/year.zarr", "s3://bucket/data/m?/*.nc")
    command(*job, "year.nc", "s3://bucket/data/**/d[0-6].nc")
    wanted = xr.concat(days[::-1], "time").transpose("y", "x", "time")
    xr.testing.assert_equal(xr.open_zarr(bucket.download() / "year.zarr").load(), wanted)
    xr.testing.assert_equal(xr.load_dataset("year.nc"), wanted)
    assert "no file matches" in refused(*job, "no.nc", "s3://bucket/data/*.nc")
    assert "lists no files" in refused(*job, "no.nc", f"{bucket.web}/data/*.nc", status=2)


def test_the_sources_of_a_join_are_opened_together(bucket):
    values = random_array((5, 300, 400), "i2")
    for number, each in enumerate(values):
        np.save(f"data/{number}.npy", each)
    publish(bucket)
    together, seen = threading.Barrier(4, timeout=20), {"data/0.npy", ""}

    def wait_for_the_others(request):
        if request.key not in seen:
            seen.add(request.key)
            together.wait()

    bucket.intercept = wait_for_the_others
    tpose.convert(["s3://bucket/data/*.npy"], "out.npy", "1,2,0", stack=True)
    assert not together.broken
    assert_same(np.load("out.npy"), values.transpose(1, 2, 0))


def asked_together(bucket, is_late, count):
    """A barrier at which the first `count` late requests wait. It breaks if they come in turn."""
    together, numbers = threading.Barrier(count, timeout=20), itertools.count()

    def wait(request):
        start = int(request.headers.get("Range", "=0-").partition("=")[2].partition("-")[0])
        if is_late(request.key, start) and next(numbers) < count:
            together.wait()

    bucket.intercept = wait
    return together


def test_the_headers_of_joined_netcdf_files_are_fetched_together(bucket):
    values = random_array((5, 1, 200, 300), "i2")
    for day, each in enumerate(values):
        variables = dict.fromkeys("ab", (("time", "y", "x"), each))
        encoding = {name: {"zlib": True} for name in "ab"}
        xr.Dataset(variables, {"time": [day]}).to_netcdf(f"data/{day}.nc", encoding=encoding)
    publish(bucket)
    together = asked_together(bucket, lambda key, start: start and key != "data/0.nc", 4)
    tpose.convert(["s3://bucket/data/*.nc"], "out.nc", concat="time")
    assert not together.broken
    assert_same(xr.load_dataset("out.nc")["b"].values, values[:, 0])


@pytest.mark.parametrize("rows", [64, 100])
def test_pages_at_even_steps_are_fetched_together_and_once(bucket, command, rows):
    values = random_array((60, rows, 100), "i2")
    with tifffile.TiffWriter("data/a.tif") as writer:
        for page in values:
            writer.write(page, metadata=None, contiguous=False)
    publish(bucket)
    together = asked_together(bucket, lambda _, start: start > 20.5 * values[0].nbytes, 8)
    command("--info", url := f"{bucket.web}/data/a.tif")
    assert not together.broken
    assert len(bucket.requests) < 75 and bucket.sent < values.nbytes / 2
    tpose.convert(url, "out.npy", "2,1,0")
    assert_same(np.load("out.npy"), values.T)


def test_the_index_of_a_checkpoint(bucket, refused):
    tensors = {f"w{n:02}": random_array((100, 200 + n), "i4") for n in range(40)}
    shard_of = {name: f"part {int(name >= 'w20')}.safetensors" for name in tensors}
    for shard in set(shard_of.values()):
        save_file({k: v for k, v in tensors.items() if shard_of[k] == shard}, f"data/{shard}")
    Path("data/model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    publish(bucket)
    together = asked_together(bucket, lambda key, _: "part" in key, 2)
    url = f"{bucket.web}/data/model.safetensors.index.json?{SECRET}"
    tpose.convert(url, "out.npz", "1,0")
    assert not together.broken
    assert len(bucket.requests) < 20, "small tensors share requests"
    with np.load("out.npz") as result:
        for name, values in tensors.items():
            assert_same(result[name], values.T)
    del bucket.objects["data/part 1.safetensors"]
    assert "does not exist" in refused(url, "other.npz", "--axes", "1,0")


def test_external_links_reach_only_their_own_prefix(bucket, command, refused):
    os.makedirs("data/scan/parts")
    for path in ("data/scan/parts/a.h5", "data/secret.h5", "local.h5"):
        with h5py.File(path, "w") as file:
            file["g/x"] = ARRAY
    with h5py.File("data/scan/master.h5", "w") as file:
        file["g/x"] = ARRAY[:2]  # what the library itself would find behind each link
        file["near"] = h5py.ExternalLink("parts/a.h5", "/g")
        file["up"] = h5py.ExternalLink("../secret.h5", "/g/x")
        file["local"] = h5py.ExternalLink(os.path.abspath("local.h5"), "/g/x")
    with h5py.File("data/scan/raw.h5", "w") as file:
        file.create_dataset("x", (8,), "u1", external=[(os.path.abspath("local.h5"), 0, 8)])
    publish(bucket)
    master = f"{bucket.web}/data/scan/master.h5"
    command(f"{master}:near/x", "x.npy", "--verify")
    command(master, "all.h5", "-a", "2,1,0", "--verify", "--extract", "*")
    with h5py.File("all.h5") as file:
        assert_same(file["near/x"][...], ARRAY.T)
    assert_same(np.load("x.npy"), ARRAY.T)
    for name in ("up", "local"):
        assert "has no array" in refused(f"{master}:{name}", "no.npy")
    assert "other files" in refused(f"{bucket.web}/data/scan/raw.h5", "no.npy")
    assert all(each.key.startswith("data/scan/") for each in bucket.requests)


@pytest.mark.parametrize("second", ["b 1.ome.tif", "../b.ome.tif", "gone.ome.tif"])
def test_an_ome_set(bucket, command, refused, second):
    planes = "".join(
        f'<TiffData FirstZ="{z}" IFD="0" PlaneCount="1"><UUID FileName="{name}">urn:uuid:{z}</UUID>'
        "</TiffData>"
        for z, name in enumerate(["a.ome.tif", second])
    )
    for z, name in enumerate(["a.ome.tif", second.replace("gone", "other")]):
        xml = (
            '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" '
            f'UUID="urn:uuid:{z}"><Image ID="Image:0"><Pixels ID="Pixels:0" Type="int16" '
            'DimensionOrder="XYZCT" SizeX="50" SizeY="40" SizeZ="2" SizeC="1" SizeT="1">'
            f'<Channel ID="Channel:0:0" SamplesPerPixel="1"/>{planes}</Pixels></Image></OME>'
        )
        tifffile.imwrite(f"data/{name}", ARRAY[z], description=xml, metadata=None)
    publish(bucket)
    job = f"{bucket.web}/data/a.ome.tif?{SECRET}", "out.npy", "-a", "...", "--verify"
    if second == "b 1.ome.tif":
        command(*job)
        assert_same(np.load("out.npy"), ARRAY[:2])
    else:
        assert ("outside" if ".." in second else "missing") in refused(*job)
    assert all(each.key.startswith("data/") for each in bucket.requests)


def test_a_zipped_store_and_files_without_a_suffix(bucket):
    with zarr.storage.ZipStore("data/a.zarr.zip", mode="w") as store:
        zarr.create_array(store, data=ARRAY, chunks=(10, 20, 25))
    zarr.create_array("data/store", data=ARRAY)
    with open("data/download", "wb") as file:
        np.save(file, ARRAY)
    ORACLES["envi"].save("data/scene.hdr", ARRAY)
    publish(bucket)
    for name in ("a.zarr.zip", "store", "download", "scene.img"):
        tpose.convert(f"s3://bucket/data/{name}", f"{name}.npy", "2,1,0", verify=True)
        assert_same(np.load(f"{name}.npy"), ARRAY.T)


def test_pictures_are_stacked(bucket):
    stack = random_array((3, 20, 30, 3), "u1")
    for number, each in enumerate(stack):
        Image.fromarray(each).save(f"data/{number}.png")
    publish(bucket)
    tpose.convert("s3://bucket/data/*.png", "out.npy", stack=True, verify=True)
    assert_same(np.load("out.npy"), stack)


def test_a_part_of_a_micro_manager_acquisition_is_refused(bucket):
    save_stack("data/a_MMStack.tif", "no XML", Frames=2)
    save_stack("data/whole_MMStack.tif", "no XML")
    publish(bucket)
    with pytest.raises(tpose.TposeError, match="4 of the 8 planes"):
        tpose.open(f"{bucket.web}/data/a_MMStack.tif")
    assert tpose.open(f"{bucket.web}/data/a_MMStack.tif:pages").shape == (4, 4, 6)
    assert tpose.open(f"{bucket.web}/data/whole_MMStack.tif").shape == (2, 2, 4, 6)
