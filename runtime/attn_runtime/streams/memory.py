"""What a stream remembers between steps."""

from __future__ import annotations

from typing import Any

import numpy as np

from attn_runtime.arrays import Arrays
from attn_runtime.bundle.signature import Signature
from attn_runtime.streams.names import CACHE


class Memory:
    """The state inputs of a step. Caches are [1, heads, places, depth], and are written in place.

    An interpreter may have a copy. If that is of the `earlier` version, only what `changed` is new.
    """

    def __init__(self, step: Signature, given: Arrays) -> None:
        specs = {spec.name: spec for spec in step.inputs}
        self._caches = [state for state in step.state if state.axis == CACHE]
        self._carried = [state for state in step.state if state.axis is None]
        empty = (0,) * len(step.axes)
        self.arrays = given | {
            state.input: np.zeros(step.shape(specs[state.input], 1, empty), np.float32)
            for state in step.state
        }
        self.places = 0
        self.version, self.earlier = object(), object()
        self.changed: list[tuple[str, Any, Any]] = []  # name, index and values

    def grow(self, places: int) -> None:
        for state in self._caches:
            old = self.arrays[state.input]
            self.arrays[state.input] = new = np.zeros((*old.shape[:2], places, old.shape[3]), np.float32)
            new[:, :, : self.places] = old
        self.places, self.version, self.earlier = places, object(), object()

    def write(self, outputs: Arrays, place: int, count: int) -> None:
        """Take a step's updates. Its first `count` rows go to the caches, from `place` on."""
        index = np.s_[:, :, place : place + count]
        self.changed = [(state.input, index, outputs[state.update][:, :, :count]) for state in self._caches]
        self.changed += [(state.input, ..., outputs[state.update]) for state in self._carried]
        for name, where, values in self.changed:
            self.arrays[name][where] = values
        self.version, self.earlier = object(), self.version
