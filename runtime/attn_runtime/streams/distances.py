"""How far each key lies behind each new position. A key that may not be seen is at the model's length."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from attn_runtime.arrays import Array


@lru_cache(16)
def among_new(rows: int, hidden: int) -> Array:
    """[1, rows, rows]"""
    places = np.arange(rows, dtype=np.int32)
    near = places[None, :, None] - places
    return np.where(near < 0, np.int32(hidden), near)


@lru_cache(16)
def _two_turns(slots: int, window: int, hidden: int, is_full: bool) -> Array:
    """For a ring whose next slot is 0, and again. Any other position's distances are a part of this."""
    turn = np.arange(slots, 0, -1, dtype=np.int32)
    turn[turn >= window] = hidden
    return np.concatenate([turn, turn if is_full else np.full_like(turn, hidden)])[None, None]


def to_ring(position: int, rows: int, size: int, slots: int, window: int, hidden: int) -> Array:
    """[1, rows, size], to the first `size` of a ring's `slots`, after so many positions."""
    start = slots - position % slots
    behind = _two_turns(slots, window, hidden, position >= slots)[..., start : start + min(size, slots)]
    if size > slots:  # a static graph's cache may be longer than the window
        behind = np.concatenate([behind, np.full((1, 1, size - slots), hidden, np.int32)], 2)
    if rows == 1:
        return behind
    far = behind + np.arange(rows, dtype=np.int32)[:, None]
    return np.where(far < window, far, np.int32(hidden))
