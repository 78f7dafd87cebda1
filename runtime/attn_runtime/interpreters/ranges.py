"""Files whose arithmetic covers only a range of inputs: integer-only ones, and those that compute in fp16."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from attn_runtime.arrays import Array, Arrays
from attn_runtime.bundle.manifest import Variant
from attn_runtime.bundle.signature import Signature
from attn_runtime.errors import AttnError
from attn_runtime.inputs import without_padding

MAX_CLIPPED = 0.01  # of a row's energy; more would leave under 20 dB before the model starts
MAX_ROUNDED = 0.03
_ADVICE = "Calibrate on such data too, or export with --int8."


def _row_energies(array: Array) -> Array:
    rows = array.reshape(len(array), -1)
    return np.einsum("ij,ij->i", rows, rows)


def _require_within(name: str, what: str, array: Array, ends: Any) -> None:
    """Each channel counts in units of its own range, as a model scales them."""
    lows, highs = np.asarray(ends, np.float32)
    values = (array - (lows + highs) / 2) / np.maximum((highs - lows) / 2, np.float32(1e-30))
    excess = np.maximum(np.abs(values) - 1, 0)
    lost = _row_energies(excess) > MAX_CLIPPED * np.maximum(_row_energies(values), 1)
    if lost.any():
        worst = excess[lost.argmax()].argmax()
        channel = worst % len(lows)
        raise AttnError(
            f"input {name!r} has {what}{array[lost.argmax()].flat[worst]:g} in channel {channel}; "
            f"this integer-only model covers {lows[channel]:g} to {highs[channel]:g} there. {_ADVICE}"
        )


def means_and_swings(signature: Signature, arrays: Arrays, name: str, ends: Any) -> tuple[Array, Array]:
    """Of each row's real tokens: their mean, and how much they move about it, as a share of half the range.

    Both are NaN for a row that is mostly padding, as a few tokens may have any mean.
    """
    tokens = (
        arrays[name].reshape(len(arrays[name]), -1, arrays[name].shape[-1]).astype(np.float32, copy=False)
    )
    mask = arrays.get(signature.mask or "")
    real = (
        np.ones(tokens.shape[:2], np.float32)
        if mask is None or mask.shape != tokens.shape[:2]
        else (mask != 0).astype(np.float32)
    )
    counts = np.where(real.mean(1) > 1 / 4, real.sum(1), np.nan)
    with np.errstate(all="ignore"):
        means = (real[:, None] @ tokens)[:, 0] / counts[:, None]
        moves = (tokens - means[:, None]) * np.float32(2 / np.maximum(np.subtract(ends[1], ends[0]), 1e-30))
        energies = (np.einsum("ijk,ijk->ij", moves, moves) * real).sum(1)
        return means, np.sqrt(energies / np.where(counts > 1, counts - 1, np.nan) / tokens.shape[2])


def _require_covered(signature: Signature, arrays: Arrays, name: str, bounds: Mapping[str, Any]) -> None:
    _require_within(name, "", arrays[name], bounds["values"])
    if "swing" not in bounds:
        return
    means, swings = means_and_swings(signature, arrays, name, bounds["values"])
    _require_within(name, "a sample with a mean of ", means, bounds["means"])
    least, most = bounds["swing"]
    for is_outside, how in ((swings < least, "flatter"), (swings > most, "livelier")):
        if is_outside.any():
            raise AttnError(
                f"input {name!r} has a sample that is {how} than this integer-only model covers: "
                f"it moves by {swings[is_outside][0]:.2g} of its bounds, not {least:g} to {most:g}. {_ADVICE}"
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
    integers, arrays = {}, without_padding(signature, arrays)
    for name, array in arrays.items():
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
        bounds = variant.bounds.get(name)
        if not bounds or bounds.get("is_layer"):
            span = f"{low * scale:g} to {high * scale:g} in steps of {scale:g}"
            _require_resolved(name, array, exact, clipped, span)
        if bounds:
            _require_covered(signature, arrays, name, bounds)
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
