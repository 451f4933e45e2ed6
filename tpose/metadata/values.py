"""Makes the attributes that speak of an array's values follow a cast or a normalisation.

With `--subtract 273.15`, a `valid_range` of [200, 330] becomes [-73.15, 56.85], and the unit "K"
goes. A number that every channel would need differently is left out, and so is a statistic, which
only a pass over the result could give.
"""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tpose.arrays.steps.cast import Cast
from tpose.core.box import Array
from tpose.core.errors import Warn, listing
from tpose.core.frozen import replace
from tpose.core.ml_floats import is_ml_type, numeric
from tpose.core.model import Dataset, Group
from tpose.core.numbers import FLOAT32, is_float
from tpose.core.quantity import SCALING
from tpose.metadata.cf.quantities import (
    FLAGS,
    MISSING,
    OPPOSITE,
    RANGES,
    UNSIGNED,
    as_meant,
    numbers,
    with_limits,
)
from tpose.metadata.geotiff import gdal
from tpose.metadata.imaging import CHANNELS, RecordTable
from tpose.metadata.ome import multiscales
from tpose.metadata.ome.images import images

_OF_VALUES = (*RANGES, "flag_values", *OPPOSITE)
_STATISTICS = re.compile(r"mrc_statistics|STATISTICS_\w+")
_UNITS = ("units", "unit", "BUNIT", "data units")
# What values mean, or how they are shown. It does not hold once they are shifted or scaled.
_MEANINGS = (
    "standard_name", "calendar", "units_metadata", "reflectance scale factor", "default stretch",
    "data reflectance gain values", "data reflectance offset values", "class lookup", "class names",
    "z plot range", "ColorMap", "nifti_intent_code", "nifti_intent_parameters", "nifti_intent_name",
    "least_significant_digit", "ImageJ_value_calibration", "SATURATE", "SATLEVEL", "GAIN", "EGAIN",
    "MAGZERO", "MAGZP", "MAGZPT", "ZEROPT", "PHOTFLAM", "PHOTFNU",
)  # fmt: skip


def revalued(dataset: Dataset, path: str, step: Cast, warn: Warn) -> Dataset:
    """The dataset whose array `path` has passed `step`, and has its new type and quantity."""
    info = dataset.arrays[path]
    attrs, void = _with_numbers(info.attrs, step)
    void += [key for key in attrs if _is_void(key, attrs, step)]
    if any(key in void for key in FLAGS):
        void += [key for key in FLAGS if key in attrs and key not in void]
    gone = {*void, *SCALING, UNSIGNED, *(_UNITS if step.normalises else ())}
    attrs = _with_missing({key: value for key, value in attrs.items() if key not in gone}, step)
    if not step.is_exact and (table := RecordTable.find(info, CHANNELS)):
        attrs[CHANNELS] = _with_ranges(table.attribute, step)
    info = replace(info, attrs=attrs)
    if (items := gdal.items_in(attrs)) and not step.is_exact:
        void += ["the statistics"] * any(each.is_statistic for each in items)
        stale = ("scale", "offset", "unittype") if step.normalises else ()
        info = gdal.with_items(
            info, (i for i in items if not i.is_statistic and i.key not in stale)
        )
    if void:
        warn(
            f"{path or 'the array'} is {step}, so what spoke of its old values is left out: "
            f"{listing(void)}."
        )
    return _with_windows(dataset.updated({path: info}), path, step)


def _is_void(key: str, attrs: Mapping[str, Any], step: Cast) -> bool:
    if key == "flag_masks":  # floats have no bits
        return not step.is_exact or is_float(step.result)
    if key == "ColorMap" and step.result.kind != "u":
        return True
    is_statistic = not step.is_exact and _STATISTICS.fullmatch(key)
    return bool(is_statistic) or (step.normalises and key in _MEANINGS)


def _with_numbers(attrs: Mapping[str, Any], step: Cast) -> tuple[dict[str, Any], list[str]]:
    """The attributes with their limits and flags converted, and those that cannot be."""
    found = {key: old for key in _OF_VALUES if (old := numbers(attrs.get(key))) is not None}
    if "nifti_cal_min" in found or "nifti_cal_max" in found:  # a 0 has no attribute
        found = {"nifti_cal_min": np.zeros(1), "nifti_cal_max": np.zeros(1)} | found
    if not step.is_uniform or step.result.kind in "bc":
        return dict(attrs), [key for key in found if key in attrs]
    declared = np.dtype(f"i{step.source.itemsize}") if UNSIGNED in attrs else step.source
    new = {k: _converted(as_meant(old, declared, step.source), step) for k, old in found.items()}
    flags = new.pop("flag_values", None)
    is_reversed = step.divide is not None and step.divide.numbers[0] < 0
    result = with_limits(attrs, new, is_reversed=is_reversed)
    if flags is None:
        return result, []
    result["flag_values"] = flags[0] if flags.size == 1 else flags
    have_merged = len(set(flags.tolist())) < len(set(found["flag_values"].tolist()))
    return result, ["flag_values"] * have_merged


def _converted(old: Array, step: Cast) -> Array:
    """No format has attributes of bfloat16, and not all have them of float16."""
    new = step.converted(old)
    is_small_float = is_ml_type(new.dtype) or new.dtype.name == "float16"
    return new.astype(FLOAT32 if is_small_float else new.dtype.type)


def _with_missing(attrs: dict[str, Any], step: Cast) -> dict[str, Any]:
    """Each attribute keeps its own missing values, in their new form."""
    pairs = [(float(old), new) for old, new in step.missing]
    has_nan = is_float(step.result) and not is_ml_type(step.result)
    for key in (key for key in (*MISSING, gdal.NODATA) if key in attrs):
        given = [math.nan]
        with contextlib.suppress(TypeError, ValueError), np.errstate(all="ignore"):
            items = np.ravel(attrs[key]).astype(float).astype(numeric(step.source))
            given = items.astype(float).tolist()
        found = [new for each in given for old, new in pairs if old == each]
        found = found or [new for _, new in pairs[:1]] or [math.nan]
        if not has_nan and found[0] != found[0]:
            del attrs[key]
        elif key == gdal.NODATA:
            attrs[key] = repr(np.array(found[0]).item())
        else:
            items = np.array(list(dict.fromkeys(found)), step.result.type)
            attrs[key] = items[0] if items.size == 1 else items
    return attrs


def _window(ends: Any, step: Cast) -> list[float]:
    """The values that a viewer shows as black and as white, for any channel."""
    steps = [step] if step.is_uniform else step.at_each_position()
    found = np.concatenate([_converted(np.array(ends, float), each) for each in steps]).real
    return [float(found.min()), float(found.max())]


def _with_ranges(table: Any, step: Cast) -> Any:
    """The table of channels, whose column "Range" has such a window for each."""
    with contextlib.suppress(LookupError, TypeError, ValueError, AttributeError):
        records = table["records"]
        steps = _for_channels(step, len(records))
        return table | {
            "records": [
                record | {"Range": _window(record["Range"], own)} if "Range" in record else record
                for record, own in zip(records, steps, strict=True)
            ]
        }
    return table


def _for_channels(step: Cast, count: int) -> list[Cast]:
    each = [step] if step.is_uniform else step.at_each_position()
    return each if len(each) == count else [step] * count


def _with_windows(dataset: Dataset, path: str, step: Cast) -> Dataset:
    """OME-Zarr keeps the windows in the group of the image whose full level is `path`."""
    if step.is_exact:  # such as the widening of a sum, which comes before the image's axes follow
        return dataset
    name = next((group for group, _, levels in images(dataset) if levels[0] == path), None)
    if name is None or not isinstance(group := dataset.nodes[name], Group):
        return dataset
    metadata, _ = multiscales.split(group.attrs)
    with contextlib.suppress(LookupError, TypeError, ValueError):
        listed, channels = metadata["omero"]["channels"], []
        for channel, own in zip(listed, _for_channels(step, len(listed)), strict=True):
            window = dict(channel["window"])
            for low, high in ("min", "max"), ("start", "end"):
                window[low], window[high] = _window([window[low], window[high]], own)
            channels.append(channel | {"window": window})
        metadata["omero"] = metadata["omero"] | {"channels": channels}
        attrs = multiscales.with_metadata(group.attrs, metadata)
        return dataset.updated({name: replace(group, attrs=attrs)})
    return dataset
