"""Operations that work along some axes, and leave the others alone. Time has to be one of the others."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from attn_export.streaming.markers import MARK
from attn_export.streaming.rules import scores
from attn_export.streaming.step import Step
from attn_export.streaming.values import MIXES, CannotStream, Chunk, Scores, Static, Value, constant_of
from attn_runtime.streams.names import RECURRENT, SUM


def _per_position(
    step: Step, operation: Any, values: Sequence[Value], axes: Iterable[int], shift: int = 0
) -> list[Value]:
    """For an operation with one chunk, which it reads along `axes`. `shift` is how far time moves."""
    chunk, *others = (value for value in values if not isinstance(value, Static))
    if others or not isinstance(chunk, Chunk):
        raise CannotStream(f"it uses {operation.type} on scores, or on two sequences")
    if chunk.axis in (axis % len(chunk.shape) for axis in axes):
        raise CannotStream(MIXES)
    inputs = [step.static(value) if isinstance(value, Static) else chunk.tensor for value in values]
    return [
        replace(chunk, tensor=new, shape=tuple(old.shape), axis=chunk.axis + shift)
        for old, new in zip(
            operation.outputs, step.graph.retrace(operation, inputs, step.dialect), strict=True
        )
    ]


def _axes(operation: Any, value: Value) -> list[int]:
    return [int(axis) % len(operation.inputs[0].shape) for axis in np.ravel(constant_of(value))]


def reduction(step: Step, operation: Any, values: Sequence[Value]) -> list[Value]:
    value, axes = values[0], _axes(operation, values[1])
    if isinstance(value, Scores):
        return [scores.over_keys(operation, value, axes)]
    assert isinstance(value, Chunk)
    keeps_axes = len(operation.outputs[0].shape) == len(value.shape)
    return _per_position(
        step, operation, values, axes, 0 if keeps_axes else -sum(axis < value.axis for axis in axes)
    )


def along_the_last(step: Step, operation: Any, values: Sequence[Value]) -> list[Value]:
    if isinstance(values[0], Scores) and operation.type == "Softmax":
        return [scores.softmax(values[0])]
    return _per_position(step, operation, values, [-1])


def along_given(step: Step, operation: Any, values: Sequence[Value]) -> list[Value]:
    return _per_position(step, operation, values, _axes(operation, values[1]))


def running_sum(step: Step, operation: Any, values: Sequence[Value]) -> list[Value]:
    chunk = values[0]
    if (
        not isinstance(chunk, Chunk)
        or _axes(operation, values[1]) != [chunk.axis]
        or operation.get_attr("reverse")
    ):
        return along_given(step, operation, values)
    step.require_plain(chunk)
    stored, update = step.carried(SUM, scores.without_lengths(step, chunk.shape, [chunk.axis]))
    before = tf.cast(stored, chunk.tensor.dtype)
    update(before + chunk.tensor)
    return [replace(chunk, tensor=before if operation.get_attr("exclusive") else before + chunk.tensor)]


def gather(step: Step, operation: Any, values: Sequence[Value]) -> list[Value]:
    table = values[0]
    axis = _axes(operation, values[2])[0] if values[2:] else 0
    if operation.get_attr("batch_dims"):
        raise CannotStream("it gathers with batch_dims")
    if isinstance(table, Chunk):
        shift = len(operation.inputs[1].shape) - 1 if axis < table.axis else 0
        return _per_position(step, operation, values, [axis], shift)
    return _per_position(step, operation, values, [], axis)


def one_hot(step: Step, operation: Any, values: Sequence[Value]) -> list[Value]:
    is_before_time = isinstance(values[0], Chunk) and 0 <= operation.get_attr("axis") <= values[0].axis
    return _per_position(step, operation, values, [], 1 if is_before_time else 0)


def by_image(step: Step, operation: Any, values: Sequence[Value]) -> list[Value]:
    """Each position is an image of its own, as under TimeDistributed."""
    return _per_position(step, operation, values, [1, 2, 3])


def _recurrence(step: Step, operation: Any, values: Sequence[Value]) -> list[Value]:
    mark = step.graph.markers.mark_of(operation)
    sequences, starts = values[: mark.recurs], values[mark.recurs :]
    chunks = [one for one in sequences if isinstance(one, Chunk)]
    if (
        len(chunks) < len(sequences)
        or any(chunk.axis for chunk in chunks)
        or not all(isinstance(one, Static) for one in starts)
    ):
        raise CannotStream("its steps do not follow the sequence, or start from a summary of it")
    step.require_plain(*chunks)
    # State starts as zeros, so it holds the difference from the layer's own start.
    carried = [
        (step.static(one), *step.carried(RECURRENT, one.shape)) for one in starts if isinstance(one, Static)
    ]
    after = mark.run(
        step.dialect, [start + stored for start, stored, _ in carried], [chunk.tensor[0] for chunk in chunks]
    )
    for (start, _, update), tensor in zip(carried, after, strict=True):
        update(tensor - start)
    return [Chunk(tf.expand_dims(after[0], 1), tuple(operation.outputs[0].shape), 1)]


def marked(step: Step, operation: Any, values: Sequence[Value]) -> list[Value]:
    if step.graph.markers.mark_of(operation).recurs:
        return _recurrence(step, operation, values)
    is_look_up = operation.inputs[0].dtype.is_integer
    return _per_position(step, operation, values, [] if is_look_up else [-1])


RULES = {
    **dict.fromkeys(("All", "Any", "ArgMax", "ArgMin", "Max", "Mean", "Min", "Prod", "Sum"), reduction),
    **dict.fromkeys(("LogSoftmax", "Softmax", "TopKV2"), along_the_last),
    **dict.fromkeys(("AvgPool", "Conv2D", "DepthwiseConv2dNative", "MaxPool"), by_image),
    **dict.fromkeys(("GatherV2", "ResourceGather"), gather),
    "Cumsum": running_sum,
    "OneHot": one_hot,
    "ReverseV2": along_given,
    MARK: marked,
}
