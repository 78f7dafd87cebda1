"""Answers for the sequence so far. What is summarised is cached, so a window can forget it exactly."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from attn_export.model.original import Tensor
from attn_export.streaming.history import plain
from attn_export.streaming.step import Step
from attn_export.streaming.values import Answer, CannotStream, Chunk, moved, opened

_HUGE = 3e38


def answer(step: Step, source: Tensor, tensor: Tensor) -> Answer:
    """`source` is the tensor that it stands for."""
    step.summarised.add(step.clock)
    return Answer(source, None, tf.reshape(tensor, source.shape))


def whole(step: Step, chunk: Chunk, operation: Any) -> Chunk:
    """With every position so far: the new ones, and then the cache's, in any order and with empty slots."""
    if chunk.whole_for is not None:
        return chunk
    chunk, step = plain(step, chunk), step.on(chunk.clock)
    step.summarised.add(chunk.clock)
    others = [at for at in range(len(chunk.shape)) if at != chunk.axis]
    sizes = [chunk.shape[at] for at in others]
    is_first = math.prod(sizes[: chunk.axis]) == 1

    def joined() -> Tensor:
        rows = chunk.tensor if is_first else moved(chunk.tensor, [chunk.axis, *others])
        cache, new = step.cached(tf.reshape(rows, [1, 1, -1, math.prod(sizes)]))
        both = tf.concat([new, cache], 2)
        if is_first:
            return tf.reshape(both, opened(chunk.shape, chunk.axis))
        return moved(
            tf.reshape(both, [-1, *sizes]),
            [*range(1, chunk.axis + 1), 0, *range(chunk.axis + 1, len(chunk.shape))],
        )

    return replace(chunk, tensor=step.once(("whole", chunk.tensor.ref()), joined), whole_for=operation)


def _seen(step: Step, chunk: Chunk) -> Tensor:
    """1 for each row of a whole sequence that is a position within the window, and else 0."""

    def make() -> Tensor:
        cache, new = (step.last_row(far, 1) for far in step.distances)
        return tf.cast(tf.concat([new, cache], 2) < step.length, tf.float32)

    return tf.reshape(step.once(("seen", step.clock), make), opened([1] * len(chunk.shape), chunk.axis))


def zeroed(step: Step, chunk: Chunk) -> Tensor:
    """A whole sequence's tensor, with zeros where there is no position."""
    return chunk.tensor * tf.cast(_seen(step, chunk), chunk.tensor.dtype)


def _lowered(step: Step, chunk: Chunk, tensor: Tensor) -> Tensor:
    """The same, with the least value there is."""
    return tf.minimum(tensor, (2 * _seen(step, chunk) - 1) * _HUGE)


def reduced(step: Step, operation: Any, chunk: Chunk, axes: Sequence[int]) -> Answer:
    chunk, kind = whole(step, chunk, operation), operation.type
    values = replace(chunk, tensor=tf.cast(chunk.tensor, tf.float32))
    if kind in ("Max", "Any"):
        result = tf.reduce_max(_lowered(step, chunk, values.tensor), axes)
    elif kind in ("Min", "All"):
        result = -tf.reduce_max(_lowered(step, chunk, -values.tensor), axes)
    elif kind == "Sum":
        result = tf.reduce_sum(zeroed(step, values), axes)
    elif kind == "Mean":
        others = math.prod(chunk.shape[at] for at in axes if at != chunk.axis)
        result = tf.reduce_sum(zeroed(step, values), axes) / (tf.reduce_sum(_seen(step, chunk)) * others)
    else:
        raise CannotStream(
            f"it takes the {kind} over time, where a sum, a mean, a maximum or a minimum would do"
        )
    return answer(step, operation.outputs[0], tf.cast(result, operation.outputs[0].dtype))


def softmax(step: Step, operation: Any, chunk: Chunk) -> Chunk:
    """Over time, which is the last axis."""
    chunk = whole(step, chunk, operation)
    scores = _lowered(step, chunk, tf.cast(chunk.tensor, tf.float32))
    return replace(chunk, tensor=tf.cast(tf.nn.softmax(tf.maximum(scores, -1e38)), chunk.tensor.dtype))


def last_position(step: Step, chunk: Chunk) -> Tensor:
    return step.last_row((chunk if chunk.whole_for is not None else plain(step, chunk)).tensor, chunk.axis)
