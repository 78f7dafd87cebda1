"""Which graph, and how many threads, each call of a stream gets."""

from __future__ import annotations

from collections.abc import Callable

from attn_runtime.arrays import Arrays
from attn_runtime.bundle.manifest import Manifest, Variant
from attn_runtime.bundle.signature import Lengths, Signature
from attn_runtime.interpreters import runtimes, workers
from attn_runtime.interpreters.backends import Interpreter, Route
from attn_runtime.interpreters.cache import KVCache, Update
from attn_runtime.streams.names import STEP
from attn_runtime.streams.stream import stream_length


class Stepping:
    """The `Engine` of a model's streams."""

    def __init__(
        self,
        manifest: Manifest,
        variant: Variant,
        runtime: str,
        threads: int,
        interpreter: Callable[[], Interpreter],
    ) -> None:
        self.manifest, self._variant, self._runtime = manifest, variant, runtime
        self._threads, self._interpreter = threads, interpreter
        self._routes: dict[tuple[str, Lengths], Route] = {}

    def resizes(self, entry: Signature) -> bool:
        return entry.is_free and runtimes.can_resize(self._runtime)

    def call(
        self,
        entry: Signature,
        graph: Lengths,
        arrays: Arrays,
        memory: KVCache | None = None,
        update: Update | None = None,
    ) -> Arrays:
        key = entry.name, entry.graphs[0] if self.resizes(entry) else graph
        if key not in self._routes:
            names = [one.name for one in self.manifest.entries if not one.only_streams]
            number = names.index(entry.name) if names[1:] else None
            self._routes[key] = Route(entry, number, entry.graph_name(key[1]), self._threads_for(entry))
        return self._interpreter().step(self._routes[key], arrays, memory, update)

    def _threads_for(self, entry: Signature) -> int:
        """One position's work decides for all calls, as each count of threads is a copy of the weights."""
        if entry.name == STEP and self._runtime == runtimes.TFLITE_RUNTIME:
            return 1  # its two pools of threads would spin against each other, and take twenty times as long
        work = self._variant.multiply_adds / self.manifest.signature.batch / stream_length(self.manifest)
        return workers.threads_for(work, self._threads, lengths_vary=False)
