"""Public imaging files give the checksums of their manifest, and so do tpose's copies of them."""

import hashlib
import json

import numpy as np
import pytest

import tpose
from tests.support import IMAGING_CORPUS, raw

# By folder, the order of axes that the checksums are of.
ORDERS = dict.fromkeys(("tiff", "nifti", "mrc", "fits", "matlab5"), "reverse")
ORDERS["envi"] = "band,sample,line"
COPIED = ("nifti", "mrc", "fits", "envi", "matlab5")

MANIFEST = IMAGING_CORPUS / "manifest.json"
ENTRIES = json.loads(MANIFEST.read_text()) if MANIFEST.exists() else []
FILES = {each["file"]: each["arrays"] for each in ENTRIES if each["file"].split("/")[0] in ORDERS}

pytestmark = pytest.mark.skipif(not FILES, reason="TPOSE_SHARED holds no corpus-imaging/")


def checked_arrays(path, file):
    """Each array of the manifest's `file` as `path` gives it, with its entry."""
    for entry in FILES[file]:
        name = f":{entry['name']}" if entry["name"] else ""
        tpose.convert(f"{path}{name}", "out.npy", ORDERS[file.split("/")[0]], overwrite=True)
        found = np.load("out.npy")
        assert found.shape[::-1] == tuple(entry["shape"])
        digest = hashlib.sha256(raw(found.astype(entry["dtype"]))).hexdigest()
        assert digest == entry["reversed_sha256"]
        yield found, entry


@pytest.mark.parametrize("file", FILES or ["none"])
def test_a_public_file_gives_its_checksums(file):
    for found, entry in checked_arrays(IMAGING_CORPUS / file, file):
        assert found.dtype.name == np.dtype(entry["dtype"]).name


@pytest.mark.parametrize("file", [each for each in FILES if each.startswith(COPIED)] or ["none"])
def test_a_public_file_is_copied_with_no_loss(file):
    path = IMAGING_CORPUS / file
    copy = "copy" + "".join(path.suffixes)
    assert not tpose.convert(path, copy, "...", verify=True).warnings
    assert len(list(checked_arrays(copy, file))) == len(FILES[file])
