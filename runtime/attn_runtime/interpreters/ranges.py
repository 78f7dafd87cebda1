"""Files whose arithmetic covers only a range of inputs: integer-only ones, and those that compute in fp16."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from attn_runtime.arrays import Array, Arrays
from attn_runtime.bundle.manifest import Variant
from attn_runtime.bundle.signature import Signature
from attn_runtime.errors import AttnError
from attn_runtime.inputs import without_padding

MAX_CLIPPED = 0.01  # of a row's energy; more would leave under 20 dB before the model starts
MAX_ROUNDED = 0.03


def _row_energies(array: Array) -> Array:
    rows = array.reshape(len(array), -1)
    return np.einsum("ij,ij->i", rows, rows)


def _require_within(name: str, array: Array, lows: Array, highs: Array) -> None:
    """Each channel counts in units of its own range, as a model scales them."""
    values = (array - (lows + highs) / 2) / np.maximum((highs - lows) / 2, np.float32(1e-30))
    excess = np.maximum(np.abs(values) - 1, 0)
    lost = _row_energies(excess) > MAX_CLIPPED * np.maximum(_row_energies(values), 1)
    if lost.any():
        worst = excess[lost.argmax()].argmax()
        channel = worst % len(lows)
        raise AttnError(
            f"input {name!r} has {array[lost.argmax()].flat[worst]:g} in channel {channel}; "
            f"this integer-only model covers {lows[channel]:g} to {highs[channel]:g} there. "
            "Calibrate on such data too, or export with --int8."
        )


def _require_resolved(name: str, array: Array, exact: Array, clipped: Array, span: str) -> None:
    """A single layer's output is in proportion to its input, so a quiet row needs fine steps too."""
    whole, rounded = _row_energies(exact), np.rint(exact)
    lost = _row_energies(rounded - clipped) > MAX_CLIPPED * whole
    lost |= _row_energies(rounded - exact) > MAX_ROUNDED * whole
    if lost.any():
        row = array[lost.argmax()]
        raise AttnError(
            f"a row of input {name!r} spans {row.min():g} to {row.max():g}; this integer-only model covers "
            f"{span}. Calibrate on data of one level, like this row's, or export with --int8."
        )


def quantize(signature: Signature, variant: Variant, arrays: Arrays) -> Arrays:
    """An integer-only file's inputs."""
    integers = {}
    for name, array in without_padding(signature, arrays).items():
        dtype = variant.integer_types.get(name, "int8")
        if name not in variant.quantization:  # ids, or a mask
            integers[name] = array.astype(np.int32, copy=False)
            if array.dtype.kind == "f" and not np.array_equal(integers[name], array):
                raise AttnError(
                    f"input {name!r} has fractions; this integer-only model expects whole numbers there."
                )
            continue
        (scale, zero), limits = variant.quantization[name], np.iinfo(dtype)
        low, high, exact = limits.min - zero, limits.max - zero, array / np.float32(scale)
        clipped = np.clip(np.rint(exact), low, high)
        if name in variant.bounds:
            _require_within(name, array, *np.asarray(variant.bounds[name], np.float32))
        else:
            _require_resolved(
                name, array, exact, clipped, f"{low * scale:g} to {high * scale:g} in steps of {scale:g}"
            )
        integers[name] = (clipped + np.float32(zero)).astype(dtype)
    return integers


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
