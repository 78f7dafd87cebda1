"""What a stream keeps between steps: keys and values, and the state of convolutions and recurrences."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from attn_runtime.arrays import Array, Arrays
from attn_runtime.bundle.signature import Lengths, Signature
from attn_runtime.device import system
from attn_runtime.errors import AttnError

# Each function returns a view of one tensor. A TFLite interpreter refuses to run while such a view is held.
Views = Mapping[str, Callable[[], Array]]
SPARE_POSITIONS = 64  # a sliding-window layer's cache holds at least this many more than the layer sees
SMALL_BYTES = 16 << 20


class Update(NamedTuple):
    """What one step adds to a cache."""

    rows: int  # new positions; a static graph's outputs may have padding after them
    sizes: Lengths  # the slots that the cache has afterwards, along each of the step's cache axes


class _Write(NamedTuple):
    positions: range
    outputs: Views | None  # a step's; None writes zeros


class _Commit(NamedTuple):
    position: int
    furthest: int  # the highest position so far, which a trim does not lower
    sizes: Lengths
    pending: tuple[_Write, ...]  # not yet known to be in the tensors


def _slots(positions: range, size: int) -> Any:
    """An index to where a ring has these positions."""
    first = positions.start % size
    is_in_one_piece = first + len(positions) <= size
    return np.s_[
        :, :, slice(first, first + len(positions)) if is_in_one_piece else np.array(positions) % size
    ]


class KVCache:
    """The state inputs of a step. Keys and values are rings, [1, heads, slots, depth], sized as needed.

    A change is all or nothing, as in a write-ahead log. One assignment to `_commit` makes it count, and
    `flush` then copies it into the tensors. An interrupted `flush` is simply repeated before the next step.

    TFLite cannot read arrays where they are. So the cache is bound to a graph's input tensors, and lives
    there until another stream or another shape needs them. A step then copies only its new rows.
    """

    def __init__(self, step: Signature, constants: Arrays, sizes: Lengths, window: int) -> None:
        """`constants` are inputs that no step changes, such as the keys of an encoder's output."""
        self._step, self.constants, self.window = step, constants, window
        self.max_sizes = {axis.name: min(axis.lengths[-1], window) for axis in step.axes[1:]}
        self._states: dict[str | None, list[tuple[str, str]]] = {}  # by axis
        for state in step.state:
            self._states.setdefault(state.axis, []).append((state.input, state.update))
        self._commit = _Commit(0, 0, sizes, ())
        self._storage: tuple[Views, Lengths] = {}, sizes  # the tensors and their slots, which change together
        self.unbind()

    @property
    def position(self) -> int:
        return self._commit.position

    @property
    def sizes(self) -> Lengths:
        return self._commit.sizes

    def arrays(self) -> Arrays:
        """The step's state inputs, by name. They are up to date after a `flush`."""
        tensors = self._storage[0]
        return self.constants | {state.input: tensors[state.input]() for state in self._step.state}

    def update(self, outputs: Views, update: Update) -> None:
        """Add a step's results. If this is interrupted, nothing may change `outputs` afterwards."""
        position, furthest, _, _ = self._commit
        end = position + update.rows
        self._commit = _Commit(
            end, max(end, furthest), update.sizes, (_Write(range(position, end), outputs),)
        )
        self.flush()

    def trim(self, count: int) -> None:
        """Forget the last `count` positions. The tensors are not touched, as a graph may be running."""
        position, furthest, sizes, pending = self._commit
        if any(state.axis is None for state in self._step.state):
            raise AttnError(
                "this stream cannot be trimmed: the state of its convolutions, recurrent layers or running "
                "sums cannot go back. Call reset(), and feed the positions to keep."
            )
        if self._step.state and position > self.window:
            raise AttnError(
                f"this stream cannot be trimmed: it has taken {position} positions, and its window of "
                f"{self.window} has dropped the oldest. Call reset(), and feed the positions to keep."
            )
        if (
            furthest > min(self.max_sizes.values(), default=furthest)
            and furthest - position + count > SPARE_POSITIONS
        ):
            raise AttnError(
                f"cannot trim {count} positions: the model's sliding-window layers have dropped older ones, "
                f"so it can go back to position {furthest - SPARE_POSITIONS} at most. Call reset(), and feed "
                "the positions to keep."
            )
        # The mask hides old rows from the softmax, but an infinity in one would still spread.
        erase = _Write(range(position - count, position), None)
        self._commit = _Commit(position - count, furthest, sizes, (*pending, erase))

    def flush(self) -> None:
        position, furthest, sizes, pending = self._commit
        if not pending:
            return
        if sizes != self._storage[1]:
            self.unbind()
        tensors = self._storage[0]
        for positions, outputs in pending:
            for axis, states in self._states.items():
                slots = _slots(positions, self.max_sizes[axis]) if axis else ...
                # A static graph's rows may end in padding.
                rows = np.s_[:, :, : len(positions)] if axis and len(positions) > 1 else ...
                for name, update in states:
                    tensors[name]()[slots] = 0 if outputs is None else outputs[update]()[rows]
        self._commit = _Commit(position, furthest, sizes, ())

    def copy(self) -> KVCache:
        self.flush()
        twin = copy.copy(self)
        twin.unbind()
        return twin

    def is_bound_to(self, tensors: Views) -> bool:
        return self._storage[0] is tensors

    def bind(self, tensors: Views) -> None:
        """Move into a graph's input tensors, which have the shapes of `arrays`."""
        for name, array in self.arrays().items():
            tensors[name]()[...] = array
        self._storage = tensors, self._storage[1]

    def _shapes(self, sizes: Lengths) -> dict[str, tuple[int, ...]]:
        step, names = self._step, {state.input for state in self._step.state}
        return {spec.name: step.shape(spec, 1, (0, *sizes)) for spec in step.inputs if spec.name in names}

    def require_room(self, sizes: Lengths) -> None:
        """To grow, it is copied out of the interpreter, which then allocates anew before it frees."""
        now, grown = (4 * sum(map(math.prod, self._shapes(one).values())) for one in (self.sizes, sizes))
        if grown > max(now, SMALL_BYTES) and 2 * grown > (available := system.available_memory()):
            raise AttnError(
                f"after {self.position} positions the cache needs {2 * grown >> 20} MiB more memory, "
                f"and {available >> 20} MiB are free. Shorten the text, or close other programs."
            )

    def unbind(self) -> None:
        """Move into arrays of its own. They are parts of one block, which is quicker to allocate."""
        sizes, old = self.sizes, self._storage[0]
        shapes = self._shapes(sizes)
        counts = [math.prod(shape) for shape in shapes.values()]
        parts = np.split(np.zeros(sum(counts), np.float32), np.cumsum(counts[:-1], dtype=int))
        new = {name: part.reshape(shapes[name]) for name, part in zip(shapes, parts)}
        for name in new.keys() & old.keys():
            rows = old[name]()
            shared = tuple(map(slice, map(min, rows.shape, shapes[name])))
            new[name][shared] = rows[shared]
        self._storage = {name: array.view for name, array in new.items()}, sizes
