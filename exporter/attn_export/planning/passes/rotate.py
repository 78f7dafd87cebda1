"""Mix blocks of input channels, after QuaRot, so that no channel dominates a token's range."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from attn_export.planning.recipe import Recipe
from attn_export.quantize.matrices import rotate_rows
from attn_export.quantize.plan import Plan, Projection

WIDE_INPUT = 2048  # such inputs follow an activation and are spiky, so they get twice the rotation


def _rotated(projection: Projection, recipe: Recipe) -> Projection:
    kernel = projection.kernel
    # A Hadamard matrix gathers a smooth or constant token into one channel. Mixed signs prevent that.
    signs = np.random.RandomState(0).choice(np.array([-1, 1], np.float32), len(kernel))
    # With no statistics to smooth by, rotation alone deals with loud channels, so it is wider.
    block = recipe.rotation * (1 if projection.moments.is_measured else 2)
    block *= 2 if len(kernel) >= WIDE_INPUT else 1
    kernel = rotate_rows(np.pad(kernel * signs[:, None], ((0, -len(kernel) % block), (0, 0))), block)
    gain = signs if projection.gain is None else signs * projection.gain
    return replace(projection.with_kernel(kernel), gain=gain, rotation=block)


def rotate(plan: Plan, recipe: Recipe) -> Plan:
    chosen = {name: one for name, one in plan.to_round.items() if not (one.is_balanced or one.window)}
    return plan.updated({name: _rotated(one, recipe) for name, one in chosen.items()})
