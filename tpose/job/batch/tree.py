"""Lists the files of a folder tree, following links as `cp -rL` does."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Callable
from dataclasses import field

from tpose import formats
from tpose.core.errors import TposeError, UsageError, os_errors
from tpose.core.frozen import frozen
from tpose.core.options import RECURSIVE, TARGET_FOLDER
from tpose.job.overlap import refuse_folders_inside
from tpose.storage.identity import Footprint
from tpose.storage.locations import Location

# What tpose keeps beside its targets (see `publish/staging.py` and `finished.py`).
_WORKING_FILE = re.compile(
    r"\..+\.tpose-(part|store|old|journal|next|scratch|claims|(next|old)-\w+)|\.tpose-finished",
    re.DOTALL,
)


@frozen
class Tree:
    """Paths relative to `root`, in order, with each folder before its contents."""

    root: str
    folders: list[str] = field(default_factory=list)  # the root is ""
    files: list[str] = field(default_factory=list)  # broken links too, which fail in their turn
    special: list[str] = field(default_factory=list)  # pipes, sockets and devices
    working: list[str] = field(default_factory=list)  # what other runs of tpose have kept

    def path(self, relative: str) -> str:
        """A path as the user would write it."""
        return os.path.join(self.root, relative) if relative else self.root


def source_tree(source: Location, target: Location) -> Tree:
    """The tree that `-r` converts. A Zarr store in it counts as one file."""
    if source.is_remote:
        raise UsageError(
            f"{RECURSIVE} reads a local folder, and {source} is a URL.",
            f"Name each store, and convert them with {TARGET_FOLDER.usage}.",
        )
    with os_errors(f"read {source.path}"):
        if source.path != "-":
            os.stat(source.path)
    if source.name or not os.path.isdir(source.path) or formats.is_store(source.path):
        raise UsageError(
            f"{source} is one source, and not a folder of them.", f"Leave out {RECURSIVE}."
        )
    if target.path == "-" or (os.path.lexists(target.path) and not os.path.isdir(target.path)):
        raise UsageError(
            f"the target {target} is not a folder.", f"With {RECURSIVE}, name a folder."
        )
    tree = walk(source.path, is_leaf=formats.is_store)
    if not target.is_remote:
        _refuse_target_inside(tree, target.path)
    return tree


def walk(root: str, is_leaf: Callable[[str], bool] = lambda _: False) -> Tree:
    """All that lies below `root`. A folder for which `is_leaf` holds is listed as a file."""
    tree = Tree(root)
    # Each folder, with the paths by which it and the folders above it were reached, by inode.
    pending: list[tuple[str, dict[tuple[int, int], str]]] = [("", {})]
    while pending:
        relative, above = pending.pop()
        with os_errors(f"read {(path := tree.path(relative))}"):
            status = os.stat(path)
            if (inode := (status.st_dev, status.st_ino)) in above:
                raise _loop(path, f"leads back to {above[inode]}")
            with os.scandir(path) as found:
                entries = sorted(found, key=lambda entry: entry.name)
        tree.folders.append(relative)
        inner, above = [], {**above, inode: path}
        for entry in entries:
            name = os.path.join(relative, entry.name)
            if _WORKING_FILE.fullmatch(entry.name):
                tree.working.append(name)
            elif _is_special(entry):
                tree.special.append(name)
            elif os.path.isdir(entry) and not is_leaf(entry.path):
                inner.append((name, above))
            else:
                tree.files.append(name)
        pending += reversed(inner)
    return tree


def _is_special(entry: os.DirEntry[str]) -> bool:
    try:
        if entry.is_file() or entry.is_dir():
            return False
        entry.stat()
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise _loop(entry.path, "never reaches a file") from None
        return False
    return True


def _loop(path: str, how: str) -> TposeError:
    return UsageError(
        f"{path} is in a loop of links: it {how}.",
        "Remove that link, or move it out of the source.",
    )


def _refuse_target_inside(tree: Tree, target: str) -> None:
    """A link on either side may put a part of the target inside the source, too."""
    stores = [name for name in tree.files if os.path.isdir(tree.path(name))]
    read = (Footprint.of(tree.path(name)) for name in [*tree.folders, *stores])
    written = (
        Footprint.of(os.path.join(target, name) if name else target) for name in tree.folders
    )
    refuse_folders_inside(tree.root, read, written)
