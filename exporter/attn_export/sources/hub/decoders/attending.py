"""The core of causal self-attention."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from attn_export.model.original import Tensor
from attn_export.model.scores import join_heads, split_heads
from attn_export.sources.hub.decoders.rotary import Angles, rotated

PENALTY = -1e30


def future_mask(length: int) -> Tensor:
    """Make it once for all blocks: each copy in a traced graph takes memory several times over."""
    return tf.constant(np.triu(np.full((length, length), PENALTY, np.float32), 1))


def causal_attention(
    joined: Tensor, heads: int, key_heads: int, future: Tensor, angles: Angles | None = None
) -> Tensor:
    """[batch, length, heads * depth], from Q, K and V side by side. Q is already divided by sqrt(depth).

    Each head of K and V serves a run of Q's, and is not repeated for them. In a step every operation costs
    about the same, whatever its size, so all heads are transposed, and turned, at once.
    """
    batch, length, _ = joined.shape
    split = split_heads(joined, heads + 2 * key_heads)
    turned = split if angles is None else rotated(split[:, : heads + key_heads], angles)
    grouped = tf.reshape(turned[:, :heads], [batch, key_heads, heads // key_heads, length, -1])
    scores = tf.einsum("bkgtd,bksd->bkgts", grouped, turned[:, heads : heads + key_heads])
    attended = tf.einsum("bkgts,bksd->bkgtd", tf.nn.softmax(scores + future), split[:, -key_heads:])
    return join_heads(tf.reshape(attended, [batch, heads, length, -1]))
