"""Whisper's text decoder, as a plain forward pass over all tokens."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from attn_export.model.original import Tensor, before_logits
from attn_export.model.scores import join_heads, split_heads
from attn_export.model.self_attention import fill_dense
from attn_export.options import require_divisible
from attn_export.quantize.weights import Linear
from attn_export.sources.hub.blocks import Stack, activation, dense, filled, norm
from attn_export.sources.hub.checkpoint import Checkpoint
from attn_export.sources.hub.decoders.attending import causal_attention, future_mask

Heard = tuple[Tensor, Tensor]  # a block's keys and values of the audio


def _projections(checkpoint: Checkpoint, prefix: str, stack: Stack) -> tuple[Linear, Linear, Linear]:
    """Q, already divided by sqrt(depth), K and V."""
    query, key, value = (
        checkpoint.tensors.torch_linear(f"{prefix}.{letter}_proj", stack.width, stack.width)
        for letter in "qkv"
    )
    scale = np.float32((stack.width // stack.heads) ** -0.5)
    return Linear(query.kernel * scale, query.bias * scale), key, value


def _joined(name: str, *parts: Linear) -> Any:
    linear = Linear.joined(parts)
    return fill_dense(keras.layers.Dense(linear.outputs, name=name), linear)


class DecoderBlock(keras.layers.Layer):
    def __init__(self, checkpoint: Checkpoint, stack: Stack, index: int) -> None:
        super().__init__(name=f"decoder{index}")
        prefix, width = f"decoder.layers.{index}.", stack.width
        self.heads = stack.heads
        self.norm1 = norm(checkpoint, prefix + "self_attn_layer_norm", "norm1", stack)
        self.qkv = _joined("qkv", *_projections(checkpoint, prefix + "self_attn", stack))
        self.out = dense(checkpoint, prefix + "self_attn.out_proj", "out", width, outputs=width)
        self.norm2 = norm(checkpoint, prefix + "encoder_attn_layer_norm", "norm2", stack)
        query, key, value = _projections(checkpoint, prefix + "encoder_attn", stack)
        self.cross_q, self.cross_kv = _joined("cross_q", query), _joined("cross_kv", key, value)
        self.cross_out = dense(
            checkpoint, prefix + "encoder_attn.out_proj", "cross_out", width, outputs=width
        )
        self.norm3 = norm(checkpoint, prefix + "final_layer_norm", "norm3", stack)
        self.up = dense(checkpoint, prefix + "fc1", "up", width, activation(checkpoint, stack.activation))
        self.down = dense(checkpoint, prefix + "fc2", "down", self.up.units, outputs=width)
        self.built = True

    def hear(self, encoded: Tensor) -> Heard:
        keys, values = tf.split(self.cross_kv(encoded), 2, -1)
        return split_heads(keys, self.heads), split_heads(values, self.heads)

    def call(self, x: Tensor, future: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        x += self.out(causal_attention(self.qkv(self.norm1(x)), self.heads, self.heads, future))
        scores = tf.einsum("bhtd,bhsd->bhts", split_heads(self.cross_q(self.norm2(x)), self.heads), keys)
        attended = tf.einsum("bhts,bhsd->bhtd", tf.nn.softmax(scores), values)
        x += self.cross_out(join_heads(attended))
        return x + self.down(self.up(self.norm3(x)))


class Decoder:
    def __init__(self, checkpoint: Checkpoint, encoder: Stack) -> None:
        count, heads = map(checkpoint.size, ("decoder_layers", "decoder_attention_heads"))
        stack, tensors = replace(encoder, count=count, heads=heads), checkpoint.tensors
        require_divisible(stack.width, heads)
        self.vocabulary, positions = map(checkpoint.size, ("vocab_size", "max_target_positions"))
        self.positions = tensors.get("decoder.embed_positions.weight", positions, stack.width)
        self.blocks = [DecoderBlock(checkpoint, stack, index) for index in range(count)]
        self.norm = norm(checkpoint, "decoder.layer_norm", "decoder_norm", stack)

        table = head = tensors.get("decoder.embed_tokens.weight", self.vocabulary, stack.width)
        if "proj_out.weight" in tensors or checkpoint.config.get("tie_word_embeddings") is False:
            head = tensors.get("proj_out.weight", self.vocabulary, stack.width)
        is_tied = head is table or np.array_equal(head, table)
        layer = keras.layers.ReversibleEmbedding(
            self.vocabulary, stack.width, is_tied, embeddings_initializer="zeros", name="tokens"
        )
        self.tokens = filled(layer, (None, None), *([table] if is_tied else [table, head.T]))

    @property
    def layers(self) -> list[Any]:
        return [self.tokens, *self.blocks, self.norm]

    def hear(self, encoded: Tensor) -> list[Heard]:
        """All that depends on the audio alone."""
        return [block.hear(encoded) for block in self.blocks]

    def hidden(self, ids: Tensor, heard: list[Heard]) -> Tensor:
        x = self.tokens(ids) + self.positions[: ids.shape[1]]
        future = future_mask(ids.shape[1])
        for block, (keys, values) in zip(self.blocks, heard, strict=True):
            x = block(x, future, keys, values)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return self.tokens(self.norm(before_logits(hidden)), reverse=True)
