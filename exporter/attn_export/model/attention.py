"""The one attention layer, of which `SelfAttention` and every checkpoint's blocks are made."""

from typing import Any, NamedTuple, Self

import keras
import numpy as np
import tensorflow as tf

from attn_export.model import scores
from attn_export.model.original import Tensor
from attn_export.model.positions import Positions
from attn_export.quantize.weights import Attention, Linear, Scoring

SUBLAYERS = ("wq", "wk", "wv", "dense")


class Projected(NamedTuple):
    """K and V of another sequence, for a caller that attends to it many times."""

    key: Tensor
    value: Tensor


class AttentionLayer(keras.layers.Layer):
    """[batch, seq, features] -> (output, attention weights). With a `source`, it is cross-attention."""

    first_query_only = False  # nothing reads the other tokens' results, so a file need not compute them

    def __init__(
        self,
        num_heads: int,
        d_model: int,
        key_dim: int,
        value_dim: int,
        key_heads: int | None = None,
        scoring: Scoring | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_heads, self.key_heads, self.d_model = num_heads, key_heads or num_heads, d_model
        self.depth, self.value_depth, self.scoring = key_dim, value_dim, scoring or Scoring()
        widths = [num_heads * key_dim, self.key_heads * key_dim, self.key_heads * value_dim, d_model]
        self.wq, self.wk, self.wv, self.dense = (
            keras.layers.Dense(width, name=name, dtype=self.dtype_policy)
            for name, width in zip(SUBLAYERS, widths, strict=True)
        )

    @classmethod
    def from_weights(cls, weights: Attention, **kwargs: Any) -> Self:
        layer = cls(
            weights.heads,
            weights.output.outputs,
            key_dim=weights.depth,
            value_dim=weights.value_depth,
            key_heads=weights.key_heads,
            scoring=weights.scoring,
            dtype="float32",
            **kwargs,
        )
        for name, linear in zip(SUBLAYERS, (*weights.parts.values(), weights.output), strict=True):
            fill_dense(getattr(layer, name), linear)
        layer.build((None, None, weights.query.inputs))
        return layer

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        context_shape = (*input_shape[:-1], self.num_heads * self.value_depth)
        for name in SUBLAYERS:
            if not getattr(self, name).built:
                getattr(self, name).build(context_shape if name == "dense" else input_shape)

    def call(self, x: Tensor, positions: Positions, source: Tensor | Projected | None = None) -> Any:
        return self.attend(
            x, x if source is None else source, self.layout(positions), self.mask_of(positions)
        )

    def project(self, source: Tensor) -> Projected:
        return Projected(self.wk(source), self.wv(source))

    def attend(
        self, x: Tensor, source: Tensor | Projected, layout: scores.HeadLayout, mask: scores.Mask
    ) -> tuple[Tensor, Tensor]:
        query = self.wq(x) * self.scoring.query_scale(self.depth)
        parts = (query, *(source if isinstance(source, Projected) else self.project(source)))
        query, key, value = layout.split((part, part.shape[-1:]) for part in parts)
        context, weights = scores.attend(query, key, value, mask, whole=True)
        return self.dense(context), weights

    def mask_of(self, positions: Positions) -> scores.Mask:
        window, table = self.scoring.window, self.scoring.bias
        bias = None if table is None else positions.bias(table)
        if window:
            bias = positions.window(window) if bias is None else bias + positions.window(window)
        return scores.Mask(positions.keep, bias=bias, history=window.behind if window else None)

    def layout(self, positions: Positions) -> scores.HeadLayout:
        norm, frequencies = self.scoring.norm, self.scoring.frequencies

        def encode(heads: Tensor) -> Tensor:
            if norm:
                gains = np.repeat([norm.query, norm.key], [self.num_heads, self.key_heads], 0)[:, None]
                power = tf.reduce_mean(heads * heads, -1, keepdims=True)
                heads = heads * tf.math.rsqrt(power + norm.epsilon) * gains
            return heads if frequencies is None else positions.rotate(heads, frequencies)

        return scores.HeadLayout(self.num_heads, self.key_heads, None if self.scoring.is_bilinear else encode)


def fill_dense(dense: Any, linear: Linear) -> Any:
    """Build a Dense layer around given weights."""
    dense.kernel_initializer = keras.initializers.Zeros()  # drawing random weights first is slow
    dense.build((None, linear.inputs))
    dense.set_weights([linear.kernel, linear.bias])
    return dense
