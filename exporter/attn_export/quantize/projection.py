"""One matrix product as it will be in the file."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from attn_export.quantize.matrices import rotate_rows
from attn_export.quantize.rounding import column_scales, round_nearest, round_with_feedback
from attn_export.quantize.saturation import MAX_PAIR_SUM, largest_pair_sums
from attn_export.quantize.statistics import Moments
from attn_export.recipe import Recipe
from attn_export.weights import Linear
from attn_runtime.arrays import Array
from attn_runtime.errors import AttnError

WIDE_INPUT = 2048  # such inputs follow an activation and are spiky, so they get twice the rotation


@dataclass(frozen=True)
class Stored:
    """A named array: floats, or integers with one scale for each index of the last axis."""

    site: str
    values: Array
    scales: Array | None = None
    bits: int = 8

    def dequantized(self) -> Array:
        return self.values.astype(np.float32) * (np.float32(1) if self.scales is None else self.scales)


@dataclass(frozen=True)
class Projection:
    """y = rotate((x - centre) * gain) @ weights + bias. Integer weights get int8 activations."""

    weights: Stored  # [in, out]; `in` is padded to whole rotation blocks
    bias: Array
    centre: Array | None = None
    gain: Array | None = None
    rotation: int = 1

    def columns(self, start: int, stop: int) -> Projection:
        stored, chosen = self.weights, slice(start, stop)
        scales = None if stored.scales is None else stored.scales[chosen]
        weights = replace(stored, values=stored.values[:, chosen], scales=scales)
        return replace(self, weights=weights, bias=self.bias[chosen])


@dataclass(frozen=True)
class Product:
    """A projection that is still to be rounded: y = (x - moments.mean) @ kernel + bias."""

    linear: Linear
    moments: Moments
    is_balanced: bool = False  # the producer of x has already conditioned it, at no run-time cost


def store_floats(site: str, values: Array, precision: str) -> Stored:
    if precision == "fp16" and np.abs(values).max() > np.finfo(np.float16).max:
        raise AttnError(f"{site} has weights beyond 65504, the range of fp16. Use float32 or --int8.")
    return Stored(site, values.astype(np.float16 if precision == "fp16" else np.float32, copy=False))


def store_integers(site: str, values: Array, bits: int) -> Stored:
    """Round to nearest, for weights that are only stored as integers and computed with as floats."""
    scales = column_scales(values.reshape(-1, values.shape[-1]), bits)
    return Stored(site, round_nearest(values, scales, bits).astype(f"int{bits}"), scales, bits)


def keep_float(site: str, product: Product, precision: str) -> Projection:
    linear = product.linear
    bias = linear.bias - product.moments.mean @ linear.kernel
    return Projection(store_floats(site, linear.kernel, precision), bias.astype(np.float32))


def _smoothing_gain(kernel: Array, moments: Moments) -> Array:
    """Per channel, the factor that makes input noise and weight noise cost the same (SmoothQuant)."""
    sensitivity = np.square(kernel).sum(1) if moments.sensitivity is None else moments.sensitivity

    def floored(values: Array) -> Array:  # a channel that was quiet in calibration may not stay so
        return np.maximum(
            values.astype(np.float64), max(0.02 * np.median(values), 1e-8 * values.max(), 1e-30)
        )

    gain = (floored(sensitivity) / floored(np.diag(moments.covariance))) ** 0.25
    return (gain / np.median(gain)).astype(np.float32)


def quantize(site: str, product: Product, recipe: Recipe) -> Projection:
    kernel, moments = product.linear.kernel, product.moments
    covariance, gain, block = moments.covariance, None, 1
    if not product.is_balanced:
        # A Hadamard matrix gathers a smooth or constant token into one channel. Mixed signs prevent that.
        signs = np.random.RandomState(0).choice(np.array([-1, 1], np.float32), len(kernel))
        gain = signs * _smoothing_gain(kernel, moments)
        # With no statistics to smooth by, rotation alone deals with loud channels, so it is wider.
        block = recipe.rotation * (1 if moments.is_measured else 2) * (2 if len(kernel) >= WIDE_INPUT else 1)
        padding = -len(kernel) % block
        kernel = rotate_rows(np.pad(kernel / gain[:, None], ((0, padding), (0, 0))), block)
        covariance = np.pad(covariance * np.outer(gain, gain), (0, padding))
        covariance = rotate_rows(rotate_rows(covariance, block).T, block)
    return Projection(
        round_kernel(site, kernel, covariance, recipe),
        product.linear.bias.astype(np.float32),
        centre=moments.mean if moments.mean.any() else None,
        gain=gain,
        rotation=block,
    )


def round_kernel(site: str, kernel: Array, covariance: Array, recipe: Recipe) -> Stored:
    bits = 4 if recipe.precision == "int4" else 8
    scales = column_scales(kernel, bits)
    if recipe.limit_pairs:
        scales = np.maximum(scales, largest_pair_sums(kernel) / np.float32(MAX_PAIR_SUM - 1))
    return Stored(
        site, round_with_feedback(kernel, scales, covariance, bits, recipe.limit_pairs), scales, bits
    )
