"""Call a model's start and its steps: on which graph, with how many threads, and at which positions."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from attn_runtime.arrays import Array, Arrays
from attn_runtime.bundle.manifest import Manifest, Variant
from attn_runtime.bundle.signature import Lengths, Signature, TensorSpec
from attn_runtime.errors import AttnError
from attn_runtime.interpreters import runtimes, workers
from attn_runtime.interpreters.backends import Interpreter, Route
from attn_runtime.interpreters.cache import KVCache, Update
from attn_runtime.streams.names import DISTANCES, ENTRY, LAST, NEW_DISTANCES, POSITIONS, START, STEP

MIN_SPARE, SPARE_SHARE = 32, 8  # a cache grows by that many slots, or by that part of its size
MAX_CHUNK = 128  # positions at once in a resized graph; more gain little, as scores grow with the square
PADDED_SHARE = 6  # a static chunk takes about as long as this part of its positions take one by one


def sequence_inputs(manifest: Manifest) -> list[TensorSpec]:
    """Those of the model's inputs that a stream is fed. The others come whole."""
    names = {spec.name for entry in manifest.entries if entry.name == STEP for spec in entry.inputs}
    return [spec for spec in manifest.signature.inputs if f"{STEP}/{spec.name}" in names]


def stream_length(manifest: Manifest) -> int:
    return manifest.signature.shape(sequence_inputs(manifest)[0], 1, manifest.signature.graphs[-1])[1]


class StepRunner:
    """It holds nothing of a sequence: that is all in the `KVCache` that it is given."""

    def __init__(
        self,
        manifest: Manifest,
        variant: Variant,
        runtime: str,
        threads: int,
        interpreter: Callable[[], Interpreter],
    ) -> None:
        step = manifest.entry(STEP)
        if step is None:
            raise AttnError("this bundle cannot stream. Export a causal model with --stream (stream=True).")
        self.step_entry, self.start_entry, self.length = step, manifest.entry(START), stream_length(manifest)
        self.input_names = {spec.name for spec in step.inputs}
        self._entries = [entry.name for entry in manifest.entries if not entry.only_streams]
        self._runtime, self._interpreter, self._resizes = (
            runtime,
            interpreter,
            runtimes.resizes(runtime, step),
        )
        # One position's work decides for all calls, as each count of threads is a copy of the weights.
        work = variant.multiply_adds / manifest.signature.batch / self.length
        self._threads = workers.threads_for(work, threads, lengths_vary=False)
        self._routes: dict[tuple[str, Lengths], Route] = {}

    def call(
        self,
        entry: Signature,
        graph: Lengths,
        arrays: Arrays,
        cache: KVCache | None = None,
        update: Update | None = None,
    ) -> Arrays:
        if runtimes.resizes(self._runtime, entry):
            graph = entry.graphs[0]
        if (entry.name, graph) not in self._routes:
            selector = {ENTRY: np.array([self._entries.index(entry.name)], np.int64)}
            # In a step, tflite-runtime's two thread pools spin against each other: twenty times as slow.
            threads = 1 if cache and self._runtime == runtimes.TFLITE_RUNTIME else self._threads
            route = Route(entry, selector if len(self._entries) > 1 else {}, entry.graph_name(graph), threads)
            self._routes[entry.name, graph] = route
        return self._interpreter().step(self._routes[entry.name, graph], arrays, cache, update)

    def new_cache(self, constants: Arrays, max_size: int) -> KVCache:
        size = self._cache_size(1, 0, max_size) if DISTANCES in self.input_names else 0
        return KVCache(self.step_entry, constants, size, max_size)

    def chunk_size(self, cache: KVCache, waiting: int, every: bool) -> int:
        """How many waiting positions the next step takes, if `every` output is wanted or only the last."""
        chunk = 1 if every and LAST in self.input_names else self.step_entry.lengths[-1]
        if chunk == 1:
            return 1
        # Once the ring is full, each new position overwrites one that the position before it still reads.
        count = min(waiting, MAX_CHUNK if self._resizes else chunk, max(cache.max_size - cache.position, 1))
        return count if self._resizes or count * PADDED_SHARE > chunk else 1

    def step(self, cache: KVCache, arrays: Arrays, count: int, more_follow: bool) -> Arrays:
        """Outputs go by the step's own names, and may have padding after the first `count` positions."""
        at, size = cache.position, cache.size
        rows = count if self._resizes else self.step_entry.axes[0].fitting(count)
        feed = {
            f"{STEP}/{name}": one if rows == count else _padded(one, rows) for name, one in arrays.items()
        }
        graph: Lengths = (rows,)
        if DISTANCES in self.input_names:
            graph, needed = (rows, size), min(at + count, cache.max_size)
            feed[DISTANCES], feed[NEW_DISTANCES] = self._distances(cache, rows)
            if needed > size:  # empty slots cost time too, so there are none between a prompt's chunks
                spare = 0 if more_follow and count > 1 else max(MIN_SPARE, needed // SPARE_SHARE)
                size = self._cache_size(needed, spare, cache.max_size)
        if POSITIONS in self.input_names:
            feed[POSITIONS] = np.minimum(np.arange(at, at + rows, dtype=np.int32), self.length - 1)[None]
        if LAST in self.input_names:
            feed[LAST] = np.array([count - 1], np.int32)
        return self.call(self.step_entry, graph, feed, cache, Update(count, size))

    def _cache_size(self, needed: int, spare: int, max_size: int) -> int:
        return min(needed + spare, max_size) if self._resizes else self.step_entry.axes[1].fitting(needed)

    def _distances(self, cache: KVCache, rows: int) -> tuple[Array, Array]:
        """From each new position back to each slot, [1, rows, size], and to each new one, [1, rows, rows]."""
        position, max_size, hidden = cache.position, cache.max_size, np.int32(self.length)
        next_slot = position % max_size
        behind = np.arange(next_slot, next_slot - cache.size, -1, dtype=np.int32)
        behind[next_slot:] += max_size
        behind[min(position, max_size) :] = max_size  # empty
        ahead, near = _within_chunk(rows, self.length)
        far = ahead + behind
        return np.where(far < max_size, far, hidden), near


@lru_cache(maxsize=8)
def _within_chunk(rows: int, hidden: int) -> tuple[Array, Array]:
    """Each new position's offset, [1, rows, 1], and its distances back to the others, [1, rows, rows]."""
    ahead = np.arange(rows, dtype=np.int32)[None, :, None]
    near = ahead - ahead[:, :, 0]
    return ahead, np.where(near < 0, np.int32(hidden), near)


def _padded(array: Array, rows: int) -> Array:
    return np.pad(array, [(0, 0), (0, rows - array.shape[1]), *[(0, 0)] * (array.ndim - 2)])
