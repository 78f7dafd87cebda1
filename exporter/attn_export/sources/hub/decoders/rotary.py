"""Rotary positions: each head's two halves are the coordinates of points that turn with the position."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from attn_export.model.original import Tensor
from attn_export.sources.hub.checkpoint import Checkpoint
from attn_runtime.arrays import Array

Angles = tuple[Tensor, Tensor]  # cosines and signed sines, each [length, 1, depth]

_SCALINGS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


def frequencies_of(checkpoint: Checkpoint, depth: int) -> Array:
    """[depth / 2], in radians a position."""
    if depth % 2:
        raise checkpoint.unsupported(f"rotary positions on heads of depth {depth}", "even depths are")
    kind, given = _settings(checkpoint)
    plain = given["rope_theta"] ** -(np.arange(0, depth, 2) / depth)
    if kind == "llama3":
        # Pairs that turn often within the context of training keep their pace, and the slow ones are slowed.
        turns = given["original_max_position_embeddings"] * plain / (2 * np.pi)
        kept = np.interp(turns, [given["low_freq_factor"], given["high_freq_factor"]], [0, 1])
        return plain * (kept + (1 - kept) / given["factor"])
    return plain / given.get("factor", 1)


def _settings(checkpoint: Checkpoint) -> tuple[str, dict[str, float]]:
    """transformers 4 writes rope_theta and rope_scaling, and 5 writes both into rope_parameters."""
    config = checkpoint.config
    stated: Any = config.get("rope_scaling") or config.get("rope_parameters") or {}
    kind = str(stated.get("rope_type", stated.get("type", "default")) if isinstance(stated, dict) else stated)
    if not isinstance(stated, dict) or kind not in _SCALINGS:
        raise checkpoint.unsupported(f"the rope scaling {kind!r:.60}", f"{', '.join(_SCALINGS)} are")
    keys = ("rope_theta", *_SCALINGS[kind])
    for key, value in stated.items():
        if key not in (*keys, "rope_type", "type") and (key, value) != ("partial_rotary_factor", 1):
            raise checkpoint.unsupported(f"the rope setting {key} = {value!r:.40}", f"{', '.join(keys)} are")
    given = {"rope_theta": config.get("rope_theta", 10_000)} | stated
    return kind, {key: checkpoint.number(key, given.get(key)) for key in keys}


def angles_for(frequencies: Array, length: int) -> Angles:
    # In float32, as in training: late positions' angles are off by more than the export's own error.
    angles = np.arange(length, dtype=np.float32)[:, None] * frequencies.astype(np.float32)
    cosines, sines = np.cos(angles), np.sin(angles)
    return tf.constant(np.hstack([cosines, cosines])), tf.constant(np.hstack([-sines, sines]))


def rotated(heads: Tensor, angles: Angles) -> Tensor:
    """Turn every head of [batch, heads, length, depth]."""
    (cosines, sines), (first, second) = angles, tf.split(heads, 2, -1)
    return heads * cosines + tf.concat([second, first], -1) * sines
