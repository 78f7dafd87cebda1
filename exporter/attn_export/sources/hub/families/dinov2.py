"""DINOv2: a ViT with scaled branches, whose positions are resized to the image."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import tensorflow as tf

from attn_export.model.original import Tensor
from attn_export.sources.hub.blocks import BlockNames, Family, Head, dense
from attn_export.sources.hub.checkpoint import Checkpoint
from attn_export.sources.hub.families.bert import bert_style_stack
from attn_export.sources.hub.families.vit import ATTENTION, NEWER_ATTENTION
from attn_export.sources.hub.heads import classifier, hidden_states
from attn_export.sources.hub.settings.images import processing_of
from attn_export.sources.hub.stems import image_stem, patch_grid
from attn_runtime.arrays import Array
from attn_runtime.bundle.signature import BATCH, TensorSpec
from attn_runtime.bundle.task import Embedding

_NAMES = BlockNames(
    "encoder.layer.{}.",
    ATTENTION,
    ("norm1", "norm2"),
    ("mlp.fc1", "mlp.fc2"),
    pre_norm=True,
    scales=("layer_scale1.lambda1", "layer_scale2.lambda1"),
)


def _bicubic(old: int, new: int) -> Array:
    """[new, old]: PyTorch's bicubic resize, whose kernel has a = -0.75 where TensorFlow's has -0.5."""
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)
    d, a = np.abs(taps - centres[:, None]), -0.75
    weights = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))
    return np.einsum("nt,nto->no", weights, np.eye(old)[np.clip(taps, 0, old - 1).astype(int)])


def _resized(grid: tuple[int, int], stored: Array) -> Array:
    old = math.isqrt(len(stored) - 1)
    down, across = (_bicubic(old, side) for side in grid)
    fitted = np.einsum("ay,bx,yxc->abc", down, across, stored[1:].reshape(old, old, -1), optimize=True)
    return np.vstack([stored[:1], fitted.reshape(math.prod(grid), -1)]).astype(np.float32)


def _first_and_mean(x: Tensor) -> Tensor:
    return tf.concat([x[:, 0], tf.reduce_mean(x[:, 1:], 1)], -1)


def describe(checkpoint: Checkpoint) -> Family:
    stack = bert_style_stack(checkpoint, _NAMES, replace(_NAMES, attention=NEWER_ATTENTION), epsilon=1e-6)
    images, prepared_size = processing_of(checkpoint, "Bit")
    if images.low and not prepared_size:
        raise checkpoint.unsupported(
            "an image processor that keeps each image's own shape (do_center_crop is false)",
            "a crop, or a size with a height and a width, is",
        )
    size = prepared_size or checkpoint.sides("image_size")
    grid = patch_grid(checkpoint, size)

    def head() -> Head:
        if checkpoint.head == "ImageClassification":
            return classifier(
                checkpoint, [dense(checkpoint, "classifier", "classifier", 2 * stack.width)], _first_and_mean
            )
        (tokens,) = hidden_states(math.prod(grid) + 1, stack.width).outputs
        outputs = (TensorSpec("embedding", "float32", (BATCH, stack.width)), tokens)
        return Head(
            outputs, [], lambda x, keep: {"embedding": x[:, 0], tokens.name: x}, Embedding("embedding")
        )

    stem = partial(image_stem, checkpoint, stack, images, size, partial(_resized, grid))
    return Family("Dinov2", ("ImageClassification",), stack, stem, head, "layernorm")
