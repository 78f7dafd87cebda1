"""Operations that work along some axes. Unless time is one of them, they treat each position on its own."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from attn_export.streaming import history, summaries
from attn_export.streaming.markers import MARK
from attn_export.streaming.rules import pairs, recurrences, scores
from attn_export.streaming.rules.sliding import sliding
from attn_export.streaming.step import Step
from attn_export.streaming.values import (
    BY_PLACE,
    MIXES,
    CannotStream,
    Chunk,
    LooksAhead,
    Scores,
    Static,
    Value,
    constant_of,
)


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
        if set(axes).isdisjoint(value.axes):
            return [pairs.per_pair(step, operation, values, axes)]
        return [scores.over_keys(operation, value, axes)]
    assert isinstance(value, Chunk)
    if value.axis in axes:
        return [summaries.reduced(step, operation, value, axes)]
    keeps_axes = len(operation.outputs[0].shape) == len(value.shape)
    return _per_position(
        step, operation, values, axes, 0 if keeps_axes else -sum(axis < value.axis for axis in axes)
    )


def along_the_last(step: Step, operation: Any, values: Sequence[Value]) -> list[Value]:
    value = values[0]
    if isinstance(value, Scores) and operation.type == "Softmax":
        return [scores.softmax(value)]
    if isinstance(value, Chunk) and operation.type == "Softmax" and value.axis == len(value.shape) - 1:
        return [summaries.softmax(step, operation, value)]
    return _per_position(step, operation, values, [-1])


def reverse(step: Step, operation: Any, values: Sequence[Value]) -> list[Value]:
    axes = _axes(operation, values[1])
    if isinstance(values[0], Chunk) and values[0].axis in axes:
        raise LooksAhead("it reads the sequence backwards")
    return _per_position(step, operation, values, axes)


def running_sum(step: Step, operation: Any, values: Sequence[Value]) -> list[Value]:
    chunk, axes = values[0], _axes(operation, values[1])
    if isinstance(chunk, Chunk) and axes == [chunk.axis]:
        return [recurrences.running_sum(step, operation, chunk)]
    return _per_position(step, operation, values, axes)


def _picked(step: Step, operation: Any, chunk: Chunk, places: Any) -> Value:
    """A gather along time: of the last position, or of frames, as `tf.signal.frame` makes them."""
    if places.size == 1 and places.item() == chunk.shape[chunk.axis] - 1:
        return summaries.answer(step, operation.outputs[0], summaries.last_position(step, chunk))
    if not places.ndim or len(places) < 2:
        raise CannotStream("it takes one position, and not the last")
    frames = places.reshape(len(places), -1)
    start, stride = int(frames[0].min()), int(frames[1, 0] - frames[0, 0])
    if stride < 1 or (np.diff(frames, axis=0) != stride).any():
        raise CannotStream(MIXES)
    starts = range(start, start + stride * len(frames), stride)
    covered = history.windows(step, chunk, starts, int(frames[0].max()) - start + 1)
    count = covered.lead + step.on(covered.clock).fixed_rows()
    own = np.add.outer(stride * np.arange(count), places[0] - start).astype(np.int32)
    tensor = tf.gather(covered.tensor, own, axis=chunk.axis)
    return replace(covered, tensor=tensor, shape=tuple(operation.outputs[0].shape))


def gather(step: Step, operation: Any, values: Sequence[Value]) -> list[Value]:
    table = values[0]
    axis = _axes(operation, values[2])[0] if values[2:] else 0
    if operation.get_attr("batch_dims"):
        return [pairs.by_distance(step, operation, values, axis)]
    if isinstance(table, Chunk) and axis == table.axis:
        return [_picked(step, operation, table, np.asarray(constant_of(values[1])))]
    if isinstance(table, Chunk):
        shift = len(operation.inputs[1].shape) - 1 if axis < table.axis else 0
        return _per_position(step, operation, values, [axis], shift)
    return _per_position(step, operation, values, [], axis)


def one_hot(step: Step, operation: Any, values: Sequence[Value]) -> list[Value]:
    is_before_time = isinstance(values[0], Chunk) and 0 <= operation.get_attr("axis") <= values[0].axis
    return _per_position(step, operation, values, [], 1 if is_before_time else 0)


def marked(step: Step, operation: Any, values: Sequence[Value]) -> list[Value]:
    mark, value = step.graph.markers.mark_of(operation), values[0]
    if mark.recurrence:
        return recurrences.recurrence(step, operation, values, mark.recurrence)
    if mark.window:
        return sliding(step, operation, values, mark.window)
    if operation.inputs[0].dtype.is_integer:  # a table's rows
        return _per_position(step, operation, values, [])
    last = len(operation.inputs[0].shape) - 1
    if isinstance(value, Scores) and last not in value.axes:
        return [pairs.per_pair(step, operation, values, [])]
    if isinstance(value, Chunk) and value.axis == last:
        raise CannotStream(BY_PLACE)
    return _per_position(step, operation, values, [-1])


RULES = {
    **dict.fromkeys(("All", "Any", "ArgMax", "ArgMin", "Max", "Mean", "Min", "Prod", "Sum"), reduction),
    **dict.fromkeys(("LogSoftmax", "Softmax", "TopKV2"), along_the_last),
    **dict.fromkeys(("GatherV2", "ResourceGather"), gather),
    "Cumsum": running_sum,
    "OneHot": one_hot,
    "ReverseV2": reverse,
    MARK: marked,
}
