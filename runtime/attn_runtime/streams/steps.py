"""Call a model's start and its steps: on which graph, with how many threads, and at which positions."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from attn_runtime.arrays import Arrays
from attn_runtime.bundle.manifest import Manifest, Variant
from attn_runtime.bundle.signature import Lengths, Signature, TensorSpec
from attn_runtime.errors import AttnError
from attn_runtime.interpreters import runtimes, workers
from attn_runtime.interpreters.backends import Interpreter, Route
from attn_runtime.interpreters.cache import KVCache, Update
from attn_runtime.streams import distances
from attn_runtime.streams.names import (
    AGE,
    COUNT,
    ENTRY,
    LAST,
    MAX_WANTED,
    NEW_DISTANCES,
    POSITIONS,
    START,
    STEP,
    WANTED,
    WINDOW,
    distances_name,
)
from attn_runtime.streams.readings import padded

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
    """It holds nothing of a sequence: that is all in the `KVCache` that it is given.

    With a stride, each of its positions is a hop of readings.
    """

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
        self.step_entry, self.start_entry, self.readings = (
            step,
            manifest.entry(START),
            stream_length(manifest),
        )
        self.length = step.hops.count if step.hops else self.readings
        self.input_names = {spec.name for spec in step.inputs}
        self._entries = [entry.name for entry in manifest.entries if not entry.only_streams]
        self._runtime, self._interpreter, self._resizes = (
            runtime,
            interpreter,
            runtimes.resizes(runtime, step),
        )
        self._takes_any_count = self._resizes and step.axes[0].is_free
        self.outputs_at_once = MAX_CHUNK
        if self.input_names & {WANTED, LAST}:
            self.outputs_at_once = MAX_WANTED if self._takes_any_count and WANTED in self.input_names else 1
        self._distance_names = [distances_name(axis.name) for axis in step.axes[1:]]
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
        if self._resizes and entry is self.step_entry:
            graph = entry.graphs[0] if self._takes_any_count else (graph[0], *entry.graphs[0][1:])
        if (entry.name, graph) not in self._routes:
            selector = {ENTRY: np.array([self._entries.index(entry.name)], np.int64)}
            # In a step, tflite-runtime's two thread pools spin against each other: twenty times as slow.
            threads = 1 if cache and self._runtime == runtimes.TFLITE_RUNTIME else self._threads
            route = Route(entry, selector if len(self._entries) > 1 else {}, entry.graph_name(graph), threads)
            self._routes[entry.name, graph] = route
        return self._interpreter().step(self._routes[entry.name, graph], arrays, cache, update)

    def new_cache(self, constants: Arrays, window: int) -> KVCache:
        return KVCache(self.step_entry, constants, self._cache_sizes(1, 0, window), window)

    def copy_of(self, cache: KVCache) -> KVCache:
        return self._interpreter().copy_of(cache)

    def chunk_size(self, cache: KVCache, waiting: int, every: bool) -> int:
        """How many waiting positions the next step takes, if `every` output is wanted or only the last."""
        waiting = min(waiting, self.outputs_at_once) if every else waiting
        if waiting == 1:
            return 1
        chunk = self.step_entry.lengths[-1]
        count = min(waiting, MAX_CHUNK if self._takes_any_count else chunk, cache.window)
        return count if self._takes_any_count or count * PADDED_SHARE > chunk else 1

    def step(
        self, cache: KVCache, arrays: Arrays, count: int, more_follow: bool, keeps: bool = True
    ) -> Arrays:
        """Outputs go by the step's own names, and may have padding after the first `count` positions.

        Unless it `keeps` them, the cache stays as it was.
        """
        at, sizes = cache.position, cache.sizes
        rows = count if self._takes_any_count else self.step_entry.axes[0].fitting(count)
        arrays = arrays if rows == count else padded(arrays, 0, rows - count)
        feed = {f"{STEP}/{name}": one for name, one in arrays.items()}
        graph = (rows, *sizes)
        if sizes:
            feed[NEW_DISTANCES], misfits = distances.among_new(rows, self.length), False
            for name, size, most in zip(self._distance_names, sizes, cache.max_sizes.values()):
                feed[name] = distances.to_ring(at, rows, size, most, cache.window, self.length)
                is_loose = self._resizes and size > 2 * (at + count + MIN_SPARE)  # after a trim
                misfits = misfits or is_loose or size < min(at + count, most)
            if misfits:
                # Empty slots cost time too, so there are none between a prompt's chunks.
                is_chunk = more_follow and count > MAX_WANTED
                spare = 0 if is_chunk else max(MIN_SPARE, (at + count) // SPARE_SHARE)
                sizes = self._cache_sizes(at + count, spare, cache.window)
                cache.require_room(sizes)
        if POSITIONS in self.input_names:
            feed[POSITIONS] = np.minimum(np.arange(at, at + rows, dtype=np.int32), self.length - 1)[None]
        if WANTED in self.input_names:
            first = max(count - MAX_WANTED, 0)
            feed[WANTED] = np.minimum(np.arange(first, first + rows, dtype=np.int32), count - 1)[None]
        if LAST in self.input_names:
            feed[LAST] = np.array([count - 1], np.int32)
        if COUNT in self.input_names:
            feed[COUNT] = np.array([count], np.int32)
        if AGE in self.input_names:
            feed[AGE] = np.array([min(at, self.length)], np.int32)
        if WINDOW in self.input_names:
            feed[WINDOW] = np.array([cache.window], np.int32)
        return self.call(self.step_entry, graph, feed, cache, Update(count, sizes) if keeps else None)

    def _cache_sizes(self, needed: int, spare: int, window: int) -> Lengths:
        axes = self.step_entry.axes[1:]
        if self._resizes:
            return tuple(min(needed + spare, window, axis.lengths[-1]) for axis in axes)
        return tuple(axis.fitting(min(needed, window, axis.lengths[-1])) for axis in axes)
