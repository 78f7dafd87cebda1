"""Rotations, and the change of basis that suits two operands at once."""

from functools import cache

import numpy as np

from attn_runtime.arrays import Array

SLAB_VALUES, MIN_SLAB_COLUMNS = 4 << 20, 2048


def slabs(matrix: Array) -> list[slice]:
    """Runs of columns to work on in turn, as a copy of a whole vocabulary's can take a gigabyte."""
    width = max(SLAB_VALUES // len(matrix), MIN_SLAB_COLUMNS)
    return [slice(start, start + width) for start in range(0, matrix.shape[1], width)]


@cache
def rotation(size: int) -> Array:
    """An orthogonal matrix that spreads each channel over all: Hadamard, times a DCT-IV for odd factors."""
    if size % 2 == 0:
        return np.kron(np.array([[1, 1], [1, -1]]) / np.sqrt(2), rotation(size // 2))
    centres = np.arange(size) + 0.5
    return np.sqrt(2 / size) * np.cos(np.pi / size * np.outer(centres, centres))


def rotate_rows(matrix: Array, block: int) -> Array:
    """Mix each run of `block` rows, as `x @ rotation(block)` mixes each run of channels."""
    grouped = matrix.reshape(-1, block, matrix.shape[1])
    return (rotation(block).T.astype(matrix.dtype) @ grouped).reshape(matrix.shape)


def damped(matrix: Array, share: float) -> Array:
    """Add `share` of the mean variance to the diagonal, so that the matrix has an inverse."""
    result = matrix.copy()
    result[np.diag_indices(len(matrix))] += share * np.trace(matrix) / len(matrix) or 1.0
    return result


def _power(matrix: Array, exponent: float) -> Array:
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * values**exponent) @ vectors.T


def balancing(left: Array, right: Array) -> Array:
    """T such that `a @ T` and `b @ inv(T).T` have the same, evenly spread, covariance.

    `left` and `right` are the covariances of a and b. Dot products of a with b stay as they were,
    and the error that rounding either of them adds is least.
    """
    if not (left.any() and right.any()):  # a pruned head
        return np.eye(len(left))
    left, right = damped(left.astype(np.float64), 0.01), damped(right.astype(np.float64), 0.01)
    root = _power(left, 0.5)
    return _power(left, -0.5) @ _power(root @ right @ root, 0.25) @ rotation(len(left))
