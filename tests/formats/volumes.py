"""What the tests of NIfTI, MRC and FITS share."""

import numpy as np

from tests.axes.cases import random_slice, spelled


def numbered(shape, dtype="f4"):
    """Each item is its own flat index, so that a result tells where every item came from."""
    return np.arange(np.prod(shape)).reshape(shape).astype(dtype)


def indices(result, shape):
    """For each item of a result of `numbered(shape)`, its old index and its new one, as rows."""
    old = np.unravel_index(np.asarray(result).astype(int).ravel(), shape)
    return np.transpose(old), np.indices(result.shape).reshape(result.ndim, -1).T


def random_options(rng, shape, movable=None):
    """Random `--slice`, `--flip` and `--axes`. Only the first `movable` axes are permuted."""
    order = list(range(len(shape)))
    order[:movable] = rng.sample(order[:movable], len(order[:movable]))
    index = [random_slice(rng, n) if rng.random() < 0.6 else slice(None) for n in shape]
    options = ["--axes", ",".join(map(str, order)), f"--slice={spelled(index)}"]
    return options + (["--flip", rng.randrange(len(shape))] if rng.random() < 0.5 else [])
