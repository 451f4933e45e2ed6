"""The build back end: that of setuptools, with the kernels compiled into every wheel.

An editable install and a source distribution compile nothing, so only a wheel's build needs numba.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import Any

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403
from setuptools.command.build_py import build_py


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    """The build takes the releases of the compiler that an installation would take."""
    project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
    compiler = [each for each in project["dependencies"] if each.startswith(("llvmlite", "numba"))]
    return [*build_meta.get_requires_for_build_wheel(config_settings), *compiler]


class BuildPy(build_py):
    """Copies the package, and then compiles the kernels into the copy."""

    def run(self) -> None:
        """See `setuptools.Command`."""
        super().run()
        if not self.editable_mode:
            paths = filter(None, [os.path.abspath(self.build_lib), os.environ.get("PYTHONPATH")])
            settings = {"PYTHONPATH": os.pathsep.join(paths), "PYTHONDONTWRITEBYTECODE": "1"}
            command = [sys.executable, "-P", "-m", "tpose.kernels.build"]
            subprocess.run(command, env={**os.environ, **settings}, check=True)
