"""Prints pip constraints that pin each library to the oldest version in pyproject.toml.

`numpy>=2.0` becomes `numpy==2.0`, so a floor that cannot be installed fails the installation.
"""

import re
import tomllib
from pathlib import Path

EXTRAS = ("cloud", "dask", "fits", "tiff")

project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
extras = project["optional-dependencies"]
for requirement in project["dependencies"] + [item for name in EXTRAS for item in extras[name]]:
    if floor := re.match(r"([\w.-]+)>=([\w.]+)", requirement):
        print(f"{floor[1]}=={floor[2]}")
