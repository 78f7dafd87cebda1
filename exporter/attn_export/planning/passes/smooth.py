"""Scale each input channel so that its noise and its weights' noise cost the same, after SmoothQuant."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from attn_export.planning.recipe import Recipe
from attn_export.quantize.plan import Plan, Projection
from attn_runtime.arrays import Array


def _floored(values: Array) -> Array:
    """A channel that was quiet in calibration may not stay so."""
    return np.maximum(values.astype(np.float64), max(0.02 * np.median(values), 1e-8 * values.max(), 1e-30))


def _smoothed(projection: Projection) -> Projection:
    kernel, moments = projection.kernel, projection.moments
    sensitivity = np.square(kernel).sum(1) if moments.sensitivity is None else moments.sensitivity
    # A token's range is set by its peaks, and a channel with a mean is at its peak in every token.
    power = np.diag(moments.covariance) + 2 * np.square(moments.trusted_mean)
    gain = _floored(sensitivity) ** 0.25 / _floored(power) ** 0.3
    gain = (gain / np.median(gain)).astype(np.float32)
    return replace(projection.with_kernel(kernel / gain[:, None]), gain=gain)


def smooth(plan: Plan, recipe: Recipe) -> Plan:
    chosen = {name: one for name, one in plan.to_round.items() if not (one.is_balanced or one.window)}
    return plan.updated({name: _smoothed(one) for name, one in chosen.items()})
