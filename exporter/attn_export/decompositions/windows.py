"""Operators that slide a window over images or volumes."""

from typing import Any

import numpy as np
import tensorflow as tf

from attn_export.model.original import Tensor


def _patches(operation: Any) -> Tensor | None:
    """Pick the rows of every window, and then the columns."""
    (x,), shape = operation.inputs, operation.outputs[0].shape
    if not shape.is_fully_defined():
        return None
    sizes, strides, rates = (operation.get_attr(name) for name in ("ksizes", "strides", "rates"))
    for axis in (1, 2):
        picks = (
            np.arange(shape[axis])[:, None] * strides[axis] + np.arange(sizes[axis]) * rates[axis]
        ).ravel()
        missing = int(picks.max()) + 1 - x.shape[axis]
        if missing > 0:
            x = tf.pad(
                x, [(missing // 2, missing - missing // 2) if at == axis else (0, 0) for at in range(4)]
            )
        if not np.array_equal(picks, range(x.shape[axis])):
            x = tf.gather(x, picks.astype(np.int32), axis=axis)
    # [batch * rows, window's rows, columns, window's columns * channels]
    x = tf.reshape(x, [shape[0] * shape[1], sizes[1], shape[2], -1])
    return tf.reshape(tf.transpose(x, [0, 2, 1, 3]), shape)


def _grouped_volumes(operation: Any) -> Tensor | None:
    x, kernel = operation.inputs
    if operation.get_attr("data_format") != b"NDHWC" or x.shape[-1] in (None, kernel.shape[-2]):
        return None
    groups = x.shape[-1] // kernel.shape[-2]
    settings = {name: operation.get_attr(name) for name in ("strides", "padding", "dilations")}
    pairs = zip(tf.split(x, groups, -1), tf.split(kernel, groups, -1), strict=True)
    return tf.concat([tf.raw_ops.Conv3D(input=one, filter=own, **settings) for one, own in pairs], -1)


def _pooled_volumes(operation: Any) -> Tensor | None:
    """Pool each slice, and then across the slices."""
    (x,), shape = operation.inputs, operation.outputs[0].shape
    if operation.get_attr("data_format") != b"NDHWC" or not shape.is_fully_defined():
        return None
    pool = tf.nn.max_pool2d if operation.type == "MaxPool3D" else tf.nn.avg_pool2d
    sizes, strides = (operation.get_attr(name) for name in ("ksize", "strides"))
    padding = operation.get_attr("padding").decode()
    slices = pool(tf.reshape(x, [-1, *x.shape[2:]]), sizes[2:4], strides[2:4], padding)
    across = pool(tf.reshape(slices, [*x.shape[:2], -1, shape[-1]]), [sizes[1], 1], [strides[1], 1], padding)
    return tf.reshape(across, shape)


DECOMPOSITIONS = {
    "AvgPool3D": _pooled_volumes,
    "Conv3D": _grouped_volumes,
    "ExtractImagePatches": _patches,
    "MaxPool3D": _pooled_volumes,
}
