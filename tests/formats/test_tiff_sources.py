"""TIFF files as other programs write them, and as accidents leave them."""

import hashlib
import json
import os
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile

import tpose
from tests.support import IMAGING_CORPUS, assert_same, random_array, raw, tpose_command

GREY = {"photometric": "minisblack"}


def native(array):
    return array.astype(array.dtype.newbyteorder("="))


def converted(source, axes="reverse", **keywords):
    tpose.convert(source, "out.npy", axes, verify=True, overwrite=True, **keywords)
    return native(np.load("out.npy"))


def test_the_corpus_gives_its_checksums():
    if not (manifest := IMAGING_CORPUS / "manifest.json").exists():
        pytest.skip("the corpus is missing; TPOSE_SHARED names the folder that holds it")
    entries = [e for e in json.loads(manifest.read_text()) if e["file"].startswith("tiff/")]
    assert entries
    for entry in entries:
        source, (expected,) = IMAGING_CORPUS / entry["file"], entry["arrays"]
        found = converted(source)
        assert hashlib.sha256(raw(found)).hexdigest() == expected["reversed_sha256"]
        for target in ("out.tif", "out.ome.tif"):
            tpose.convert(source, target, "...", verify=True, overwrite=True)
            assert_same(tifffile.imread(target), np.ascontiguousarray(found.T))
        for target in ("out.h5", "out.nc", "out.zarr"):
            tpose.convert(source, target, "reverse", verify=True, overwrite=True)


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((5, 20, 30), "u2", {"byteorder": ">", "bigtiff": True}),
        ((5, 20, 30), "i2", {"byteorder": ">", "compression": "lzw", "predictor": True}),
        ((2, 3, 37, 50), "f4", {"tile": (16, 32), "compression": "zlib", "predictor": True}),
        ((2, 37, 50), "u4", {"tile": (16, 16), "byteorder": ">"}),
        ((9, 21, 30), "u1", {"rowsperstrip": 4, "compression": "packbits", "metadata": None}),
        ((20, 40, 33), "u2", {"tile": (16, 16, 16), "volumetric": True, "compression": "zstd"}),
        (
            (2, 3, 21, 30),
            "u1",
            {"photometric": "rgb", "planarconfig": "separate", "tile": (16, 16)},
        ),
        ((2, 21, 30, 3), "u1", {"photometric": "rgb", "compression": "jpeg", "rowsperstrip": 16}),
        ((2, 1, 21, 30, 1), "c8", {"compression": "zlib"}),
        ((4, 1, 30), "f2", {"compression": "zlib"}),
        ((3, 9, 13), "?", {}),
        ((3, 9, 14), "u2", {"bitspersample": 12}),
    ],
)
def test_every_way_of_storing_pages(shape, dtype, options):
    array = random_array(shape, "u1") > 127 if dtype == "?" else random_array(shape, dtype)
    tifffile.imwrite(
        "in.tif", array >> 4 if "bitspersample" in options else array, **GREY | options
    )
    expected = tifffile.imread("in.tif")
    assert_same(converted("in.tif"), expected.T)
    assert np.load("out.npy").dtype.byteorder in (options.get("byteorder", "="), "|")
    key = (slice(None, None, -1), ..., slice(1, None, 2))
    if shape[-1] > 1:
        assert_same(converted("in.tif", "...", slice=key), expected[key])


@pytest.mark.parametrize("growth", [0, 9])
def test_uncompressed_pages_need_not_be_adjacent(tight, growth):
    array = random_array((12, 64, 48), "u2")
    with tifffile.TiffWriter("in.tif") as tiff:
        for number, plane in enumerate(array):
            tiff.write(plane, metadata=None, rowsperstrip=5, software="x" * (1 + growth * number))
    tight(3 << 20)
    assert_same(converted("in.tif", "2,0,1"), array.transpose(2, 0, 1))


def test_an_absent_tile_reads_as_zeros():
    tile = random_array((16, 16), "u2")
    tifffile.imwrite("in.tif", iter([tile, None]), shape=(16, 32), dtype="u2", tile=(16, 16))
    assert_same(converted("in.tif", "..."), np.hstack([tile, 0 * tile]))


def test_a_large_imagej_file_has_one_header():
    array = random_array((3, 4, 5, 6), "u2")
    tifffile.imwrite("in.tif", array, imagej=True, truncate=True, metadata={"axes": "TZYX"})
    assert_same(converted("in.tif", "X,T,Z,Y"), array.transpose(3, 0, 1, 2))


def test_several_series_are_numbered(command, refused):
    first, second = random_array((3, 4, 5), "u2"), random_array((2, 6, 7))
    with tifffile.TiffWriter("in.ome.tif") as tiff:
        tiff.write(first, **GREY, metadata={"axes": "ZYX", "PhysicalSizeZ": 2})
        tiff.write(second, **GREY, metadata={"axes": "TYX"}, compression="zlib")
    assert_same(converted("in.ome.tif:1"), second.T)
    assert "in.ome.tif:0" in refused("in.ome.tif", "one.npy", status=2)
    for target in ("out.ome.tif", "out.tif"):
        command("in.ome.tif", target, "-a", "0,2,1", "--verify")
        for number, array in enumerate((first, second)):
            assert_same(tifffile.imread(target, series=number), array.transpose(0, 2, 1))


def test_frames_that_were_written_one_by_one_make_a_stack(command, refused):
    frames = random_array((5, 6, 7), "u2")
    with tifffile.TiffWriter("in.tif") as tiff:
        for frame in frames:
            tiff.write(frame)
    assert "in.tif:pages" in refused("in.tif", "out.tif", "-a", "1,0,2", status=2)
    assert not command("in.tif:pages", "out.tif", "-a", "1,0,2", "--verify").err
    assert_same(tifffile.imread("out.tif"), frames.transpose(1, 0, 2))
    tifffile.imwrite("in.tif", frames[0, 1:], append=True)
    assert "no stack" in refused("in.tif:pages", "other.npy", status=2)


def test_one_file_of_a_broken_set_gives_its_pages(command, refused):
    array = write_set()
    os.remove("b.ome.tif")
    assert "a.ome.tif:pages" in refused("a.ome.tif", "out.tif", "-a", "...")
    assert "ImageDescription" in command("a.ome.tif:pages", "out.tif", "-a", "...").err
    assert_same(tifffile.imread("out.tif"), array[0, ::-1])


def ome_xml(data, sizes='SizeZ="2" SizeC="2" SizeT="1"', uuid=""):
    return (
        f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" {uuid}>'
        '<Image ID="Image:0">'
        f'<Pixels ID="Pixels:0" DimensionOrder="XYZCT" Type="uint16" SizeX="6" SizeY="5" {sizes} '
        f'PhysicalSizeZ="3">{data}</Pixels></Image></OME>'
    )


def write_set(names=("a.ome.tif", "b.ome.tif"), companion=None):
    """Each file has one channel, with its planes from last to first."""
    array = random_array((2, 2, 5, 6), "u2")
    data = "".join(
        f'<TiffData FirstC="{c}" FirstZ="{z}" IFD="{1 - z}" PlaneCount="1">'
        f'<UUID FileName="{names[c]}">urn:uuid:{c}</UUID></TiffData>'
        for c in range(2)
        for z in range(2)
    )
    for c, name in enumerate(("a.ome.tif", "b.ome.tif")):
        xml = ome_xml(data, uuid=f'UUID="urn:uuid:{c}"')
        if companion:
            Path(companion).write_text(ome_xml(data, uuid='UUID="urn:uuid:9"'))
            xml = f'{xml.partition("<Image")[0]}<BinaryOnly MetadataFile="{companion}"/></OME>'
        how = {"compression": "zlib", "byteorder": ">"} if c else {}
        tifffile.imwrite(name, array[c, ::-1], **GREY, **how, description=xml, metadata=None)
    return array


@pytest.mark.parametrize("companion", [None, "set.companion.ome"])
def test_any_file_of_a_set_gives_the_whole(command, refused, companion):
    array = write_set(companion=companion)
    for name in ("a.ome.tif", "b.ome.tif"):
        assert_same(converted(name, "Z,C,Y,X"), array.transpose(1, 0, 2, 3))
    command("a.ome.tif", "out.ome.tif", "-a", "...")
    assert 'PhysicalSizeZ="3.0"' in tifffile.tiffcomment("out.ome.tif")
    assert "b.ome.tif" in refused("a.ome.tif", "b.ome.tif", "-f", "--slice", "Z=0")
    os.remove("b.ome.tif")
    assert "'b.ome.tif' is missing" in refused("a.ome.tif", "new.npy")


@pytest.mark.parametrize("name", ["../b.ome.tif", "{}/b.ome.tif", "link.tif"])
def test_a_set_is_read_only_from_its_own_folder(refused, name):
    write_set(("a.ome.tif", name.format(os.getcwd())))
    os.renames("a.ome.tif", "inner/a.ome.tif")
    os.symlink("../b.ome.tif", "inner/link.tif")
    assert "outside its folder" in refused("inner/a.ome.tif", "out.npy")


def test_planes_may_be_absent_but_pages_may_not(command, refused):
    array = random_array((3, 5, 6), "u2")

    def write(*arguments):
        tifffile.imwrite("in.tif", array, **GREY, description=ome_xml(*arguments), metadata=None)

    write('<TiffData PlaneCount="3"><UUID FileName="old name.tif">urn:uuid:0</UUID></TiffData>')
    assert "lacks 1 of 4 planes" in command("in.tif", "out.npy", "-a", "...").err
    assert_same(np.load("out.npy").reshape(4, 5, 6), np.concatenate([array, 0 * array[:1]]))
    write('<TiffData IFD="0" PlaneCount="4"/>')
    assert "4 pages in a file that has 3" in refused("in.tif", "new.npy")
    write("<TiffData/>", 'SizeZ="2000000000" SizeC="1" SizeT="1"')
    assert "2000000000 planes" in refused("in.tif", "new.npy")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"imagej": True},
        {"imagej": True, "truncate": True},
        {"truncate": True},
        {"ome": True},
        {"metadata": None, "compression": "zlib"},
        {"tile": (16, 16), "bigtiff": True},
    ],
)
def test_a_cut_file_is_refused(options):
    array = random_array((5, 20, 20), "u2")
    tifffile.imwrite("whole.tif", array, **GREY, **options)
    data = Path("whole.tif").read_bytes()
    for length in range(9, len(data) - 40, len(data) // 23):
        Path("in.tif").write_bytes(data[:length])
        with pytest.raises(tpose.TposeError, match="damaged"):
            tpose.convert("in.tif", "out.npy")
    assert not os.path.exists("out.npy")


@pytest.mark.parametrize("options", [{}, {"compression": "lzw"}, {"imagej": True}])
def test_a_page_that_claims_more_than_it_has_is_refused(refused, options):
    tifffile.imwrite("in.tif", random_array((40, 30), "u2"), **options)
    with tifffile.TiffFile("in.tif", mode="r+") as tiff:
        tiff.pages[0].tags["ImageWidth"].overwrite(31)
    assert "damaged" in refused("in.tif", "out.npy")


@pytest.mark.parametrize("layout", [{"rowsperstrip": 16}, {"tile": (16, 16)}])
def test_a_strip_or_tile_that_decodes_too_short_is_refused(refused, layout):
    tifffile.imwrite("in.tif", random_array((32, 32), "u2"), compression="zlib", **layout)
    with tifffile.TiffFile("in.tif", mode="r+") as tiff:
        tiff.filehandle.seek(tiff.pages[0].dataoffsets[0])
        tiff.filehandle.write(zlib.compress(bytes(100)))
    assert "damaged" in refused("in.tif", "out.npy")


@pytest.mark.parametrize("name", ["SampleFormat", "Predictor"])
def test_an_unreadable_tag_that_decides_the_values_is_refused(refused, name):
    tifffile.imwrite("in.tif", random_array((8, 8), "i2"), compression="zlib", predictor=True)
    with tifffile.TiffFile("in.tif", mode="r+") as tiff:
        tiff.filehandle.seek(tiff.pages[0].tags[name].offset + 2)
        tiff.filehandle.write(struct.pack("<H", 57))  # no type has this code
    assert name in refused("in.tif", "out.npy")


def test_a_long_cycle_of_pages_is_refused(refused):
    tifffile.imwrite("in.tif", np.ones((150, 2, 2), "u1"), metadata=None)
    with tifffile.TiffFile("in.tif", mode="r+") as tiff:
        first, end = tiff.pages[0].offset, tiff.pages.next_page_offset
        tiff.filehandle.seek(end)
        tiff.filehandle.write(struct.pack("<I", first))
    assert "cycle" in refused("in.tif", "out.npy")


def test_damaged_headers_never_give_a_traceback():
    rng = np.random.default_rng(0)
    for options in ({"imagej": True}, {"ome": True, "compression": "zlib"}, {"tile": (16, 16)}):
        tifffile.imwrite("whole.tif", np.ones((2, 4, 4), "u2"), **GREY, **options)
        data = np.fromfile("whole.tif", "u1")
        for _ in range(int(os.environ.get("TPOSE_FUZZ", 40))):
            damaged = data.copy()
            damaged[rng.integers(4, len(data), 2)] = rng.integers(0, 256, 2)
            damaged.tofile("in.tif")
            try:
                tpose.convert("in.tif", "out.tif", "...", overwrite=True, verify=True)
            except tpose.TposeError as error:
                assert error.remedy and "--verify" not in error.cause


def test_an_index_beyond_the_cap_is_refused(refused):
    array = np.ones((100, 6000, 1), "u1")
    tifffile.imwrite("in.tif", array, **GREY, rowsperstrip=1, metadata=None)
    assert "--memory" in refused("in.tif", "out.npy", "--memory", "64M")


def test_a_series_for_each_page_counts_against_the_cap(refused):
    with tifffile.TiffWriter("in.tif") as tiff:
        for _ in range(1500):
            tiff.write(np.ones((1, 2), "u1"))
    assert "Raise --memory" in refused("in.tif", "out.tif", "-m", "40M")


def test_without_imagecodecs_deflate_is_read_and_lzw_names_the_extra():
    tifffile.imwrite("lzw.tif", array := random_array((8, 9), "u2"), compression="lzw")
    tifffile.imwrite("zip.tif", array, compression="zlib", predictor=True)
    os.mkdir("site")
    Path("site/sitecustomize.py").write_text("import sys; sys.modules['imagecodecs'] = None")
    env = os.environ | {"PYTHONPATH": os.pathsep.join(["site", *sys.path])}
    done = tpose_command("-t", "out", "lzw.tif", "zip.tif", env=env)
    assert done.returncode and "tiff extra" in done.stderr
    assert_same(tifffile.imread("out/zip.tif"), array.T)
