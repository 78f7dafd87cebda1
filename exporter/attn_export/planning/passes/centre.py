"""Subtract an input's mean, but only where the layer's own bias cancels it, as with raw sensor readings.

Subtracting any other mean would turn an input that is quieter than the data into noise. Here the output
is large wherever the difference from the mean is, so the error stays in proportion for every input.
"""

from dataclasses import replace

import numpy as np

from attn_export.planning.recipe import Recipe
from attn_export.quantize.plan import Plan, Projection
from attn_runtime.arrays import Array
from attn_runtime.verify.measures import energy

CANCELLED = 4  # how many times more energy the mean has than the output that is left


def centred_on(projection: Projection, centre: Array) -> Projection:
    bias = (projection.bias + centre.astype(np.float64) @ projection.kernel).astype(np.float32)
    moments = replace(projection.moments, mean=projection.moments.mean - centre)
    return replace(projection, centre=centre, bias=bias, moments=moments)


def _centred(projection: Projection) -> Projection:
    moments, kernel = projection.moments, projection.kernel
    if not moments.is_measured or projection.window or projection.is_balanced:
        return projection
    variance = np.diag(moments.covariance)
    # In whole steps of about a deviation, which is close enough, and tells nothing of any one sample.
    step = np.exp2(np.floor(np.log2(np.maximum(variance, 1e-30)) / 2))
    centre = (np.rint(moments.mean / step) * step).astype(np.float32)
    shift = np.einsum("i,io->o", centre, kernel, dtype=np.float64)
    left = energy(shift + projection.bias) + float(variance @ np.einsum("io,io->i", kernel, kernel))
    return centred_on(projection, centre) if energy(shift) > CANCELLED * left else projection


def centre(plan: Plan, recipe: Recipe) -> Plan:
    contexts = {heads.output for heads in plan.attention.values()}
    return plan.updated({name: _centred(one) for name, one in plan.to_round.items() if name not in contexts})
