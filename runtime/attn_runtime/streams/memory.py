"""What a stream remembers between steps."""

from __future__ import annotations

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


class Memory:
    """The state inputs of a step. Caches are [1, heads, places, depth], and are written in place.

    An interpreter that cannot read arrays where they are borrows the state, and has it in its own tensors
    until another stream, or another shape, needs them.
    """

    def __init__(self, step: Signature, given: Arrays, places: int) -> None:
        specs, lengths = {spec.name: spec for spec in step.inputs}, (0, places)
        self.given, self.places, self._states = given, places, step.state
        self.arrays = {
            state.input: np.zeros(step.shape(specs[state.input], 1, lengths), np.float32)
            for state in step.state
        }
        self.lent: Views | None = None

    def lend(self, views: Views) -> None:
        for name, array in (self.given | self.arrays).items():
            views[name]()[...] = array
        self.lent, self.arrays = views, {}

    def take_back(self) -> None:
        if self.lent is not None:
            self.arrays = {state.input: self.lent[state.input]().copy() for state in self._states}
            self.lent = None

    def _state(self, name: str) -> Array:
        return self.arrays[name] if self.lent is None else self.lent[name]()

    def _grow(self, places: int) -> None:
        grown = {}
        for state in self._states:
            old = self._state(state.input)
            if state.axis == CACHE:
                grown[state.input] = new = np.empty((*old.shape[:2], places, old.shape[3]), np.float32)
                new[:, :, : self.places], new[:, :, self.places :] = old, 0
            else:
                grown[state.input] = old.copy()
        self.arrays, self.lent, self.places = grown, None, places

    def write(self, outputs: Views, update: Update) -> None:
        place, count, places = update
        if places != self.places:
            self._grow(places)
        rows = np.s_[:, :, place : place + count]
        for state in self._states:
            new = outputs[state.update]()
            if state.axis == CACHE:
                self._state(state.input)[rows] = new if new.shape[2] == count else new[:, :, :count]
            else:
                self._state(state.input)[...] = new
