"""Saves crops of the photographs that come with scikit-image, channels first, as a `.npy` file.

python samples/photographs.py OUT.npy [COUNT]
"""

import sys

import numpy as np
from skimage import data

SIDE = 224


def main(path: str, count: int) -> None:
    photographs = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket()]
    images = np.lib.format.open_memmap(path, "w+", np.uint8, (count, 3, SIDE, SIDE))
    rng = np.random.default_rng(0)
    for index in range(count):
        photograph = photographs[index % len(photographs)]
        top, left = (rng.integers(extent - SIDE) for extent in photograph.shape[:2])
        images[index] = photograph[top : top + SIDE, left : left + SIDE].transpose(2, 0, 1)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 2000)
