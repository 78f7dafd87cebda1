"""Fourier transforms of fixed size, as products of real matrices.

A complex tensor is decomposed only where real numbers are read from it, as its real and imaginary parts.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from attn_export.model.original import Tensor
from attn_export.model.tf_private import static_value
from attn_runtime.arrays import Array

type Parts = tuple[Tensor, Tensor | None]  # None is an imaginary part of zero
_LONGEST_DIRECT = 256  # a longer transform is factored, or its matrices would take megabytes
_MOVING = {"ExpandDims", "Identity", "Pad", "Reshape", "Squeeze", "StridedSlice", "Transpose"}


class _Unknown(Exception):
    """A complex operation, or a size, that cannot be decomposed."""


def _each(function: Callable[[Tensor], Tensor], z: Parts) -> Parts:
    return function(z[0]), None if z[1] is None else function(z[1])


def _both(z: Parts) -> tuple[Tensor, Tensor]:
    return z[0], tf.zeros_like(z[0]) if z[1] is None else z[1]


def _times(z: Parts, w: tuple[Any, Any], product: Callable[[Any, Any], Tensor] = tf.multiply) -> Parts:
    real, imaginary = product(z[0], w[0]), product(z[0], w[1])
    return (
        (real, imaginary) if z[1] is None else (real - product(z[1], w[1]), imaginary + product(z[1], w[0]))
    )


def _roots(rows: int, columns: int, order: int) -> tuple[Array, Array]:
    angles = -2 * np.pi / order * np.outer(range(rows), range(columns))
    return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)


def _swapped(z: Parts) -> Parts:
    return _each(tf.linalg.matrix_transpose, z)


def _transform(z: Parts, bins: int | None = None) -> Parts:
    """The first bins of the transform along the last axis."""
    *leading, length = z[0].shape
    bins = bins or length
    rows = max(factor for factor in range(1, math.isqrt(length) + 1) if length % factor == 0)
    if length <= _LONGEST_DIRECT or rows == 1:
        return _times(z, _roots(length, bins, length), lambda x, matrix: tf.tensordot(x, matrix, 1))
    # One step of Cooley and Tukey: down the columns, turn, along the rows, and read out by columns.
    columns = length // rows
    z = _transform(_swapped(_each(lambda x: tf.reshape(x, [-1, rows, columns]), z)))
    z = _swapped(_transform(_swapped(_times(z, _roots(columns, rows, length)))))
    return _each(lambda x: tf.reshape(tf.reshape(x, [-1, length])[:, :bins], [*leading, bins]), z)


def _inverse(z: Parts) -> Parts:
    imaginary, real = _transform(_both(z)[::-1])
    return _each(lambda x: x / x.shape[-1], (real, imaginary))


def _fitted(x: Tensor, length: int) -> Tensor:
    missing = length - x.shape[-1]
    if missing > 0:
        return tf.pad(x, [(0, 0)] * (x.shape.rank - 1) + [(0, missing)])
    return x[..., :length] if missing else x


def _length(operation: Any) -> int:
    length = static_value(operation.inputs[1])
    if length is None:
        raise _Unknown
    return int(length[0])


def _real(x: Tensor) -> Tensor:
    if not x.shape.is_fully_defined():
        raise _Unknown
    return tf.cast(x, tf.float32)


def _parts(z: Tensor) -> Parts:
    operation = z.op
    kind, inputs = operation.type, operation.inputs
    if not z.dtype.is_complex:
        return _real(z), None
    if kind == "Const":
        value = tf.get_static_value(z)
        return _real(tf.constant(value.real)), _real(tf.constant(value.imag))
    if kind == "Complex":
        return _real(inputs[0]), _real(inputs[1])
    if kind == "Cast":
        return _parts(inputs[0])
    if kind == "RFFT":
        return _transform((_fitted(_real(inputs[0]), _length(operation)), None), _length(operation) // 2 + 1)
    if kind in ("FFT", "IFFT", "FFT2D", "IFFT2D"):
        along = _inverse if kind.startswith("I") else _transform
        once = along(_parts(inputs[0]))
        return _swapped(along(_swapped(once))) if kind.endswith("2D") else once
    if kind == "Conj":
        real, imaginary = _both(_parts(inputs[0]))
        return real, -imaginary
    if kind == "Mul":
        return _times(_parts(inputs[0]), _both(_parts(inputs[1])))
    if kind in ("AddV2", "Sub"):
        join = tf.add if kind == "AddV2" else tf.subtract
        real, imaginary = map(join, _both(_parts(inputs[0])), _both(_parts(inputs[1])), strict=True)
        return real, imaginary
    if kind in _MOVING:
        attributes = {name: value for name, value in operation.node_def.attr.items() if name != "T"}
        attributes["T"] = tf.compat.v1.AttrValue(type=tf.float32.as_datatype_enum)
        graph = tf.compat.v1.get_default_graph()
        return _each(
            lambda x: graph.create_op(kind, [x, *inputs[1:]], attrs=attributes).outputs[0], _parts(inputs[0])
        )
    raise _Unknown


def _signal(z: Parts, length: int) -> Tensor:
    """From the first half of a real signal's spectrum. Each inner bin stands for its mirror image too."""
    bins = np.arange(length // 2 + 1)
    copies = np.where((bins == 0) | (2 * bins == length), 1, 2).astype(np.float32)
    return _inverse(_each(lambda x: _fitted(_fitted(x, len(bins)) * copies, length), z))[0]


def _read(operation: Any) -> Tensor | None:
    try:
        z = _parts(operation.inputs[0])
        if operation.type == "IRFFT":
            return tf.cast(_signal(z, _length(operation)), operation.outputs[0].dtype)
    except _Unknown:
        return None
    real, imaginary = _both(z)
    readings = {
        "Real": lambda: real,
        "Imag": lambda: imaginary,
        "ComplexAbs": lambda: tf.sqrt(real * real + imaginary * imaginary),
    }
    return tf.cast(readings[operation.type](), operation.outputs[0].dtype)


DECOMPOSITIONS = dict.fromkeys(("Real", "Imag", "ComplexAbs", "IRFFT"), _read)
