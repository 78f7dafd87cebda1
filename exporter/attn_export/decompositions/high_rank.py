"""Slicing, padding and transposing tensors with more axes than TFLite's kernels for those take."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from attn_export.model.original import Tensor
from attn_export.model.tf_private import static_value

MAX_AXES = 5
_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


def _settings(operation: Any) -> list[Any] | None:
    """The values of the inputs after the first, if the operation has too many axes and all is known."""
    x, result = operation.inputs[0], operation.outputs[0]
    if not (x.shape.is_fully_defined() and result.shape.is_fully_defined() and result.shape.num_elements()):
        return None
    if max(x.shape.rank, result.shape.rank) <= MAX_AXES:
        return None
    values = [static_value(one) for one in operation.inputs[1:]]
    return None if any(value is None for value in values) else values


def _around(x: Tensor, shape: list[int], axis: int) -> Tensor:
    """[the axes before, this axis, the axes after]"""
    return tf.reshape(x, [math.prod(shape[:axis]), shape[axis], -1])


def _sliced(operation: Any) -> Tensor | None:
    """TensorFlow's own kernel, run on positions, shows what is kept along each axis."""
    if (settings := _settings(operation)) is None:
        return None
    x, shape = operation.inputs[0], operation.inputs[0].shape.as_list()
    with tf.init_scope():
        positions = np.arange(math.prod(shape)).reshape(shape)
        if operation.type == "Slice":
            kept = tf.slice(positions, *settings).numpy()
        else:
            kept = tf.strided_slice(positions, *settings, *map(operation.get_attr, _MASKS)).numpy()
    for axis, indices in enumerate(np.unravel_index(kept.ravel(), shape)):
        picks = indices[np.sort(np.unique(indices, return_index=True)[1])].astype(np.int32)
        if not np.array_equal(picks, range(shape[axis])):
            x, shape[axis] = tf.gather(_around(x, shape, axis), picks, axis=1), len(picks)
    return tf.reshape(x, kept.shape)


def _padded(operation: Any) -> Tensor | None:
    if (settings := _settings(operation)) is None:
        return None
    x, shape = operation.inputs[0], operation.inputs[0].shape.as_list()
    for axis, sides in enumerate(settings[0].tolist()):
        if any(sides):
            x = tf.pad(_around(x, shape, axis), [(0, 0), sides, (0, 0)], "CONSTANT", *settings[1:])
            shape[axis] += sum(sides)
    return tf.reshape(x, shape)


def _transposed(operation: Any) -> Tensor | None:
    """Bring each axis to its place in turn, by a transposition of four."""
    settings = _settings(operation)
    if settings is None or len(settings[0]) <= MAX_AXES + 1:  # this kernel takes six
        return None
    x, sizes = operation.inputs[0], operation.inputs[0].shape.as_list()
    order = list(range(len(sizes)))
    for place, axis in enumerate(settings[0] % len(sizes)):
        at = order.index(axis)
        if at != place:
            parts = (order[:place], order[place:at], [axis], order[at + 1 :])
            x = tf.reshape(x, [math.prod(sizes[one] for one in part) for part in parts])
            x = tf.transpose(x, [0, 2, 1, 3])
            order.insert(place, order.pop(at))
    return tf.reshape(x, operation.outputs[0].shape)


DECOMPOSITIONS = {
    "Pad": _padded,
    "PadV2": _padded,
    "Slice": _sliced,
    "StridedSlice": _sliced,
    "Transpose": _transposed,
}
