"""Steps that only pick or arrange values.

XNNPACK has neither `stack` nor the `where`s around a masked softmax, and each cuts its graph. TFLite has no
`ensure_shape` at all, and tf2onnx spoils a `roll` whose shift is a list.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from attn_export.model.original import Tensor
from attn_export.model.tf_private import static_value
from attn_export.model.tracing import origin

_PRODUCTS = ("BatchMatMulV2", "BatchMatMulV3", "Einsum")
_KEEP_FINITE = ("AddV2", "Mul", "Tanh", "Transpose")
MASKING = -1e4  # a constant at or below this stands for "never"
UNBOUNDED = float(np.finfo(np.float32).max)


def _is_scores(x: Tensor) -> bool:
    maker = origin(x)
    return maker.type in _PRODUCTS or (maker.type in _KEEP_FINITE and _is_scores(maker.inputs[0]))


def _scalar(x: Tensor) -> float | None:
    value = static_value(x) if x.shape.num_elements() == 1 else None
    return None if value is None or not np.isfinite(value) else float(value.item())


def _selection(operation: Any) -> Tensor | None:
    """Elsewhere the side that is not chosen may be NaN, which only a real choice drops."""
    keep, x, other = operation.inputs
    filler = _scalar(other) if x.dtype == tf.float32 and x.shape.is_fully_defined() else None
    if filler is None or x.shape != operation.outputs[0].shape:
        return None
    if filler <= MASKING and _is_scores(x):
        kept = tf.cast(keep, tf.float32)
        return tf.minimum(x, kept * UNBOUNDED + (kept - 1) * -filler)
    is_masked_softmax = origin(x).type == "Softmax" and origin(origin(x).inputs[0]).type == "Minimum"
    return x * tf.cast(keep, tf.float32) if filler == 0 and is_masked_softmax else None


def _stack(operation: Any) -> Tensor | None:
    result, count = operation.outputs[0], len(operation.inputs)
    if (
        result.dtype != tf.float32
        or not result.shape.is_fully_defined()
        or result.shape.rank < 3
        or not 1 < count <= 4
    ):
        return None
    shape = result.shape.as_list()
    axis = operation.get_attr("axis") % len(shape)
    if axis < len(shape) - 1:
        return tf.reshape(tf.concat(list(operation.inputs), axis), shape)
    rows = tf.reshape(tf.concat(list(operation.inputs), -1), [*shape[:-2], count, shape[-2]])
    return tf.linalg.matrix_transpose(rows)


def _stated_shape(operation: Any) -> Tensor:
    x, shape = operation.inputs[0], operation.outputs[0].shape
    adds_information = shape.is_fully_defined() and not x.shape.is_fully_defined()
    return tf.reshape(x, shape) if adds_information else tf.identity(x)


def _roll(operation: Any) -> Tensor | None:
    x, shifts, axes = operation.inputs[0], *map(static_value, operation.inputs[1:])
    if shifts is None or axes is None or not x.shape.is_fully_defined():
        return None
    for shift, axis in zip(np.ravel(shifts).tolist(), np.ravel(axes).tolist(), strict=True):
        if cut := -shift % x.shape[axis]:
            before = (slice(None),) * (axis % len(x.shape))
            x = tf.concat([x[(*before, slice(cut, None))], x[(*before, slice(cut))]], axis)
    return tf.identity(x)


DECOMPOSITIONS = {"EnsureShape": _stated_shape, "Pack": _stack, "Roll": _roll, "SelectV2": _selection}
