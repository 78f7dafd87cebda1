"""Operations on each value alone, with broadcasting."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from attn_export.streaming.full_graph import retrace
from attn_export.streaming.rules.scores import combined
from attn_export.streaming.step import Step
from attn_export.streaming.values import MIXES, CannotStream, Chunk, Scores, Static, Value, constant_of

_KINDS = """
    Abs Acos Add AddN AddV2 Asin Atan Atan2 BiasAdd Cast Ceil ClipByValue Cos Cosh Div DivNoNan Elu Equal Erf
    Erfc Exp Expm1 Floor FloorDiv FloorMod Greater GreaterEqual Identity IsFinite IsInf IsNan LeakyRelu Less
    LessEqual Log Log1p LogicalAnd LogicalNot LogicalOr Maximum Minimum Mul MulNoNan Neg NotEqual Pow RealDiv
    Reciprocal Relu Relu6 Rint Round Rsqrt Select SelectV2 Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt
    Square SquaredDifference StopGradient Sub Tan Tanh
"""


def _mask_axes(step: Step, value: Value, chunk: Chunk) -> set[int]:
    """If a constant is a causal mask that gives the chunk a second time axis: both, counted from the end."""
    if not isinstance(value, Static) or value.constant is None:
        return set()
    axes = [at - len(value.shape) for at, size in enumerate(value.shape) if size == step.length]
    own, sizes = chunk.axis - len(chunk.shape), (1,) * len(value.shape) + chunk.shape
    if len(axes) != 2 or own not in axes or any(sizes[at] != 1 for at in axes if at != own):
        return set()
    future = np.moveaxis(value.constant, axes, (0, 1))[np.triu_indices(step.length, 1)]
    return set(axes) if (future == future[0]).all() else set()


def elementwise(step: Step, operation: Any, values: Sequence[Value]) -> list[Value]:
    shape = tuple(operation.outputs[0].shape)
    chunks = [value for value in values if isinstance(value, Chunk)]
    time_axes = {chunk.axis - len(chunk.shape) for chunk in chunks}
    time_axes = time_axes.union(*(_mask_axes(step, value, chunk) for value in values for chunk in chunks[:1]))
    score_axes = {tuple(at - one.heads.ndim for at in one.axes) for one in values if isinstance(one, Scores)}
    time_axes = time_axes.union(*score_axes)
    if len(time_axes) > 2 or len(score_axes) > 1 or len({chunk.inner for chunk in chunks}) > 1:
        raise CannotStream(MIXES)
    if len(time_axes) == 2:
        query, key = (at + len(shape) for at in next(iter(score_axes), sorted(time_axes)))
        return [combined(step, lambda *parts: retrace(operation, parts)[0], shape, values, (query, key))]
    (time,), chunk = time_axes, chunks[0]
    inputs = [
        step.aligned(value, chunk, time + len(old.shape))
        for value, old in zip(values, operation.inputs, strict=True)
    ]
    return [replace(chunk, tensor=retrace(operation, inputs)[0], shape=shape, axis=time + len(shape))]


def band(step: Step, operation: Any, values: Sequence[Value]) -> list[Value]:
    """MatrixBandPart, as a mask on scores."""
    scores, rank = values[0], len(operation.inputs[0].shape)
    if not isinstance(scores, Scores) or scores.axes != (rank - 2, rank - 1) or scores.heads.shape[-2] > 1:
        raise CannotStream(MIXES)
    with tf.init_scope():
        keep = np.asarray(tf.linalg.band_part(tf.ones([step.length] * 2), *map(constant_of, values[1:])))
    return [
        combined(
            step, tf.multiply, tuple(operation.outputs[0].shape), [scores, Static(None, keep)], scores.axes
        )
    ]


RULES = {**dict.fromkeys(_KINDS.split(), elementwise), "MatrixBandPart": band}
