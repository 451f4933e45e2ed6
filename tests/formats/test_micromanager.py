"""A Micro-Manager stack keeps its calibration, however many stage positions it has."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest
import zarr

import tpose

POSITIONS, CHANNELS, PLANE = 2, ("DAPI", "GFP"), (4, 6)
_PAGE_HEADER = 162  # bytes, after which Micro-Manager always puts the pixels


def ome_xml():
    def image(position):
        parts = (
            f'<Channel ID="Channel:{position}:{c}" Name="{name}" SamplesPerPixel="1"/>'
            f'<TiffData FirstC="{c}" IFD="{2 * position + c}" PlaneCount="1"/>'
            f'<Plane TheC="{c}" TheT="0" TheZ="0" PositionX="{900 * position}"/>'
            for c, name in enumerate(CHANNELS)
        )
        return (
            f'<Image ID="Image:{position}"><Pixels DimensionOrder="XYCZT" Type="uint16" SizeX="6" '
            'SizeY="4" SizeZ="1" SizeC="2" SizeT="1" PhysicalSizeX="0.25" PhysicalSizeY="0.25">'
            f"{''.join(parts)}</Pixels></Image>"
        )

    images = "".join(map(image, range(POSITIONS)))
    return f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06">{images}</OME>'


def save_stack(path, description, **settings):
    """The layout is that of Micro-Manager's documentation: a summary, pages, and their index."""
    summary = {"MicroManagerVersion": "2", "Frames": 1, "Positions": POSITIONS, "Channels": 2}
    summary, text = json.dumps(summary | settings).encode(), description.encode() + b"\0"
    marks = 54773648, 0, 483765892, 0, 99384722, 0, 2355492, len(summary)
    data = bytearray(b"II*\0" + struct.pack("<9I", 0, *marks) + summary)
    texts = {270: (len(text), len(data)), 51123: (8, len(data) + len(text))}
    data += text + b'{"a": 1}'
    link, index = 4, []
    for position, channel in np.ndindex(POSITIONS, len(CHANNELS)):
        data += bytes(len(data) % 2)
        struct.pack_into("<I", data, link, start := len(data))
        index += [channel, 0, 0, position, start]
        numbers = {256: 6, 257: 4, 258: 16, 259: 1, 262: 1, 273: start + _PAGE_HEADER, 277: 1}
        numbers |= {278: 4, 279: 48, 284: 1, 296: 1}
        tags = [(code, 4, 1, value) for code, value in numbers.items()]
        tags += [(code, 2, *place) for code, place in texts.items()]
        data += struct.pack("<H", 13) + b"".join(struct.pack("<2H2I", *t) for t in sorted(tags))
        link = len(data)
        data += bytes(4) + np.full(PLANE, 10 * position + channel, "<u2").tobytes()
    struct.pack_into("<I", data, 12, len(data))
    data += struct.pack(f"<{2 + len(index)}I", 3453623, len(index) // 5, *index)
    for slot, mark in ((20, 347834724), (28, 84720485)):
        struct.pack_into("<I", data, slot, len(data))
        data += struct.pack("<2I", mark, 2) + b"{}"
    Path(path).write_bytes(data)


@pytest.mark.parametrize("has_xml", [True, False])
def test_one_position_keeps_its_pixel_size_and_its_channels(has_xml):
    if has_xml:
        save_stack("a_MMStack.ome.tif", ome_xml())
    else:
        save_stack("a_MMStack.ome.tif", "no XML", PixelSize_um=0.25, ChNames=CHANNELS)
    tpose.convert("a_MMStack.ome.tif", "out.ome.zarr", slice="R=1")
    image = zarr.open_group("out.ome.zarr")
    (level,) = image.attrs["ome"]["multiscales"][0]["datasets"]
    assert image["0"][:, 0, 0].tolist() == [10, 11]
    assert level["coordinateTransformations"][0]["scale"] == [1, 0.25, 0.25]
    assert tuple(each["label"] for each in image.attrs["ome"]["omero"]["channels"]) == CHANNELS
    if has_xml:
        assert image["0"].attrs["plane_metadata"]["records"] == [{"PositionX": "900"}] * 2
