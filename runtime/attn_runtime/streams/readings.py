"""Between the readings that a caller feeds, and the whole hops that a step takes."""

from __future__ import annotations

import numpy as np

from attn_runtime.arrays import Array, Arrays
from attn_runtime.bundle.hops import Hops, Pace


def piece(arrays: Arrays, start: int, stop: int | None) -> Arrays:
    return {name: array[:, start:stop] for name, array in arrays.items()}


def length_of(arrays: Arrays) -> int:
    return next(iter(arrays.values())).shape[1] if arrays else 0


def padded(arrays: Arrays, front: int, back: int) -> Arrays:
    """With copies of the end readings. No result depends on them, but zeros could make a NaN that spreads."""
    length = length_of(arrays)
    places = np.clip(np.arange(-front, length + back), 0, length - 1)
    return {name: array.take(places, 1) for name, array in arrays.items()}


def as_hops(arrays: Arrays, size: int) -> Arrays:
    """[1, hops * size, ...] -> [1, hops, size, ...]. A hop of one reading has no axis of its own."""
    if size == 1:
        return arrays
    return {name: array.reshape(1, -1, size, *array.shape[2:]) for name, array in arrays.items()}


def completed(hops: Hops, pace: Pace, steps: Array, first_hop: int, before: int, after: int) -> Array:
    """Of the steps' results from `first_hop` on, the positions that readings `before` to `after` complete."""
    rate = hops.size // pace.stride
    rows = steps if rate == 1 else steps.reshape(1, steps.shape[1] * rate, *steps.shape[3:])
    shift = hops.delay(pace) - first_hop * rate
    return rows[:, pace.count(before) + shift : pace.count(after) + shift]
