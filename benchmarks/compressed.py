"""Small strips, tiles and chunks, and a deflated `.npz`, against each format's own library."""

from __future__ import annotations

from benchmarks.harness import Bench, geometric_mean
from benchmarks.scripts import race

_READ = (
    "TIFF LZW strips", "TIFF zstd tiles", "FITS Rice", "HDF5 LZF",
    "TIFF LZW predictor", "TIFF Deflate rows", "TIFF Deflate float tiles", "FITS Rice floats",
)  # fmt: skip
_WRITTEN = ("TIFF Deflate rows", "TIFF zstd tiles")
_DEFLATED = ("npz deflated", "npz deflated floats")


def run(bench: Bench) -> None:
    """The other end of each job is `.npy`."""
    nbytes = (48 if bench.quick else 128) << 20
    pairs = [(kind, "npy") for kind in _READ[: 4 if bench.quick else None]]
    pairs += [("npy", kind) for kind in _WRITTEN[: 1 if bench.quick else None]]
    speeds = [race(bench, "codecs", *pair, nbytes).speed for pair in pairs]
    bench.goal("small segments: mean speed over a script", geometric_mean(speeds), least=1.5)
    bench.goal("small segments: least speed over a script", min(speeds), least=1)
    for kind in _DEFLATED[: 1 if bench.quick else None]:
        result = race(bench, "codecs", "npy", kind, nbytes)
        bench.goal(f"{kind}: speed over savez_compressed", result.speed, least=3)
        bench.goal(f"{kind}: size over savez_compressed", result.size, most=1.05)
