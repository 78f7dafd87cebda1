"""The Keras self-attention layer."""

from __future__ import annotations

from typing import Any

import keras
from keras import ops

from attn_export.options import require_divisible
from attn_export.quantize.weights import Attention, Linear

SUBLAYERS = ("wq", "wk", "wv", "dense")

# Added to scores. The future is lower still, so a query with nothing to attend to stays causal.
PADDING_SCORE, FUTURE_SCORE = -1e30, -1e32


@keras.saving.register_keras_serializable(package="attn_export")
class SelfAttention(keras.layers.Layer):
    """Multi-head self-attention: [batch, seq, features] -> (output, attention_weights).

    `mask` is [batch, seq] with 1 for real tokens. Padded tokens are read as zeros, get no weight as
    keys, and have an output of zeros. `key_dim` and `value_dim` override the heads' default size.
    """

    clears_padding = True
    first_query_only = False  # nothing reads the other tokens' results, so a file need not compute them

    def __init__(
        self,
        num_heads: int,
        d_model: int,
        causal: bool = False,
        key_dim: int | None = None,
        value_dim: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if key_dim is None:
            require_divisible(d_model, num_heads)
        self.num_heads, self.d_model, self.causal = num_heads, d_model, causal
        self.depth = key_dim or d_model // num_heads
        self.value_depth = value_dim or self.depth
        self.supports_masking = True
        widths = [num_heads * self.depth, num_heads * self.depth, num_heads * self.value_depth, d_model]
        self.wq, self.wk, self.wv, self.dense = (
            keras.layers.Dense(width, name=name, dtype=self.dtype_policy)
            for name, width in zip(SUBLAYERS, widths, strict=True)
        )

    @classmethod
    def from_weights(cls, weights: Attention, **kwargs: Any) -> SelfAttention:
        sizes: dict[str, Any] = {"key_dim": weights.depth, "value_dim": weights.value_depth}
        layer = cls(weights.heads, weights.output.outputs, dtype="float32", **sizes, **kwargs)
        for name, linear in zip(SUBLAYERS, (*weights.parts.values(), weights.output), strict=True):
            fill_dense(getattr(layer, name), linear)
        layer.build((None, None, weights.query.inputs))
        return layer

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        context_shape = (*input_shape[:-1], self.num_heads * self.value_depth)
        for name in SUBLAYERS:
            if not getattr(self, name).built:
                getattr(self, name).build(context_shape if name == "dense" else input_shape)

    def call(self, x: Any, mask: Any = None) -> tuple[Any, Any]:
        batch, length = ops.shape(x)[0], ops.shape(x)[1]
        keep = None if mask is None else ops.cast(mask, x.dtype)
        clear = keep is not None and self.clears_padding
        if clear:
            x = x * ops.expand_dims(keep, -1)

        def split(projected: Any, depth: int) -> Any:  # -> [batch, heads, seq, depth]
            return ops.transpose(ops.reshape(projected, (batch, length, self.num_heads, depth)), (0, 2, 1, 3))

        query, key = split(self.wq(x), self.depth), split(self.wk(x), self.depth)
        scores = ops.cast(ops.matmul(query, ops.swapaxes(key, 2, 3)), "float32") / self.depth**0.5
        if keep is not None:
            scores += (1 - ops.cast(keep, "float32"))[:, None, None, :] * PADDING_SCORE
        if self.causal:
            scores += (1 - ops.tri(length, dtype="float32")) * FUTURE_SCORE
        weights = ops.cast(ops.softmax(scores), x.dtype)
        context = ops.transpose(ops.matmul(weights, split(self.wv(x), self.value_depth)), (0, 2, 1, 3))
        output = self.dense(ops.reshape(context, (batch, length, self.num_heads * self.value_depth)))
        return (output * ops.expand_dims(keep, -1) if clear else output), weights

    def compute_mask(self, inputs: Any, previous_mask: Any) -> list[Any]:
        return [previous_mask, None]

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "num_heads": self.num_heads,
            "d_model": self.d_model,
            "causal": self.causal,
            "key_dim": self.depth,
            "value_dim": self.value_depth,
        }


def fill_dense(dense: Any, linear: Linear) -> Any:
    """Build a Dense layer around given weights."""
    dense.kernel_initializer = keras.initializers.Zeros()  # drawing random weights first is slow
    dense.build((None, linear.inputs))
    dense.set_weights([linear.kernel, linear.bias])
    return dense
