"""Mix blocks of input channels, after QuaRot, so that no channel dominates a token's range."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from attn_export.planning.recipe import Recipe
from attn_export.quantize.matrices import rotate_rows, rotation
from attn_export.quantize.plan import Plan, Projection
from attn_runtime.arrays import Array

SIGN_PATTERNS = 128
WIDE_INPUT = 2048  # such inputs follow an activation and are spiky, so they get twice the rotation


def _signs(projection: Projection, block: int) -> Array:
    """A Hadamard matrix gathers a smooth or constant token into one channel. Mixed signs prevent that.

    Each block takes, of some random patterns, the one that spreads the data most evenly.
    """
    random, channels = np.random.RandomState(0), len(projection.kernel)
    if not projection.moments.is_measured:
        return random.choice(np.array([-1, 1], np.float32), channels)
    gain = np.ones(channels, np.float32) if projection.gain is None else projection.gain
    second = np.pad(projection.moments.second * np.outer(gain, gain), (0, -channels % block))
    patterns = random.choice(np.array([-1, 1], np.float32), (SIGN_PATTERNS, block))
    mixings, chosen = patterns[:, :, None] * rotation(block), []
    for start in range(0, channels, block):
        powers = (mixings * (second[start : start + block, start : start + block] @ mixings)).sum(1)
        chosen.append(patterns[(powers**3).sum(1).argmin()])
    return np.concatenate(chosen)[:channels]


def _rotated(projection: Projection, recipe: Recipe) -> Projection:
    kernel = projection.kernel
    # With no statistics to smooth by, rotation alone deals with loud channels, so it is wider.
    block = recipe.rotation * (1 if projection.moments.is_measured else 2)
    block *= 2 if len(kernel) >= WIDE_INPUT else 1
    signs = _signs(projection, block)
    kernel = rotate_rows(np.pad(kernel * signs[:, None], ((0, -len(kernel) % block), (0, 0))), block)
    gain = signs if projection.gain is None else signs * projection.gain
    return replace(projection.with_kernel(kernel), gain=gain, rotation=block)


def rotate(plan: Plan, recipe: Recipe) -> Plan:
    chosen = {name: one for name, one in plan.to_round.items() if not (one.is_balanced or one.window)}
    return plan.updated({name: _rotated(one, recipe) for name, one in chosen.items()})
