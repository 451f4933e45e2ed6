"""Several sources as one, for `--stack` and `--concat`.

`axes.py` decides from the first source which arrays are joined. Each source is then opened once:
`inspection.py` checks it (see `datasets/compare`) and keeps what it takes to read its parts
(`parts.py`), and `survey.py` adds up the findings. `source.py` runs those steps and sorts the
sources (`ordering.py`). Last, `description.py` describes the whole, with its placement
(`placements.py`) and its times in one unit (`rebased.py`), and `reader.py` gives its values.
"""

from collections.abc import Callable

Opening = Callable[[int, int, int], None]
"""Hears how many sources have been opened, of how many, and the bytes that the first one holds."""
