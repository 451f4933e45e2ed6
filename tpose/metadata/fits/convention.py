"""Finds FITS keywords among the attributes of any dataset, and the HDUs that depend on others."""

from __future__ import annotations

from dataclasses import replace

from tpose.core.errors import listing
from tpose.core.model import ArrayInfo, Dataset, Extra, Group, Node
from tpose.metadata.fits.keywords import Moves, depends_on_axes, follow
from tpose.metadata.fits.wcs import Description, Wcs
from tpose.metadata.headers.convention import warning_about
from tpose.metadata.protocol import Change, Convention

_PROSE = ("COMMENT", "HISTORY")
_BEAMS = "BEAMS"  # CASA's table, with a row for each channel and polarisation


class Fits(Convention):
    def follow(self, change: Change, target: Dataset) -> Dataset:
        changed: dict[str, Node] = {}
        for path, axis_map in change.axis_maps.items():
            info, warn = change.source.arrays[path], warning_about(path, change)
            change.settle(path, _PROSE)
            if not _has_keywords(info):
                continue
            array = target.arrays[change.paths[path]]
            wcs = Wcs(array.attrs, info.ndim)
            if axis_map.changes:
                wcs = Wcs(follow(wcs, Moves.of(axis_map, info.shape), warn), array.ndim)
            wcs.take_geometry(array.geometry, warn)
            change.settle(path, [key for key in info.attrs if depends_on_axes(key)])
            if axis_map.changes or array.geometry:
                changed[change.paths[path]] = replace(array, attrs=wcs.attrs)
        target = target.updated(changed)
        if change.keeps_groups and any(change.changed()):
            target = _with_tables(change, _with_empty_hdus(change, target))
        return target


def _has_keywords(info: ArrayInfo) -> bool:
    return any(map(depends_on_axes, info.attrs)) and Wcs.find(info) is not None


def _with_empty_hdus(change: Change, target: Dataset) -> Dataset:
    """An HDU with no data describes the images beside it, as Hubble's constant ERR and DQ do."""
    images = {p: h for p, h in change.axis_maps.items() if _has_keywords(change.source.arrays[p])}
    shapes = {path: change.source.arrays[path].shape for path in change.axis_maps}
    changed: dict[str, Node] = {}
    for path, node in target.nodes.items():
        if not isinstance(node, Group) or not any(map(depends_on_axes, node.attrs)):
            continue
        change.settle(path, [*filter(depends_on_axes, node.attrs), *_PROSE])
        moves = [
            Moves.of(axis_map, shapes[each])
            for each, axis_map in (images or change.axis_maps).items()
        ]
        holder = f"the group /{path}"
        model = change.source.arrays[next(iter(images or change.axis_maps))]
        wcs = Wcs.find(replace(model, attrs=node.attrs))
        if wcs and "/" not in path and all(each == moves[0] for each in moves):
            messages: list[str] = []
            changed[path] = replace(node, attrs=follow(wcs, moves[0], messages.append))
            for message in messages:
                change.warn(f"in {holder}, {message}")
        else:
            keys = listing(list(filter(depends_on_axes, node.attrs)))
            change.warn(
                f"{keys} of {holder}: may describe the axes, but left in the source's order."
            )
    return target.updated(changed)


def _with_tables(change: Change, target: Dataset) -> Dataset:
    tables = [p for p, n in target.nodes.items() if isinstance(n, Extra) and n.kind == "FITS table"]
    if _BEAMS in tables:
        tables.remove(_BEAMS)
        if any(
            _cuts_channels(info, Moves.of(axis_map, info.shape))
            for _, info, axis_map in change.changed()
        ):
            change.warn(f"the table {_BEAMS} lists the source's channels, and is left out.")
            target = _without_beams(target)
    if tables and change.format.name == change.source.format:
        change.warn(
            f"the tables {listing(tables)} are copied as they are, and may refer to pixels."
        )
    return target


def _cuts_channels(info: ArrayInfo, moves: Moves) -> bool:
    """Whether any axis but those of the sky is cut, flipped, split or merged."""
    sky = Description(Wcs(info.attrs, info.ndim), "").sky_axes()
    return bool({*moves.taken, *moves.regrouped} - set(sky))


def _without_beams(dataset: Dataset) -> Dataset:
    """CASAMBM says that the file has the table."""
    nodes = {path: node for path, node in dataset.nodes.items() if path != _BEAMS}
    for path, info in dataset.arrays.items():
        nodes[path] = replace(info, attrs={k: v for k, v in info.attrs.items() if k != "CASAMBM"})
    return replace(dataset, nodes=nodes)
