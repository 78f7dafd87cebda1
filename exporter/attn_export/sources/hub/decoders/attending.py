"""The core of causal self-attention."""

from __future__ import annotations

from functools import lru_cache

import numpy as np
import tensorflow as tf

from attn_export.model.original import Tensor
from attn_runtime.arrays import Array

PENALTY = -1e30


@lru_cache(maxsize=1)
def _future(length: int) -> Array:
    return np.triu(np.full((length, length), PENALTY, np.float32), 1)


def causal_attention(query: Tensor, key: Tensor, value: Tensor, heads: int, key_heads: int) -> Tensor:
    """[batch, length, heads * depth], from a query of that shape that is already divided by sqrt(depth).

    The key and the value are [batch, length, key_heads * depth]. Each of their heads serves a run of the
    query's, and is not repeated for them.
    """
    batch, length, width = query.shape
    depth = width // heads
    grouped = tf.reshape(query, [batch, length, key_heads, heads // key_heads, depth])
    keys, values = (
        tf.transpose(tf.reshape(one, [batch, length, key_heads, depth]), [0, 2, 1, 3]) for one in (key, value)
    )
    scores = tf.einsum("bkgtd,bksd->bkgts", tf.transpose(grouped, [0, 2, 3, 1, 4]), keys)
    attended = tf.einsum("bkgts,bksd->bkgtd", tf.nn.softmax(scores + _future(length)), values)
    return tf.reshape(tf.transpose(attended, [0, 3, 1, 2, 4]), [batch, length, width])
