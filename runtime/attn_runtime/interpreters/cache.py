"""What a stream keeps between steps: keys and values, and the state of convolutions and recurrences."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from attn_runtime.arrays import Array, Arrays
from attn_runtime.bundle.signature import Signature
from attn_runtime.errors import AttnError

# Each function returns a view of one tensor. A TFLite interpreter refuses to run while such a view is held.
Views = Mapping[str, Callable[[], Array]]


class Update(NamedTuple):
    """What one step adds to a cache."""

    rows: int  # new positions; a static graph's outputs may have padding after them
    size: int  # the slots that the cache has afterwards


class _Write(NamedTuple):
    slots: slice
    outputs: Views | None  # a step's; None writes zeros


class _Commit(NamedTuple):
    position: int
    size: int
    pending: tuple[_Write, ...]  # not yet known to be in the tensors


class KVCache:
    """The state inputs of a step. Keys and values are rings, [1, heads, size, depth], of up to `max_size`.

    A change is all or nothing, as in a write-ahead log. One assignment to `_commit` makes it count, and
    `flush` then copies it into the tensors. An interrupted `flush` is simply repeated before the next step.

    TFLite cannot read arrays where they are. So the cache is bound to a graph's input tensors, and lives
    there until another stream or another shape needs them. A step then copies only its new rows.
    """

    def __init__(self, step: Signature, constants: Arrays, size: int, max_size: int) -> None:
        """`constants` are inputs that no step changes, such as the keys of an encoder's output."""
        self._step, self.constants, self.max_size = step, constants, max_size
        self._commit = _Commit(0, size, ())
        self._storage: tuple[Views, int] = {}, size  # the tensors and their slots, which change together
        self.unbind()

    @property
    def position(self) -> int:
        return self._commit.position

    @property
    def size(self) -> int:
        return self._commit.size

    def arrays(self) -> Arrays:
        """The step's state inputs, by name. They are up to date after a `flush`."""
        tensors = self._storage[0]
        return self.constants | {state.input: tensors[state.input]() for state in self._step.state}

    def update(self, outputs: Views, update: Update) -> None:
        """Add a step's results. If this is interrupted, nothing may change `outputs` afterwards."""
        slot = self.position % self.max_size
        write = _Write(slice(slot, slot + update.rows), outputs)
        self._commit = _Commit(self.position + update.rows, update.size, (write,))
        self.flush()

    def trim(self, count: int) -> None:
        """Forget the last `count` positions. The tensors are not touched, as a graph may be running."""
        position, size, pending = self._commit
        if any(state.axis is None for state in self._step.state):
            raise AttnError(
                "this stream cannot be trimmed: the state of its convolutions, recurrent layers or running "
                "sums cannot go back. Call reset(), and feed the positions to keep."
            )
        if self._step.state and position > self.max_size:
            raise AttnError(
                f"this stream cannot be trimmed: it has taken {position} positions, and its window of "
                f"{self.max_size} has dropped the oldest. Call reset(), and feed the positions to keep."
            )
        # The mask hides old rows from the softmax, but an infinity in one would still spread.
        erase = _Write(slice(position - count, position), None)
        self._commit = _Commit(position - count, size, (*pending, erase))

    def flush(self) -> None:
        position, size, pending = self._commit
        if not pending:
            return
        if size != self._storage[1]:
            self.unbind()
        tensors = self._storage[0]
        for slots, outputs in pending:
            rows, count = np.s_[:, :, slots], slots.stop - slots.start
            for state in self._step.state:
                if outputs is None:
                    tensors[state.input]()[rows] = 0
                elif state.axis is None:
                    tensors[state.input]()[...] = outputs[state.update]()
                else:
                    new = outputs[state.update]()
                    tensors[state.input]()[rows] = new if new.shape[2] == count else new[:, :, :count]
        self._commit = _Commit(position, size, ())

    def is_bound_to(self, tensors: Views) -> bool:
        return self._storage[0] is tensors

    def bind(self, tensors: Views) -> None:
        """Move into a graph's input tensors, which have the shapes of `arrays`."""
        for name, array in self.arrays().items():
            tensors[name]()[...] = array
        self._storage = tensors, self._storage[1]

    def unbind(self) -> None:
        """Move into arrays of its own. They are parts of one block, which is quicker to allocate."""
        step, size, old = self._step, self.size, self._storage[0]
        names = {state.input for state in step.state}
        shapes = {spec.name: step.shape(spec, 1, (0, size)) for spec in step.inputs if spec.name in names}
        counts = [math.prod(shape) for shape in shapes.values()]
        parts = np.split(np.zeros(sum(counts), np.float32), np.cumsum(counts[:-1], dtype=int))
        new = {name: part.reshape(shapes[name]) for name, part in zip(shapes, parts)}
        for name in new.keys() & old.keys():
            rows = old[name]()
            new[name][tuple(map(slice, rows.shape))] = rows
        self._storage = {name: array.view for name, array in new.items()}, size
