"""Operations that only move values."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from attn_export.streaming import history, summaries
from attn_export.streaming.rules.scores import without_lengths
from attn_export.streaming.step import Step
from attn_export.streaming.values import (
    CannotStream,
    Chunk,
    LooksAhead,
    Scores,
    Static,
    Value,
    constant_of,
    opened,
    time_axis_after_reshape,
)


def _shape(operation: Any) -> tuple[int, ...]:
    return tuple(operation.outputs[0].shape)


def _patch_size(chunk: Chunk, before: Sequence[int], after: Sequence[int]) -> int:
    """How many positions a reshape joins into each of its own; 1 if it leaves the sequence whole."""
    position, length = chunk.inner * math.prod(before[chunk.axis + 1 :]), chunk.clock.length
    tails = (math.prod(after[at:]) for at in range(1, len(after) + 1))
    size, rest = divmod(next(tail for tail in tails if tail < position * length), position)
    return size if size > 1 and not rest and length % size == 0 else 1


def _reshaped(step: Step, value: Value, before: Sequence[int], shape: tuple[int, ...]) -> Value:
    if isinstance(value, Scores):
        (query, inner), (key, _) = (
            time_axis_after_reshape(before, at, 1, step.length, shape) for at in value.axes
        )
        if inner > 1 or shape[key] != step.length:
            raise CannotStream("it merges an axis of its scores with another")
        return replace(
            value, heads=value.heads.reshape(without_lengths(step, shape, (query, key))), axes=(query, key)
        )
    if not isinstance(value, Chunk):
        raise CannotStream("a shape in it depends on the input's values")
    if tuple(before) == shape:
        return replace(value, shape=shape)
    size = _patch_size(value, before, shape)
    if size > 1:
        value = history.windows(step, value, range(0, value.clock.length, size), size)
    axis, inner = time_axis_after_reshape(before, value.axis, value.inner * size, value.clock.length, shape)
    return replace(
        value, tensor=tf.reshape(value.tensor, opened(shape, axis)), shape=shape, axis=axis, inner=inner
    )


def reshape(step: Step, operation: Any, values: Sequence[Value]) -> list[Value]:
    return [_reshaped(step, values[0], operation.inputs[0].shape, _shape(operation))]


def unchanged(step: Step, operation: Any, values: Sequence[Value]) -> list[Value]:
    return list(values)


def transpose(step: Step, operation: Any, values: Sequence[Value]) -> list[Value]:
    value, order = values[0], [at % len(_shape(operation)) for at in constant_of(values[1])]
    if isinstance(value, Scores):
        query, key = map(order.index, value.axes)
        return [replace(value, heads=value.heads.transpose(order), axes=(query, key))]
    assert isinstance(value, Chunk)
    return [
        replace(
            value,
            tensor=tf.transpose(value.tensor, order),
            shape=_shape(operation),
            axis=order.index(value.axis),
        )
    ]


def repeat(step: Step, operation: Any, values: Sequence[Value]) -> list[Value]:
    """Tile and BroadcastTo."""
    shape, own = _shape(operation), tuple(operation.inputs[0].shape)
    before = (1,) * (len(shape) - len(own)) + own
    value, times = _reshaped(step, values[0], own, before), np.floor_divide(shape, before)
    assert not isinstance(value, Static)
    if (times[list(value.axes) if isinstance(value, Scores) else [value.axis]] > 1).any():
        raise CannotStream("it repeats the sequence")
    if isinstance(value, Scores):
        return [replace(value, heads=np.tile(value.heads, times))]
    tensor = value.tensor
    for axis in np.flatnonzero(times > 1):  # XNNPACK has no tiling
        tensor = tf.concat([tensor] * times[axis], int(axis))
    return [replace(value, tensor=tensor, shape=shape)]


def _sliced(step: Step, value: Value, before: Sequence[int], ranges: Sequence[range], result: Any) -> Value:
    """The entries in `ranges` along each axis, shaped as `result`, which may have other axes of size 1."""
    sizes, shape = tuple(map(len, ranges)), tuple(result.shape)
    index = [
        slice(None) if one == range(size) else slice(one.start, None if one.stop < 0 else one.stop, one.step)
        for one, size in zip(ranges, before, strict=True)
    ]
    if isinstance(value, Scores):
        if any(index[at] != slice(None) for at in value.axes):
            raise CannotStream("it takes some of the scores only")
        return _reshaped(step, replace(value, heads=value.heads[tuple(index)]), sizes, shape)
    if not isinstance(value, Chunk):
        raise CannotStream("it picks positions by the input's values")
    along = ranges[value.axis]
    if len(along) == 1:
        if along[0] != before[value.axis] - 1:
            raise CannotStream("it takes one position, and not the last")
        index[value.axis] = slice(None)
        return summaries.answer(step, result, summaries.last_position(step, value)[tuple(index)])
    if along.step < 0:
        raise LooksAhead("it reads the sequence backwards")
    if index[value.axis] != slice(None):
        value = history.windows(step, value, along, 1)
        index[value.axis] = slice(None, None, along.step)
    return _reshaped(step, replace(value, tensor=value.tensor[tuple(index)]), sizes, shape)


def strided_slice(step: Step, operation: Any, values: Sequence[Value]) -> list[Value]:
    before, bounds = tuple(operation.inputs[0].shape), list(zip(*map(constant_of, values[1:]), strict=True))

    def has(mask: str, at: int) -> bool:
        return bool(operation.get_attr(f"{mask}_mask") >> at & 1)

    named = sum(not has("new_axis", at) and not has("ellipsis", at) for at in range(len(bounds)))
    slices: list[slice] = []
    for at, (begin, end, stride) in enumerate(bounds):
        if has("ellipsis", at):
            slices += [slice(None)] * (len(before) - named)
        elif has("shrink_axis", at):
            slices.append(slice(begin, begin + 1 or None))
        elif not has("new_axis", at):
            slices.append(slice(None if has("begin", at) else begin, None if has("end", at) else end, stride))
    slices += [slice(None)] * (len(before) - len(slices))
    ranges = [range(size)[one] for size, one in zip(before, slices, strict=True)]
    if isinstance(chunk := values[0], Chunk) and (slices[chunk.axis].start or 0) < -1:
        raise CannotStream("it takes a run of positions from the end, where only the last one may be")
    return [_sliced(step, values[0], before, ranges, operation.outputs[0])]


def plain_slice(step: Step, operation: Any, values: Sequence[Value]) -> list[Value]:
    shape = _shape(operation)
    ranges = [range(start, start + size) for start, size in zip(constant_of(values[1]), shape, strict=True)]
    return [_sliced(step, values[0], operation.inputs[0].shape, ranges, operation.outputs[0])]


def split(step: Step, operation: Any, values: Sequence[Value]) -> list[Value]:
    """Split, SplitV and Unpack."""
    source = 1 if operation.type == "Split" else 0  # which input is split; Split takes its axis first
    before, start = tuple(operation.inputs[source].shape), 0
    parts: list[Value] = []
    is_unpack = operation.type == "Unpack"
    axis = operation.get_attr("axis") if is_unpack else constant_of(values[0 if source else 2])
    for output in operation.outputs:
        ranges, size = list(map(range, before)), 1 if is_unpack else output.shape[axis]
        ranges[axis], start = range(start, start + size), start + size
        is_read = output.ref() in step.graph.read
        parts.append(
            _sliced(step, values[source], before, ranges, output) if is_read else Static(output, None)
        )
    return parts


def pad(step: Step, operation: Any, values: Sequence[Value]) -> list[Value]:
    chunk, margins = values[0], constant_of(values[1])
    filler = constant_of(values[2]) if values[2:] else 0
    if not isinstance(chunk, Chunk):
        raise CannotStream("it pads its scores")
    (front, back), margins[chunk.axis] = margins[chunk.axis], [0, 0]
    if back:
        raise LooksAhead("it pads the end of the sequence, where only the start may be padded")
    chunk = history.padded(step, chunk, front, filler) if front else chunk
    tensor = tf.pad(chunk.tensor, margins, constant_values=filler) if np.any(margins) else chunk.tensor
    return [replace(chunk, tensor=tensor, shape=_shape(operation))]


def join(step: Step, operation: Any, values: Sequence[Value]) -> list[Value]:
    """ConcatV2 and Pack."""
    shape, is_pack = _shape(operation), operation.type == "Pack"
    axis = (operation.get_attr("axis") if is_pack else constant_of(values[-1])) % len(shape)
    parts = values if is_pack else values[:-1]
    chunks = [one for one in parts if isinstance(one, Chunk)]
    if any(isinstance(one, Scores) for one in parts) or len({(one.axis, one.inner) for one in chunks}) > 1:
        raise CannotStream("it joins scores, or sequences that are not in step")
    chunk, front = chunks[0], parts[0]
    if not is_pack and axis == chunk.axis:
        if (
            len(parts) != 2
            or not isinstance(front, Static)
            or front.constant is None
            or (front.constant != front.constant.flat[0]).any()
        ):
            raise CannotStream("it joins other tokens to the sequence")
        return [history.padded(step, chunk, front.shape[axis], front.constant.flat[0])]
    tensors = [step.aligned(one, chunk, chunk.axis, stretched=True) for one in parts]
    time = chunk.axis + 1 if is_pack and axis <= chunk.axis else chunk.axis
    if is_pack:
        tensors = [tf.reshape(one, opened([*shape[:axis], 1, *shape[axis + 1 :]], time)) for one in tensors]
    return [replace(chunk, tensor=tf.concat(tensors, axis), shape=shape, axis=time)]


RULES = {
    **dict.fromkeys(("EnsureShape", "ExpandDims", "Reshape", "Squeeze"), reshape),
    **dict.fromkeys(("BroadcastTo", "Tile"), repeat),
    **dict.fromkeys(("Split", "SplitV", "Unpack"), split),
    **dict.fromkeys(("Pad", "PadV2"), pad),
    **dict.fromkeys(("ConcatV2", "Pack"), join),
    "IdentityN": unchanged,  # around a function with its own gradient, such as SiLU
    "Slice": plain_slice,
    "StridedSlice": strided_slice,
    "Transpose": transpose,
}
