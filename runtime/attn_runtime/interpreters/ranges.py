"""Files whose arithmetic covers only a range of inputs: integer-only ones, and those that compute in fp16."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from attn_runtime.arrays import Array, Arrays
from attn_runtime.errors import AttnError

MAX_CLIPPED = 0.01  # of a row's energy; more would leave under 20 dB before the model starts
MAX_ROUNDED = 0.03


def _row_energies(array: Array) -> Array:
    rows = array.reshape(len(array), -1)
    return np.einsum("ij,ij->i", rows, rows)


def quantize(arrays: Arrays, scale: float, zero_point: int) -> Array:
    """An integer-only layer's input `x`."""
    array = arrays["x"] * (arrays["mask"][..., None] != 0) if "mask" in arrays else arrays["x"]
    exact = array / np.float32(scale)
    rounded = np.rint(exact)
    clipped: Array = np.clip(rounded, -128 - zero_point, 127 - zero_point)
    whole = _row_energies(exact)
    lost = _row_energies(rounded - clipped) > MAX_CLIPPED * whole
    lost |= _row_energies(rounded - exact) > MAX_ROUNDED * whole
    if lost.any():
        row = array[lost.argmax()]
        raise AttnError(
            f"a row of input 'x' spans {row.min():g} to {row.max():g}; this integer-only model covers "
            f"{(-128 - zero_point) * scale:g} to {(127 - zero_point) * scale:g} in steps of {scale:g}. "
            "Calibrate on data of one level, like this row's, or export with --int8."
        )
    return (clipped + np.float32(zero_point)).astype(np.int8)


def dequantize(array: Array, scale: float, zero_point: int) -> Array:
    return (array.astype(np.float32) - np.float32(zero_point)) * np.float32(scale)


def row_peaks(array: Array) -> Array:
    return np.abs(array).reshape(len(array), -1).max(1)


def outside_levels(arrays: Arrays, levels: Mapping[str, tuple[float, float]]) -> str | None:
    """How the inputs leave the range in which fp16 arithmetic was proved, if they do."""
    for name, (low, high) in levels.items():
        peaks = row_peaks(arrays[name])
        outside = peaks[(peaks > high) | ((peaks < low) & (peaks > 0))]
        if outside.size:
            return (
                f"a row of input {name!r} reaches {outside[0]:g}; this file computes in fp16, and is proved "
                f"for rows that reach {low:g} to {high:g}"
            )
    return None
