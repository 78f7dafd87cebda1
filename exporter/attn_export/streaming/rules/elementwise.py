"""Operations on each value alone, with broadcasting."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from attn_export.streaming.rules.pairs import combined
from attn_export.streaming.step import Step
from attn_export.streaming.values import MIXES, CannotStream, Fixed, Flow, Pairs, Value, constant_of
from attn_export.streaming.whole import redo

_KINDS = """
    Abs Acos Add AddN AddV2 Asin Atan Atan2 BiasAdd Cast Ceil ClipByValue Cos Cosh Div DivNoNan Elu Equal Erf
    Erfc Exp Expm1 Floor FloorDiv FloorMod Greater GreaterEqual Identity IsFinite IsInf IsNan LeakyRelu Less
    LessEqual Log Log1p LogicalAnd LogicalNot LogicalOr Maximum Minimum Mul MulNoNan Neg NotEqual Pow RealDiv
    Reciprocal Relu Relu6 Rint Round Rsqrt Select SelectV2 Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt
    Square SquaredDifference StopGradient Sub Tan Tanh
"""


def _mask_axes(step: Step, value: Value, flow: Flow) -> set[int]:
    """If a constant is a causal mask that gives the flow a second time axis: both, counted from the end."""
    if not isinstance(value, Fixed) or value.constant is None:
        return set()
    axes = [at - len(value.shape) for at, size in enumerate(value.shape) if size == step.length]
    own, sizes = flow.axis - len(flow.shape), (1,) * len(value.shape) + flow.shape
    if len(axes) != 2 or own not in axes or any(sizes[at] != 1 for at in axes if at != own):
        return set()
    future = np.moveaxis(value.constant, axes, (0, 1))[np.triu_indices(step.length, 1)]
    return set(axes) if (future == future[0]).all() else set()


def elementwise(step: Step, operation: Any, values: Sequence[Value]) -> list[Value]:
    shape = tuple(operation.outputs[0].shape)
    flows = [value for value in values if isinstance(value, Flow)]
    times = {flow.axis - len(flow.shape) for flow in flows}
    times = times.union(*(_mask_axes(step, value, flow) for value in values for flow in flows[:1]))
    squares = {tuple(at - one.heads.ndim for at in one.axes) for one in values if isinstance(one, Pairs)}
    times = times.union(*squares)
    if len(times) > 2 or len(squares) > 1 or len({(flow.inner, flow.lead) for flow in flows}) > 1:
        raise CannotStream(MIXES)
    if len(times) == 2:
        query, key = (at + len(shape) for at in next(iter(squares), sorted(times)))
        return [combined(step, lambda *parts: redo(operation, parts)[0], shape, values, (query, key))]
    (time,), flow = times, flows[0]
    inputs = [
        step.beside(value, flow, time + len(old.shape))
        for value, old in zip(values, operation.inputs, strict=True)
    ]
    return [Flow(redo(operation, inputs)[0], shape, time + len(shape), flow.inner, flow.lead)]


def band(step: Step, operation: Any, values: Sequence[Value]) -> list[Value]:
    """MatrixBandPart, as a mask on scores."""
    scores, rank = values[0], len(operation.inputs[0].shape)
    if not isinstance(scores, Pairs) or scores.axes != (rank - 2, rank - 1) or scores.heads.shape[-2] > 1:
        raise CannotStream(MIXES)
    with tf.init_scope():
        keep = np.asarray(tf.linalg.band_part(tf.ones([step.length] * 2), *map(constant_of, values[1:])))
    return [
        combined(
            step, tf.multiply, tuple(operation.outputs[0].shape), [scores, Fixed(None, keep)], scores.axes
        )
    ]


RULES = {**dict.fromkeys(_KINDS.split(), elementwise), "MatrixBandPart": band}
