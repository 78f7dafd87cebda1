"""Lookups, buckets and counts of whole numbers."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from attn_export.model.keras_private import with_lookup_table
from attn_export.model.original import Tensor
from attn_export.model.patches import walk
from attn_export.model.tf_private import static_value
from attn_runtime.arrays import Array


def _count_up_to(ascending: Array, x: Tensor) -> Tensor:
    """How many entries are at most x, by a binary search with its steps written out."""
    count = tf.zeros_like(x, tf.int32)
    for power in reversed(range(len(ascending).bit_length())):
        further = tf.minimum(count + 2**power, len(ascending))
        count += (further - count) * tf.cast(tf.gather(ascending, further - 1) <= x, tf.int32)
    return count


class _SortedTable:
    """Stands for a hash table, which neither format has."""

    def __init__(self, table: Any) -> None:
        with tf.init_scope():
            keys, values = (one.numpy() for one in table.export())
            self._default = table.lookup(tf.constant(np.setdiff1d(np.arange(len(keys) + 1), keys)[0])).numpy()
        order = np.argsort(keys)
        self._keys, self._values = keys[order], values[order]

    def lookup(self, x: Tensor) -> Tensor:
        at = tf.maximum(_count_up_to(self._keys, x) - 1, 0)
        return tf.where(tf.gather(self._keys, at) == x, tf.gather(self._values, at), self._default)


def lookups(root: Any) -> Iterator[tuple[Any, Callable[..., Any]]]:
    """Each IntegerLookup layer, and a `call` that leaves all but its table to Keras."""
    for layer in walk(root).values():
        if isinstance(layer, keras.layers.IntegerLookup):
            yield layer, partial(type(layer).call, with_lookup_table(layer, _SortedTable(layer.lookup_table)))


def _buckets(operation: Any) -> Tensor:
    edges = np.array(operation.get_attr("boundaries"), np.float32)
    return _count_up_to(edges, tf.cast(operation.inputs[0], tf.float32))


def _counts(operation: Any) -> Tensor | None:
    """Keras asks for min(n, max(n, the largest value + 1)) bins, which is n."""
    values, size, weights = operation.inputs
    if size.op.type != "Minimum" or size.op.inputs[1].op.type != "Maximum" or weights.shape != [0]:
        return None
    most, least = static_value(size.op.inputs[0]), static_value(size.op.inputs[1].op.inputs[0])
    if most is None or most != least:
        return None
    join = tf.reduce_max if operation.get_attr("binary_output") else tf.reduce_sum
    return tf.cast(join(tf.one_hot(values, int(most)), -2), weights.dtype)


def _one_hot(operation: Any) -> Tensor | None:
    """Of a single index, as a list of one. tf2onnx writes an invalid node for an integer result otherwise."""
    index, depth, on, off = operation.inputs
    if index.shape.rank != 0:
        return None
    return tf.reshape(tf.one_hot(tf.reshape(index, [1]), depth, on, off), [-1])


DECOMPOSITIONS = {"Bucketize": _buckets, "DenseBincount": _counts, "OneHot": _one_hot}
