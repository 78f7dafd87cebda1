"""One trace of a step. Its inputs are the positions and the state that the rules have asked it for."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from attn_export.model.original import Tensor, Tensors
from attn_export.sites.dialect import Dialect
from attn_export.streaming.full_graph import FullGraph
from attn_export.streaming.values import Arrange, CannotStream, Chunk, Static, Value, opened
from attn_runtime.bundle.signature import BATCH, State, TensorSpec
from attn_runtime.interpreters.cache import SPARE_POSITIONS
from attn_runtime.streams.names import CACHE, LAST, NEW, NEW_DISTANCES, POSITIONS, distances_name
from attn_runtime.streams.steps import MAX_CHUNK


class Step:
    def __init__(
        self, graph: FullGraph, dialect: Dialect, length: int, feed: Callable[[TensorSpec], Tensor]
    ) -> None:
        """`length` is the whole sequence's. `feed` gives an input's tensor."""
        self.graph, self.dialect, self.length, self._feed = graph, dialect, length, feed
        self.inputs: dict[TensorSpec, Tensor] = {}
        self.state: list[State] = []
        self.updates: Tensors = {}
        self.given: dict[State, tuple[Tensor, Arrange]] = {}  # what the start has to compute for the steps
        self.cache_slots: dict[str, int] = {}  # the most along each cache axis
        self._cache_axis, self._slots = CACHE, length

    def at(self, operation: Any) -> Step:
        """The step as this operation sees it: within sliding-window attention, the cache is shorter."""
        history = self.graph.markers.history.get(operation, self.length)
        slots = max(history + SPARE_POSITIONS, MAX_CHUNK)  # a whole chunk has to fit
        if slots >= self.length:
            return self
        view = copy.copy(self)  # it shares the inputs and the state
        view._cache_axis, view._slots = f"{CACHE}_{slots}", slots
        return view

    def input(self, spec: TensorSpec) -> Tensor:
        if spec not in self.inputs:
            self.inputs[spec] = self._feed(spec)
        return self.inputs[spec]

    @property
    def positions(self) -> Tensor:
        """[new]"""
        return tf.reshape(self.input(TensorSpec(POSITIONS, "int32", (BATCH, NEW))), [-1])

    @property
    def distances(self) -> list[Tensor]:
        """[1, new, keys], to the cache and to the new positions. `length` means the future, or no key."""
        pairs = ((distances_name(self._cache_axis), self._cache_axis), (NEW_DISTANCES, NEW))
        return [self.input(TensorSpec(name, "int32", (BATCH, NEW, keys))) for name, keys in pairs]

    @property
    def last(self) -> Tensor:
        """[1]: which of the new positions is the last that is not padding."""
        return self.input(TensorSpec(LAST, "int32", (BATCH,)))

    def _state(self, kind: str, shape: Sequence[Any], axis: str | None = None) -> tuple[State, Tensor]:
        name = f"{kind}_{len(self.state)}"
        self.state.append(State(f"state/{name}", f"update/{name}", axis))
        return self.state[-1], self.input(TensorSpec(self.state[-1].input, "float32", (BATCH, *shape)))

    def cached(self, new: Tensor) -> tuple[Tensor, Tensor]:
        """[1, heads, new, depth] -> the same of earlier positions, and the new ones."""
        axis = self._cache_axis
        self.cache_slots[axis] = self._slots
        state, cache = self._state("cache", (new.shape[1], axis, new.shape[3]), axis)
        self.updates[state.update] = tf.cast(new, tf.float32)
        return tf.cast(cache, new.dtype), new

    def carried(self, kind: str, shape: Sequence[int]) -> tuple[Tensor, Callable[[Tensor], None]]:
        """A tensor that starts as zeros, and the function that takes its next value."""
        state, flat = self._state(kind, (math.prod(shape),))

        def update(tensor: Tensor) -> None:
            self.updates[state.update] = tf.reshape(tf.cast(tensor, tf.float32), flat.shape)

        return tf.reshape(flat, shape), update

    def static(self, value: Static, arrange: Arrange = lambda tensor: tensor) -> Tensor:
        """A static value as a tensor of the step. `arrange` is applied once, and not in every step."""
        if value.constant is not None:
            with tf.init_scope():
                arranged = np.asarray(arrange(tf.constant(value.constant)))
            return tf.constant(arranged)
        example = arrange(tf.raw_ops.Placeholder(dtype=value.source.dtype, shape=value.shape))  # never read
        name, shape = f"given_{len(self.given)}", example.shape.as_list()
        state = State(f"state/{name}", f"update/{name}")
        rest = shape[1:] if shape[:1] == [1] else shape
        self.given[state] = value.source, lambda tensor: tf.reshape(arrange(tensor), [1, *rest])
        return tf.reshape(self.input(TensorSpec(state.input, example.dtype.name, (BATCH, *rest))), shape)

    def aligned(self, value: Value, chunk: Chunk, axis: int, stretched: bool = False) -> Tensor:
        """A tensor's part at the chunk's positions, where its own `axis` lies along the chunk's time.

        Unless `stretched`, a tensor that is the same at all positions may get a length of 1 there.
        """
        if not isinstance(value, Static):
            assert isinstance(value, Chunk)
            return value.tensor
        shape = value.shape
        if axis < 0 or shape[axis] == 1:
            return self.static(value)
        if value.constant is not None and (value.constant == value.constant.take([0], axis)).all():
            one = self.static(replace(value, constant=value.constant.take([0], axis)))
            if not stretched:
                return one
            along = tuple(at for at in range(len(chunk.shape)) if at != chunk.axis)
            zeros = 0 * tf.reduce_max(tf.cast(chunk.tensor, tf.float32), along)
            return tf.cast(
                tf.cast(one, tf.float32) + tf.reshape(zeros, opened([1] * len(shape), axis)), one.dtype
            )
        if chunk.lead:
            raise CannotStream("it adds positions to a padded sequence")
        split = [math.prod(shape[: axis + 1]) // (self.length * chunk.inner), self.length, -1]
        rows = tf.gather(self.static(value, lambda tensor: tf.reshape(tensor, split)), self.positions, axis=1)
        return tf.reshape(rows, opened(shape, axis))

    def require_plain(self, *chunks: Chunk) -> None:
        if any(chunk.shape[chunk.axis] != self.length or chunk.lead for chunk in chunks):
            raise CannotStream("it works along a sequence that is padded, or merged with another axis")
