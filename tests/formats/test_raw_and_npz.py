import io
import zipfile
from pathlib import Path

import numpy as np
import pytest

import tpose
from tests.formats.oracles import load_zarr
from tests.support import assert_same, random_array, tpose_command


@pytest.mark.parametrize("layout", ["i2:-1,385", "int16:20x385", " <i2:(20, -1) "])
def test_raw_files_in_and_out(command, layout):
    array = random_array((20, 385), "i2")
    Path("probe.bin").write_bytes(b"head" + array.tobytes())
    for target in ("out.zarr", "out.DAT"):
        command("probe.bin", target, "--raw", layout, "--offset", 4, "-a", "1,0", "--verify")
    assert_same(load_zarr("out.zarr"), array.T)
    assert Path("out.DAT").read_bytes() == array.T.tobytes()


def test_raw_sizes_must_fit(refused):
    Path("a.bin").write_bytes(bytes(1000))
    message = refused("a.bin", "b.npy", "--raw", "i2:-1,385")
    assert "1000 bytes" in message and "770" in message
    assert "takes 800" in refused("a.bin", "b.npy", "--raw", "f8:10,10")
    assert "--raw" in refused("a.bin", "b.npy")
    for layout in ("i2", "O:5", "zz:5", "i2:-1,-1", "i2:0,-1", "S:5"):
        assert "not a type and a shape" in refused("a.bin", "b.npy", "--raw", layout, status=2)


def test_types_that_are_counted_in_bits(command, refused):
    Path("a.bin").write_bytes(bytes(80))
    assert "float32" in refused("a.bin", "b.npy", "--raw", "f32:-1,5", status=2)
    assert "uint8" in command("a.bin", "b.npy", "--raw", "u8:-1,5").err
    assert np.load("b.npy").dtype == np.uint64
    assert not command("a.bin", "c.npy", "--raw", "u8:2,5", "--axes", "1,0").err


@pytest.mark.parametrize("count", [-1, 5])
def test_raw_frames_on_a_pipe(count):
    frames = random_array((5, 6, 8, 3), "u1")
    arguments = ["-", "-", "--raw", f"u1:{count},6,8,3", "-a", "NHWC:NCHW"]
    done = tpose_command(*arguments, input=frames.tobytes())
    assert_same(np.load(io.BytesIO(done.stdout)), frames.transpose(0, 3, 1, 2))
    done = tpose_command(*arguments, "--format", "raw", input=frames.tobytes() + b"x")
    assert done.returncode == 1 and "721 bytes" in done.stderr


def test_npz_keeps_every_array_and_its_compression(command, refused):
    arrays = {
        "a": random_array((3, 4, 5)),
        "b": np.asfortranarray(random_array((4, 4))),
        "c": np.arange(3),
    }
    np.savez_compressed("in.npz", **arrays)
    command("in.npz", "out.npz", "-a", "1,2,0", "--rule", "b=1,0", "--verify")
    with np.load("out.npz") as found:
        assert list(found) == list(arrays)
        for name, axes in {"a": (1, 2, 0), "b": (1, 0), "c": (0,)}.items():
            assert_same(found[name], arrays[name].transpose(axes))
        assert {m.compress_type for m in found.zip.infolist()} == {zipfile.ZIP_DEFLATED}
    assert "no order" in refused("in.npz", "new.npz", status=2)


def test_npz_takes_the_names_that_numpy_does(command, refused):
    arrays = {name: random_array((2, 3), seed=len(name)) for name in ("/conv/out", "a", "a/b")}
    np.savez("in.npz", **arrays)
    command("in.npz", "out.npz", "-a", "1,0", "--verify")
    for name, array in arrays.items():
        command(f"in.npz:{name}", "one.npy", "-f")
        assert_same(np.load("one.npy"), array.T)
        assert_same(np.load("out.npz")[name], array.T)
    np.savez("up.npz", **{"../a": np.eye(2), "b": np.eye(2)})
    assert "../a" in refused("up.npz", "new.npz", "-a", "1,0")


def test_what_follows_a_members_array_is_not_dropped_in_silence(command, refused):
    with zipfile.ZipFile("in.npz", "w") as archive, archive.open("a.npy", "w") as member:
        np.save(member, np.eye(2))
        member.write(b"notes")
    assert "5 bytes" in command("in.npz", "out.npz").err
    assert "more of it" in refused("in.npz", "in.npz", "-f")


def test_bad_npz_members_are_refused(command, refused):
    np.savez("in.npz", good=np.arange(9000).reshape(90, 100), objects=np.array([None]))
    assert "never unpickles" in refused("in.npz", "out.npz", "-a", "1,0")
    command("in.npz", "out.npz", "-a", "1,0", "--extract", "good")
    content = Path("in.npz").read_bytes()
    Path("in.npz").write_bytes(content.replace(np.arange(8000, 8002).tobytes(), bytes(16)))
    assert "CRC" in refused("in.npz:good", "out.npy")
    Path("in.npz").write_bytes(content[:5000])
    assert "truncated" in refused("in.npz", "out.npy")


@pytest.mark.parametrize(("order", "codec"), [("C", "gzip"), ("F", "gzip:9"), ("C", "gzip:0")])
def test_members_that_are_deflated_in_runs_are_one_stream(monkeypatch, order, codec):
    monkeypatch.setattr("tpose.formats.deflated_member.RUN_BYTES", 100)
    arrays = {
        "first": random_array((5, 7, 11), "u2"),
        "small": random_array((2, 3, 2), "u2"),
        "wide": random_array((2, 3, 2), "S130"),
        "last": random_array((3, 4, 90), "f4"),
    }
    np.savez("in.npz", **arrays)
    tpose.convert("in.npz", "out.npz", (2, 0, 1), compress=codec, order=order, verify=True)
    with np.load("out.npz") as found:
        assert found.files == list(arrays) and found.zip.testzip() is None
        assert {each.compress_type for each in found.zip.infolist()} == {zipfile.ZIP_DEFLATED}
        for name, values in arrays.items():
            assert_same(found[name], values.transpose(2, 0, 1))


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
def test_a_long_member_is_read_and_damage_at_its_end_is_found(command, refused, method):
    values = random_array((700, 500), "u2")
    values[100:600] = 7
    with zipfile.ZipFile("in.npz", "w", method) as archive:
        with archive.open("x.npy", "w") as member:
            np.save(member, values)
        end = archive.start_dir
    command("in.npz", "out.npy", "-a", "1,0")
    assert_same(np.load("out.npy"), values.T)
    data = bytearray(Path("in.npz").read_bytes())
    data[end - 99] ^= 1
    Path("in.npz").write_bytes(data)
    assert "is damaged" in refused("in.npz", "other.npy", "-a", "1,0")


def test_noise_and_labels_are_deflated_to_about_numpys_size():
    values = np.random.default_rng(0).normal(size=(2, 1 << 18)).astype("f4")
    values[1] = (values[1, ::16] * 9).round().repeat(16)
    np.savez_compressed("in.npz", x=values)
    tpose.convert("in.npz", "out.npz", (0, 1))
    assert_same(np.load("out.npz")["x"], values)
    assert Path("out.npz").stat().st_size < 1.03 * Path("in.npz").stat().st_size
