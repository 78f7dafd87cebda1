"""How planned operations are spelled. This class is plain TensorFlow; each format overrides parts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from attn_export.model import scores
from attn_export.model.original import Tensor
from attn_export.model.self_attention import FUTURE_SCORE, PADDING_SCORE
from attn_export.quantize.matrices import rotation
from attn_export.quantize.plan import Projection, Stored, Window
from attn_runtime.arrays import Array


@dataclass(frozen=True)
class Operand:
    """One input of an attention layer, and the projection that makes one or more of Q, K and V from it."""

    x: Tensor
    projection: Projection
    widths: tuple[int, ...]
    keep: Tensor | None = None  # [batch, seq, 1]; the tokens with 0 are read as zeros


class Dialect:
    """Computes in float what the integer kernels compute, to predict their error."""

    padding_score, future_score = PADDING_SCORE, FUTURE_SCORE  # what masks add to scores
    native: frozenset[str] = frozenset()  # operators that the format has, so that no spelling replaces them

    def project(self, x: Tensor, projection: Projection, keep: Tensor | None = None) -> Tensor:
        return self.multiply(self.condition(x, projection, keep), projection)

    def condition(self, x: Tensor, projection: Projection, keep: Tensor | None) -> Tensor:
        """Centre, smooth and rotate."""
        if keep is not None:
            x *= keep
        if projection.centre is not None:
            x -= projection.centre
        if projection.gain is not None:
            x *= projection.gain
        block, width = projection.rotation, len(projection.weights.values)
        if block == 1:
            return x
        if width > x.shape[-1]:
            x = tf.pad(x, [(0, 0)] * (len(x.shape) - 1) + [(0, width - x.shape[-1])])
        return tf.reshape(tf.matmul(tf.reshape(x, [-1, block]), rotation(block).astype(np.float32)), x.shape)

    def multiply(self, x: Tensor, projection: Projection) -> Tensor:
        if projection.weights.scales is not None:
            high = tf.maximum(tf.reduce_max(x, -1, keepdims=True), 0)
            low = tf.minimum(tf.reduce_min(x, -1, keepdims=True), 0)
            step = tf.maximum((high - low) / 255, 1e-30)
            x = tf.round(x / step) * step
        return tf.tensordot(x, projection.weights.dequantized(), 1) + projection.bias

    def attend(
        self, operands: Sequence[Operand], heads: int, mask: scores.Mask, whole: bool
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """The joined context, the weights if `whole`, and V with its heads split."""
        query, key, value = (part for operand in operands for part in self._heads(operand, heads))
        context, weights = scores.attend(query, key, value, mask, whole)
        return scores.join_heads(context), weights, value

    def _heads(self, operand: Operand, heads: int) -> list[Tensor]:
        joined, count = self.project(operand.x, operand.projection, operand.keep), len(operand.widths)
        if len(set(operand.widths)) > 1:
            return [scores.split_heads(part, heads) for part in tf.split(joined, operand.widths, -1)]
        split = scores.split_heads(joined, count * heads)  # one transposition serves Q, K and V
        return [split[:, index * heads : (index + 1) * heads] for index in range(count)]

    def constant(self, site: str, values: Array) -> Tensor:
        return tf.constant(values)

    def look_up(self, ids: Tensor, table: Stored) -> Tensor:
        """Rows of a table stored as [width, rows]. Per-row EMBEDDING_LOOKUP is wrong on tflite-runtime."""
        rows = tf.gather(self.constant(table.site, table.values.T), ids)
        return (
            rows
            if table.scales is None
            else tf.cast(rows, tf.float32) * tf.gather(table.scales[:, None], ids)
        )

    def convolve(self, x: Tensor, projection: Projection, window: Window) -> Tensor:
        """NHWC input, float arithmetic."""
        stored = projection.weights
        kernel = stored.values.reshape(*window.size, -1, stored.values.shape[1])
        weights = tf.cast(self.constant(stored.site, kernel), tf.float32)
        if stored.scales is not None:
            weights *= stored.scales
        y = tf.nn.conv2d(x, weights, window.strides, window.padding, dilations=window.dilation)
        return y + projection.bias

    def gelu(self, x: Tensor, exact: bool) -> Tensor:
        # tflite-runtime's own GELU takes a third of a block's time. This is the tanh form, within 5e-4.
        return tf.nn.gelu(x) if exact else x * tf.sigmoid(x * (x * x * 0.07135482 + 1.5957691))
