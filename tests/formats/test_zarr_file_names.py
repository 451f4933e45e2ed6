"""Names that differ only in case or in Unicode normalisation, on disks of either kind."""

import contextlib
import os
import unicodedata

import numpy as np
import pytest
import zarr

PAIRS = [("t", "T"), ("caf\u00e9", "cafe\u0301"), ("g/x", "G/y"), ("g/Maß", "g/MASS")]


@pytest.fixture
def insensitive_disk(monkeypatch, tmp_path):
    """As on macOS: a name keeps its spelling, and any other spelling leads to the same entry."""
    listdir = os.listdir

    def fold(name):
        return unicodedata.normalize("NFD", name).casefold()

    def resolve(path):
        folder, name = os.path.split(os.path.abspath(path))
        if not folder.startswith(str(tmp_path)):
            return path
        folder = resolve(folder)
        with contextlib.suppress(OSError):
            name = next((entry for entry in listdir(folder) if fold(entry) == fold(name)), name)
        return os.path.join(folder, name)

    def resolving(call):
        def wrapper(path, *rest, **named):
            by_path = isinstance(path, str) and named.get("dir_fd") is None
            return call(resolve(path) if by_path else path, *rest, **named)

        return wrapper

    for name in ("open", "mkdir", "stat", "lstat", "listdir"):
        monkeypatch.setattr(os, name, resolving(getattr(os, name)))


@pytest.mark.parametrize("names", [*PAIRS, ("x", "ZARR.JSON")])
def test_names_that_the_disk_confuses_are_refused(insensitive_disk, refused, names):
    np.savez("in.npz", **{name: np.eye(2) * n for n, name in enumerate(names, 1)})
    assert "cannot tell apart" in refused("in.npz", "out.zarr", "-a", "1,0")


@pytest.mark.parametrize("names", PAIRS)
def test_an_added_array_never_replaces_one_that_is_spelled_otherwise(
    insensitive_disk, command, refused, names
):
    np.save("in.npy", np.eye(2))
    command("in.npy", f"out.zarr:{names[0]}")
    assert "already has" in refused("in.npy", f"out.zarr:{names[1]}", "-f")
    command("in.npy", f"out.zarr:{names[0]}", "-f")


@pytest.mark.parametrize("names", PAIRS)
def test_a_disk_that_tells_names_apart_keeps_both(command, names):
    os.mkdir("probe")
    if os.path.exists("PROBE"):
        pytest.skip("this disk ignores case")
    np.savez("in.npz", **{name: np.full((2, 3), n) for n, name in enumerate(names)})
    command("in.npz", "out.zarr", "-a", "1,0")
    assert [zarr.open_group("out.zarr")[name][0, 0] for name in names] == [0, 1]
    assert not [name for name in os.listdir("out.zarr") if name.startswith(".tpose")]
