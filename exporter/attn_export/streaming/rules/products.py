"""Matrix products. One that pairs positions makes scores, and its keys and values become the cache."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tensorflow as tf

from attn_export.model.original import Tensor
from attn_export.streaming import summaries
from attn_export.streaming.history import plain
from attn_export.streaming.rules import pairs
from attn_export.streaming.rules.scores import without_lengths
from attn_export.streaming.step import Step
from attn_export.streaming.values import BY_PLACE, MIXES, CannotStream, Chunk, Scores, Static, Value, moved

Labels = list[Any]


@dataclass(frozen=True)
class _Factor:
    value: Value
    labels: Labels  # of its axes
    shape: tuple[int, ...]
    resized: dict[Any, int] = field(default_factory=dict)

    @property
    def sizes(self) -> dict[Any, int]:
        """Axes of size 1 only broadcast, so they belong to no side."""
        sizes = zip(self.labels, self.shape, strict=True)
        return {label: self.resized.get(label, size) for label, size in sizes if size > 1}

    @property
    def time(self) -> Any:
        return self.labels[self.value.axis] if isinstance(self.value, Chunk) else None

    def order(self, *runs: Labels) -> list[int]:
        named = [self.labels.index(label) for run in runs for label in run]
        return [*(at for at in range(len(self.labels)) if at not in named), *named]

    def as_matrices(self, tensor: Tensor, time: Any, *runs: Labels) -> Tensor:
        """[1, batch, rows, columns]"""
        sizes = [-1 if time in run else math.prod(self.sizes[label] for label in run) for run in runs]
        kept = [label for label in self.labels if label in self.sizes]
        order = [kept.index(label) for run in runs for label in run]
        if order != sorted(order):
            tensor = tf.transpose(
                tf.reshape(tensor, [-1 if one == time else self.sizes[one] for one in kept]), order
            )
        return tf.reshape(tensor, [1, *sizes])


def _labels(operation: Any) -> list[Labels]:
    """Of both inputs and of the result."""
    if operation.type == "Einsum":
        terms = operation.get_attr("equation").decode().replace("->", ",").split(",")
    else:
        flags = ("transpose_a", "transpose_b") if operation.type == "MatMul" else ("adj_x", "adj_y")
        left, right = map(operation.get_attr, flags)
        terms = ["...ji" if left else "...ij", "...kj" if right else "...jk", "...ik"]
    found: list[Labels] = []
    for term, tensor in zip(terms, (*operation.inputs, *operation.outputs), strict=True):
        before, _, after = term.partition("...")
        found.append([*before, *range(len(before) + len(after) - len(tensor.shape), 0), *after])
    return found


def _as_read(operation: Any, result: Labels) -> Labels:
    """The result's axes after the transposes that follow it. In scores, queries then come before keys."""
    readers = operation.outputs[0].consumers()
    if len(readers) != 1 or readers[0].type != "Transpose":
        return result
    return _as_read(readers[0], [result[at] for at in tf.get_static_value(readers[0].inputs[1])])


class _Product:
    """[batch, rows, summed] x [batch, summed, columns], whatever the order of the factors and their axes."""

    def __init__(self, step: Step, operation: Any, values: Sequence[Value]) -> None:
        *terms, result = _labels(operation)
        if len(terms) != 2:
            raise CannotStream("it has an einsum of one tensor, for which a transpose or a sum would do")
        shapes, order = (tuple(one.shape) for one in operation.inputs), _as_read(operation, result)

        def rank(factor: _Factor) -> int:  # scores, then queries, then keys, then what is fixed
            if isinstance(factor.value, Chunk):
                return [*order, factor.time].index(factor.time)
            return -1 if isinstance(factor.value, Scores) else len(order) + 1

        left, right = sorted(map(_Factor, values, terms, shapes, strict=True), key=rank)
        self.step, self.left, self.right, self.result = step, left, right, result
        self.shape, self.sizes = tuple(operation.outputs[0].shape), left.sizes | right.sizes
        self.batch = [label for label in left.sizes if label in right.sizes and label in result]
        self.summed = [label for label in left.sizes if label not in result]
        self.rows, self.columns = (
            [one for one in factor.sizes if one in result and one not in self.batch]
            for factor in (left, right)
        )
        if set(self.summed) != set(right.sizes) - set(result):
            raise CannotStream("it has an einsum that sums an axis of one tensor only")

    def _arranged(self, matrices: Tensor, rows: Labels, time: Any) -> Tensor:
        def shaped(tensor: Tensor, labels: Labels) -> Tensor:
            return tf.reshape(tensor, [-1 if label == time else self.sizes.get(label, 1) for label in labels])

        made, wanted = [*self.batch, *rows, *self.columns], [one for one in self.result if one in self.sizes]
        if made != wanted:
            matrices = moved(shaped(matrices, made), [made.index(label) for label in wanted])
        return shaped(matrices, self.result)

    def _chunk(self, matrices: Tensor, rows: Labels, time: Any) -> Chunk:
        return Chunk(
            self._arranged(matrices, rows, time), self.shape, self.result.index(time), self.step.clock
        )

    def multiplied(self, left: Tensor, right: Tensor, time: Any) -> Tensor:
        """The product of two tensors in the factors' layouts. Only the axis `time` has an open length."""
        own = self.left.as_matrices(left, time, self.batch, self.rows, self.summed)
        other = self.right.as_matrices(right, time, self.batch, self.summed, self.columns)
        return self._arranged(tf.matmul(own, other), self.rows, time)

    def with_size(self, label: Any, size: int) -> _Product:
        """The same product, of factors that have another size along one axis."""
        changed = copy.copy(self)
        changed.left, changed.right = (replace(one, resized={label: size}) for one in (self.left, self.right))
        changed.sizes = self.sizes | {label: size}
        return changed

    def scores(self, queries: Chunk, keys: Chunk) -> Scores:
        step, query, key = self.step, self.left.time, self.right.time
        keys = plain(step, keys)
        if query not in self.rows or self.columns != [key] or queries.inner > 1:
            raise CannotStream("it pairs positions in another way than queries with keys")
        rows = [*(label for label in self.rows if label != query), query]
        own = self.left.as_matrices(queries.tensor, query, self.batch, rows, self.summed)
        both = step.cached(self.right.as_matrices(keys.tensor, key, self.batch, self.columns, self.summed))
        axes = self.result.index(query), self.result.index(key)
        sizes, made = (
            dict(zip(self.result, without_lengths(step, self.shape, axes), strict=True)),
            self.batch + rows,
        )
        heads = np.arange(math.prod(sizes.values())).reshape([sizes[one] for one in made])
        heads = heads.transpose([made.index(one) for one in self.result if one in made]).reshape(
            *sizes.values()
        )
        parts = tuple(tf.matmul(own, one, transpose_b=True) for one in both)
        return Scores(parts, heads, axes, step.clock, math.prod(sizes[one] for one in rows))

    def context(self, weights: Scores, values: Value) -> Chunk:
        query, key = (self.left.labels[at] for at in weights.axes)
        if (
            not isinstance(values, Chunk)
            or self.summed != [key]
            or self.right.time != key
            or query not in self.rows
        ):
            raise CannotStream("it multiplies scores by something other than a value for each key")
        values = plain(self.step, values)
        rows = [*(label for label in self.rows if label != query), query]
        heads = weights.heads.transpose(self.left.order(self.batch, rows, self.summed)).ravel()
        is_alike = weights.count == weights.group * math.prod(self.sizes[one] for one in self.batch)
        if not (is_alike and np.array_equal(heads, np.arange(weights.count))):
            raise CannotStream("its values are shared among heads in another way than its keys")
        both = self.step.cached(
            self.right.as_matrices(values.tensor, key, self.batch, self.summed, self.columns)
        )
        return self._chunk(tf.add(*map(tf.matmul, weights.parts, both, strict=True)), rows, query)

    def by_position(self, chunk: Chunk, other: Value) -> Chunk:
        right, time, batch = self.right, self.left.time, self.batch
        # The other factor keeps the order of its axes where it can, as runtimes pack either.
        is_transposed = bool(self.summed) and list(right.sizes)[-1] in self.summed
        runs = (batch, self.columns, self.summed) if is_transposed else (batch, self.summed, self.columns)
        if not isinstance(other, Static) or time in batch:
            tensor = self.step.aligned(other, chunk, right.labels.index(time), stretched=True)
            matrices = right.as_matrices(tensor, time, *runs)
        elif batch or other.constant is None:
            matrices = self.step.static(other, lambda tensor: right.as_matrices(tensor, None, *runs))
        else:  # one constant matrix, which the converters make a fully connected layer of
            matrices = self.step.static(other, lambda tensor: right.as_matrices(tensor, None, *runs)[0, 0])
        own = self.left.as_matrices(chunk.tensor, time, batch, self.rows, self.summed)
        result = self._chunk(tf.matmul(own, matrices, transpose_b=is_transposed), self.rows, time)
        return replace(result, inner=chunk.inner, lead=chunk.lead, whole_for=chunk.whole_for)

    def over_time(self, operation: Any) -> Value:
        """A weighted sum of the positions, as in attention pooling."""
        step, weights, values = self.step, self.left.value, self.right.value
        if not (isinstance(weights, Chunk) and isinstance(values, Chunk)):
            raise CannotStream(BY_PLACE)
        if self.left.time != self.right.time:
            raise CannotStream(MIXES)
        weights, values = (summaries.whole(step, one, operation) for one in (weights, values))
        result = self.multiplied(summaries.zeroed(step, weights), values.tensor, self.left.time)
        return summaries.answer(step, operation.outputs[0], result)

    def relative_key(self) -> Any:
        """If the right factor has a vector for each distance of a key from a query: its axis of keys."""
        table, labels, query = self.right.value, self.right.labels, self.left.time
        if not isinstance(table, Static) or query not in self.batch:
            return None
        keys = (label for label in self.columns if self.sizes[label] == self.step.length)
        return next(
            (key for key in keys if pairs.is_by_distance(table, labels.index(query), labels.index(key))), None
        )

    def with_table(self, query: Any, key: Any) -> Value:
        """Shaw's relative positions: queries, or weights, times a table with a vector for each pair."""
        step, (left, right) = self.step, (self.left, self.right)
        assert isinstance(right.value, Static)
        if not {query, key} <= set(right.sizes) or query in self.summed:
            raise CannotStream(MIXES)
        tables = pairs.unpacked(
            step, pairs.table(step, right.value, right.labels.index(query), right.labels.index(key))
        )
        if isinstance(left.value, Scores):
            lefts = pairs.unpacked(step, left.value)
        else:
            assert isinstance(left.value, Chunk)
            lefts = [plain(step, left.value).tensor] * 2
        small = self.with_size(query, step.fixed_rows())
        parts = [small.multiplied(*factors, key) for factors in zip(lefts, tables, strict=True)]
        if key in self.summed:
            return Chunk(tf.add(*parts), self.shape, self.result.index(query), step.clock)
        return pairs.packed(step, parts, self.shape, (self.result.index(query), self.result.index(key)))

    def per_pair(self, scores: Scores, table: Static) -> Scores:
        """Scores with an axis of features, times a matrix, as in additive attention."""
        step, (query, key) = self.step, (self.left.labels[at] for at in scores.axes)
        small, matrix = self.with_size(query, step.fixed_rows()), step.static(table)
        parts = [small.multiplied(part, matrix, key) for part in pairs.unpacked(step, scores)]
        return pairs.packed(step, parts, self.shape, (self.result.index(query), self.result.index(key)))


def product(step: Step, operation: Any, values: Sequence[Value]) -> list[Value]:
    found = _Product(step, operation, values)
    left, right = found.left, found.right
    if isinstance(left.value, Scores) and isinstance(right.value, Static):
        query, key = (left.labels[at] for at in left.value.axes)
        if query in right.sizes or key in right.sizes:
            return [found.with_table(query, key)]
        return [found.per_pair(left.value, right.value)]
    if isinstance(left.value, Scores):
        return [found.context(left.value, right.value)]
    assert isinstance(left.value, Chunk)
    if left.time in found.summed or right.time in found.summed:
        return [found.over_time(operation)]
    if (key := found.relative_key()) is not None:
        return [found.with_table(left.time, key)]
    if isinstance(right.value, Chunk) and right.time != left.time:
        return [found.scores(left.value, right.value)]
    return [found.by_position(left.value, right.value)]


RULES = dict.fromkeys(("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum", "MatMul"), product)
