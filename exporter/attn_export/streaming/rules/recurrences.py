"""Recurrent layers and running sums: state that each position moves on."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from attn_export.model.original import Tensor
from attn_export.sites.dialect import MAX_UNROLLED_WEIGHTS
from attn_export.streaming.history import plain
from attn_export.streaming.markers import Recurrence
from attn_export.streaming.step import BLOCK, Step
from attn_export.streaming.summaries import answer
from attn_export.streaming.values import Answer, CannotStream, Chunk, LooksAhead, Static, Value, opened
from attn_runtime.streams.names import RECURRENT, SUM

MAX_UNROLLED_ROWS = 4 * BLOCK


def _counted(step: Step, rows: int) -> Tensor | None:
    """[rows]: 1 for each row that is a position, and 0 before the first and in padding. None if all are."""
    tests = [step.indices() >= 0] if step.delay else []
    if not step.is_single:
        tests.append(tf.range(rows) < step.real_rows)
    return tf.cast(tests[0] & tests[1] if tests[1:] else tests[0], tf.float32) if tests else None


def running_sum(step: Step, operation: Any, chunk: Chunk) -> Chunk:
    if operation.get_attr("reverse"):
        raise LooksAhead("it sums from the end of the sequence")
    chunk, rows, axis = plain(step, chunk), step.fixed_rows(), chunk.axis
    stored, update = step.carried(SUM, [*chunk.shape[:axis], 1, *chunk.shape[axis + 1 :]])
    terms, counted = chunk.tensor, _counted(step, rows)
    if counted is not None:
        terms *= tf.cast(tf.reshape(counted, opened([1] * len(chunk.shape), axis)), terms.dtype)
    sums = replace(
        chunk, tensor=tf.cast(stored, terms.dtype) + (tf.cumsum(terms, axis) if rows > 1 else terms)
    )
    update(sums.part(rows - 1, rows))
    return replace(sums, tensor=sums.tensor - terms) if operation.get_attr("exclusive") else sums


def recurrence(step: Step, operation: Any, values: Sequence[Value], layer: Recurrence) -> list[Value]:
    """The outputs by position, and then the last output and the last states."""
    sequences, starts = values[: layer.sequences], values[layer.sequences :]
    if any(isinstance(one, Answer) for one in starts):
        raise LooksAhead("it starts from a summary of the whole sequence")
    chunks = [plain(step, one) for one in sequences if isinstance(one, Chunk)]
    firsts = [step.static(one) for one in starts if isinstance(one, Static)]
    if len(chunks) + len(firsts) < len(values) or any(chunk.axis for chunk in chunks):
        raise CannotStream("its steps do not follow the sequence")
    affordable = min(MAX_UNROLLED_ROWS, MAX_UNROLLED_WEIGHTS // max(layer.weights, 1)) // step.rate
    rows = step.fixed_rows(min(max(affordable, 1), BLOCK))
    # State starts as zeros, so it holds the difference from the layer's own start.
    carried = [step.carried(RECURRENT, first.shape) for first in firsts]
    states = [first + stored for first, (stored, _) in zip(firsts, carried, strict=True)]
    counted, outputs = _counted(step, rows), []
    keeps = [None] * rows if counted is None else tf.split(counted, rows)
    for keep, *now in zip(keeps, *(tf.split(chunk.tensor, rows) for chunk in chunks), strict=True):
        after = layer.step(step.dialect, states, [tf.squeeze(one, 0) for one in now])
        outputs.append(tf.expand_dims(after[0], 1))
        pairs = zip(states, after, strict=True)
        states = after if keep is None else [old + keep * (new - old) for old, new in pairs]
    for first, (_, update), state in zip(firsts, carried, states, strict=True):
        update(state - first)
    by_position, *last = operation.outputs
    finals = [
        answer(step, one, state) if one.ref() in step.graph.read else Static(one, None)
        for one, state in zip(last, states, strict=True)
    ]
    return [Chunk(tf.concat(outputs, 1), tuple(by_position.shape), 1, step.clock), *finals]
