"""Passes the owner, group, mode, ACLs and extended attributes of a target on to its replacement."""

from __future__ import annotations

import contextlib
import os
import stat
import sys

from tpose.storage import syscalls
from tpose.storage.locations import STORE_DOCUMENTS

_ACCESS_ACL, _DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"
# These vouch for the old content or grant it powers, so they do not belong to the new content.
_OF_THE_CONTENT = ("security.capability", "security.ima", "security.evm")
_COPYFILE_ACL, _COPYFILE_XATTR = 1, 4  # from macOS's <copyfile.h>


def copy_permissions(old: str, new: str, *, acls_only: bool = False) -> None:
    """Copy all that the user and the file system allow, from a file or folder to another.

    `acls_only` leaves out the extended attributes that are not ACLs.
    """
    status, current = os.stat(old), os.stat(new)
    mode = stat.S_IMODE(status.st_mode)
    if current.st_gid != status.st_gid and not _change_owner(new, -1, status.st_gid):
        # The user is not in the old group. Its rights must not pass to the user's own group.
        mode &= ~(stat.S_IRWXG | stat.S_ISGID) | (mode & stat.S_IRWXO) << 3
    _copy_extended_attributes(old, new, acls_only=acls_only)
    with contextlib.suppress(OSError):  # file systems such as FAT have no modes
        if stat.S_IMODE(os.stat(new).st_mode) != mode:  # a needless chmod can reset an NFS 4 ACL
            os.chmod(new, mode)
    if current.st_uid != status.st_uid:
        _change_owner(new, status.st_uid, -1)  # only root may


def copy_store_permissions(old: str, new: str) -> None:
    """As `copy_permissions`, for a store and for everything in it.

    The chunks of two stores do not correspond, so all new files take after a metadata file of the
    old store, and all new folders after its top folder. The usual case, in which the old store has
    what any new file gets, costs no walk.
    """
    old_file, new_file = _metadata_file(old), _metadata_file(new)
    files_differ = bool(old_file and new_file and _rights(old_file) != _rights(new_file))
    if files_differ or _rights(old) != _rights(new):
        for folder, folders, files in os.walk(new, topdown=False):
            for name in folders:
                copy_permissions(old, os.path.join(folder, name), acls_only=True)
            if old_file and files_differ:
                for name in files:
                    copy_permissions(old_file, os.path.join(folder, name), acls_only=True)
    copy_permissions(old, new)


def _metadata_file(store: str) -> str | None:
    paths = (os.path.join(store, name) for name in STORE_DOCUMENTS)
    return next(filter(os.path.isfile, paths), None)


def _rights(path: str) -> tuple[object, ...]:
    """All that decides who may use a file or folder."""
    status = os.stat(path)
    return status.st_uid, status.st_gid, status.st_mode, _attributes(path, acls_only=True)


def _change_owner(path: str, user: int, group: int) -> bool:
    try:
        os.chown(path, user, group)
    except OSError:
        return False
    return True


def _attributes(path: str, *, acls_only: bool) -> dict[str, bytes]:
    """The extended attributes that can be read. On Linux, ACLs are those named system.*."""
    found = {}
    if hasattr(os, "listxattr"):
        with contextlib.suppress(OSError):
            for name in os.listxattr(path):
                if name.startswith("system.") or not (acls_only or name in _OF_THE_CONTENT):
                    with contextlib.suppress(OSError):
                        found[name] = os.getxattr(path, name)
    return found


def _copy_extended_attributes(old: str, new: str, *, acls_only: bool) -> None:
    if sys.platform == "darwin":
        flags = _COPYFILE_ACL if acls_only else _COPYFILE_ACL | _COPYFILE_XATTR
        syscalls.libc().copyfile(os.fsencode(old), os.fsencode(new), None, flags)
        return
    wanted = _attributes(old, acls_only=acls_only)
    # The folder's default ACL may have given the new file an ACL that the old one did not have.
    for name in _attributes(new, acls_only=True).keys() & {_ACCESS_ACL, _DEFAULT_ACL}:
        with contextlib.suppress(OSError):
            os.removexattr(new, name)
    # ACLs come last, since one may take away the right to set the other attributes.
    for name in sorted(wanted, key=lambda name: name.startswith("system.")):
        with contextlib.suppress(OSError):
            os.setxattr(new, name, wanted[name])
