"""Bicubic, Lanczos and antialiased resizing. Each is linear along each axis, so it is two products."""

from typing import Any

import numpy as np
import tensorflow as tf

from attn_export.model.original import Tensor
from attn_export.model.tf_private import static_value
from attn_runtime.arrays import Array


def _matrix(operation: Any, settings: list[Array], axis: int) -> Array:
    """[old, new], read from what TensorFlow's own kernel makes of each row, or of each column."""
    length = operation.inputs[0].shape[1 + axis]
    # The other axis has one pixel: its size and scale are 1, and its translation is 0.
    own = [
        np.where(np.arange(2) == axis, *pair).astype(pair[0].dtype)
        for pair in zip(settings, (1, 1, 0), strict=False)
    ]
    basis = np.expand_dims(np.eye(length, dtype=np.float32)[..., None], 2 - axis)
    keys: tuple[str, ...]
    if operation.type == "ResizeBicubic":
        keys, names = ("size",), ("align_corners", "half_pixel_centers")
    else:
        keys, names = ("size", "scale", "translation"), ("kernel_type", "antialias")
    arguments = dict(zip(keys, own, strict=True)) | {name: operation.get_attr(name) for name in names}
    with tf.init_scope():
        return np.reshape(getattr(tf.raw_ops, operation.type)(images=basis, **arguments), (length, -1))


def _resized(operation: Any) -> Tensor | None:
    images, *settings = operation.inputs
    known = [value for value in map(static_value, settings) if value is not None]
    if len(known) < len(settings) or not images.shape.is_fully_defined():
        return None
    rows, columns = (_matrix(operation, known, axis) for axis in (0, 1))
    # [batch, width, channels, new height]
    across = tf.tensordot(tf.cast(images, tf.float32), rows, [[1], [0]])
    return tf.transpose(tf.tensordot(across, columns, [[1], [0]]), [0, 2, 3, 1])


DECOMPOSITIONS = dict.fromkeys(("ResizeBicubic", "ScaleAndTranslate"), _resized)
