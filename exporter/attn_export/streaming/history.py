"""Earlier rows of a sequence, for whatever reads it in windows: convolutions, pooling, patches and shifts."""

from dataclasses import replace
from typing import Any

import tensorflow as tf

from attn_export.streaming.step import Step
from attn_export.streaming.values import CannotStream, Chunk, Clock, opened
from attn_runtime.bundle.hops import Pace
from attn_runtime.streams.names import HISTORY


class LongerHop(Exception):
    """The step's hop has to be a multiple of this stride."""

    def __init__(self, stride: int) -> None:
        self.stride = stride


def _with_history(step: Step, chunk: Chunk, count: int) -> Chunk:
    """With at least `count` more earlier rows. Before the sequence starts they are zeros."""
    key = HISTORY, chunk.tensor.ref()
    known: Chunk | None = step.shared.get(key)
    if known and known.lead >= chunk.lead + count:  # a window's other taps share it
        return replace(chunk, tensor=known.tensor, lead=known.lead)
    axis, rows = chunk.axis, step.fixed_rows()
    stored, update = step.carried(HISTORY, [*chunk.shape[:axis], count, *chunk.shape[axis + 1 :]])
    tensor = tf.concat([tf.cast(stored, chunk.tensor.dtype), chunk.tensor], axis)
    step.shared[key] = joined = replace(chunk, tensor=tensor, lead=chunk.lead + count)
    if step.is_single:
        update(joined.part(rows, rows + count))
    else:
        update(tf.gather(tensor, step.real_rows + tf.range(count), axis=axis))
    return joined


def padded(step: Step, chunk: Chunk, count: int, filler: Any) -> Chunk:
    """Padding in front of the whole sequence is, in a step, the rows before it."""
    chunk.require_own_axis()
    longer, pace = _with_history(step, chunk, count), chunk.clock.pace
    tensor = longer.tensor
    if filler or step.delay + chunk.lead > 0:  # else the history's own zeros will do
        has_begun = tf.reshape(step.indices(longer.lead) >= 0, opened([1] * len(chunk.shape), chunk.axis))
        tensor = tf.where(has_begun, tensor, tf.constant(filler, tensor.dtype))
    clock = Clock(chunk.clock.length + count, Pace(pace.stride, pace.first - count * pace.stride))
    return replace(_on(longer, clock), tensor=tensor)


def _on(chunk: Chunk, clock: Clock) -> Chunk:
    shape = tuple(clock.length if at == chunk.axis else size for at, size in enumerate(chunk.shape))
    return replace(chunk, shape=shape, clock=clock)


def _rows_for(step: Step, chunk: Chunk, clock: Clock, start: int, stride: int, span: int) -> Chunk:
    """The rows that another clock's new positions read: for position j, `span` from start + j * stride."""
    chunk.require_own_axis()
    source, target = step.on(chunk.clock), step.on(clock)
    lead = max(-target.delay, 0)  # positions of padding alone, which no reading brings
    begin = start + source.delay - (target.delay + lead) * stride  # from the first new row
    count = (lead + target.fixed_rows() - 1) * stride + span
    if begin + chunk.lead < 0:
        chunk = _with_history(source, chunk, -begin - chunk.lead)
    begin += chunk.lead
    is_all = count == chunk.tensor.shape[chunk.axis]
    return replace(
        _on(chunk, clock), tensor=chunk.tensor if is_all else chunk.part(begin, begin + count), lead=lead
    )


def windows(step: Step, chunk: Chunk, starts: range, span: int) -> Chunk:
    """For a sequence of windows: its clock, and the rows from its first new window to its last."""
    if len(starts) < 2:
        raise CannotStream("it leaves one position of the sequence, so a shorter sequence has no answer")
    pace = chunk.clock.pace
    stride, first = pace.stride * starts.step, pace.first + (starts.start + span - 1) * pace.stride
    if step.hops.size % stride:
        raise LongerHop(stride)
    # A sequence that ends early is one that comes late, as x[:, :-1] is the input of a step ago.
    first = max(first, step.readings - len(starts) * stride + 1)
    return _rows_for(step, chunk, Clock(len(starts), Pace(stride, first)), starts.start, starts.step, span)


def delayed(step: Step, chunk: Chunk, clock: Clock) -> Chunk:
    """The same sequence on a clock that is no earlier, and with no more earlier rows than it needs."""
    if chunk.clock == clock and chunk.lead == max(-step.on(clock).delay, 0):
        return chunk
    return _rows_for(step, chunk, clock, 0, 1, 1)


def plain(step: Step, chunk: Chunk) -> Chunk:
    """Only its new rows, for what keeps the earlier ones in its own way."""
    chunk.require_own_axis()
    if chunk.clock.pace.first < 1:
        raise CannotStream("it works along a sequence that has padding or extra tokens in front")
    return delayed(step, chunk, chunk.clock)
