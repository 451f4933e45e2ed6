"""Every page of a TIFF is written, or the job says which are not."""

import shutil
import struct
import tracemalloc
from contextlib import closing
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile

from tests.formats.test_tiff_sources import GREY, converted, ome_xml, write_set
from tests.support import assert_same, random_array
from tpose import formats
from tpose.formats.base import Reading

PAGES = random_array((11, 5, 6), "u2")
SETTINGS = "SI.hChannels.channelSave = [1;2]\nSI.hStackManager.framesPerSlice = 2\n"


def write_pages(pages=PAGES, first=None, bigtiff=False, **options):
    with tifffile.TiffWriter("in.tif", bigtiff=bigtiff) as tiff:
        for number, page in enumerate(pages):
            own = {"description": first} if first and not number else {}
            tiff.write(page, **GREY, metadata=None, **own, **options)


def write_scanimage(pages):
    """ScanImage puts its settings between the header and the first page, and in each page."""
    settings = SETTINGS.encode() + b"\0"
    with tifffile.TiffWriter("in.tif", bigtiff=True) as tiff:
        tiff.filehandle.write(struct.pack("<4I", 0x07030301, 3, len(settings), 0) + settings)
        for page in pages:
            tiff.write(page, **GREY, metadata=None, software=SETTINGS, description="frame")


@pytest.mark.parametrize("count", [3, 8, 11])
def test_a_scanimage_stack_keeps_all_its_pages(command, count):
    write_scanimage(PAGES[:count])
    said = command("in.tif", "out.npy", "-a", "...", "--verify").err
    assert ("stopped" in said) == (count != 8)
    assert_same(np.load("out.npy"), tifffile.imread("in.tif") if count == 8 else PAGES[:count])
    assert_same(converted("in.tif:pages", "..."), PAGES[:count])


def test_an_old_scanimage_file_keeps_its_last_page():
    write_pages(description="state.acq.numberOfFrames=11")
    assert_same(converted("in.tif", "..."), PAGES)


def test_scanimage_settings_are_an_attribute(command):
    write_scanimage(PAGES[:8])
    assert "of each frame" in command("in.tif", "out.h5:a", "-a", "...").err
    with h5py.File("out.h5") as file:
        assert file["a"].attrs["Software"] == SETTINGS.strip()
    assert "Software" in command("in.tif", "out.tif", "-a", "...").err


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize(
    ("description", "kept", "words"),
    [
        ("ImageJ=1.54\nimages=4\nslices=4\n", slice(4), "pages 4 to 10,"),
        (ome_xml('<TiffData IFD="1" PlaneCount="4"/>'), slice(1, 5), "pages 0, 5 to 10,"),
        (ome_xml("<TiffData/>"), slice(4), "pages 4 to 10,"),
    ],
)
def test_pages_beyond_a_description_are_named(command, description, kept, words, compression):
    write_pages(first=description, compression=compression)
    said = command("in.tif", "out.npy", "-a", "...").err
    assert words in said and "in.tif:pages" in said
    assert_same(np.load("out.npy").reshape(-1, 5, 6), PAGES[kept])
    assert_same(converted("in.tif:pages", "..."), PAGES)


def test_pages_after_a_shaped_series_are_kept():
    write_pages(first='{"shape": [4, 5, 6]}')
    assert_same(converted("in.tif", "..."), PAGES)


@pytest.mark.parametrize("odd", [random_array((7, 6), "u2"), random_array((5, 6), "i2")])
def test_one_odd_page_is_not_read_like_the_others(refused, odd):
    write_pages([*PAGES[:3], odd, *PAGES[3:]])
    assert_same(converted("in.tif:0", "..."), PAGES)
    assert_same(converted("in.tif:1", "..."), odd)
    assert "no stack" in refused("in.tif:pages", "other.npy", status=2)


@pytest.mark.parametrize("imagej", [False, True])
def test_planes_under_one_header_are_not_taken_for_one_page(refused, imagej):
    tifffile.imwrite("in.tif", PAGES, imagej=imagej, truncate=True)
    assert "Leave out :pages" in refused("in.tif:pages", "out.npy", status=2)


@pytest.mark.parametrize("page", [0, 2])
@pytest.mark.parametrize(
    ("tag", "options"),
    [
        ("StripOffsets", {}),
        ("StripOffsets", {"compression": "zlib", "rowsperstrip": 8}),
        ("StripByteCounts", {"compression": "zlib"}),
        ("TileOffsets", {"tile": (16, 16)}),
        ("TileByteCounts", {"tile": (16, 16), "compression": "zlib"}),
    ],
)
def test_a_segment_with_only_half_its_place_is_refused(refused, tag, options, page):
    write_pages(random_array((3, 32, 32), "u2"), **options)
    with tifffile.TiffFile("in.tif", mode="r+") as tiff:
        found = tiff.pages[page].tags[tag]
        found.overwrite((*found.value[:-1], 0))
    assert "damaged" in refused("in.tif", "out.npy")
    assert not Path("out.npy").exists()


@pytest.mark.parametrize("options", [(), ("--unpack", "float32")])
@pytest.mark.parametrize("companion", [None, "set.companion.ome"])
def test_a_join_takes_a_set_only_once(command, refused, companion, options):
    array, options = write_set(companion=companion), ("-a", "...", *options)
    assert "one set" in refused("--stack", "-o", "x.npy", "?.ome.tif", *options, status=2)
    command("--stack", "-o", "pages.npy", "?.ome.tif:pages", *options)
    assert np.array_equal(np.load("pages.npy"), array[:, ::-1])
    shutil.copytree(".", "later")
    command("--stack", "-o", "sets.npy", "a.ome.tif", "later/b.ome.tif", *options)
    assert np.array_equal(np.load("sets.npy"), [array, array])


def test_an_open_file_holds_no_more_of_its_index_than_it_tells_a_join():
    tifffile.imwrite(
        "in.tif", np.ones((20, 500, 2), "u1"), **GREY, rowsperstrip=1, compression="zlib"
    )
    location = formats.source_location("in.tif")
    formats.open_source(location, Reading()).close()  # imports
    tracemalloc.start()
    try:
        with closing(formats.open_source(location, Reading())) as source:
            (now, peak), (held, opening) = tracemalloc.get_traced_memory(), source.index_memory()
    finally:
        tracemalloc.stop()
    assert now <= 1.2 * held < opening and peak <= 1.2 * (held + opening)
