"""One sequence's place in a model: its state, and the inputs that tell a step where it is."""

from __future__ import annotations

from typing import Protocol

import numpy as np

from attn_runtime.arrays import Array, Arrays
from attn_runtime.bundle.manifest import Manifest
from attn_runtime.bundle.signature import Lengths, Signature
from attn_runtime.interpreters.cache import KVCache, Update
from attn_runtime.streams.names import DISTANCES, LAST, NEW_DISTANCES, POSITIONS, STEP

FEW_PLACES, SPARE_SHARE = 32, 8  # a cache grows by that many places, or by that part of its size
FREE_CHUNK = 128  # positions at once; more gain little, as their scores grow with its square
PADDED_SHARE = 6  # a static chunk takes about as long as this part of its positions take one by one


class Engine(Protocol):
    manifest: Manifest

    def resizes(self, entry: Signature) -> bool: ...

    def call(
        self,
        entry: Signature,
        graph: Lengths,
        arrays: Arrays,
        memory: KVCache | None = None,
        update: Update | None = None,
    ) -> Arrays: ...


class Cursor:
    def __init__(self, engine: Engine, step: Signature, given: Arrays, length: int, room: int) -> None:
        """`length` is the model's. The cache is a ring of `room` places."""
        self._engine, self._step, self._length, self._room = engine, step, length, room
        self._reads, self._is_free = {spec.name for spec in step.inputs}, engine.resizes(step)
        self._memory = KVCache(step, given, self._places(1) if DISTANCES in self._reads else 0)
        self.position = 0

    def fitting(self, waiting: int, every: bool) -> int:
        """How many waiting positions the next step takes, if `every` output is wanted or only the last."""
        chunk = 1 if every and LAST in self._reads else self._step.lengths[-1]
        if chunk == 1:
            return 1
        # Once the ring is full, each position has to push out one of its own.
        count = min(waiting, FREE_CHUNK if self._is_free else chunk, max(self._room - self.position, 1))
        return count if self._is_free or count * PADDED_SHARE > chunk else 1

    def step(self, arrays: Arrays, count: int, more_follow: bool) -> Arrays:
        """Outputs go by the step's own names, and may have padding after the first `count` positions."""
        memory, at = self._memory, self.position
        rows = count if self._is_free else self._step.axes[0].fitting(count)
        feed = {
            f"{STEP}/{name}": array if rows == count else _padded(array, rows)
            for name, array in arrays.items()
        }
        graph: Lengths = (rows,)
        places, needed = memory.places, min(at + count, self._room)
        if DISTANCES in self._reads:
            graph = (rows, places)
            feed[DISTANCES], feed[NEW_DISTANCES] = self._distances(rows)
            if needed > places:  # empty places cost time too, so there are none between a prompt's chunks
                spare = 0 if more_follow and count > 1 else max(FEW_PLACES, needed // SPARE_SHARE)
                places = self._places(needed, spare)
        if POSITIONS in self._reads:
            feed[POSITIONS] = np.minimum(np.arange(at, at + rows, dtype=np.int32), self._length - 1)[None]
        if LAST in self._reads:
            feed[LAST] = np.array([count - 1], np.int32)
        made = self._engine.call(self._step, graph, feed, memory, Update(at % self._room, count, places))
        self.position += count
        return made

    def _places(self, needed: int, spare: int = 0) -> int:
        return min(needed + spare, self._room) if self._is_free else self._step.axes[1].fitting(needed)

    def _distances(self, rows: int) -> tuple[Array, Array]:
        """From each new position back to the cache's places, and to the new positions."""
        room, none = self._room, np.int32(self._length)
        next_place = self.position % room
        behind = np.arange(next_place, next_place - self._memory.places, -1, dtype=np.int32)
        behind[next_place:] += room
        behind[min(self.position, room) :] = room  # empty
        ahead = np.arange(rows, dtype=np.int32)[None, :, None]
        far, near = ahead + behind, ahead - ahead[:, :, 0]
        return np.where(far < room, far, none), np.where(near < 0, none, near)


def _padded(array: Array, rows: int) -> Array:
    return np.pad(array, [(0, 0), (0, rows - array.shape[1]), *[(0, 0)] * (array.ndim - 2)])
