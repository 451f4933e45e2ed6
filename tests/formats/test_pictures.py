"""PNG and JPEG against Pillow."""

import random
import shutil
import zlib
from pathlib import Path

import h5py
import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

import tpose
from tests.support import assert_same, random_array
from tpose.formats import pictures

RGB = random_array((18, 27, 3), "u1")


def read(path, **keywords):
    report = tpose.convert(path, "out.npy", "...", overwrite=True, verify=True, **keywords)
    return np.load("out.npy"), " ".join(report.warnings)


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        *[("a.png", mode, {}) for mode in ("L", "LA", "RGB", "RGBA")],
        *[("a.jpg", mode, {}) for mode in ("L", "RGB", "CMYK")],
        ("a.JPEG", "RGB", {"progressive": True}),
    ],
)
def test_values_are_pillows(name, mode, options):
    Image.fromarray(RGB).convert(mode).save(name, **options)
    found, warnings = read(name)
    assert_same(found, np.asarray(Image.open(name)))
    assert ("CMYK" in warnings) if mode == "CMYK" else not warnings
    assert tpose.open(name).names == tuple("YXS"[: found.ndim])


@pytest.mark.parametrize("shape", [(5, 7), (5, 7, 2), (5, 7, 3), (5, 7, 4)])
def test_sixteen_bits_stay(shape):
    Path("a.png").write_bytes(imagecodecs.png_encode(array := random_array(shape, "u2")))
    assert_same(read("a.png")[0], array)


@pytest.mark.parametrize("options", [{}, {"transparency": 2}, {"bits": 4}])
def test_a_palette_gives_colours_or_indices(options):
    Image.fromarray(RGB).quantize(11).save("a.png", **options)
    found, warnings = read("a.png")
    mode = "RGBA" if "transparency" in options else "RGB"
    assert_same(found, np.asarray(Image.open("a.png").convert(mode)))
    assert ":stored" in warnings
    found, warnings = read("a.png:stored")
    assert_same(found, np.asarray(Image.open("a.png")))
    assert "palette" in warnings


def test_one_bit_is_scaled_unless_it_is_read_as_stored():
    Image.fromarray(mask := RGB[..., 0] > 99).save("a.png")
    assert_same(read("a.png")[0], mask.astype("u1") * 255)
    assert_same(read("a.png:stored")[0], mask.astype("u1"))


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_picture_is_turned_upright(name, orientation):
    exif = Image.Exif()
    exif[0x112] = orientation
    Image.fromarray(RGB).save(name, exif=exif)
    found, warnings = read(name)
    assert_same(found, np.asarray(ImageOps.exif_transpose(Image.open(name))))
    assert "upright" in warnings
    assert_same(read(f"{name}:stored")[0], np.asarray(Image.open(name)))


@pytest.mark.parametrize("target", ["all.npy", "all.h5", "all.zarr", "all.tif", "all.ome.zarr"])
def test_a_stack_with_a_crop(command, target):
    stack = random_array((5, 18, 27, 3), "u1")
    for number, each in enumerate(stack):
        Image.fromarray(each).save(f"{number}.png", dpi=(300, 300))
    options = "--axes", "TYXC:TCYX", "--slice", "1=2:9", "--verify"
    assert "resolution" in command("--stack", "-o", target, "*.png", *options).err
    assert_same(tpose.open(target)[...], stack[:, 2:9].transpose(0, 3, 1, 2))


@pytest.mark.parametrize("side", [5, 300])
@pytest.mark.parametrize("text", [b"a note", b"on IDAT chunks, 1 of 2", b"long " * 30_000], ids=len)
def test_text_after_the_pixels_is_named(side, text):
    Image.fromarray(array := random_array((side, side, 3), "u1")).save("a.png")
    assert not read("a.png")[1]
    whole, chunk = Path("a.png").read_bytes(), b"tEXtComment\0" + text
    chunk = (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
    Path("a.png").write_bytes(whole[:-12] + chunk + whole[-12:])
    assert Image.open("a.png").text == {"Comment": text.decode()}
    found, warnings = read("a.png")
    assert_same(found, array)
    assert "text" in warnings


def test_the_density_of_a_jpeg_is_named():
    Image.fromarray(RGB).save("a.jpg", dpi=(300, 150))
    assert "resolution" in read("a.jpg")[1]


def test_a_stack_of_masks_with_fields_warns_once(command):
    for number in range(3):
        Image.fromarray(RGB + number).quantize(5).save(f"t{number}.png")
    assert command("--stack", "-o", "a.npy", "t*.png").err.count("palette") == 1
    command("--stack", "-o", "a.h5", "t{t}.png:stored")
    with h5py.File("a.h5") as file:
        assert_same(file["stored"][2], np.asarray(Image.open("t2.png")))


def test_pictures_of_unequal_size_get_one_message(refused):
    for number in range(4):
        Image.fromarray(RGB[: 18 - number]).save(f"{number}.png")
    message = refused("--stack", "-o", "all.npy", "*.png")
    assert "0.png and 1.png differ in the shape: (18, 27, 3) and (17, 27, 3)" in message


def test_what_cannot_be_read_or_written_is_refused(refused, monkeypatch):
    Image.fromarray(RGB).save("moving.png", save_all=True, append_images=[Image.fromarray(~RGB)])
    assert "2 frames" in refused("moving.png", "out.npy")
    Image.fromarray(RGB).save("a.png")
    assert "cannot write" in refused("a.png", "b.png", status=2)
    monkeypatch.setattr(pictures, "MAX_PIXELS", 100)
    assert "18 by 27 pixels" in refused("a.png", "out.npy")


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_damage_gets_a_message(refused, name):
    Image.fromarray(RGB).save(name)
    whole, rng = Path(name).read_bytes(), random.Random(0)
    for length in (12, 30, len(whole) // 2, len(whole) - 40):
        Path(name).write_bytes(whole[:length])
        assert "damaged" in refused(name, "out.npy")
    for _ in range(150):
        data = bytearray(whole)
        data[rng.randrange(700)] ^= 1 << rng.randrange(8)
        Path(name).write_bytes(data)
        try:
            with tpose.open(name) as view:
                found = view[...]
        except tpose.TposeError:
            continue
        assert name == "a.jpg" or np.array_equal(found, RGB)  # only PNG has checksums


def test_a_tree_copies_pictures_and_grib_but_a_named_picture_is_converted(command):
    Path("in").mkdir()
    np.save("in/a.npy", RGB)
    Image.fromarray(RGB).save("in/b.png")
    shutil.copy("in/b.png", "in/unnamed")
    Path("in/c.grib").write_bytes(b"GRIB\0\0\0\2")
    assert "warning" not in command("-r", "in", "out", "--axes", "2,0,1").err
    for name in ("b.png", "unnamed", "c.grib"):
        assert Path("out", name).read_bytes() == Path("in", name).read_bytes()
    command("-t", "named", "in/b.png", "--axes", "...")
    assert_same(tifffile.imread("named/b.tif"), RGB)
