"""Each volume format against the same job on `.npy`, and against the tool of its field.

A format is one row of `CASES`. The peers are Debian's `mrtrix3`, `montage` and `gdal-bin`; one
that is not installed is skipped.
"""

from __future__ import annotations

import math
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import SETTLED, Bench, Command, Usage, measure, python, remove, settle

_CAP_MIB = 256

_MRCFILE = """
import sys, mrcfile, numpy as np
with mrcfile.mmap(sys.argv[1]) as source:
    turned = source.data.transpose(1, 0, 2)[::-1]
    with mrcfile.new_mmap(sys.argv[2], turned.shape, int(source.header.mode)) as target:
        target.data[...] = turned
        x, y, z = source.voxel_size.item()
        target.voxel_size = x, z, y
"""

_SCIPY = """
import sys, scipy.io
scipy.io.savemat(sys.argv[2], {"x": scipy.io.loadmat(sys.argv[1])["x"].transpose(2, 0, 1)})
"""


@dataclass(frozen=True)
class Case:
    """A job from one format to the same format."""

    name: str
    suffix: str
    library: str  # the module that tpose imports for it
    save: Callable[[Path, np.ndarray], None]  # by the format's own library, as is `load`
    load: Callable[[Path], np.ndarray]
    shape: tuple[int, ...]
    dtype: str
    axes: tuple[int, ...]
    peer_name: str
    peer: Callable[[Path, Path, int], Command]  # given the source, the target and the threads
    flip: int | None = None  # an axis of the source
    fortran: bool = False
    is_compressed: bool = False  # then it is not held against `.npy`

    @property
    def options(self) -> list[Any]:
        """What tpose is asked to do."""
        flip = [] if self.flip is None else ["--flip", self.flip]
        return ["--axes", ",".join(map(str, self.axes)), *flip]


def _save_nifti(path: Path, array: np.ndarray) -> None:
    import nibabel

    nibabel.Nifti1Image(array, np.diag([0.5, 0.5, 0.8, 1])).to_filename(path)


def _load_nifti(path: Path) -> np.ndarray:
    import nibabel

    return nibabel.load(path).dataobj.get_unscaled()


def _mrconvert(source: Path, target: Path, threads: int) -> Command:
    # Its -axes changes only the header. These strides store the voxels in the order k, j, i.
    return ["mrconvert", source, target, "-strides", "3,2,1", "-nthreads", threads, "-quiet"]


def _save_mrc(path: Path, array: np.ndarray) -> None:
    import mrcfile

    mrcfile.write(path, array, voxel_size=13.48)


def _load_mrc(path: Path) -> np.ndarray:
    import mrcfile

    return mrcfile.read(path)


def _mrcfile(source: Path, target: Path, threads: int) -> Command:
    return python(_MRCFILE, source, target)


def _save_fits(path: Path, array: np.ndarray) -> None:
    from astropy.io import fits

    header = fits.Header()
    for j, (kind, step) in enumerate({"RA---SIN": -1e-4, "DEC--SIN": 1e-4, "FREQ": 1e5}.items(), 1):
        header.update({f"CTYPE{j}": kind, f"CDELT{j}": step, f"CRPIX{j}": 1.0, f"CRVAL{j}": 30.0})
    fits.writeto(path, array, header)


def _load_fits(path: Path) -> np.ndarray:
    from astropy.io import fits

    return fits.getdata(path)


def _mtranspose(source: Path, target: Path, threads: int) -> Command:
    return ["mTranspose", source, target, 3, 1, 2]  # FITS counts axes from the fastest


def _save_envi(path: Path, array: np.ndarray) -> None:
    from spectral.io import envi

    envi.save_image(str(path), array.transpose(1, 2, 0), interleave="bsq")


def _load_envi(path: Path) -> np.ndarray:
    from spectral.io import envi

    return envi.open(path).open_memmap(interleave="source")


def _gdal(source: Path, target: Path, threads: int) -> Command:
    files = source.with_suffix(".img"), target.with_suffix(".img")
    return ["gdal_translate", "-q", "-of", "ENVI", "-co", "INTERLEAVE=BIP", *files]


def _save_matlab(path: Path, array: np.ndarray) -> None:
    import scipy.io

    scipy.io.savemat(path, {"x": array})


def _load_matlab(path: Path) -> np.ndarray:
    import hdf5storage

    return hdf5storage.loadmat(str(path))["x"]


def _scipy(source: Path, target: Path, threads: int) -> Command:
    return python(_SCIPY, source, target)  # it writes version 5, the only one that it can


_NIFTI = "numpy", _save_nifti, _load_nifti
_MRC = "mrcfile", _save_mrc, _load_mrc
_FITS = "astropy.io.fits", _save_fits, _load_fits
CASES = (
    Case("NIfTI", ".nii", *_NIFTI, (700, 760, 480), "f4", (2, 1, 0), "mrconvert", _mrconvert,
         fortran=True),
    Case("NIfTI, gzipped", ".nii.gz", *_NIFTI, (420, 500, 300), "i2", (2, 1, 0), "mrconvert",
         _mrconvert, fortran=True, is_compressed=True),
    Case("MRC", ".rec", *_MRC, (300, 928, 960), "f4", (1, 0, 2), "mrcfile.mmap", _mrcfile, flip=1),
    Case("FITS", ".fits", *_FITS, (400, 800, 800), "f4", (1, 2, 0), "mTranspose", _mtranspose),
    Case("FITS, uint16", ".fits", *_FITS, (800, 800, 800), "u2", (1, 2, 0), "mTranspose",
         _mtranspose),
    Case("ENVI", ".hdr", "numpy", _save_envi, _load_envi, (285, 1280, 700), "f4", (1, 2, 0),
         "gdal_translate", _gdal),
    Case("MATLAB", ".mat", "h5py", _save_matlab, _load_matlab, (512, 512, 500), "f8", (2, 0, 1),
         "SciPy", _scipy, fortran=True),
)  # fmt: skip


def run(bench: Bench) -> None:
    """About 1 GB each, or 126 MB if compressed."""
    for case in CASES:
        run_case(bench, replace(case, shape=(bench.scaled(case.shape[0]), *case.shape[1:])))


def run_case(bench: Bench, case: Case) -> None:
    """Time one row of `CASES`, and check every contender's result."""
    folder, results = bench.folder / "sources", bench.folder / "results"
    source, bare, array = folder / f"in{case.suffix}", folder / "in.npy", _values(case)
    folder.mkdir()
    case.save(source, array)
    np.save(bare, array)
    expected = (array if case.flip is None else np.flip(array, case.flip)).transpose(case.axes)

    target, order = results / f"out{case.suffix}", ["--order", "F"] if case.fortran else []
    commands = {
        "tpose": bench.tpose(source, target, *case.options, "--quiet"),
        "capped": bench.tpose(source, target, *case.options, "--quiet", "--memory", f"{_CAP_MIB}M"),
        "peer": case.peer(source, target, bench.threads),
        "npy": bench.tpose(bare, results / "out.npy", *case.options, *order),
        "import": python(f"import numpy, {case.library}"),
        "numpy": python("import numpy"),
    }
    if not shutil.which(commands["peer"][0]):
        print(f"{case.peer_name} is not installed, so it is skipped")
        del commands["peer"]
    usages: dict[str, list[Usage]] = {name: [] for name in commands}
    for turn in bench.turns(1 if bench.quick else 3):
        for name, command in commands.items():
            results.mkdir()
            settle(bench.scaled(SETTLED))
            usages[name].append(measure(command))
            if not turn and target.exists():
                _check(case.load(target), expected, f"{case.name} by {name}")
            remove(results)
    remove(folder)
    seconds = {name: min(each.seconds for each in found) for name, found in usages.items()}
    _report(bench, case, seconds, max(each.peak_mib for each in usages["capped"]))


def _values(case: Case) -> np.ndarray:
    """Noise in 10 bits, as from a detector, so that gzip has something to do."""
    noise = np.random.default_rng(0).integers(0, 1024, math.prod(case.shape), "u2")
    return noise.astype(case.dtype).reshape(case.shape, order="F" if case.fortran else "C")


def _check(found: np.ndarray, expected: np.ndarray, subject: str) -> None:
    rng = np.random.default_rng(1)
    index = tuple(np.append(rng.integers(0, n, 10**5), n - 1) for n in expected.shape)
    if found.shape != expected.shape or not np.array_equal(found[index], expected[index]):
        raise AssertionError(f"{subject} is wrong")


def _report(bench: Bench, case: Case, seconds: dict[str, float], capped_peak: float) -> None:
    importing = seconds.pop("import") - seconds.pop("numpy")
    figures = {f"{name}_s": value for name, value in seconds.items()}
    bench.row("volumes", case.name, **figures, import_s=importing, capped_peak_mib=capped_peak)
    if not case.is_compressed:
        ratio = (seconds["tpose"] - importing) / seconds["npy"]
        bench.goal(f"{case.name}: time over .npy, the import aside", ratio, most=1.25)
    if "peer" in seconds:
        ratio = seconds["peer"] / seconds["tpose"]
        bench.goal(f"{case.name}: times as fast as {case.peer_name}", ratio, least=2)
    bench.goal(f"{case.name}: MiB under --memory {_CAP_MIB}M", capped_peak, most=_CAP_MIB)
