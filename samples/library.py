"""The library in a few lines. Writes `tiles-nhwc.npy` to the current folder."""

from pathlib import Path

import numpy as np

import tpose

source = Path(__file__).with_name("tiles.npy")  # 4 colour ramps, (4, 3, 8, 8)

print(tpose.plan(source, "tiles-nhwc.npy", "NCHW:NHWC"))
print(tpose.convert(source, "tiles-nhwc.npy", "NCHW:NHWC", memory="256M", overwrite=True))

in_memory = tpose.transpose(np.load(source), (0, 2, 3, 1))
with tpose.open(source) as stored:
    lazily = stored.transpose(0, 2, 3, 1)[1:3]

assert (np.load("tiles-nhwc.npy") == in_memory).all()
assert (lazily == in_memory[1:3]).all()
