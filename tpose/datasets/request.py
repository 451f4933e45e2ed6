"""The options that shape a job's result."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from tpose.axes.cuts import Cut
from tpose.axes.parse import Order
from tpose.core.box import Shape
from tpose.core.frozen import frozen
from tpose.datasets.select.rules import Rule
from tpose.storage.options import Storage

if TYPE_CHECKING:
    from tpose.axes.spacing import Spacing
    from tpose.datasets.naming import Naming
    from tpose.datasets.split.division import Piece
    from tpose.datasets.value_options import Values


@frozen
class Request:
    """Which arrays are written, what is taken from them, in what order, and how it is stored."""

    order: Order | None
    storage: Storage
    rules: tuple[Rule, ...] = ()
    extract: tuple[str, ...] = ()
    is_join: bool = False
    cuts: tuple[Cut, ...] = ()  # from --slice, --range, --flip, --shuffle and --bin
    spacing: tuple[Spacing, ...] = ()
    naming: Naming | None = None  # from --exclude and --rename, which apply as sources are opened
    values: Values | None = None  # from --dtype, --clip, --subtract and --divide
    levels: int | str | None = None  # of a pyramid: a number, or "auto"
    piece: Piece | None = None  # for one target of a split
    # A resumed job keeps the default chunks and shards that it began with, by target array.
    resumed_chunks: Mapping[str, tuple[Shape | None, Shape | None]] | None = None

    @property
    def leaves_out(self) -> bool:
        """Whether it asks for only some of a source's arrays."""
        return bool(self.extract or (self.naming and self.naming.excluded))

    @property
    def list_files(self) -> list[str]:
        """The files from which `--slice` has read lists of positions."""
        return [path for cut in self.cuts if (path := getattr(cut.take, "path", None))]

    @property
    def all_rules(self) -> tuple[Rule, ...]:
        """The rules, and then `--axes` as one for any array."""
        return (*self.rules, Rule(None, self.order)) if self.order else self.rules
