"""Scores, mask, softmax and weighted sum: the part of attention that stays in float."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import tensorflow as tf

from attn_export.model.original import Tensor
from attn_export.model.self_attention import FUTURE_SCORE, PADDING_SCORE

# Score tensors past this size fall out of the cache, so they are computed in pieces.
WHOLE_SCORE_BYTES = 2 << 20
PIECE_SCORE_BYTES = 1 << 20
MIN_PIECE_QUERIES = 256  # runtimes repack K and V for every piece


@dataclass(frozen=True)
class Mask:
    """Which keys each query sees. Tensors are float32, and 1 keeps."""

    keys: Tensor | None = None  # [batch, keys]
    pairs: Tensor | None = None  # [batch or 1, heads or 1, queries, keys]
    causal: bool = False
    padding_score: float = PADDING_SCORE
    future_score: float = FUTURE_SCORE

    def key_penalty(self, keep: Tensor) -> Tensor:
        return reshaped((keep - 1) * -self.padding_score, [keep.shape[0], 1, 1, keep.shape[1]])

    def penalty(self, queries: range, keys: int) -> Tensor | None:
        """What to add to the scores of these queries against the first `keys` keys."""
        terms = []
        if self.keys is not None:
            terms.append(self.key_penalty(self.keys[:, :keys]))
        if self.pairs is not None:
            terms.append((self.pairs[:, :, queries.start : queries.stop, :keys] - 1) * -self.padding_score)
        if self.causal:
            future = np.arange(keys) > np.array(queries)[:, None]
            terms.append(tf.constant((future * self.future_score)[None, None], tf.float32))
        return sum(terms[1:], terms[0]) if terms else None

    def sees_any_key(self, queries: int, keys: int) -> Tensor | None:
        """[batch or 1, heads or 1, queries or 1, 1], or None if every query does."""
        if self.keys is None and self.pairs is None:
            return None
        best = tf.reduce_max(self.penalty(range(queries), keys), -1, keepdims=True)
        return tf.cast(best > -1, tf.float32)


def reshaped(x: Tensor, shape: Iterable[int | None]) -> Tensor:
    """A free length is None. It is the only unknown size, so the file needs no arithmetic on shapes."""
    return tf.reshape(x, [-1 if size is None else size for size in shape])


def split_heads(joined: Tensor, heads: int) -> Tensor:
    """[batch, seq, heads * depth] -> [batch, heads, seq, depth]"""
    batch, length, width = joined.shape
    return tf.transpose(reshaped(joined, [batch, length, heads, width // heads]), [0, 2, 1, 3])


def join_heads(split: Tensor) -> Tensor:
    batch, heads, length, depth = split.shape
    return reshaped(tf.transpose(split, [0, 2, 1, 3]), [batch, length, heads * depth])


def _attend(query: Tensor, key: Tensor, value: Tensor, penalty: Tensor | None) -> tuple[Tensor, Tensor]:
    scores = tf.matmul(query, key, transpose_b=True)
    weights = tf.nn.softmax(scores if penalty is None else scores + penalty)
    return tf.matmul(weights, value), weights


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Mask, whole: bool
) -> tuple[Tensor, Tensor | None]:
    """Split heads in, with Q already scaled; the split context out, and the weights if `whole`."""
    batch, heads, queries, _ = query.shape
    keys = key.shape[2]
    if keys is None:  # only an encoder has a free length, so only keys can be masked
        return _attend(query, key, value, None if mask.keys is None else mask.key_penalty(mask.keys))
    if whole or 4 * batch * heads * queries * keys <= WHOLE_SCORE_BYTES:
        return _attend(query, key, value, mask.penalty(range(queries), keys))

    rows = max(PIECE_SCORE_BYTES // (4 * batch * keys), MIN_PIECE_QUERIES)
    count = max(round(queries / rows), 1)
    edges = [queries * index // count for index in range(count + 1)]
    spans = [range(start, stop) for start, stop in pairwise(edges)]
    # No query of a causal piece looks past the piece's end.
    visible = [min(span.stop, keys) if mask.causal else keys for span in spans]
    penalties = [mask.penalty(span, seen) for span, seen in zip(spans, visible, strict=True)]

    contexts = []
    for head in range(heads):
        q, k, v = (tensor[:, head : head + 1] for tensor in (query, key, value))
        for span, seen, penalty in zip(spans, visible, penalties, strict=True):
            own = penalty[:, head : head + 1] if penalty is not None and penalty.shape[1] > 1 else penalty
            contexts.append(_attend(q[:, :, span.start : span.stop], k[:, :, :seen], v[:, :, :seen], own)[0])
    return tf.reshape(tf.concat(contexts, 2), [batch, heads, queries, value.shape[3]]), None
