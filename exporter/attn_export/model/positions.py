"""The tensors through which attention knows where its tokens are."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from attn_export.model.original import Tensor
from attn_export.model.scores import FUTURE_SCORE
from attn_export.quantize.weights import Span
from attn_runtime.arrays import Array

MAX_CONSTANT_LENGTH = 512  # past it, a table of all pairs is too large to keep in a graph
BY_OFFSET = "by_offset"  # marks the gather that makes one of [..., 2 * length - 1] values


class Positions:
    """Of one forward pass. Blocks with the same settings get the same tensors, which are large."""

    def __init__(self, length: int, mask: Tensor | None = None) -> None:
        """With a `mask`, [batch, seq] with 1 for real tokens, `length` is only an upper limit."""
        self._length, self._made = length, dict[Any, Tensor]()
        self.keep = None if mask is None else tf.cast(mask, tf.float32)
        # Counted from the mask, so the length may be free, and no converter folds a table of all pairs.
        self._indices = np.arange(length)[None] if mask is None else tf.cumsum(tf.maximum(mask, 1), 1) - 1

    def _once(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def rotate(self, heads: Tensor, frequencies: Array) -> Tensor:
        """Rotary positions on [batch, heads, seq, depth]: each head's two halves turn as x and y."""
        cosines, sines = self._once(("rotary", frequencies.tobytes()), lambda: self._angles(frequencies))
        first, second = tf.split(heads, 2, -1)
        return heads * cosines + tf.concat([second, first], -1) * sines

    def _angles(self, frequencies: Array) -> list[Tensor]:
        # In float32, as in training: late positions' angles are off by more than the export's own error.
        angles = np.arange(self._length, dtype=np.float32)[:, None] * frequencies.astype(np.float32)
        tables = np.tile(np.cos(angles), 2), np.hstack([-np.sin(angles), np.sin(angles)])
        return [self._look_up(table, self._indices[:, None]) for table in tables]

    def window(self, span: Span) -> Tensor:
        """[batch or 1, 1, queries, keys]: what hides the keys outside the span."""
        reach = max(span.behind or 0, span.ahead) + 1
        offsets = np.arange(-reach, reach + 1)
        is_hidden = (offsets > span.ahead) | (offsets < -(reach if span.behind is None else span.behind))
        return self.bias(np.where(is_hidden, FUTURE_SCORE, 0).astype(np.float32)[None])

    def bias(self, table: Array) -> Tensor:
        """[batch or 1, heads, queries, keys], from a table as `Scoring.bias` describes it."""

        def make() -> Tensor:
            reach = table.shape[1] // 2
            if self.keep is None and self._length > MAX_CONSTANT_LENGTH:
                places = tf.range(self._length)
                line = table[:, np.clip(np.arange(1 - self._length, self._length), -reach, reach) + reach]
                return tf.gather(
                    line[None], places - places[:, None] + (self._length - 1), axis=2, name=BY_OFFSET
                )
            offsets = self._indices[:, None, None, :] - self._indices[:, None, :, None]
            clip = np.clip if self.keep is None else tf.clip_by_value
            starts = np.arange(len(table), dtype=np.int32)[:, None, None] * table.shape[1] + reach
            return self._look_up(table.ravel(), clip(offsets, -reach, reach) + starts)

        return self._once(("bias", table.tobytes()), make)

    def _look_up(self, table: Array, indices: Tensor) -> Tensor:
        return tf.constant(table[indices]) if self.keep is None else tf.gather(table, indices)
