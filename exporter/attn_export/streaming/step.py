"""One trace of a step. Its inputs are the positions and the state that the rules have asked it for."""

import copy
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from attn_export.model.original import Tensor, Tensors
from attn_export.sites.dialect import Dialect
from attn_export.streaming.full_graph import FullGraph
from attn_export.streaming.values import Answer, Arrange, CannotStream, Chunk, Clock, Static, Value, opened
from attn_runtime.bundle.hops import Hops, Pace
from attn_runtime.bundle.signature import BATCH, State, TensorSpec
from attn_runtime.interpreters.cache import SPARE_POSITIONS
from attn_runtime.streams.names import (
    AGE,
    CACHE,
    COUNT,
    MAX_WANTED,
    NEW,
    NEW_DISTANCES,
    POSITIONS,
    WANTED,
    WINDOW,
    distances_name,
)
from attn_runtime.streams.steps import MAX_CHUNK

BLOCK = 16  # hops in a step whose shapes are fixed; fewer are padded, so a larger one would waste more


class Step:
    """It takes whole hops of readings. A sequence with a shorter stride has several rows in each."""

    def __init__(
        self,
        graph: FullGraph,
        dialect: Dialect,
        readings: int,
        hops: Hops,
        feed: Callable[[TensorSpec], Tensor],
    ) -> None:
        """`readings` is the whole sequence's length. `feed` gives an input's tensor."""
        self.graph, self.dialect, self.readings, self.hops, self._feed = graph, dialect, readings, hops, feed
        self.inputs: dict[TensorSpec, Tensor] = {}
        self.state: list[State] = []
        self.updates: Tensors = {}
        self.given: dict[State, tuple[Tensor, Arrange]] = {}  # what the start has to compute for the steps
        self.cache_slots: dict[str, int] = {}  # the most along each cache axis
        self.blocks: set[int] = set()  # if a rule needs a fixed number of hops, the most that it can take
        self.summarised: set[Clock] = set()  # the sequences that answers are made of
        self.shared: dict[Hashable, Any] = {}  # what several operations may need
        self.clock, self._cache_axis, self._slots = Clock(readings, Pace()), CACHE, hops.count

    def on(self, clock: Clock) -> Step:
        """The step as a sequence with this clock sees it."""
        view = copy.copy(self)  # it shares the inputs and the state
        view.clock = clock
        return view

    def at(self, operation: Any, clock: Clock) -> Step:
        """Within sliding-window attention, the cache is shorter."""
        view, history = self.on(clock), self.graph.markers.history.get(operation, self.hops.count)
        slots = max(history + SPARE_POSITIONS, MAX_CHUNK)  # a whole chunk has to fit
        if slots < self.hops.count:
            view._cache_axis, view._slots = f"{CACHE}_{slots}", slots
        return view

    def input(self, spec: TensorSpec) -> Tensor:
        if spec not in self.inputs:
            self.inputs[spec] = self._feed(spec)
        return self.inputs[spec]

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self.shared:
            self.shared[key] = make()
        return self.shared[key]

    @property
    def length(self) -> int:
        return self.clock.length

    @property
    def rate(self) -> int:
        """Rows in a hop."""
        return self.hops.size // self.clock.pace.stride

    @property
    def delay(self) -> int:
        return self.hops.delay(self.clock.pace)

    @property
    def is_single(self) -> bool:
        """Whether it takes one hop. More may end in padding."""
        return bool(next(iter(self.inputs.values())).shape[1] == 1)

    def fixed_rows(self, block: int = BLOCK) -> int:
        """The number of new rows. Asking fixes it, at one hop's or at those of at most `block` hops."""
        self.blocks.add(block)
        return int(next(iter(self.inputs.values())).shape[1]) * self.rate

    @property
    def real_rows(self) -> Tensor:
        """[1]: how many of the new rows are not padding."""
        count = self.input(TensorSpec(COUNT, "int32", (BATCH,)))
        return count if self.rate == 1 else count * self.rate

    def indices(self, lead: int = 0) -> Tensor:
        """[lead + new]: each row's position, negative before the first. It stops growing past the length."""
        age, rows = self.input(TensorSpec(AGE, "int32", (BATCH,))), self.fixed_rows()
        return (
            (age if self.rate == 1 else age * self.rate) + np.arange(-lead, rows, dtype=np.int32) - self.delay
        )

    @property
    def _counts_hops(self) -> bool:
        """Whether its positions are the hops themselves."""
        return (self.rate, self.delay, self.length) == (1, 0, self.hops.count)

    @property
    def positions(self) -> Tensor:
        """[new]"""
        hops = self.input(TensorSpec(POSITIONS, "int32", (BATCH, NEW)))
        if self._counts_hops:
            return tf.reshape(hops, [-1])
        rows = tf.reshape(hops, [-1, 1]) * self.rate + (np.arange(self.rate, dtype=np.int32) - self.delay)
        return tf.minimum(tf.maximum(tf.reshape(rows, [-1]), 0), self.length - 1)

    @property
    def distances(self) -> list[Tensor]:
        """[1, new, keys], to the cache and to the new positions. `length` means the future, or no key."""
        pairs = ((distances_name(self._cache_axis), self._cache_axis), (NEW_DISTANCES, NEW))
        by_hop = [self.input(TensorSpec(name, "int32", (BATCH, NEW, keys))) for name, keys in pairs]
        if self._counts_hops:
            return by_hop
        return list(self.once((self.clock, self._cache_axis), lambda: list(map(self._between_rows, by_hop))))

    def _between_rows(self, far: Tensor) -> Tensor:
        rows, rate, hidden = self.fixed_rows(), self.rate, np.int32(self.length)
        if rate > 1:
            by_hop, within = tf.reshape(far, [rows // rate, 1, -1, 1]), np.arange(rate, dtype=np.int32)
            far = tf.where(by_hop < self.hops.count, by_hop * rate, hidden + rate)
            far = tf.reshape(far + (within[:, None, None] - within), [1, rows, -1])
            far = tf.where(far < 0, hidden, far)
        if self.delay:  # a row before the first position sees itself, so that its softmax is finite
            in_window = self.input(TensorSpec(WINDOW, "int32", (BATCH,))) * rate - (self.delay + 1)
            furthest = tf.maximum(tf.minimum(self.indices(), in_window), 0)
            far = tf.where(far > tf.reshape(furthest, [1, rows, 1]), hidden, far)
        return tf.minimum(far, hidden)

    @property
    def wanted(self) -> Tensor:
        """The few new positions whose logits are wanted."""
        return tf.reshape(self.input(TensorSpec(WANTED, "int32", (BATCH, NEW))), [-1])[:MAX_WANTED]

    def last_row(self, tensor: Tensor, axis: int) -> Tensor:
        """Of a tensor that starts with the new rows, the last that is not padding. The axis stays."""
        if not self.is_single:
            return tf.gather(tensor, self.real_rows - 1, axis=axis)
        return tensor[(slice(None),) * axis + (slice(self.rate - 1, self.rate),)]

    def _state(self, kind: str, shape: Sequence[Any], axis: str | None = None) -> tuple[State, Tensor]:
        name = f"{kind}_{len(self.state)}"
        self.state.append(State(f"state/{name}", f"update/{name}", axis))
        return self.state[-1], self.input(TensorSpec(self.state[-1].input, "float32", (BATCH, *shape)))

    def cached(self, new: Tensor) -> tuple[Tensor, Tensor]:
        """[1, heads, new, depth] -> the same of earlier positions, and the new ones."""
        axis = self._cache_axis
        self.cache_slots[axis] = self._slots
        (_, heads, _, depth), rate = new.shape, self.rate
        state, cache = self._state("cache", (heads, axis, rate * depth), axis)  # a slot holds a hop's rows
        update = tf.cast(new, tf.float32)
        if rate > 1:
            cache, update = (
                tf.reshape(cache, [1, heads, -1, depth]),
                tf.reshape(update, [1, heads, -1, rate * depth]),
            )
        self.updates[state.update] = update
        return tf.cast(cache, new.dtype), new

    def carried(self, kind: str, shape: Sequence[int]) -> tuple[Tensor, Callable[[Tensor], None]]:
        """A tensor that starts as zeros, and the function that takes its next value."""
        state, flat = self._state(kind, (math.prod(shape),))

        def update(tensor: Tensor) -> None:
            self.updates[state.update] = tf.reshape(tf.cast(tensor, tf.float32), flat.shape)

        return tf.reshape(flat, shape), update

    def static(self, value: Static, arrange: Arrange = lambda tensor: tensor) -> Tensor:
        """A static value as a tensor of the step. `arrange` is applied once, and not in every step."""
        if isinstance(value, Answer):
            return arrange(value.tensor)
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
        shape, constant = value.shape, value.constant
        if axis < 0 or shape[axis] == 1:
            return self.static(value)
        key = value.source.ref(), axis, self.clock, chunk.inner
        if constant is not None and self.once(key, lambda: (constant == constant.take([0], axis)).all()):
            one = self.static(replace(value, constant=constant.take([0], axis)))
            if not stretched:
                return one
            along = tuple(at for at in range(len(chunk.shape)) if at != chunk.axis)
            zeros = 0 * tf.reduce_max(tf.cast(chunk.tensor, tf.float32), along)
            return tf.cast(
                tf.cast(one, tf.float32) + tf.reshape(zeros, opened([1] * len(shape), axis)), one.dtype
            )
        chunk.require_current()
        if chunk.lead:
            raise CannotStream("it adds positions to a padded sequence")
        split = [math.prod(shape[: axis + 1]) // (self.length * chunk.inner), self.length, -1]

        def rows() -> Tensor:
            table = self.static(value, lambda tensor: tf.reshape(tensor, split))
            return tf.reshape(tf.gather(table, self.positions, axis=1), opened(shape, axis))

        return self.once(("rows", *key), rows)  # every block reads the same rotary tables
