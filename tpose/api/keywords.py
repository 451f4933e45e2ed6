"""The typed signature that `convert` and `plan` share."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import EllipsisType
from typing import Any, Literal, Protocol, SupportsIndex, TypedDict, TypeVar

from numpy.typing import ArrayLike, DTypeLike, NDArray

from tpose.core.options import DEFAULTS
from tpose.engine.progress import Listener

F = TypeVar("F", bound=Callable[..., Any])

Path = str | bytes | os.PathLike[str]


class ArrayObject(Protocol):
    """An array of NumPy, PyTorch, h5py, zarr-python, Dask or xarray, a dataset, or a `View`."""

    @property
    def nbytes(self) -> Any: ...
    def __getitem__(self, key: Any, /) -> Any: ...


Source = Path | ArrayObject | Mapping[str, Any]
Axis = SupportsIndex | str
Axes = str | Iterable[Axis | EllipsisType | None] | EllipsisType
Swaps = str | Iterable[Axis | Iterable[Axis]]
Rules = str | Iterable[str] | Mapping[str, Axes]
Index = SupportsIndex | slice | Sequence[int] | NDArray[Any] | os.PathLike[str]
Slices = (
    str
    | Sequence[str]
    | Index
    | EllipsisType
    | tuple[Index | EllipsisType | None, ...]
    | Mapping[Any, Index | str]
)
Ranges = str | Sequence[str] | Mapping[Any, object]
Flips = Axis | Iterable[Axis]
ChunkShape = str | int | Sequence[int | None] | Mapping[str, int | None]
Spacings = str | Mapping[str, str | float | tuple[float, str]] | Mapping[int, str | float]
Size = int | str
Splits = Axis | Iterable[Axis] | Mapping[Any, int | str | Mapping[str, str] | None]
Types = DTypeLike | Sequence[str] | Mapping[str, DTypeLike]
Numbers = float | str | Mapping[Any, ArrayLike]


class Keywords(TypedDict, total=False):
    """A keyword for each option, but for those that decide the type of the result."""

    swap: Swaps | None
    inverse: bool
    one_based: bool
    rule: Rules | None
    slice: Slices | None
    range: Ranges | None
    flip: Flips | None
    shuffle: Flips | None
    seed: SupportsIndex | None
    spacing: Spacings | None
    extract: str | Iterable[str] | None
    exclude: str | Iterable[str] | None
    rename: str | Iterable[str] | Mapping[str, str] | None
    stack: bool
    concat: int | str | Sequence[int | str] | None
    merge: bool
    append: int | str | None
    sort: bool
    like_first: bool
    split: Splits | None
    max_size: Size | None
    dtype: Types | None
    clip: bool
    subtract: Numbers | None
    divide: Numbers | None
    bin: str | Sequence[str] | Mapping[Any, int] | None
    reduce: Literal["mean", "sum", "min", "max", "mode"] | None
    levels: int | Literal["auto"] | None
    unpack: DTypeLike | None
    raw: str | None
    offset: Size | None
    forbidden_as_fill: bool
    format: str | None
    chunks: ChunkShape | None
    shards: ChunkShape | None
    compress: str | None
    zarr_format: Literal[2, 3, "2", "3"] | None
    order: Literal["C", "F"] | None
    device: str | None
    memory: Size | None
    threads: int | None
    scratch: str | os.PathLike[str] | None
    overwrite: bool
    verify: bool
    resume: bool
    scheduler: Any
    progress: Listener | None


def lists_keywords(function: F) -> F:
    """Spell out `**keywords` in a function's signature, which `help` and notebooks show."""
    signature = inspect.signature(function)
    *named, _ = signature.parameters.values()
    for name, kind in Keywords.__annotations__.items():
        default = DEFAULTS.get(name)
        named.append(
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=default,
                annotation=kind.__forward_arg__,
            )
        )
    function.__signature__ = signature.replace(parameters=named)  # type: ignore[attr-defined]
    return function
