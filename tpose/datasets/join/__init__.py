"""Several sources as one, for `--stack` and `--concat`.

`axes.py` decides from the first source which arrays are joined. Each source is then opened once:
`inspection.py` checks it (`agreement.py`) and keeps what it takes to read its parts (`parts.py`),
and `survey.py` adds up the findings. `source.py` runs those steps and sorts the sources
(`ordering.py`). Last, `description.py` describes the whole and rebases its times (`rebased.py`,
`times.py`), and `reader.py` gives its values.

`labels.py` compares the placements and the quantities of two arrays, whatever is done with them
afterwards, and `placements.py` makes those of a joined array. `added.py` compares an array with the
coordinates of the dataset to which it is added.
"""

from collections.abc import Callable

Opening = Callable[[int, int, int], None]
"""Hears how many sources have been opened, of how many, and the bytes that the first one holds."""
