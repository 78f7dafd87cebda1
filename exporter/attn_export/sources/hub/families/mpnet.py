"""MPNet: RoBERTa's stem and heads, with a learned score for the distance from each query to each key."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from attn_export.model.original import Tensor
from attn_export.model.self_attention import fill_dense
from attn_export.quantize.weights import Attention, Linear
from attn_export.sources.hub.blocks import BlockNames, Family, Masking
from attn_export.sources.hub.checkpoint import Checkpoint
from attn_export.sources.hub.families.bert import bert_style_stack
from attn_export.sources.hub.heads import TEXT_HEADS, text_head
from attn_export.sources.hub.stems import text_stem
from attn_runtime.arrays import Array

_NAMES = BlockNames(
    "encoder.layer.{}.",
    ("attention.attn.q", "attention.attn.k", "attention.attn.v", "attention.attn.o"),
    ("attention.LayerNorm", "output.LayerNorm"),
    ("intermediate.dense", "output.dense"),
    pre_norm=False,
)
BUCKETS, FARTHEST = 32, 128  # every greater distance shares the last bucket
PADDING_SCORE = -1e4  # within fp16's range


class BiasedAttention(keras.layers.Layer):
    """Attention whose `mask` is added to the scores. Its projections are quantized as any Dense layer is."""

    first_query_only = False

    def __init__(self, weights: Attention, name: str) -> None:
        super().__init__(name=name)
        self.heads, self.depth = weights.heads, weights.depth
        scale = np.float32(self.depth**-0.5)
        query = Linear(weights.query.kernel * scale, weights.query.bias * scale)
        joined = Linear.joined([query, weights.key, weights.value])
        self.qkv = fill_dense(keras.layers.Dense(joined.outputs, name="qkv"), joined)
        self.out = fill_dense(keras.layers.Dense(weights.output.outputs, name="out"), weights.output)
        self.supports_masking = self.built = True

    def call(self, x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        batch, heads = keras.ops.shape(x)[0], self.heads
        split = tf.transpose(tf.reshape(self.qkv(x), [batch, -1, 3 * heads, self.depth]), [0, 2, 1, 3])
        query, key, value = (split[:, index * heads : (index + 1) * heads] for index in range(3))
        if self.first_query_only:
            query, mask = query[:, :, :1], mask[:, :, :1]
        weights = tf.nn.softmax(tf.matmul(query, key, transpose_b=True) + mask)
        context = tf.transpose(tf.matmul(weights, value), [0, 2, 1, 3])
        return self.out(tf.reshape(context, [batch, -1, heads * self.depth])), weights


def _buckets(distances: Array) -> Array:
    """T5's: half for each direction, of which half are exact and half are spaced by logarithm."""
    size, exact = np.abs(distances), BUCKETS // 4
    steps = np.log2(np.maximum(size, exact) / exact) / np.log2(FARTHEST / exact) * exact
    return (distances > 0) * 2 * exact + np.where(
        size < exact, size, np.minimum(exact + steps.astype(int), 2 * exact - 1)
    )


def _masking(checkpoint: Checkpoint, heads: int) -> Masking:
    stored = checkpoint.tensors.get("encoder.relative_attention_bias.weight", BUCKETS, heads)
    by_distance = stored[_buckets(np.arange(-FARTHEST, FARTHEST + 1))]

    def scores(keep: Tensor) -> Any:  # [batch, seq] -> [batch, heads, queries, keys]
        # Counted from the input: a converter would fold a range into a table of 12 MB for 512 tokens.
        places = tf.cumsum(tf.maximum(keep, 1.0), 1)
        distances = tf.clip_by_value(places[:, None, :] - places[:, :, None], -FARTHEST, FARTHEST)
        bias = tf.gather(by_distance, tf.cast(distances + FARTHEST, tf.int32))
        return tf.transpose(bias, [0, 3, 1, 2]) + ((keep - 1) * -PADDING_SCORE)[:, None, None, :]

    return scores


def describe(checkpoint: Checkpoint) -> Family:
    stack = bert_style_stack(checkpoint, _NAMES, own_attention=BiasedAttention)
    return Family(
        "MPNet",
        TEXT_HEADS,
        stack,
        lambda: text_stem(checkpoint, stack, padding_id=1),
        lambda: text_head(checkpoint, stack.width, "classifier.dense", "tanh", "classifier.out_proj"),
        masking=lambda: _masking(checkpoint, stack.heads),
    )
