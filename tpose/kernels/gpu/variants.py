"""The instances of the templates in `kernels.cu`, and the source text of each."""

from __future__ import annotations

import functools
from importlib import resources
from typing import Literal, NamedTuple

OPTIONS = ("--std=c++17",)
UNITS = (1, 2, 4, 8, 16)


class Variant(NamedTuple):
    """One compiled kernel. Shapes and strides are its arguments, so few variants serve all."""

    kernel: Literal["rows", "tile", "packed"]
    unit: int  # the bytes that move as one piece
    shifted: bool = False  # words may start at any address
    far: bool = False  # a tile spans 2 GiB or more, so its table has 64-bit offsets

    @property
    def name(self) -> str:
        """The kernel's symbol."""
        return f"tpose_{self.kernel}_{self.unit}{'_shifted' * self.shifted}{'_far' * self.far}"

    @property
    def word(self) -> int:
        """The bytes in one access to global memory."""
        return max(4, self.unit)

    @property
    def parts(self) -> int:
        """The units in a word."""
        return self.word // self.unit

    @property
    def threads(self) -> int:
        """Threads in a block. `packed` has more, so that its table fits in their registers."""
        return 512 if self.kernel == "packed" else 256

    @property
    def resident(self) -> int:
        """Blocks that the compiler must leave room for on one multiprocessor."""
        return 1 if self.far else 2

    @property
    def steps(self) -> int:
        """Words that a thread of `rows` or `packed` has in flight."""
        return {4: 8, 16: 2}.get(self.unit, 4) if self.kernel == "packed" else 4

    @property
    def slots(self) -> int:
        """Words that a block of `rows` or `packed` has in flight."""
        return self.threads * self.steps

    @property
    def side(self) -> int:
        """The width of a `tile` in words: whole warps, and 8 to 16 KiB in all."""
        return 64 if self.unit == 4 else 32

    @property
    def instance(self) -> str:
        """The line that defines the kernel."""
        size = self.side if self.kernel == "tile" else self.steps
        arguments = f"{self.unit}, {str(self.shifted).lower()}, {self.threads}, {size}"
        if self.kernel == "packed":
            arguments += ", i64" if self.far else ", int"
        return f"KERNEL({self.name}, {self.threads}, {self.resident}, {self.kernel}<{arguments}>)\n"

    @property
    def source(self) -> str:
        """What CuPy compiles."""
        return templates() + self.instance


@functools.cache
def templates() -> str:
    """The text of `kernels.cu`."""
    return resources.files(__package__).joinpath("kernels.cu").read_text("ascii")


_FORMS = [(unit, False) for unit in UNITS] + [(1, True), (2, True)]

VARIANTS = (
    *(Variant("rows", unit) for unit in (4, 8, 16)),
    Variant("rows", 4, shifted=True),
    *(Variant("tile", *variant) for variant in _FORMS),
    *(Variant("packed", *variant, far) for variant in _FORMS for far in (False, True)),
)
"""Every variant that `geometry.launches` may choose."""
