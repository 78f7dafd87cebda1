"""What precedes the first block: token embeddings, or image patches."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import keras
import numpy as np
import tensorflow as tf

from attn_export.model.original import Tensor, Tensors
from attn_export.model.self_attention import fill_dense
from attn_export.quantize.weights import Linear
from attn_export.sources.hub.blocks import Stack, Stem, filled, norm
from attn_export.sources.hub.checkpoint import Checkpoint
from attn_export.sources.hub.settings.sentence import pooling_of
from attn_export.sources.hub.settings.tokenizer import gives_segments
from attn_runtime.arrays import Array
from attn_runtime.bundle.signature import BATCH, SEQ, Role, TensorSpec
from attn_runtime.bundle.task import Images

MASK = "attention_mask"


def text_stem(checkpoint: Checkpoint, stack: Stack, padding_id: int | None = None) -> Stem:
    """Word, position and segment embeddings.

    With a `padding_id`, that token has the position of its id, and the others count on from there.
    """
    tensors, width = checkpoint.tensors, stack.width
    table = tensors.get("embeddings.word_embeddings.weight", None, width)
    words = filled(
        keras.layers.Embedding(*table.shape, embeddings_initializer="zeros", name="words"), (None,), table
    )
    positions = tensors.get("embeddings.position_embeddings.weight", None, width)[padding_id:]
    reserved = 0 if padding_id is None else 1
    normalize = norm(checkpoint, "embeddings.LayerNorm", "embedding_norm", stack)
    inputs = [
        TensorSpec("input_ids", "int32", (BATCH, SEQ), len(table), role=Role.TOKENS),
        TensorSpec(MASK, "int32", (BATCH, SEQ), 2, 1, Role.MASK),
    ]
    segments = np.zeros((1, width), np.float32)
    if "embeddings.token_type_embeddings.weight" in tensors:
        segments = tensors.get("embeddings.token_type_embeddings.weight", None, width)
    if len(segments) > 1 and gives_segments(checkpoint) and not pooling_of(checkpoint):  # which sees no pairs
        inputs.append(TensorSpec("token_type_ids", "int32", (BATCH, SEQ), len(segments), 0, Role.SEGMENTS))

    def placed(ids: Tensor) -> Tensor:
        if ids.shape[1] is None:
            whole = tf.constant(positions + segments[0])
            return whole if reserved else whole[: tf.shape(ids)[1]]
        return positions[: ids.shape[1] + reserved] + segments[0]

    def run(given: Tensors) -> Tensor:
        if padding_id is None:
            added = placed(given["input_ids"])
        else:  # a text may spell the padding token, so the mask alone does not tell
            is_word = tf.cast(tf.not_equal(given["input_ids"], padding_id), tf.float32)
            real = tf.cast(given[MASK], tf.float32) * is_word
            added = tf.gather(placed(given["input_ids"]), tf.cast(tf.cumsum(real, 1) * real, tf.int32))
        x = words(given["input_ids"]) + added
        if "token_type_ids" in given:
            x += tf.gather(segments - segments[0], given["token_type_ids"])
        return normalize(x)

    return Stem(tuple(inputs), [words, normalize], run, max_length=len(positions) - reserved)


def patch_grid(checkpoint: Checkpoint, size: tuple[int, int]) -> tuple[int, int]:
    """Rows and columns of patches. Pixels past the last whole patch are not read."""
    patch = checkpoint.sides("patch_size")
    if size[0] < patch[0] or size[1] < patch[1]:
        raise checkpoint.unsupported(f"images of {size} pixels", f"those that hold a patch of {patch} are")
    return size[0] // patch[0], size[1] // patch[1]


def image_stem(
    checkpoint: Checkpoint,
    stack: Stack,
    images: Images,
    size: tuple[int, int],
    place: Callable[[Array], Array] | None = None,
) -> Stem:
    """`place` fits the stored position embeddings, [tokens, width], to the grid of patches."""
    tensors, width, prefix = checkpoint.tensors, stack.width, "embeddings.patch_embeddings.projection"
    (high, wide), (rows, columns) = checkpoint.sides("patch_size"), patch_grid(checkpoint, size)
    channels = checkpoint.config.get("num_channels", 3)
    kernel = tensors.get(f"{prefix}.weight", width, channels, high, wide)
    # Patches do not overlap, so the convolution is a Dense layer and gets the same recipe.
    linear = Linear.of(kernel.reshape(width, -1).T, tensors.get(f"{prefix}.bias", width))
    project = fill_dense(keras.layers.Dense(width, name="patches"), linear)
    stored = tensors.get("embeddings.position_embeddings", 1, None if place else rows * columns + 1, width)[0]
    added = np.array(place(stored) if place else stored)
    added[0] += tensors.get("embeddings.cls_token", 1, 1, width)[0, 0]

    def run(given: Tensors) -> Tensor:
        x = given["pixel_values"]
        if size != (rows * high, columns * wide):
            x = x[:, :, : rows * high, : columns * wide]
        x = tf.reshape(x, [-1, channels, rows, high, columns * wide])
        x = tf.reshape(tf.transpose(x, [0, 2, 1, 3, 4]), [-1, channels * high, columns, wide])
        patches = tf.reshape(tf.transpose(x, [0, 2, 1, 3]), [-1, rows * columns, channels * high * wide])
        return tf.pad(project(patches), [(0, 0), (1, 0), (0, 0)]) + added

    spec = TensorSpec("pixel_values", "float32", (BATCH, channels, *size), role=Role.PIXELS)
    stated = {"input": f"images as float32 {spec.shape_text()}, prepared as these fields say"} | images.stated
    return Stem((spec,), [project], run, preprocessor=replace(images, stated=stated))
