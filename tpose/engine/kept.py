"""Checks the units that a journal counts as done against what the target really holds.

Between two runs, kept work may be cut short, damaged or removed, as by a cleaner of old files.
A unit counts as done only while its values are still there; any other unit is moved again.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from tpose.axes.permutation import Permutation
from tpose.core.access import Inventory
from tpose.core.box import Box
from tpose.core.frozen import frozen
from tpose.engine.units import Units
from tpose.planning.passes import Pass

if TYPE_CHECKING:
    from tpose.engine.journal import Record


@frozen
class KeptTarget:
    """The units that an array's last pass has written, checked through the writer's `inventory`.

    A writer with no inventory cannot tell what the target holds, so all its units are moved again.
    """

    record: Record
    plan: Pass
    permutation: Permutation
    inventory: Inventory | None

    def note(self, unit: int) -> None:
        """Take the fingerprint of a unit that has just been written."""
        if self.inventory and (found := self.inventory.fingerprint(self._box(unit))) is not None:
            self.record.fingerprints[unit] = found

    def forget_lost(self, wanted: Units) -> None:
        """Leave in the record only those of the `wanted` units that the target still has."""
        record = self.record
        record.done[-1] = Units.of(filter(self._is_intact, record.done[-1] & wanted))
        record.file_length = None

    def _is_intact(self, unit: int) -> bool:
        if self.inventory is None:
            return False
        if (recorded := self.record.fingerprints.get(unit)) is None:
            return self.inventory.has(self._box(unit))
        return self.inventory.fingerprint(self._box(unit)) == recorded

    def _box(self, unit: int) -> Box:
        return self.permutation.apply(self.plan.unit_box(unit))
