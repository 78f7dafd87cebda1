"""What precedes the first block: token embeddings, or image patches."""

from __future__ import annotations

from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from attn_export.model.original import Tensor, Tensors
from attn_export.model.self_attention import fill_dense
from attn_export.quantize.weights import Linear
from attn_export.sources.hub.blocks import Stack, Stem, filled, norm
from attn_export.sources.hub.checkpoint import Checkpoint
from attn_runtime.arrays import Array
from attn_runtime.bundle.signature import BATCH, SEQ, Role, TensorSpec
from attn_runtime.bundle.task import Images

MASK = "attention_mask"


def text_stem(checkpoint: Checkpoint, stack: Stack, first_position: int = 0) -> Stem:
    """Word, position and segment embeddings. With `first_position`, only real tokens count as positions."""
    tensors, width = checkpoint.tensors, stack.width
    table = tensors.get("embeddings.word_embeddings.weight", None, width)
    words = filled(
        keras.layers.Embedding(*table.shape, embeddings_initializer="zeros", name="words"), (None,), table
    )
    positions = tensors.get("embeddings.position_embeddings.weight", None, width)[first_position:]
    normalize = norm(checkpoint, "embeddings.LayerNorm", "embedding_norm", stack)
    inputs = [
        TensorSpec("input_ids", "int32", (BATCH, SEQ), len(table), role=Role.TOKENS),
        TensorSpec(MASK, "int32", (BATCH, SEQ), 2, 1, Role.MASK),
    ]
    segments = np.zeros((1, width), np.float32)
    if "embeddings.token_type_embeddings.weight" in tensors:
        segments = tensors.get("embeddings.token_type_embeddings.weight", None, width)
    if len(segments) > 1 and not checkpoint.json("modules.json"):  # sentence encoders never see pairs
        inputs.append(TensorSpec("token_type_ids", "int32", (BATCH, SEQ), len(segments), 0, Role.SEGMENTS))

    def run(given: Tensors) -> Tensor:
        added = positions[: given["input_ids"].shape[1]] + segments[0]
        if first_position:
            counted = tf.cumsum(tf.cast(given[MASK], tf.float32), 1)
            added = tf.gather(added, tf.cast(tf.maximum(counted - 1, 0), tf.int32))
        x = words(given["input_ids"]) + added
        if "token_type_ids" in given:
            x += tf.gather(segments - segments[0], given["token_type_ids"])
        return normalize(x)

    return Stem(tuple(inputs), [words, normalize], run, max_length=len(positions))


def image_stem(checkpoint: Checkpoint, stack: Stack, size: int, place: Callable[[Array, int], Array]) -> Stem:
    """`place` fits the stored position embeddings, [tokens, width], to a number of patches a side."""
    tensors, width, patch = checkpoint.tensors, stack.width, checkpoint.size("patch_size")
    prefix, side = "embeddings.patch_embeddings.projection", size // patch
    if size % patch:
        raise checkpoint.unsupported(f"images of {size} pixels", f"multiples of the patch size {patch} are")
    kernel = tensors.get(f"{prefix}.weight", width, None, patch, patch)
    channels = kernel.shape[1]
    # Patches do not overlap, so the convolution is a Dense layer and gets the same recipe.
    linear = Linear.of(kernel.reshape(width, -1).T, tensors.get(f"{prefix}.bias", width))
    project = fill_dense(keras.layers.Dense(width, name="patches"), linear)
    added = place(tensors.get("embeddings.position_embeddings", 1, None, width)[0], side).copy()
    added[0] += tensors.get("embeddings.cls_token", 1, 1, width)[0, 0]

    def run(given: Tensors) -> Tensor:
        rows = tf.reshape(given["pixel_values"], [-1, channels, side, patch, size])
        rows = tf.reshape(tf.transpose(rows, [0, 2, 1, 3, 4]), [-1, channels * patch, side, patch])
        patches = tf.reshape(tf.transpose(rows, [0, 2, 1, 3]), [-1, side * side, channels * patch * patch])
        return tf.pad(project(patches), [(0, 0), (1, 0), (0, 0)]) + added

    stated = checkpoint.json("preprocessor_config.json") or {}
    steps = {
        "input": f"RGB images as float32 [batch, {channels}, {size}, {size}], prepared as these fields say"
    }
    spec = TensorSpec("pixel_values", "float32", (BATCH, channels, size, size), role=Role.PIXELS)
    defaults = {"rescale_factor": 1 / 255} if stated.get("do_rescale", True) else {}
    return Stem((spec,), [project], run, preprocessor=Images(steps | defaults | stated))
