"""Permute the axes of arrays in files, as fast as copying them and inside a memory cap."""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tpose.api.convert import convert, plan
    from tpose.api.info import info
    from tpose.api.reports import Plan, Report
    from tpose.api.transpose import transpose
    from tpose.api.view import View, open
    from tpose.axes.permutation import Permutation
    from tpose.core.errors import TposeError, UsageError
    from tpose.engine.progress import Progress

__version__ = "0.2.0"
__all__ = [
    "Permutation",
    "Plan",
    "Progress",
    "Report",
    "TposeError",
    "UsageError",
    "View",
    "convert",
    "info",
    "open",
    "plan",
    "transpose",
]

_NOT_ON_WINDOWS = "tpose does not run on Windows itself: run it in WSL (wsl --install)."
_HOMES = {
    "Permutation": "axes.permutation",
    "Plan": "api.reports",
    "Progress": "engine.progress",
    "Report": "api.reports",
    "TposeError": "core.errors",
    "UsageError": "core.errors",
    "View": "api.view",
    "convert": "api.convert",
    "info": "api.info",
    "open": "api.view",
    "plan": "api.convert",
    "transpose": "api.transpose",
}


def _imported(name: str) -> Any:
    """Import each name when it is first used, so that `tpose --help` loads no NumPy."""
    if name not in _HOMES:
        raise AttributeError(f"module 'tpose' has no attribute {name!r}")
    if sys.platform == "win32" and _HOMES[name].startswith(("api.", "engine.")):
        raise ImportError(_NOT_ON_WINDOWS)
    globals()[name] = getattr(importlib.import_module(f"tpose.{_HOMES[name]}"), name)
    return globals()[name]


if not TYPE_CHECKING:  # a type checker that saw this would accept any misspelt name
    __getattr__ = _imported


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
