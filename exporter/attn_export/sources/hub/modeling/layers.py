"""The described parts of a transformer, as Keras layers."""

from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import keras
import numpy as np

from attn_export.model.attention import AttentionLayer, Projected, fill_dense
from attn_export.model.gated import Gated
from attn_export.model.original import Tensor
from attn_export.model.positions import Positions
from attn_export.quantize.weights import Attention, HeadNorm, Linear, Scoring
from attn_export.sources.hub import architecture as described
from attn_export.sources.hub.checkpoint import Tensors
from attn_runtime.arrays import Array


def filled(layer: Any, shape: tuple[Any, ...], *weights: Array) -> Any:
    layer.build(shape)
    layer.set_weights(list(weights))
    return layer


def dense(linear: Linear, name: str, activation: str | None = None, is_gated: bool = False) -> Any:
    is_tanh_gelu = activation == "gelu_tanh"
    function = (
        partial(keras.activations.gelu, approximate=True)
        if is_tanh_gelu
        else keras.activations.get(activation)
    )
    return fill_dense(
        keras.layers.Dense(linear.outputs, Gated(function) if is_gated else function, name=name), linear
    )


def _gain(tensors: Tensors, norm: described.RMSNorm, width: int) -> Array:
    return tensors.get(f"{norm.name}.weight", width) + np.float32(norm.offset)


def norm(tensors: Tensors, part: described.Norm, name: str, width: int, rank: int = 3) -> Any:
    shape = (*[None] * (rank - 1), width)
    if isinstance(part, described.RMSNorm):
        layer = keras.layers.RMSNormalization(epsilon=part.epsilon, name=name)
        return filled(layer, shape, _gain(tensors, part, width))
    weights = (tensors.get(f"{part.name}.{leaf}", width) for leaf in ("weight", "bias")[: 1 + part.bias])
    layer = keras.layers.LayerNormalization(epsilon=part.epsilon, center=part.bias, name=name)
    return filled(layer, shape, *weights)


def attention_weights(tensors: Tensors, part: described.Attention, width: int) -> Attention:
    queries, keys = part.heads * part.depth, (part.key_heads or part.heads) * part.depth
    *inputs, output = part.projections
    if len(inputs) == 1:
        joined = tensors.linear(inputs[0], width, queries + 2 * keys)
        kernels, biases = (
            np.split(one, [queries, queries + keys], -1) for one in (joined.kernel, joined.bias)
        )
        query, key, value = map(Linear, kernels, biases, strict=True)
    else:
        query, key, value = map(tensors.linear, inputs, [width] * 3, (queries, keys, keys), strict=True)
    head_norm = bias = None
    if part.norms:
        for_query, for_key = (_gain(tensors, one, part.depth) for one in part.norms)
        head_norm = HeadNorm(
            for_query * np.float32(part.scale or part.depth**-0.5), for_key, part.norms[0].epsilon
        )
    if part.bias:
        name, buckets = part.bias
        bias = tensors.under("").get(name, buckets.max() + 1, part.heads)[buckets].T
    scoring = Scoring(head_norm, part.frequencies, bias, part.window)
    return Attention(part.heads, query, key, value, tensors.linear(output, queries, width), scoring=scoring)


def _branch(tensors: Tensors, part: described.Attention | described.MLP, width: int) -> list[Any]:
    if isinstance(part, described.Attention):
        name = "cross_attention" if part.is_cross else "attention"
        return [AttentionLayer.from_weights(attention_weights(tensors, part, width), name=name)]
    first, *others, down = part.projections
    gate = tensors.linear(first, width)
    up = Linear.joined([gate, *(tensors.linear(one, width, gate.outputs) for one in others)])
    inner = up.outputs // 2 if part.is_gated else up.outputs
    return [
        dense(up, "up", part.activation, part.is_gated),
        dense(tensors.linear(down, inner, width), "down"),
    ]


@dataclass(frozen=True)
class _Residual:
    """The layers of a `described.Residual`. A norm that it lacks is an empty list."""

    input_norm: list[Any]
    branch: list[Any]
    output_norm: list[Any]
    sum_norm: list[Any]
    scale: Array | None


def through(layers: list[Any], x: Tensor) -> Tensor:
    for layer in layers:
        x = layer(x)
    return x


class Block(keras.layers.Layer):
    def __init__(
        self, tensors: Tensors, part: described.Block, width: int, name: str, first_token_only: bool = False
    ) -> None:
        super().__init__(name=name)
        tensors, numbers = tensors.under(part.prefix), count(1)

        def norms(one: described.Norm | None) -> list[Any]:
            return [norm(tensors, one, f"norm{next(numbers)}", width)] if one else []

        self.residuals = [
            _Residual(
                norms(one.input_norm),
                _branch(tensors, one.branch, width),
                norms(one.output_norm),
                norms(one.sum_norm),
                tensors.get(one.scale, width) if one.scale else None,
            )
            for one in part.residuals
        ]
        self.parts = [  # where Keras finds them
            layer
            for one in self.residuals
            for layer in (*one.input_norm, *one.branch, *one.output_norm, *one.sum_norm)
        ]
        self.attention, *others = (layer for layer in self.parts if isinstance(layer, AttentionLayer))
        self.cross_attention: Any = others[0] if others else None
        self.attention.first_query_only = first_token_only
        self.built = True

    def attention_input(self, x: Tensor) -> Tensor:
        return through(self.residuals[0].input_norm, x)

    def call(self, x: Tensor, positions: Positions, source: Tensor | Projected | None = None) -> Tensor:
        for residual in self.residuals:
            y, layer = through(residual.input_norm, x), residual.branch[0]
            if isinstance(layer, AttentionLayer):
                y, _ = layer(y, positions=positions, source=source if layer is self.cross_attention else None)
                if layer.first_query_only:
                    x, y = x[:, :1], y[:, :1]
            else:
                y = through(residual.branch, y)
            y = through(residual.output_norm, y)
            x = through(residual.sum_norm, x + (y if residual.scale is None else y * residual.scale))
        return x


class Parts(keras.layers.Layer):
    """Holds a model's layers, so that they can be found and named."""

    def __init__(self, layers: list[Any], name: str = "encoder") -> None:
        super().__init__(name=name)
        self.parts = layers
