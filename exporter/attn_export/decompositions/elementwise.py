"""Functions of single values, and the searches and scans that Keras builds on them."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from attn_export.model.original import Tensor
from attn_export.model.tf_private import static_value
from attn_export.model.tracing import ancestors

# Abramowitz and Stegun 7.1.26, within 2e-7.
_ERF_STEP, _ERF_TERMS = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)
_SMALL = 0.03  # below this, adding 1 would round away more than three terms of a series leave out


def _erf(x: Tensor) -> Tensor:
    tail = tf.math.polyval(list(_ERF_TERMS), 1 / (1 + _ERF_STEP * tf.abs(x))) * tf.exp(-x * x)
    return tf.where(x < 0, tail - 1, 1 - tail)


def _expm1(x: Tensor) -> Tensor:
    return tf.where(tf.abs(x) < _SMALL, x * (1 + x * (1 / 2 + x * (1 / 6))), tf.exp(x) - 1)


def _log1p(x: Tensor) -> Tensor:
    return tf.where(tf.abs(x) < _SMALL, x * (1 + x * (x * (1 / 3) - 1 / 2)), tf.math.log(1 + x))


def _asinh(x: Tensor) -> Tensor:
    size = _log1p(tf.abs(x) + x * x / (1 + tf.sqrt(1 + x * x)))
    return tf.where(x < 0, -size, size)


def _atan(x: Tensor) -> Tensor:
    return tf.atan2(x, tf.ones_like(x))


_OF_FLOATS: dict[str, Callable[[Tensor], Tensor]] = {
    "Acos": lambda x: tf.atan2(tf.sqrt((1 - x) * (1 + x)), x),
    "Asin": lambda x: tf.atan2(x, tf.sqrt((1 - x) * (1 + x))),
    "Asinh": _asinh,
    "Atan": _atan,
    "Atanh": lambda x: (_log1p(x) - _log1p(-x)) / 2,
    "Cosh": lambda x: (tf.exp(x) + tf.exp(-x)) / 2,
    "Erf": _erf,
    "Expm1": _expm1,
    "Log1p": _log1p,
    "Sinh": lambda x: (_expm1(x) - _expm1(-x)) / 2,
    # The TFLite converter writes log(1 + exp(x)), which is infinite from x = 89.
    "Softplus": lambda x: tf.nn.relu(x) + _log1p(tf.exp(-tf.abs(x))),
    "Tan": lambda x: tf.sin(x) / tf.cos(x),
}


def _of_floats(operation: Any) -> Tensor | None:
    (x,) = operation.inputs
    return _OF_FLOATS[operation.type](x) if x.dtype == tf.float32 else None


def _extreme(operation: Any) -> Tensor | None:
    """Keras first tells -0.0 from 0.0 by its bits, which matters only in a tie between the two."""
    x, axis = operation.inputs
    if x.op.type != "SelectV2" or x.op.inputs[0].op.type != "LogicalAnd":
        return None
    condition, _, values = x.op.inputs
    if all(one.type != "BitwiseAnd" for one in ancestors([condition], lambda one: one is not values)):
        return None
    search = tf.argmax if operation.type == "ArgMax" else tf.argmin
    return search(values, axis, operation.outputs[0].dtype)


def _bias_on_second_axis(operation: Any) -> Tensor | None:
    """Keras's `add` makes this of [1, n, 1] + [1, n, 1], and both converters take it for an image's."""
    x, bias = operation.inputs
    if operation.get_attr("data_format") != b"NCHW" or not x.shape.rank:
        return None
    return x + tf.reshape(bias, [-1, *[1] * (x.shape.rank - 2)])


def _running_product(operation: Any) -> Tensor | None:
    """Each round doubles the number of factors."""
    x, axis = operation.inputs[0], static_value(operation.inputs[1])
    if axis is None or not x.shape.is_fully_defined():
        return None
    length, backwards = x.shape[axis], operation.get_attr("reverse")

    def shifted(y: Tensor, by: int) -> Tensor:
        first, last = tf.split(y, [by, length - by] if backwards else [length - by, by], axis)
        return tf.concat([last, tf.ones_like(first)] if backwards else [tf.ones_like(last), first], axis)

    x = shifted(x, 1) if operation.get_attr("exclusive") else x
    for power in range(math.ceil(math.log2(length))):
        x *= shifted(x, 2**power)
    return x


DECOMPOSITIONS = {
    **dict.fromkeys(_OF_FLOATS, _of_floats),
    "ArgMax": _extreme,
    "ArgMin": _extreme,
    "BiasAdd": _bias_on_second_axis,
    "Cumprod": _running_product,
}
