"""What tpose writes, as tifffile reads it: flavours, letters, codecs and metadata."""

import os
from xml.etree import ElementTree

import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image

import tpose
from tests.support import assert_same, random_array
from tpose.formats.tiff import sink


def read(path):
    """The flavour, the letters and the values."""
    with tifffile.TiffFile(path) as tiff:
        return tiff.series[0].kind, tiff.series[0].axes, tiff.asarray()


def imagej(path):
    with tifffile.TiffFile(path) as tiff:
        return tiff.imagej_metadata | {"resolution": tiff.pages[0].resolution}


def elements(path, tag):
    root = ElementTree.fromstring(tifffile.tiffcomment(path))
    return [each.attrib for each in root.iterfind(f".//{{*}}{tag}")]


@pytest.mark.parametrize("shape", [(3, 6, 7), (6, 7, 3), (4, 3, 4), (6, 7, 1), (1, 1, 5, 1, 1)])
@pytest.mark.parametrize("target", ["out.tif", "out.ome.tif"])
def test_no_axis_is_taken_for_colours(shape, target):
    np.save("in.npy", array := random_array(shape, "u1"))
    for compress in ("none", "gzip"):
        tpose.convert("in.npy", target, "...", verify=True, overwrite=True, compress=compress)
        with tifffile.TiffFile(target) as tiff:
            assert (tiff.pages[0].photometric, tiff.pages[0].samplesperpixel) == (1, 1)
            assert_same(tiff.asarray().squeeze(), array.squeeze())


def test_a_last_channel_axis_is_colour_and_a_plain_file_keeps_its_letters():
    np.save("in.npy", array := random_array((3, 6, 7), "u1"))
    tpose.convert("in.npy", "rgb.tif", "CHW:HWC", compress="gzip")
    assert_same(np.asarray(Image.open("rgb.tif")), array.transpose(1, 2, 0))
    tpose.convert("in.npy", "out.tif", "ZYX:YZX")
    assert read("out.tif")[:2] == ("shaped", "YZX")


@pytest.mark.parametrize(
    ("dtype", "axes", "flavour"),
    [
        ("u2", "TZCYX:TZCYX", ("imagej", "TZCYX")),
        ("f4", "TZCYX:TXCYZ", ("imagej", "TZCYX")),
        ("f8", "TZCYX:TZCYX", ("shaped", "TZCYX")),
        ("u2", "TZCYX:TCZYX", ("shaped", "TCZYX")),
        ("u1", "TZCYX:TZYXC", ("imagej", "TZYXS")),
    ],
)
def test_voxel_sizes_ask_for_imagej_where_it_fits(dtype, axes, flavour):
    np.save("in.npy", random_array((2, 4, 3, 5, 6), dtype))
    report = tpose.convert("in.npy", "out.tif", axes, spacing="z=2um,y=1um,x=1um", verify=True)
    assert read("out.tif")[:2] == flavour
    assert ("spacing along Z" in " ".join(report.warnings)) == (flavour[0] == "shaped")


def test_what_tiff_cannot_express_is_refused(refused):
    for dtype, target in (("i8", "a.ome.tif"), ("f2", "a.ome.tif"), ("S3", "a.tif")):
        np.save("in.npy", np.zeros((2, 3), dtype))
        assert "cannot hold the array" in refused("in.npy", target)
    np.save("in.npy", np.zeros((2, 2, 2, 2, 40, 40), "u1"))
    assert "plain .tif" in refused("in.npy", "a.ome.tif", "-a", "...")
    assert "gzip, zstd or none" in refused("in.npy", "a.tif", "-a...", "--compress=lz4", status=2)
    assert "16" in refused("in.npy", "a.tif", "-a...", "--chunks=1,1,1,1,20,20", status=2)


def test_random_arrays_reach_every_flavour():
    rng = np.random.default_rng(1)
    for _ in range(int(os.environ.get("TPOSE_FUZZ", 80))):
        rank = rng.integers(2, 6)
        shape = tuple(rng.choice([1, 2, 3, 4, 19, 35][: 8 - rank], rank).tolist())
        dtype = rng.choice(["u1", "u1", ">u2", "i2", "f4", ">f8", "c8", "?"])
        array = random_array(shape, "u1") > 99 if dtype == "?" else random_array(shape, dtype)
        np.save("in.npy", array)
        names = "".join(rng.permutation(list("TZCYXS"))[:rank])
        options = {
            "compress": rng.choice([None, "gzip", "zstd:1"]),
            "chunks": rng.choice([None, None, ",".join(["16"] * rank)]),
            "spacing": rng.choice([None, "0=2um,-1=3nm", "0=1s,1=5mm"]),
        }
        target = rng.choice(["out.tif", "out.ome.tif"])
        tpose.convert("in.npy", target, f"{names}:{names}", verify=True, overwrite=True, **options)
        found = tifffile.imread(target)
        assert_same(found.squeeze(), array.squeeze().astype(found.dtype))


@pytest.mark.parametrize("name", ["out.tif", "out.ome.tif"])
def test_beyond_4_gb_imagej_has_one_header_and_others_are_bigtiff(monkeypatch, name):
    monkeypatch.setattr(sink, "CLASSIC_LIMIT", 1000)
    np.save("in.npy", array := random_array((5, 20, 30), "u2"))
    tpose.convert("in.npy", name, "ZYX:ZYX", spacing="z=2um", verify=True)
    with tifffile.TiffFile(name) as tiff:
        assert (tiff.is_bigtiff, len(tiff.pages)) == ((False, 1) if tiff.is_imagej else (True, 5))
        assert_same(tiff.asarray(), array)


def test_a_compressed_tiff_stays_compressed_and_tiled():
    array = random_array((2, 40, 50), "u2")
    tifffile.imwrite("in.tif", array, tile=(16, 32), compression="lzw")
    tpose.convert("in.tif", "out.tif", "0,2,1")
    with tifffile.TiffFile("out.tif") as tiff:
        assert (tiff.pages[0].compression, tiff.pages[0].tile) == (8, (16, 32))
        assert_same(tiff.asarray(), array.transpose(0, 2, 1))


def test_a_resumed_job_keeps_the_last_value(tight):
    np.save("in.npy", array := random_array((40, 300, 400), "u1") | 1)
    tight(3 << 20, shortest_checkpoint=0)

    def stop(progress):
        if progress.stage == "verifying":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tpose.convert("in.npy", "out.ome.tif", "1,0,2", resume=True, verify=True, progress=stop)
    assert tpose.convert("in.npy", "out.ome.tif", "1,0,2", resume=True).resumed
    assert_same(tifffile.imread("out.ome.tif"), array.transpose(1, 0, 2))


def hyperstack():
    ramp, zero = np.arange(256, dtype="u1"), np.zeros(256, "u1")
    luts = [
        np.stack([ramp, zero, zero]),
        np.stack([zero, ramp, zero]),
        random_array((3, 256), "u1"),
    ]
    metadata = {
        "axes": "ZCYX",
        "mode": "color",
        "Labels": [f"z{z} c{c}" for z in range(4) for c in range(3)],
        "Ranges": [0, 10, 1, 11, 2, 12],
        "LUTs": luts,
        "Info": "made by a test",
        "ROI": b"Iout",
    }
    tifffile.imwrite("in.tif", random_array((4, 3, 5, 6), "u2"), imagej=True, metadata=metadata)
    return luts


def test_imagejs_labels_ranges_and_luts_follow(command):
    luts = hyperstack()
    assert "ROI" in command("in.tif", "out.tif", "--slice", "1::2,:0:-1").err
    found = imagej("out.tif")
    assert found["Labels"] == ["z1 c2", "z1 c1", "z3 c2", "z3 c1"]
    assert (found["Ranges"], found["mode"]) == ((2, 12, 1, 11), "color")
    assert np.array_equal(found["LUTs"], luts[:0:-1]) and found["Info"] == "made by a test"
    assert "plane_metadata" in command("in.tif", "resliced.tif", "--swap", "Z,Y").err
    found = imagej("resliced.tif")
    assert "Labels" not in found and np.array_equal(found["LUTs"], luts)
    command("in.tif", "one.tif", "--slice", "C=2")
    with tifffile.TiffFile("one.tif") as tiff:
        assert np.array_equal(tiff.pages[0].colormap >> 8, luts[2])
        assert (tiff.imagej_metadata["min"], tiff.imagej_metadata["max"]) == (2, 12)


def test_labels_follow_a_split_and_a_join(command):
    for name in "ab":
        metadata = {"axes": "TYX", "Labels": [f"{name}{n}" for n in range(6)]}
        tifffile.imwrite(f"{name}.tif", np.ones((6, 4, 5), "u1"), imagej=True, metadata=metadata)
    assert not command("a.tif", "out.tif", "-a", "(c z=3) y x -> z c y x").err
    assert imagej("out.tif")["Labels"] == ["a0", "a3", "a1", "a4", "a2", "a5"]
    assert not command("--concat", "T", "-fo", "out.tif", "a.tif", "b.tif", "--slice", "4:8").err
    assert imagej("out.tif")["Labels"] == ["a4", "a5", "b0", "b1"]
    command("--stack", "-fo", "out.tif", "a.tif", "b.tif", "-a", "CTYX:TCYX", "--slice", "T=:2")
    assert imagej("out.tif")["Labels"] == ["a0", "b0", "a1", "b1"]


def test_omes_channels_and_planes_follow_also_through_zarr(command):
    names = ['<a & "b">', "GFP µ"]
    metadata = {
        "axes": "TCYX",
        "Channel": {"Name": names, "Color": [-16776961, 16711935], "Fluor": ["x", "y"]},
        "Plane": {"ExposureTime": list(range(6))},
    }
    tifffile.imwrite("in.ome.tif", random_array((3, 2, 5, 6), "u2"), metadata=metadata)
    command("in.ome.tif", "mid.ome.zarr", "--flip", "C")
    channels = zarr.open_group("mid.ome.zarr").attrs["ome"]["omero"]["channels"]
    assert [(c["label"], c["color"]) for c in channels] == [
        (names[1], "00FF00"),
        (names[0], "FF0000"),
    ]
    command("mid.ome.zarr", "out.ome.tif", "-a", "c,t,y,x", "--slice", "t=1:")
    found = [(c["Name"], c["Color"], c["Fluor"]) for c in elements("out.ome.tif", "Channel")]
    assert found == [(names[1], "16711935", "y"), (names[0], "-16776961", "x")]
    planes = {(p["TheC"], p["TheT"]): p["ExposureTime"] for p in elements("out.ome.tif", "Plane")}
    assert planes == {("0", "0"): "3", ("0", "1"): "5", ("1", "0"): "2", ("1", "1"): "4"}
    assert "axis C" in command("in.ome.tif", "turned.ome.tif", "-a", "T,Y,C,X").err


def test_palettes_and_text_tags_are_kept(command):
    palette, artist = random_array((3, 256), "u2"), (315, 2, 0, "Ada", True)
    options = {"colormap": palette, "description": "a note", "metadata": None}
    tifffile.imwrite("in.tif", np.ones((5, 6), "u1"), extratags=[artist], **options)
    assert not command("in.tif", "out.tif").err
    with tifffile.TiffFile("out.tif") as tiff:
        page = tiff.pages[0]
        assert np.array_equal(page.colormap, palette) and page.tags["Artist"].value == "Ada"
        assert "a note" in page.description


def test_geotiff_tags_follow_a_crop_and_go_when_x_or_y_leaves_the_page(command):
    keys = [1, 1, 0, 1, 1025, 0, 1, 1]
    tags = [
        (33550, 12, 3, [30, 20, 0]),
        (33922, 12, 6, [0, 0, 0, 1e3, 5e3, 0]),
        (34735, 3, 8, keys),
    ]
    tifffile.imwrite("in.tif", np.ones((8, 9, 3), "u1"), extratags=tags, metadata=None)
    assert not command("in.tif", "out.tif", "-a", "S,Y,X", "--slice", "2:,1::3").err
    with tifffile.TiffFile("out.tif") as tiff:
        found = tiff.geotiff_metadata
    assert found["ModelPixelScale"] == [90, 20, 0]
    # The centre of the first pixel was at 1000 + 1.5 * 30, and is half a new pixel from the corner.
    assert found["ModelTiepoint"][3:5] == [1045 - 45, 5000 - 2 * 20]
    assert "the place on the map" in command("in.tif", "out.tif", "-fa", "Y,S,X").err
    with tifffile.TiffFile("out.tif") as tiff:
        assert not tiff.is_geotiff


@pytest.mark.parametrize("resolution", [None, (300, 300)])
@pytest.mark.parametrize(
    ("cut", "model", "extra"),
    [
        (":3", "RGB", ()),
        ("2::-1", "RGB", ()),
        ("1:", "MINISBLACK", (0, 2)),
        ("2:", "MINISBLACK", (2,)),
    ],
)
def test_alpha_never_passes_for_a_colour(cut, model, extra, resolution):
    values = random_array((8, 9, 4), "u1")
    tifffile.imwrite("in.tif", values, photometric="rgb", resolution=resolution)
    report = tpose.convert("in.tif", "out.tif", slice=f":,:,{cut}")
    with tifffile.TiffFile("out.tif") as tiff:
        assert (tiff.pages[0].photometric.name, tiff.pages[0].extrasamples) == (model, extra)
    assert ("the colours" in str(report.warnings)) == (model != "RGB")


def test_a_pyramid_is_not_replaced_by_its_largest_level(refused):
    with tifffile.TiffWriter("in.tif") as tiff:
        tiff.write(np.zeros((32, 32), "u1"), subifds=1)
        tiff.write(np.zeros((16, 16), "u1"), subfiletype=1)
    assert "more of it than this job would write back" in refused("in.tif", "in.tif", "-f")
