"""Builds of Python, systems and file systems that differ from the usual ones, by stand-ins."""

import ctypes
import errno
import fcntl
import os
import stat
import struct
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import tpose
from tests.formats.oracles import load_zarr
from tests.support import assert_same, random_array
from tpose.publish import staging
from tpose.storage import syscalls
from tpose.storage.files import File

ARRAY = random_array((600, 700), "u4")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's system calls")


def failing_with(number):
    def call(*_):
        ctypes.set_errno(number)
        return -1

    return call


def refusing_with(number):
    def call(*_):
        raise OSError(number, os.strerror(number))

    return call


def test_a_python_that_was_built_without_optional_calls(monkeypatch):
    np.save("in.npy", ARRAY)
    for name in ("RWF_NOWAIT", "preadv", "posix_fadvise", "posix_fallocate", "listxattr"):
        monkeypatch.delattr(os, name, raising=False)
    monkeypatch.delattr(fcntl, "F_SETPIPE_SZ", raising=False)
    for _ in range(2):
        tpose.convert("in.npy", "out.npy", overwrite=True)
    assert_same(np.load("out.npy"), ARRAY.T)
    assert File.open("in.npy").is_cached(0, ARRAY.nbytes)
    for end in os.pipe():
        File(end, "a pipe").widen_pipe()


@linux_only
@pytest.mark.parametrize(("number", "cached"), [(errno.EAGAIN, False), (errno.EOPNOTSUPP, True)])
def test_a_file_is_uncached_only_if_the_system_says_so(monkeypatch, number, cached):
    monkeypatch.setattr(syscalls, "libc", lambda: SimpleNamespace(preadv2=failing_with(number)))
    assert File.temporary(".").is_cached(0, 100) == cached


@linux_only
def test_without_fallocate_only_the_length_is_set(monkeypatch):
    library = SimpleNamespace(fallocate=failing_with(errno.EOPNOTSUPP))
    monkeypatch.setattr(syscalls, "libc", lambda: library)
    file = File.temporary(".")
    file.reserve(64 << 20)
    assert file.size() == 64 << 20 and os.fstat(file.descriptor).st_blocks < 100
    library.fallocate = failing_with(errno.ENOSPC)
    with pytest.raises(tpose.TposeError, match="no space"):
        file.reserve(128 << 20)


def test_long_reads_and_writes_are_split(monkeypatch):
    def as_on_macos(real, length_of):
        def call(descriptor, data, *offset):
            if length_of(data) > 1000:
                raise OSError(errno.EINVAL, "too long")
            return real(descriptor, data, *offset)

        return call

    assert syscalls.LARGEST_TRANSFER < 2**31
    data, file = ARRAY.tobytes()[:4321], File.temporary(".")
    first, second = memoryview(bytearray(4321)), memoryview(bytearray(4321))
    lengths = {"pread": int, "pwrite": len, "write": len}
    lengths |= dict.fromkeys(("preadv", "readv"), lambda buffers: len(buffers[0]))
    with monkeypatch.context() as patch:
        patch.setattr(syscalls, "LARGEST_TRANSFER", 1000)
        for name, length_of in lengths.items():
            patch.setattr(os, name, as_on_macos(getattr(os, name), length_of))
        file.send(data)
        file.write_at(4321, data)
        file.read_runs(first, [0], 4321)
        file.receive(second)
        assert file.read_at(0, 9000) == 2 * data
    assert first == second == data


def test_macos_empties_the_drives_cache(monkeypatch):
    calls, file = [], File.temporary(".")
    monkeypatch.setattr(syscalls, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda _, command: calls.append(command))
    monkeypatch.setattr(os, "fsync", lambda _: calls.append("fsync"))
    monkeypatch.setattr(os, "sync", lambda: calls.append("sync"))
    file.sync()
    staging.sync_disk(".")
    monkeypatch.setattr(fcntl, "fcntl", refusing_with(errno.ENOTSUP))
    file.sync()
    assert calls == [51, "sync", 51, "fsync"]
    monkeypatch.setattr(fcntl, "fcntl", refusing_with(errno.EIO))
    with pytest.raises(tpose.TposeError, match="input/output"):
        file.sync()


def everything_in(target):
    return [Path(target), *Path(target).rglob("*")]


def set_attribute(path, name, value):
    try:
        os.setxattr(path, name, value)
    except OSError:
        pytest.skip(f"this file system does not keep {name}")


def acl_for_user(user):
    """An ACL as Linux stores it: (tag, rights, id) of the owner, a user, group, mask and others."""
    entries = [(1, 7, -1), (2, 5, user), (4, 5, -1), (16, 5, -1), (32, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


@pytest.fixture(params=["out.npy", "out.zarr"])
def old_target(request):
    np.save("in.npy", ARRAY)
    tpose.convert("in.npy", request.param, "...")
    return request.param


@pytest.fixture
def other_group():
    groups = {4711} if os.geteuid() == 0 else set(os.getgroups()) - {os.getegid()}
    return min(groups) if groups else pytest.skip("the user is in one group only")


def test_a_replacement_keeps_the_group_and_the_mode(old_target, other_group):
    for path in everything_in(old_target):
        os.chown(path, -1, other_group)
        path.chmod(0o2770 if path.is_dir() else 0o660)
    tpose.convert("in.npy", old_target, overwrite=True)
    assert_same((np.load if old_target == "out.npy" else load_zarr)(old_target), ARRAY.T)
    for path in everything_in(old_target):
        assert path.stat().st_gid == other_group
        assert stat.S_IMODE(path.stat().st_mode) == (0o2770 if path.is_dir() else 0o660)


def test_the_rights_of_a_group_do_not_pass_to_another(old_target, other_group, monkeypatch):
    os.chown(old_target, -1, other_group)
    os.chmod(old_target, 0o774)
    monkeypatch.setattr(os, "chown", refusing_with(errno.EPERM))
    tpose.convert("in.npy", old_target, overwrite=True)
    assert stat.S_IMODE(os.stat(old_target).st_mode) == 0o744


@linux_only
def test_a_replacement_keeps_extended_attributes_and_acls(old_target):
    set_attribute(old_target, "user.origin", b"beamline 2")
    for path in everything_in(old_target):
        set_attribute(path, "system.posix_acl_access", acl_for_user(4711))
    tpose.convert("in.npy", old_target, overwrite=True)
    assert os.getxattr(old_target, "user.origin") == b"beamline 2"
    for path in everything_in(old_target):
        assert os.getxattr(path, "system.posix_acl_access") == acl_for_user(4711)


@linux_only
def test_a_replacement_gains_no_acl_from_its_folder(old_target):
    set_attribute(".", "system.posix_acl_default", acl_for_user(4711))
    tpose.convert("in.npy", old_target, overwrite=True)
    assert not [
        name for p in everything_in(old_target) for name in os.listxattr(p) if "acl" in name
    ]
