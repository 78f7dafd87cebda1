"""A stream: one sequence, fed to a causal model a few positions at a time."""

from __future__ import annotations

import threading
from collections import deque
from dataclasses import replace
from numbers import Integral
from typing import Any, Protocol

import numpy as np

from attn_runtime import inputs
from attn_runtime.arrays import Arrays
from attn_runtime.bundle.folder import Bundle
from attn_runtime.bundle.manifest import Manifest
from attn_runtime.bundle.signature import Lengths, Signature, TensorSpec
from attn_runtime.errors import AttnError
from attn_runtime.streams.memory import Memory, Update
from attn_runtime.streams.names import CACHE, DISTANCES, LAST, NEW_DISTANCES, POSITIONS, START, STEP

FEW_PLACES, SPARE_SHARE = 32, 8  # a cache grows by that many places, or by that part of its size
FREE_CHUNK = 128  # positions at once; more gain little, as their scores grow with its square
PADDED_SHARE = 6  # a static chunk takes about as long as this part of its positions take one by one


class Engine(Protocol):
    bundle: Bundle

    def resizes(self, entry: Signature) -> bool: ...

    def call(
        self,
        entry: Signature,
        graph: Lengths,
        arrays: Arrays,
        memory: Memory | None = None,
        update: Update | None = None,
    ) -> Arrays: ...


def _as_the_user_sees(entry: Signature) -> Signature:
    prefix = f"{entry.name}/"
    given, made = (
        tuple(replace(spec, name=spec.name[len(prefix) :]) for spec in side if spec.name.startswith(prefix))
        for side in (entry.inputs, entry.outputs)
    )
    return Signature(given, made, 1, tuple(axis for axis in entry.axes if axis.name != CACHE))


def sequence_inputs(manifest: Manifest) -> list[TensorSpec]:
    """Those of the model's inputs that a stream is fed. The others come whole."""
    names = {spec.name for entry in manifest.entries if entry.name == STEP for spec in entry.inputs}
    return [spec for spec in manifest.signature.inputs if f"{STEP}/{spec.name}" in names]


def stream_length(manifest: Manifest) -> int:
    return manifest.signature.shape(sequence_inputs(manifest)[0], 1, manifest.signature.graphs[-1])[1]


def _validated(signature: Signature, given: Any) -> tuple[Arrays, Lengths]:
    arrays, rows, lengths = inputs.validate(signature, given)
    if rows != 1:
        raise AttnError(f"got {rows} rows; a stream takes one sequence. Open a stream for each.")
    return arrays, lengths


class Stream:
    """Streams of one model share its weights and nothing else. `Model.stream` explains the arguments."""

    def __init__(self, engine: Engine, given: Any = None, window: int | None = None) -> None:
        manifest = engine.bundle.manifest
        step = manifest.entry(STEP)
        if step is None:
            raise AttnError("this bundle cannot stream. Export a causal model with --stream (stream=True).")
        self._engine, self._step, self._start, self._lock = (
            engine,
            step,
            manifest.entry(START),
            threading.Lock(),
        )
        self.signature = _as_the_user_sees(step)
        self._reads = {spec.name for spec in step.inputs}
        self._is_free, self._has_cache = engine.resizes(step), DISTANCES in self._reads
        self._length = stream_length(manifest)
        if window is not None and not (isinstance(window, Integral) and 2 <= window <= self._length):
            raise AttnError(
                f"window is {window!r}; expected a whole number from 2 to {self._length}, the model's length."
            )
        self._window = None if window is None or not self._reads & {POSITIONS, DISTANCES} else int(window)
        self._room = self._window or self._length
        #: How many positions it takes in all; None if there is no end.
        self.limit = self._length if self._reads & {POSITIONS, DISTANCES} and window is None else None
        #: The model's outputs that depend only on the inputs that came whole.
        self.outputs: Arrays = {}
        self._given: Arrays = {}
        self.reset({} if given is None and self._start else given)

    def reset(self, given: Any = None) -> None:
        """Forget every position. The inputs that came whole stay, unless new ones are `given`."""
        with self._lock:
            if given is not None:
                self._begin(given)
            self.position = 0
            self._recent: deque[Arrays] = deque(maxlen=(self._window or 0) // 2)
            self._forget()

    def _begin(self, given: Any) -> None:
        if self._start is None:
            raise AttnError("every input of this model is a sequence. Give them to `feed`, and nothing here.")
        start, seen = self._start, _as_the_user_sees(self._start)
        arrays, lengths = _validated(seen, given)
        graph = seen.graph_for(lengths)
        arrays = arrays if graph == lengths else inputs.pad(seen, arrays, graph)
        made = self._engine.call(start, graph, {f"{START}/{name}": one for name, one in arrays.items()})
        self._given = {state.input: made[state.update] for state in start.state}
        self.outputs = {spec.name: made[f"{START}/{spec.name}"] for spec in seen.outputs}

    def _forget(self) -> None:
        self._memory = Memory(self._step, self._given, self._places(1, 0))
        self._at = 0  # the position that the model sees

    def _places(self, needed: int, spare: int) -> int:
        if not self._has_cache:
            return 0
        return min(needed + spare, self._room) if self._is_free else self._step.axes[1].fitting(needed)

    def feed(self, given: Any) -> Arrays:
        """Take new positions, [1, n, ...] by name or as one bare array, and return their outputs."""
        return self._take(given, every=True)

    def advance(self, given: Any) -> Arrays:
        """As `feed`, but return only the last position's outputs, which a language model does much faster."""
        return self._take(given, every=False)

    def _take(self, given: Any, every: bool) -> Arrays:
        arrays, (count,) = _validated(self.signature, given)
        with self._lock:
            if self.limit is not None and self.position + count > self.limit:
                raise AttnError(
                    f"the stream has {self.position} positions and got {count} more; its cache is full at "
                    f"{self.limit}. Call reset(), open it with stream(window={self.limit}) to forget the "
                    "oldest positions, or export with a larger --seq-len."
                )
            parts = self._steps(arrays, count, every)
            self.position += count
        if not every:
            return {name: array[:, -1:] for name, array in parts[-1].items()}
        return parts[0] if len(parts) == 1 else inputs.concatenate(parts, axis=1)

    def _steps(self, arrays: Arrays, count: int, every: bool) -> list[Arrays]:
        window, chunk = self._window, 1 if every and LAST in self._reads else self._step.lengths[-1]
        chunk = FREE_CHUNK if chunk > 1 and self._is_free else chunk
        restarts = window is not None and POSITIONS in self._reads
        parts: list[Arrays] = []
        done = 0
        while done < count:
            if restarts and self._at == window:  # the positions have run out
                recent = inputs.concatenate(list(self._recent), axis=1)
                self._forget()
                self._steps(recent, len(self._recent), every=False)
            size = min(count - done, chunk, max(window - self._at, 1) if window else chunk)
            size = size if self._is_free or size * PADDED_SHARE > chunk else 1
            new = (
                arrays
                if size == count
                else {name: one[:, done : done + size] for name, one in arrays.items()}
            )
            if not every:
                parts.clear()
            parts.append(self._one_step(new, size, done + size == count))
            if restarts:
                self._recent += (
                    {name: one[:, at : at + 1].copy() for name, one in new.items()} for at in range(size)
                )
            done += size
        return parts

    def _one_step(self, arrays: Arrays, count: int, is_last: bool) -> Arrays:
        step, memory, at = self._step, self._memory, self._at
        rows = count if self._is_free else step.axes[0].fitting(count)
        arrays = arrays if rows == count else inputs.pad(self.signature, arrays, (rows,))
        feed = {f"{STEP}/{name}": array for name, array in arrays.items()}
        graph: Lengths = (rows,)
        places, needed = memory.places, min(at + count, self._room)
        if self._has_cache:
            graph = (rows, places)
            feed[DISTANCES], feed[NEW_DISTANCES] = self._distances(rows)
            if needed > places:  # empty places cost time too, so there are spare ones only for single steps
                places = self._places(
                    needed, max(FEW_PLACES, needed // SPARE_SHARE) * (is_last or count == 1)
                )
        if POSITIONS in self._reads:
            feed[POSITIONS] = np.minimum(np.arange(at, at + rows, dtype=np.int32), self._length - 1)[None]
        if LAST in self._reads:
            feed[LAST] = np.array([count - 1], np.int32)
        made = self._engine.call(step, graph, feed, memory, Update(at % self._room, count, places))
        self._at += count
        return {spec.name: made[f"{STEP}/{spec.name}"][:, :count] for spec in self.signature.outputs}

    def _distances(self, rows: int) -> tuple[Any, Any]:
        """From each new position back to the cache's places, which are a ring, and to the new positions."""
        at, room, none = self._at, self._room, np.int32(self._length)
        ahead, places = (
            np.arange(rows, dtype=np.int32)[None, :, None],
            np.arange(self._memory.places, dtype=np.int32),
        )
        far = ahead + ((at - 1) % room - places) % room + 1
        near = ahead - ahead[:, :, 0]
        return np.where((places < min(at, room)) & (far < room), far, none), np.where(near < 0, none, near)
