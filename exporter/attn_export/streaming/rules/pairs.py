"""Scores with an axis of features, as additive attention and relative positions have them.

The number of queries is fixed here, so each part can take the tensor's own layout, with the keys open.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from attn_export.model.original import Tensor
from attn_export.streaming.rules.scores import depends_on_distance, numbered, table_of
from attn_export.streaming.step import Step
from attn_export.streaming.values import CannotStream, Chunk, Scores, Static, Value, moved


def _time_last(rank: int, axes: Sequence[int]) -> list[int]:
    return [*(at for at in range(rank) if at not in axes), *axes]


def unpacked(step: Step, scores: Scores) -> list[Tensor]:
    rows, order = step.fixed_rows(), _time_last(scores.heads.ndim, scores.axes)
    heads = scores.heads.transpose(order)
    if heads.shape[-2] > 1:
        raise CannotStream("it works on scores in which the heads and the queries share an axis")
    parts = []
    for part in scores.parts:
        by_head = tf.reshape(part, [scores.count, rows, -1])
        if not np.array_equal(heads.ravel(), np.arange(scores.count)):
            by_head = tf.gather(by_head, heads.ravel())
        parts.append(moved(tf.reshape(by_head, [*heads.shape[:-2], rows, -1]), np.argsort(order).tolist()))
    return parts


def packed(step: Step, parts: Sequence[Tensor], shape: Sequence[int], axes: tuple[int, int]) -> Scores:
    heads, order = numbered(step, shape, axes), _time_last(len(shape), axes)
    layout = [1, heads.size, step.fixed_rows(), -1]
    return Scores(tuple(tf.reshape(moved(part, order), layout) for part in parts), heads, axes, step.clock)


def table(step: Step, value: Static, query: int, key: int) -> Scores:
    axes = query, key
    return Scores(
        tuple(table_of(step, value, value.shape, axes)), numbered(step, value.shape, axes), axes, step.clock
    )


def is_by_distance(value: Static, query: int, key: int) -> bool:
    """Whether a constant depends, along two of its axes, only on how far the key is behind the query."""
    return value.constant is not None and depends_on_distance(
        np.moveaxis(value.constant, (query, key), (-2, -1))
    )


def per_pair(step: Step, operation: Any, values: Sequence[Value], reduced: Sequence[int]) -> Scores:
    """An operation on each pair's features. It may drop the axes that it has `reduced`."""
    scores, shape = values[0], tuple(operation.outputs[0].shape)
    assert isinstance(scores, Scores)
    settings = [step.static(one) for one in values[1:] if isinstance(one, Static)]
    parts = [
        step.graph.retrace(operation, [part, *settings], step.dialect)[0] for part in unpacked(step, scores)
    ]
    dropped = reduced if len(shape) < scores.heads.ndim else ()
    query, key = (axis - sum(one < axis for one in dropped) for axis in scores.axes)
    return packed(step, parts, shape, (query, key))


def by_distance(step: Step, operation: Any, values: Sequence[Value], axis: int) -> Scores:
    """Each query has a score for each distance, and picks one for each key: a product with one-hot rows."""
    chunk, places, shape = values[0], values[1], tuple(operation.outputs[0].shape)
    query, key, length = len(shape) - 2, len(shape) - 1, step.length
    refusal = CannotStream("it gathers with batch_dims, and not a score for each distance")
    if not (isinstance(chunk, Chunk) and isinstance(places, Static) and places.constant is not None):
        raise refusal
    if (chunk.axis, chunk.inner, chunk.lead, axis, shape[key]) != (query, 1, 0, key, length):
        raise refusal
    by_head = places.constant.reshape(-1, length, length)
    if (by_head != by_head[0]).any():
        raise refusal
    rows, choices = step.fixed_rows(), chunk.shape[key]
    one_hot = Static(None, np.eye(choices, dtype=np.float32)[by_head[0]].transpose(0, 2, 1))
    own = tf.transpose(tf.reshape(chunk.tensor, [len(by_head), rows, choices]), [1, 0, 2])
    picked = (
        tf.transpose(own @ part, [1, 0, 2])[None] for part in unpacked(step, table(step, one_hot, 0, 2))
    )
    return Scores(tuple(picked), numbered(step, shape, (query, key)), (query, key), step.clock)
