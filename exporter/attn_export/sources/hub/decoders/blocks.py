"""The parts that every decoder family shares."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from attn_export.model.original import Tensor
from attn_export.model.self_attention import fill_dense
from attn_export.quantize.weights import Linear
from attn_export.sources.hub.checkpoint import Checkpoint
from attn_export.sources.hub.decoders.attending import causal_attention
from attn_export.sources.hub.decoders.rotary import Angles
from attn_runtime.arrays import Array

_HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Sizes:
    blocks: int
    width: int
    heads: int
    key_heads: int
    depth: int
    positions: int  # the longest context


@dataclass(frozen=True)
class BlockWeights:
    norms: tuple[Any, Any]  # layers
    qkv: Linear
    out: Linear
    up: Linear  # in a gated block, the gate's columns and then as many others
    down: Linear


@dataclass(frozen=True)
class Decoder:
    """A family. The parts are made on demand, as that reads the weights."""

    architecture: str  # its class in transformers
    sizes: Sizes
    activation: Any
    table: Callable[[], Any]
    block: Callable[[int], BlockWeights]
    final_norm: Callable[[], Any]
    buffers: str  # a pattern for the stored tensors that are no weights
    is_gated: bool = False
    positions: Callable[[], Array] | None = None  # learned ones, [positions, width]
    frequencies: Array | None = None  # of rotary ones


def table(checkpoint: Checkpoint, name: str, width: int, is_tied_by_default: bool) -> Any:
    """The layer that turns ids into vectors and, in reverse, vectors into logits."""
    tensors, size = checkpoint.tensors, checkpoint.size("vocab_size")
    is_tied = bool(checkpoint.config.get("tie_word_embeddings", is_tied_by_default))
    # Of two tied tensors, safetensors may have kept either.
    rows = tensors.get(_HEAD if is_tied and name not in tensors and _HEAD in tensors else name, size, width)
    if is_tied and _HEAD in tensors and not np.array_equal(rows, tensors.get(_HEAD, size, width)):
        raise checkpoint.unsupported(
            f"tie_word_embeddings, and an {_HEAD} that differs from {name}", "one or the other is"
        )
    layer = keras.layers.ReversibleEmbedding(size, width, is_tied, "zeros", name="tokens")
    layer.build()
    layer.set_weights([rows] if is_tied else [rows, tensors.get(_HEAD, size, width).T])
    return layer


def _dense(name: str, linear: Linear, activation: Any = None) -> Any:
    return fill_dense(keras.layers.Dense(linear.outputs, activation, name=name), linear)


class DecoderBlock(keras.layers.Layer):
    def __init__(self, decoder: Decoder, index: int) -> None:
        super().__init__(name=f"block{index}")
        weights, sizes = decoder.block(index), decoder.sizes
        self.heads, self.key_heads = sizes.heads, sizes.key_heads
        self.gate = keras.activations.get(decoder.activation) if decoder.is_gated else None
        scale = np.ones(weights.qkv.outputs, np.float32)
        scale[: sizes.heads * sizes.depth] = sizes.depth**-0.5
        self.norm1, self.norm2 = weights.norms
        self.qkv = _dense("qkv", Linear(weights.qkv.kernel * scale, weights.qkv.bias * scale))
        self.out = _dense("out", weights.out)
        self.up = _dense("up", weights.up, None if decoder.is_gated else decoder.activation)
        self.down = _dense("down", weights.down)
        self.built = True

    def call(self, x: Tensor, future: Tensor, angles: Angles | None = None) -> Tensor:
        x += self.out(causal_attention(self.qkv(self.norm1(x)), self.heads, self.key_heads, future, angles))
        hidden = self.up(self.norm2(x))
        if self.gate:
            gate, passed = tf.split(hidden, 2, -1)
            hidden = self.gate(gate) * passed
        return x + self.down(hidden)
