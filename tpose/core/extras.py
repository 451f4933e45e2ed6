"""The optional packages, and the one message for any that is missing.

tpose is not on PyPI, so `pip install 'tpose[fits]'` would fail, or fetch a stranger's package. The
remedy names the extra's own requirements instead, and the interpreter that needs them.
"""

from __future__ import annotations

import importlib.util
import sys

from tpose.core.errors import TposeError

REQUIREMENTS = {
    "cloud": ("boto3>=1.36", "obstore>=0.9.1", "urllib3>=2.6"),
    "dask": ("distributed>=2025.1",),
    "fits": ("astropy>=7",),
    "grib": ("cfgrib>=0.9.15",),
    "tiff": ("imagecodecs>=2026.3.6",),
    "gpu": ("cupy-cuda13x>=14.2", "cuda-toolkit[cudart,nvrtc]==13.*"),
    "gpu-cuda12": ("cupy-cuda12x>=14.2", "cuda-toolkit[cudart,nvrtc]==12.*"),
}
"""The extras of `pyproject.toml` that a job may need. A clone that is run in place has no other
record of them."""

EXTRAS = {
    "astropy": "fits",
    "boto3": "cloud",
    "botocore": "cloud",
    "cfgrib": "grib",
    "cupy": "gpu",
    "dask": "dask",
    "distributed": "dask",
    "imagecodecs": "tiff",
    "obstore": "cloud",
    "urllib3": "cloud",
}
"""The extra that brings each optional module."""


def is_installed(module: str) -> bool:
    """Whether a top-level module is there. It is not imported."""
    if module in sys.modules:
        return sys.modules[module] is not None
    return importlib.util.find_spec(module) is not None


def require(module: str, subject: str) -> None:
    """Refuse unless an optional module is there. `subject` comes before the word "needs"."""
    if not is_installed(module):
        raise missing(module, subject)


def missing(module: str, subject: str) -> TposeError:
    """The error for an optional module that is not installed."""
    extra = EXTRAS[module]
    return TposeError(
        f"{subject} needs {module}, which is not installed.",
        f"Install tpose's {extra} extra with: {install_command(extra)}",
    )


def install_command(extra: str) -> str:
    """A shell command that installs an extra's packages for this interpreter."""
    import shlex

    python = sys.executable or "python"
    if is_installed("pip"):
        return shlex.join([python, "-m", "pip", "install", *REQUIREMENTS[extra]])
    # An environment that uv has made has no pip.
    return shlex.join(["uv", "pip", "install", "--python", python, *REQUIREMENTS[extra]])
