"""What a stream remembers between steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from attn_runtime.arrays import Array, Arrays
from attn_runtime.bundle.signature import Signature
from attn_runtime.streams.names import CACHE

Views = Mapping[str, Callable[[], Array]]  # each gives a tensor, which nobody may hold on to


class Update(NamedTuple):
    """Where a step's new rows go."""

    place: int
    rows: int  # any after those are padding
    places: int  # how many the caches have from then on


class KVCache:
    """The state inputs of a step. Caches are [1, heads, places, depth], and are written in place.

    An interpreter that cannot read arrays where they are borrows the state, and has it in its own tensors
    until another stream, or another shape, needs them. State moves by copying, and `lent` alone says which
    copy counts. So an interrupt in the other stream's step finds it whole in one place or the other.
    """

    def __init__(self, step: Signature, given: Arrays, places: int) -> None:
        names = {state.input for state in step.state}
        self._step, self._specs = step, [spec for spec in step.inputs if spec.name in names]
        self.given, self.places = given, places
        self.arrays: Arrays = {}
        self.lent: Views | None = None
        self._move(places)

    def lend(self, views: Views) -> None:
        for name, array in (self.given | self.arrays).items():
            views[name]()[...] = array
        self.lent = views
        self.arrays = {}

    def take_back(self) -> None:
        if self.lent is not None:
            self._move(self.places)

    def _move(self, places: int) -> None:
        """Into arrays of its own, with that many places. They are one block, which is quicker to get."""
        shapes = [self._step.shape(spec, 1, (0, places)) for spec in self._specs]
        sizes = [math.prod(shape) for shape in shapes]
        parts = np.split(np.zeros(sum(sizes), np.float32), np.cumsum(sizes[:-1], dtype=int))
        arrays = {spec.name: part.reshape(shape) for spec, part, shape in zip(self._specs, parts, shapes)}
        for name in arrays if self.arrays or self.lent else ():
            old = self.lent[name]() if self.lent else self.arrays[name]
            arrays[name][tuple(map(slice, old.shape))] = old
        self.arrays = arrays
        self.lent = None
        self.places = places

    def write(self, outputs: Views, update: Update) -> None:
        place, count, places = update
        if places != self.places:
            self._move(places)
        rows, lent = np.s_[:, :, place : place + count], self.lent
        for state in self._step.state:
            new, old = outputs[state.update](), lent[state.input]() if lent else self.arrays[state.input]
            if state.axis == CACHE:
                old[rows] = new if new.shape[2] == count else new[:, :, :count]
            else:
                old[...] = new
