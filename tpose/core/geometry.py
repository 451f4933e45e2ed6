"""Names that have moved to `placement.py` and `units.py`."""

from tpose.core.placement import Geometry, Sampling
from tpose.core.units import unit_name

__all__ = ["Geometry", "Sampling", "unit_name"]
