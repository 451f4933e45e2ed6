"""NIfTI stores the rotation of its qform as (b, c, d) of a unit quaternion whose a is not negative.

For example, (0, 0, 1) is half a turn about z, which is the matrix diag(-1, -1, 1).
"""

from __future__ import annotations

import numpy as np

from tpose.core.box import Array


def rotation_of(stored: Array) -> Array:
    """The matrix of (b, c, d). Within the rounding of their type, a is 0."""
    vector = stored.astype(np.longdouble)
    rest = 1 - vector @ vector
    a = np.sqrt(rest) if rest >= 3 * np.finfo(stored.dtype).eps else 0
    b, c, d = vector
    cross = np.array([[0, -d, c], [d, 0, -b], [-c, b, 0]])
    matrix: Array = np.eye(3) + 2 * (a * cross + cross @ cross) / (a * a + vector @ vector)
    return matrix


def decomposed(matrix: Array) -> tuple[Array, Array, int]:
    """(b, c, d) of the nearest rotation, the voxel's sizes, and qfac, which is -1 for a mirror."""
    sizes = np.linalg.norm(matrix, axis=0)
    qfac = 1 if np.linalg.det(matrix / sizes) > 0 else -1
    left, _, right = np.linalg.svd(matrix / sizes * [1, 1, qfac])  # this drops any shear
    turn = left @ right
    # Four times the products of a, b, c and d. The row of the largest one has the least rounding.
    products, trace = np.empty((4, 4)), np.trace(turn)
    products[0, 0] = 1 + trace
    products[0, 1:] = products[1:, 0] = (turn - turn.T)[[2, 0, 1], [1, 2, 0]]
    products[1:, 1:] = turn + turn.T + (1 - trace) * np.eye(3)
    row = products[np.argmax(np.diag(products))]
    return row[1:] / np.linalg.norm(row) * (-1 if row[0] < 0 else 1), sizes, qfac
