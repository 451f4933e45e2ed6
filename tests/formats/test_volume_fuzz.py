"""A damaged header of a volume gives a result or a TposeError. TPOSE_FUZZ scales the runs."""

import contextlib
import os
import random
import struct
from pathlib import Path

import mrcfile
import nibabel
import numpy as np
import pytest
from astropy.io import fits

import tpose
from tests.formats.volumes import numbered

RUNS = 60 * int(os.environ.get("TPOSE_FUZZ", 1))
NUMBERS = [struct.pack("<i", n) for n in (0, 1, 2, 3, -1, 401, 2**31 - 1)]
NUMBERS += [struct.pack("<f", n) for n in (np.nan, np.inf, -1, 3e38, 1e-44)]
VALUES = ["0", "-1", "1e308", "1e999", "'text'", "T", "", "(1, 2)", "'", "99999999999999999999999"]


def write_sources():
    image = nibabel.Nifti1Image(array := numbered((2, 3, 4), "i2"), np.diag([1, 2, 3, 1]))
    image.set_qform(image.affine, 1)
    image.header.set_dim_info(0, 1, 2)
    image.to_filename("in.nii")
    mrcfile.write("in.mrc", array, voxel_size=2)
    header = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CDELT1": 1, "CDELT2": 2, "CROTA2": 5}
    header |= {"WCSAXES": 3, "CRPIX3": 1, "CDELT3": 1, "CUNIT3": "s", "A_1_2": 1, "LTV1": 2}
    header |= {"DISPAXIS": 1, "BLANK": 3, "EXTNAME": "SCI"}
    fits.writeto("in.fits", array, fits.Header(header))
    fits.CompImageHDU(array).writeto("in.fts")


def damaged(rng, data, is_text):
    data = bytearray(data)
    cards = [at for at in range(0, len(data) - 80, 80) if data[at + 8 : at + 10] == b"= "]
    for _ in range(rng.randint(1, 4)):
        if is_text and rng.random() < 0.8:
            at, piece = rng.choice(cards) + 10, rng.choice(VALUES).encode().ljust(70)
        elif is_text:
            at, piece = rng.choice(cards) + rng.randrange(30), rng.randbytes(1)
        else:
            at, piece = 4 * rng.randrange(86), rng.choice([*NUMBERS, rng.randbytes(4)])
        data[at : at + len(piece)] = piece
    return data


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", [".nii", ".mrc", ".fits", ".fts"])
def test_mutated_headers_convert_or_are_refused(suffix):
    write_sources()
    rng, good, accepted = random.Random(suffix), Path(f"in{suffix}").read_bytes(), 0
    for _ in range(RUNS):
        Path("bad").write_bytes(damaged(rng, good, suffix.startswith(".f")))
        target = "out" + rng.choice([suffix, suffix, ".nii", ".mrc", ".fits"])
        with contextlib.suppress(tpose.TposeError):
            tpose.convert("bad", target, (1, 2, 0), slice=np.s_[::-1, 1:, ::2], overwrite=True)
            accepted += 1
    assert 0 < accepted < RUNS
