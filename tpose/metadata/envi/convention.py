"""The fields of an ENVI header, on an array whose axes are named band, line and sample.

`map info`, the wavelengths, the band names and the gains are read into the placement and the
quantity, and written from those. The other lists follow the bands, and the other fields that count
pixels follow the lines and the samples.
"""

from __future__ import annotations

from numbers import Real
from typing import Any

from tpose.axes.axis_map import AxisMap
from tpose.core.errors import TposeError, listing
from tpose.core.model import ArrayInfo, Dataset, Node
from tpose.core.placement import BAND_WIDTHS
from tpose.core.positions import Binned, Positions, entries_at, place_of
from tpose.core.relations import Relations
from tpose.metadata.envi import map_info, meaning
from tpose.metadata.envi.fields import (
    BAND,
    LINE,
    OF_EACH_BAND,
    SAMPLE,
    axis_called,
    items_of,
    lists_along,
    spectral_axis,
)
from tpose.metadata.maps.grid import map_rows, named_page, page_names
from tpose.metadata.maps.joining import Pieces
from tpose.metadata.maps.pixels import RPC_NUMBERS, PageChange, numbers_of
from tpose.metadata.protocol import Change, Convention, JoinedAxes, JoinedMetadata

RPC, _POINTS = OF_PIXELS = "rpc info", "geo points"
_STARTS = ("y start", "x start")  # the first pixel's place in a larger scene
_NOT_OF_AXES = (
    "class lookup", "class names", "default stretch", "description", "z plot average",
    "z plot range", "z plot titles",
)  # fmt: skip


class Envi(Convention):
    def read(self, dataset: Dataset) -> Dataset:
        changed: dict[str, Node] = {}
        fixed: set[str] = set()
        for path, info in dataset.arrays.items():
            if _is_scene(info):
                grid, page = map_info.grid_in(info.attrs), named_page(info)
                if grid and page and not map_rows(info):
                    info = grid.given_to(info, page)
                changed[path] = meaning.read(info)
                fixed |= {BAND, *page_names(info)}.intersection(info.names)
        return (
            dataset.updated(changed).related(Relations(fixed_axes=frozenset(fixed)))
            if changed
            else dataset
        )

    def join(self, first: Dataset, axes: JoinedAxes) -> JoinedMetadata | None:
        scenes = {p: info for p, info in first.arrays.items() if p in axes and _is_scene(info)}
        return _JoinedScenes(scenes, axes) if scenes else None

    def follow(self, change: Change, target: Dataset) -> Dataset:
        changed: dict[str, Node] = {}
        for path, axis_map in change.axis_maps.items():
            if not _is_scene(info := change.source.arrays[path]):
                continue
            result, modelled = target.arrays[change.paths[path]], meaning.modelled(info)
            fields = _of_bands(info, axis_map, change.source.is_joined) | _of_the_grid(
                info, axis_map
            )
            change.settle(path, [*fields, *_NOT_OF_AXES, *meaning.FIELDS, *map_info.FIELDS])
            void = [key for key, value in fields.items() if value is None]
            if named := [key for key in void if key not in modelled]:
                of = f" of {path}" if len(change.axis_maps) > 1 else ""
                change.warn(
                    f"these fields{of} cannot follow the axes, and are left out: "
                    f"{listing(named, 20)}."
                )
            result = result.with_attrs(fields)
            if map_info.grid_in(info.attrs):
                result = map_info.with_fields(result, named_page(result))
            band, spectral = (axis_called(result, name) for name in (BAND, spectral_axis(info)))
            changed[change.paths[path]] = meaning.with_fields(result, band, spectral, info.attrs)
        return target.updated(changed)


def _is_scene(info: ArrayInfo) -> bool:
    """Whether the attributes are ENVI's fields. On a map, its axes may be called y and x."""
    if not info.attrs:
        return False
    own = ("map info", "band names", "wavelength units", *OF_EACH_BAND * (BAND in info.names))
    has_fields = any(key in info.attrs for key in own)
    return len({BAND, LINE, SAMPLE}.intersection(info.names)) > 1 or has_fields


def _taken(info: ArrayInfo, axis_map: AxisMap, name: str) -> Positions | None:
    """The positions that remain of an axis, or None if it is split or merged."""
    if name not in info.names:
        return None
    positions = axis_map.positions(info.shape)[axis := info.names.index(name)]
    return positions if axis in axis_map.sources or len(positions) == 1 else None


def _of_bands(info: ArrayInfo, axis_map: AxisMap, is_joined: bool) -> dict[str, Any]:
    """The new value of each list, or None for one that is void."""
    fields: dict[str, Any] = {}
    for name in filter(info.names.__contains__, (spectral_axis(info), LINE)):
        taken, length = _taken(info, axis_map, name), info.shape[info.names.index(name)]
        if taken == range(length) and not is_joined:
            fields |= {key: info.attrs[key] for key in lists_along(info, name)}
            continue
        if name == BAND:  # a list of another length would land on other bands
            fields |= dict.fromkeys(filter(info.attrs.__contains__, OF_EACH_BAND))
            # A join has left the first source's list, which is written again from the model.
            fields = {
                key: None for key in fields if taken is None or key not in meaning.modelled(info)
            }
        for key in lists_along(info, name):
            items = items_of(info.attrs[key])
            ends = key == BAND_WIDTHS and isinstance(taken, Binned)
            fields[key] = None if taken is None or ends else entries_at(items, taken)
    if "default bands" in info.attrs and BAND in info.names:  # counted from 1
        taken, shown = _taken(info, axis_map, BAND), items_of(info.attrs["default bands"])
        places = [place_of(n - 1, taken) if taken and isinstance(n, Real) else None for n in shown]
        kept = [place + 1 for place in places if place is not None]
        fields["default bands"] = kept if len(kept) == len(shown) else None
    return fields


def _of_pixels(info: ArrayInfo) -> list[str]:
    """The fields that count lines and samples, and are not in the placement."""
    unread = () if map_rows(info) else (map_info.MAP_INFO,)
    return [key for key in (RPC, _POINTS, *unread) if key in info.attrs]


def _of_the_grid(info: ArrayInfo, axis_map: AxisMap) -> dict[str, Any]:
    """The same for those fields."""
    change = PageChange.of(info, axis_map, named_page(info))
    keys = [*_of_pixels(info), *filter(info.attrs.__contains__, _STARTS)]
    if not axis_map.changes or (change and change.is_nothing):
        return {key: info.attrs[key] for key in keys}
    fields: dict[str, Any] = dict.fromkeys(keys)
    for key in keys if change else ():
        assert change is not None
        numbers = numbers_of(info.attrs[key])
        # After the coefficients may come the scene's offsets within a larger one, and a flag.
        if key == RPC and len(numbers) >= RPC_NUMBERS and not numbers[RPC_NUMBERS:][:2].any():
            fields[key] = [
                *change.rpc(numbers[:RPC_NUMBERS]).tolist(),
                *numbers[RPC_NUMBERS:].tolist(),
            ]
        elif key == _POINTS and len(numbers) and len(numbers) % 4 == 0:
            fields[key] = change.points(numbers.reshape(-1, 4), 1.5).ravel().tolist()
        elif key in _STARTS and len(numbers) == 1 and not change.is_exchanged:
            taken = (change.rows, change.columns)[_STARTS.index(key)]
            start = items_of(info.attrs[key])[0]
            if isinstance(start, int | float) and taken.step == 1:
                fields[key] = start + taken.start
    return fields


class _JoinedScenes(Pieces):
    """Cubes that are joined along their bands have their other lists joined too."""

    def __init__(self, scenes: dict[str, ArrayInfo], axes: JoinedAxes) -> None:
        pages = {path: named_page(info) for path, info in scenes.items()}
        restored = {
            p: {k: i.attrs[k] for k in sorted(meaning.modelled(i))} for p, i in scenes.items()
        }
        super().__init__(pages, axes, meaning.without_modelled, _of_pixels, restored)
        self._divisors = {
            path: numbers_of(i.attrs.get(meaning.DIVISOR, 1)) for path, i in scenes.items()
        }
        self._keys = {
            path: [key for key in lists_along(info, BAND) if key not in meaning.FIELDS]
            for path, info in scenes.items()
            if BAND in info.names and axes[path] == info.names.index(BAND)
        }
        self._lists: dict[tuple[str, str], list[Any]] = {
            (path, key): [] for path, own in self._keys.items() for key in own
        }

    def add(self, dataset: Dataset) -> None:
        super().add(dataset)
        for path, first in self._divisors.items():
            attrs = (
                dataset.arrays[path].attrs if path in dataset.arrays else {meaning.DIVISOR: first}
            )
            if (own := numbers_of(attrs.get(meaning.DIVISOR, 1)).tolist()) != first.tolist():
                raise TposeError(
                    f"the sources differ in their {meaning.DIVISOR}: {first.tolist()} and {own}.",
                    "Join only scenes that have the same.",
                )
        for path, key in list(self._lists):
            info = dataset.arrays.get(path)
            if info and key in lists_along(info, BAND):
                self._lists[path, key] += items_of(info.attrs[key])
            else:  # a list with a gap would put the wrong item on a band
                del self._lists[path, key]

    def hidden(self, dataset: Dataset) -> Dataset:
        return self._with(super().hidden(dataset), {})

    def joined(self, first: Dataset) -> Dataset:
        return self._with(super().joined(first), self._lists)

    def _with(self, dataset: Dataset, lists: dict[tuple[str, str], list[Any]]) -> Dataset:
        for path, keys in self._keys.items():
            if info := dataset.arrays.get(path):
                own = {key: items for (owner, key), items in lists.items() if owner == path}
                dataset = dataset.updated({path: info.without_attrs(keys).with_attrs(own)})
        return dataset
