"""Matrix products. One that pairs positions makes scores, and its keys and values become the cache."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from attn_export.model.original import Tensor
from attn_export.streaming.rules.pairs import without_lengths
from attn_export.streaming.step import Step
from attn_export.streaming.values import LOOKS_AHEAD, CannotStream, Fixed, Flow, Pairs, Value, moved

Labels = list[Any]


@dataclass(frozen=True)
class _Factor:
    value: Value
    labels: Labels  # of its axes
    shape: tuple[int, ...]

    @property
    def sizes(self) -> dict[Any, int]:
        """Axes of size 1 only broadcast, so they belong to no side."""
        return {label: size for label, size in zip(self.labels, self.shape, strict=True) if size > 1}

    @property
    def time(self) -> Any:
        return self.labels[self.value.axis] if isinstance(self.value, Flow) else None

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


def product(step: Step, operation: Any, values: Sequence[Value]) -> list[Value]:
    *terms, result = _labels(operation)
    factors = [
        _Factor(*one)
        for one in zip(values, terms, (tuple(one.shape) for one in operation.inputs), strict=True)
    ]
    if len(factors) == 1:
        raise CannotStream("it has an einsum of one tensor, for which a transpose or a sum would do")

    def rank(factor: _Factor) -> int:  # scores, then queries, then keys, then what is fixed
        if isinstance(factor.value, Flow):
            return [*result, factor.time].index(factor.time)
        return -1 if isinstance(factor.value, Pairs) else len(result) + 1

    left, right = sorted(factors, key=rank)
    shape = tuple(operation.outputs[0].shape)
    batch = [label for label in left.sizes if label in right.sizes and label in result]
    summed = [label for label in left.sizes if label not in result]
    rows, columns = (
        [one for one in factor.sizes if one in result and one not in batch] for factor in (left, right)
    )
    if set(summed) != set(right.sizes) - set(result):
        raise CannotStream("it has an einsum that sums an axis of one tensor only")
    sizes = left.sizes | right.sizes

    def flow_of(tensor: Tensor, rows: Labels, time: Any, inner: int = 1, lead: int = 0) -> list[Value]:
        made, wanted = [*batch, *rows, *columns], [label for label in result if label in sizes]
        if made != wanted:
            tensor = tf.reshape(tensor, [-1 if label == time else sizes[label] for label in made])
            tensor = moved(tensor, [made.index(label) for label in wanted])
        tensor = tf.reshape(tensor, [-1 if label == time else sizes.get(label, 1) for label in result])
        return [Flow(tensor, shape, result.index(time), inner, lead)]

    first, second = left.value, right.value
    if isinstance(first, Pairs):
        query, key = (left.labels[at] for at in first.axes)
        if not isinstance(second, Flow) or summed != [key] or right.time != key or query not in rows:
            raise CannotStream("it multiplies scores by something other than a value for each key")
        step.require_plain(second)
        rows = [*(label for label in rows if label != query), query]
        heads = first.heads.transpose(left.order(batch, rows, summed)).ravel()
        if (
            first.count // first.group != math.prod(sizes[one] for one in batch)
            or (heads != np.arange(len(heads))).any()
            or len(heads) != first.count
        ):
            raise CannotStream("its values are shared among heads in another way than its keys")
        both = step.cached(right.as_matrices(second.tensor, key, batch, summed, columns))
        return flow_of(tf.add(*map(tf.matmul, first.parts, both)), rows, query)

    assert isinstance(first, Flow)
    if left.time in summed or right.time in summed:
        raise CannotStream(LOOKS_AHEAD)
    if isinstance(second, Flow) and right.time != left.time:
        step.require_plain(first, second)
        if left.time not in rows or columns != [right.time]:
            raise CannotStream("it pairs positions in another way than queries with keys")
        shared = [label for label in rows if label != left.time]
        queries = left.as_matrices(first.tensor, left.time, batch, [*shared, left.time], summed)
        both = step.cached(right.as_matrices(second.tensor, right.time, batch, columns, summed))
        axes = result.index(left.time), result.index(right.time)
        made = [*batch, *shared]
        heads = np.arange(math.prod(sizes[one] for one in made)).reshape([sizes[one] for one in made])
        heads = heads.transpose([made.index(one) for one in result if one in made]).reshape(
            without_lengths(shape, axes)
        )
        parts = tuple(tf.matmul(queries, keys, transpose_b=True) for keys in both)
        return [Pairs(parts, heads, axes, math.prod(sizes[one] for one in shared))]

    # Each position alone. A fixed tensor keeps the order of its axes where it can, as runtimes pack either.
    is_transposed = bool(summed) and list(right.sizes)[-1] in summed
    runs = (batch, columns, summed) if is_transposed else (batch, summed, columns)
    if isinstance(second, Fixed) and left.time not in batch:
        other = step.fixed(second, lambda tensor: _matrices(right, tensor, runs, second))
    else:
        tensor = (
            step.beside(second, first, right.labels.index(left.time), stretched=True)
            if isinstance(second, Fixed)
            else second.tensor
        )  # type: ignore[union-attr]
        other = right.as_matrices(tensor, left.time, *runs)
    own = left.as_matrices(first.tensor, left.time, batch, rows, summed)
    return flow_of(tf.matmul(own, other, transpose_b=is_transposed), rows, left.time, first.inner, first.lead)


def _matrices(factor: _Factor, tensor: Tensor, runs: Sequence[Labels], value: Fixed) -> Tensor:
    """Weights are a plain matrix, which the converters make a fully connected layer of."""
    matrices = factor.as_matrices(tensor, None, *runs)
    return matrices if runs[0] or value.constant is None else matrices[0, 0]


RULES = dict.fromkeys(("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum", "MatMul"), product)
