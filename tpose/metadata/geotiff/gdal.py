"""GDAL's two tags: the value for no data, and XML with an item for each fact about a band.

<GDALMetadata><Item name="SCALE" sample="0" role="scale">0.01</Item></GDALMetadata>
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tpose.core.frozen import frozen, replace
from tpose.core.model import ArrayInfo
from tpose.core.numbers import as_item
from tpose.core.placement import CHANNEL_NAMES, Listed
from tpose.core.quantity import Quantity
from tpose.core.units import unit_name
from tpose.metadata.geotiff.place import page_of
from tpose.metadata.maps import bands

METADATA, NODATA = "GDAL_METADATA", "GDAL_NODATA"
_PACKING, _NAME = ("scale", "offset", "unittype"), "description"  # roles
_SPECTRAL_UNIT = "wavelength_units"  # a name


@frozen
class Item:
    """One fact. Without a `sample` it is about the whole picture."""

    name: str
    text: str
    sample: int | None = None
    role: str = ""
    domain: str = ""

    @property
    def key(self) -> str:
        """What the item says of its band."""
        return "" if self.domain or self.sample is None else self.role or self.name

    @property
    def is_statistic(self) -> bool:
        """Whether the item sums up the values."""
        return self.name.startswith("STATISTICS_")

    @property
    def is_packing(self) -> bool:
        """Whether the item is a scale or an offset."""
        return self.key in _PACKING[:2]


def items_in(attrs: Mapping[str, Any]) -> list[Item] | None:
    """None if the tag is absent or damaged. GDAL escapes each text twice."""
    if not isinstance(text := attrs.get(METADATA), str):
        return None
    import html
    from xml.etree import ElementTree

    try:
        return [
            Item(
                each.get("name", ""),
                html.unescape(each.text or ""),
                int(each.attrib["sample"]) if "sample" in each.attrib else None,
                each.get("role", ""),
                each.get("domain", ""),
            )
            for each in ElementTree.fromstring(text).iter("Item")
        ]
    except (ElementTree.ParseError, ValueError):
        return None


def with_items(info: ArrayInfo, items: Iterable[Item]) -> ArrayInfo:
    """The array whose tag has just these items."""
    lines = []
    for item in items:
        import html

        marks = {"name": item.name, "sample": item.sample, "role": item.role, "domain": item.domain}
        given = (f'{k}="{html.escape(str(v))}"' for k, v in marks.items() if v not in (None, ""))
        text = "".join(c if c >= " " or c in "\t\n" else " " for c in item.text)
        lines.append(f"  <Item {' '.join(given)}>{html.escape(html.escape(text, False))}</Item>\n")

    tag = {METADATA: f"<GDALMetadata>\n{''.join(lines)}</GDALMetadata>"} if lines else {}
    return info.without_attrs([METADATA]).with_attrs(tag)


def band_axis(info: ArrayInfo, *, has_several: bool) -> int | None:
    """The axis that `sample` counts. Other axes of a TIFF count pages, which share the tag."""
    if "S" in info.names:
        return info.names.index("S")
    others = [axis for axis in range(info.ndim) if axis not in (page_of(info) or ())]
    return others[0] if len(others) == 1 and has_several else None


def other_items(info: ArrayInfo) -> list[Item]:
    """The items that are in neither the placement nor the quantity."""
    lists = {each.name for each in info.lists}
    spectral = (*bands.SPECTRAL, _SPECTRAL_UNIT) if bands.WAVELENGTH in lists else ()
    return [i for i in items_in(info.attrs) or () if i.key not in (*_PACKING, _NAME, *spectral)]


def read(info: ArrayInfo) -> ArrayInfo:
    """The array with the quantity, the band names and the wavelengths that the tags give."""
    items = items_in(info.attrs) or []
    axis = band_axis(info, has_several=any(item.sample for item in items))
    samples = range(1 if axis is None else info.shape[axis]) if items else ()
    texts = {(item.key, item.sample): item.text for item in items}

    def column(key: str, default: str = "") -> list[str]:
        return [texts.get((key, sample), default) for sample in samples]

    nodata = as_item(info.attrs.get(NODATA), info.dtype)
    quantity = Quantity(missing=(nodata,) if nodata is not None and nodata == nodata else ())
    with contextlib.suppress(ValueError):
        quantity = replace(
            quantity,
            unit=bands.gathered(column("unittype"), axis, ""),
            scale=bands.gathered(list(map(float, column("scale", "1"))), axis, 1),
            offset=bands.gathered(list(map(float, column("offset", "0"))), axis, 0),
        )
    lists = [Listed(CHANNEL_NAMES, None, axis, tuple(column(_NAME)))] if any(column(_NAME)) else []
    with contextlib.suppress(ValueError):
        (unit,) = set(column(_SPECTRAL_UNIT))
        for name in bands.SPECTRAL:
            values = tuple(map(float, column(name)))
            lists.append(Listed(name, unit_name(unit) or None, axis, values))
    return bands.with_quantity(info.with_lists(lists), quantity)


def unpacked(info: ArrayInfo) -> ArrayInfo:
    """An array after `--unpack`, without what the tags say of its packed items."""
    if items := items_in(info.attrs):
        info = with_items(info, (i for i in items if not (i.is_packing or i.is_statistic)))
    return info.with_attrs({NODATA: "nan"}) if NODATA in info.attrs else info


def with_tags(info: ArrayInfo, axis: int | None, tags: Iterable[str]) -> ArrayInfo:
    """The array with these `tags` written from its quantity and its lists along `axis`."""
    missing = bands.missing_item(info) if NODATA in tags else None
    if missing is not None and as_item(info.attrs.get(NODATA), info.dtype) != missing:
        info = info.with_attrs({NODATA: repr(missing.item())})
    old = items_in(info.attrs)
    if METADATA not in tags or (old is None and METADATA in info.attrs):
        return info
    count = 1 if axis is None else info.shape[axis]
    items = [*(i for i in other_items(info) if (i.sample or 0) < count), *_items_for(info, axis)]
    return info if set(items) == set(old or ()) else with_items(info, items)


def _items_for(info: ArrayInfo, axis: int | None) -> Iterator[Item]:
    scale, offset, unit = bands.packing(info, axis)
    if count := len(scale or offset or ()):  # older GDAL takes either only with the other
        scale, offset = scale or [1] * count, offset or [0] * count
    names = bands.listed(info, axis, CHANNEL_NAMES)
    columns = (
        *([_spelled(number) for number in each or ()] for each in (scale, offset)),
        unit or (),
        names.values if names else (),
    )
    for role, texts in zip((*_PACKING, _NAME), columns, strict=True):
        yield from (Item(role.upper(), str(t), n, role) for n, t in enumerate(texts) if t)
    for name in bands.SPECTRAL:
        found = bands.listed(info, axis, name)
        for sample, value in enumerate(found.values if found else ()):
            yield Item(name, _spelled(value), sample)
            if found and found.unit and name == bands.WAVELENGTH:
                yield Item(_SPECTRAL_UNIT, bands.plural(found.unit), sample)


def _spelled(number: Any) -> str:
    return repr(float(number)).removesuffix(".0")
