"""Work on scores and masks.

An empty place in the cache counts as a key in the future, so the model's own mask hides it, however that
mask is written.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from attn_export.model.original import Tensor
from attn_export.streaming.history import plain
from attn_export.streaming.step import Step
from attn_export.streaming.values import MIXES, CannotStream, Chunk, Scores, Static, Value, moved, opened
from attn_runtime.arrays import Array

_MERGES = {"Sum": tf.add, "Max": tf.maximum, "Min": tf.minimum, "Any": tf.logical_or, "All": tf.logical_and}
_REGROUPS = "it groups the heads of its scores in two different ways"


def without_lengths(step: Step, shape: Sequence[int], axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(-(-size // step.length) if at in axes else size for at, size in enumerate(shape))


def numbered(step: Step, shape: Sequence[int], axes: Sequence[int]) -> Array:
    heads = without_lengths(step, shape, axes)
    return np.arange(math.prod(heads)).reshape(heads)


def depends_on_distance(pairs: Array) -> bool:
    """Whether [..., queries, keys] changes only with how far the key is behind the query."""
    is_view = pairs.strides[-2] == -pairs.strides[-1]
    return is_view or not np.tril(pairs[..., 1:, 1:] != pairs[..., :-1, :-1]).any()


def table_of(step: Step, value: Static, shape: Sequence[int], axes: tuple[int, int]) -> list[Tensor]:
    """A mask or a bias, [1, heads, new, keys]. Most depend on the distance alone, and need no positions."""
    queries, keys, length = shape[axes[0]], shape[axes[1]], step.length
    order = [*(at for at in range(len(shape)) if at not in axes), *axes]

    def by_head(tensor: Tensor) -> Tensor:
        return tf.reshape(tf.transpose(tf.reshape(tensor, shape), order), [-1, queries * keys])

    indices = step.distances
    table = (
        None
        if value.constant is None
        else value.constant.reshape(shape).transpose(order).reshape(-1, queries, keys)
    )
    if table is not None and queries == keys and depends_on_distance(table):
        source = tf.constant(
            np.concatenate([table[:, :, 0].repeat(length // queries, 1), table[:, :1, -1]], 1)
        )
    else:
        source, at = step.static(value, by_head), tf.reshape(step.positions, [1, -1, 1])
        indices = [
            tf.where(far < length, at * (keys * (queries > 1)) + (at - far) * int(keys > 1), keys - 1)
            for far in indices
        ]
    return [
        tf.transpose(tf.gather(source, one, axis=1), [1, 0, 2, 3])
        if source.shape[0] > 1
        else tf.gather(source[0], tf.expand_dims(one, 0))
        for one in indices
    ]


def _as_scores(step: Step, value: Value, rank: int, axes: tuple[int, int]) -> Scores:
    """Its parts have a length of 1 where a chunk has."""
    if isinstance(value, Scores):
        return value
    shape = (1,) * (rank - len(value.shape)) + value.shape
    heads = numbered(step, shape, axes)
    if shape[axes[0]] > step.length:
        raise CannotStream("it masks scores in which the heads and the queries share an axis")
    if isinstance(value, Static):
        return Scores(tuple(table_of(step, value, shape, axes)), heads, axes, step.clock)
    value = plain(step, value)
    if math.prod(shape) != heads.size * step.length:
        raise CannotStream("it spreads a mask over all positions before it applies the causal one")
    order = [*(at for at in range(len(value.shape)) if at != value.axis), value.axis]
    rows = tf.reshape(moved(value.tensor, order), [1, heads.size, -1, 1])
    if value.axis + rank - len(value.shape) == axes[0]:
        return Scores((rows, rows), heads, axes, step.clock)
    return Scores(
        tuple(tf.reshape(one, [1, heads.size, 1, -1]) for one in step.cached(rows)), heads, axes, step.clock
    )


def _laid_out(pairs: Scores, heads: Array, group: int, has_queries: bool) -> Sequence[Tensor]:
    """Its parts, such that they broadcast against those with these heads."""
    wanted = np.broadcast_to(pairs.heads, heads.shape).ravel()[np.argsort(heads, axis=None)]
    is_same = pairs.group == group and np.array_equal(wanted, np.arange(pairs.count))
    if is_same or (pairs.count == 1 and (group == 1 or not has_queries)):
        return pairs.parts
    if pairs.group > 1 or (group > 1 and not has_queries):
        raise CannotStream(_REGROUPS)
    members = wanted.reshape(-1, group).T
    return [
        tf.concat([part if pairs.count == 1 else tf.gather(part, one, axis=1) for one in members], 2)
        for part in pairs.parts
    ]


def combined(
    step: Step,
    function: Callable[..., Tensor],
    shape: tuple[int, ...],
    values: Sequence[Value],
    axes: tuple[int, int],
) -> Scores:
    """The result of an elementwise function, which has this shape on the whole sequence."""
    operands = [
        None
        if isinstance(value, Static) and math.prod(value.shape) == 1
        else _as_scores(step, value, len(shape), axes)
        for value in values
    ]
    heads, present = numbered(step, shape, axes), [one for one in operands if one]
    fullest = next(
        (
            one
            for one in (*values, *present)
            if isinstance(one, Scores) and one.count == one.heads.size == heads.size
        ),
        None,
    )
    heads, group = (fullest.heads.reshape(heads.shape), fullest.group) if fullest else (heads, 1)
    inputs: list[Sequence[Tensor]] = []
    for value, pairs in zip(values, operands, strict=True):
        if pairs:
            is_of_keys = isinstance(value, Chunk) and value.axis - len(value.shape) == axes[1] - len(shape)
            inputs.append(_laid_out(pairs, heads, group, not is_of_keys))
        elif isinstance(value, Static):
            inputs.append([step.static(value, lambda tensor: tf.reshape(tensor, []))] * 2)
    parts = tuple(function(*one) for one in zip(*inputs, strict=True))
    return Scores(parts, heads * (parts[0].shape[1] * group > 1), axes, step.clock, group)


def softmax(pairs: Scores) -> Scores:
    """Over both parts as one. Joining them would take a split at an open length afterwards."""
    if pairs.axes[1] != pairs.heads.ndim - 1:
        raise CannotStream(MIXES)
    peak = tf.maximum(*(tf.reduce_max(part, -1, keepdims=True) for part in pairs.parts))
    powers = [tf.exp(part - peak) for part in pairs.parts]
    share = 1 / tf.add(*(tf.reduce_sum(one, -1, keepdims=True) for one in powers))
    return replace(pairs, parts=tuple(one * share for one in powers))


def over_keys(operation: Any, pairs: Scores, axes: Sequence[int]) -> Chunk:
    """A reduction."""
    if list(axes) != [pairs.axes[1]] or operation.type not in _MERGES or pairs.heads.shape[pairs.axes[0]] > 1:
        raise CannotStream(f"it takes the {operation.type} of scores, and not over the keys")
    reduce = getattr(tf, f"reduce_{operation.type.lower()}")
    rows = tf.reshape(_MERGES[operation.type](*(reduce(part, -1) for part in pairs.parts)), [pairs.count, -1])
    if not np.array_equal(pairs.heads.ravel(), np.arange(pairs.count)):
        rows = tf.gather(rows, pairs.heads.ravel())
    shape, (query, key) = tuple(operation.outputs[0].shape), pairs.axes
    before = math.prod(pairs.heads.shape[:query])
    rows = tf.transpose(tf.reshape(rows, [before, pairs.heads.size // before, -1]), [0, 2, 1])
    axis = query - (key < query and len(shape) < pairs.heads.ndim)
    return Chunk(tf.reshape(rows, opened(shape, axis)), shape, axis, pairs.clock)
