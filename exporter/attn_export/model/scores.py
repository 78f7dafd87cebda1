"""From projected Q, K and V to the context: the part of attention that stays in float."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice, pairwise

import numpy as np
import tensorflow as tf

from attn_export.model.original import Tensor

# Added to scores. The future is lower still, so a query with nothing to attend to stays causal.
PADDING_SCORE, FUTURE_SCORE = -1e30, -1e32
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
    bias: Tensor | None = None  # shaped as `pairs`, and added to the scores as it is
    history: int | None = None  # `bias` hides every key that is further back than this
    padding_score: float = PADDING_SCORE
    future_score: float = FUTURE_SCORE

    @property
    def tensors(self) -> list[Tensor]:
        return [one for one in (self.keys, self.pairs, self.bias) if one is not None]

    def penalty(self, queries: slice, keys: slice) -> Tensor | None:
        """What to add to the scores of these queries against these keys. A free length has no `stop`."""
        terms = []
        if self.keys is not None:
            keep = _part(self.keys, keys)
            terms.append(reshaped((keep - 1) * -self.padding_score, [keep.shape[0], 1, 1, keep.shape[1]]))
        if self.pairs is not None:
            terms.append((_part(self.pairs, queries, keys) - 1) * -self.padding_score)
        if self.bias is not None:
            terms.append(_part(self.bias, queries, keys))
        if self.causal:
            future = np.arange(keys.stop) > np.arange(queries.start, queries.stop)[:, None]
            terms.append(tf.constant((future * self.future_score)[None, None], tf.float32))
        return sum(terms[1:], terms[0]) if terms else None

    def sees_any_key(self, queries: int, keys: int) -> Tensor | None:
        """[batch or 1, heads or 1, queries or 1, 1], or None if every query does."""
        if self.keys is None and self.pairs is None:
            return None
        best = tf.reduce_max(self.penalty(slice(0, queries), slice(0, keys)), -1, keepdims=True)
        return tf.cast(best > -1, tf.float32)


@dataclass(frozen=True)
class HeadLayout:
    heads: int
    key_heads: int  # each serves a run of the query heads
    # Norms and rotary positions, on Q's heads and then K's: [batch, heads + key_heads, seq, depth].
    encode: Callable[[Tensor], Tensor] | None = None

    @property
    def is_plain(self) -> bool:
        return self.heads == self.key_heads and not self.encode

    def split(self, projected: Iterable[tuple[Tensor, Sequence[int]]]) -> list[Tensor]:
        """Q, K and V by head, from tensors that hold one or more of them side by side, with these widths.

        In a stream's step all operations cost about the same, so those in one tensor are handled at once.
        """
        counts = iter((self.heads, self.key_heads, self.key_heads))
        parts: list[Tensor] = []
        both = None
        for joined, widths in projected:
            own = list(islice(counts, len(widths)))
            if len({width // count for width, count in zip(widths, own, strict=True)}) > 1:
                parts += map(split_heads, tf.split(joined, widths, -1), own, strict=True)
                continue
            split = split_heads(joined, sum(own))
            parts += [split[:, start:stop] for start, stop in pairwise(accumulate(own, initial=0))]
            if self.encode and len(own) == 3:
                both = split[:, : -self.key_heads]
        if self.encode:
            both = self.encode(tf.concat(parts[:2], 1) if both is None else both)
            parts[:2] = both[:, : self.heads], both[:, self.heads :]
        return parts


def _part(x: Tensor, *spans: slice) -> Tensor:
    """Along the last axes. A whole tensor stays the same one, so that blocks share one constant."""
    is_whole = all(
        span.stop is None or span == slice(0, size)
        for span, size in zip(spans, x.shape[-len(spans) :], strict=True)
    )
    return x if is_whole else x[(..., *spans)]


def reshaped(x: Tensor, shape: Iterable[int | None]) -> Tensor:
    """A free length is None. It is the only unknown size, so the file needs no arithmetic on shapes."""
    sizes = list(shape)
    if None in sizes and x.shape == sizes:  # a converter cannot tell that this would do nothing
        return x
    if sizes[0] is None and None in sizes[1:]:  # Keras's own traces leave the batch open too
        sizes[0] = tf.shape(x)[0]
    return tf.reshape(x, [-1 if size is None else size for size in sizes])


def split_heads(joined: Tensor, heads: int) -> Tensor:
    """[batch, seq, heads * depth] -> [batch, heads, seq, depth]"""
    batch, length, width = joined.shape
    return tf.transpose(reshaped(joined, [batch, length, heads, width // heads]), [0, 2, 1, 3])


def join_heads(split: Tensor) -> Tensor:
    batch, heads, length, depth = split.shape
    return reshaped(tf.transpose(split, [0, 2, 1, 3]), [batch, length, heads * depth])


def _regrouped(x: Tensor, heads: int) -> Tensor:
    """[batch, n, rows, size] with that many heads. Query heads that share a key head become its rows."""
    return x if x.shape[1] == heads else tf.reshape(x, [x.shape[0], heads, -1, x.shape[3]])


def _attend(query: Tensor, key: Tensor, value: Tensor, penalty: Tensor | None) -> tuple[Tensor, Tensor]:
    heads, key_heads = query.shape[1], key.shape[1]
    scores = _regrouped(tf.matmul(_regrouped(query, key_heads), key, transpose_b=True), heads)
    scores = tf.cast(scores, tf.float32)  # under mixed precision too
    weights = tf.cast(tf.nn.softmax(scores if penalty is None else scores + penalty), value.dtype)
    return _regrouped(tf.matmul(_regrouped(weights, key_heads), value), heads), weights


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Mask, whole: bool
) -> tuple[Tensor, Tensor | None]:
    """Split heads in, with Q already scaled; the joined context out, and the weights if `whole`."""
    batch, heads, queries, _ = query.shape
    keys = key.shape[2]
    if whole or keys is None or 4 * batch * heads * queries * keys <= WHOLE_SCORE_BYTES:
        context, weights = _attend(query, key, value, mask.penalty(slice(0, queries), slice(0, keys)))
        return join_heads(context), weights

    rows = max(PIECE_SCORE_BYTES // (4 * batch * keys), MIN_PIECE_QUERIES)
    count = max(round(queries / rows), 1)
    spans = [slice(*edges) for edges in pairwise(queries * index // count for index in range(count + 1))]
    # No query of a causal piece looks past the piece's end.
    visible = [slice(0, min(span.stop, keys) if mask.causal else keys) for span in spans]
    penalties = list(map(mask.penalty, spans, visible, strict=True))

    contexts = []
    for head in range(heads):
        shared = head * key.shape[1] // heads
        q, k, v = query[:, head : head + 1], key[:, shared : shared + 1], value[:, shared : shared + 1]
        for span, seen, penalty in zip(spans, visible, penalties, strict=True):
            own = penalty[:, head : head + 1] if penalty is not None and penalty.shape[1] > 1 else penalty
            contexts.append(_attend(q[:, :, span], k[:, :, seen], v[:, :, seen], own)[0])
    return join_heads(tf.reshape(tf.concat(contexts, 2), [batch, heads, queries, value.shape[3]])), None
