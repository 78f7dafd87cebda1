"""One loaded graph of a TFLite file, called through its tensors."""

from __future__ import annotations

import weakref
from collections.abc import Collection
from typing import Any

from attn_runtime.arrays import Arrays
from attn_runtime.interpreters.cache import KVCache, Update


class TFLiteGraph:
    """After an exception it must not be called again: it may be half resized, a traceback may hold a view
    of a tensor, and a cache may still have to copy its outputs. A cache that is bound to it stays readable.
    """

    def __init__(self, interpreter: Any, graph: str, updates: Collection[str] = ()) -> None:
        """The interpreter has this one signature. `updates` are the outputs that only a cache reads."""
        self._interpreter = interpreter
        runner = interpreter.get_signature_runner(graph)
        inputs, outputs = runner.get_input_details(), runner.get_output_details()
        del runner  # an interpreter refuses to be called directly while one exists
        self._indices = {name: one["index"] for name, one in inputs.items()}
        self._shapes = {name: tuple(one["shape"].tolist()) for name, one in inputs.items()}
        self._inputs = {name: interpreter.tensor(one["index"]) for name, one in inputs.items()}
        self._outputs = {name: interpreter.tensor(one["index"]) for name, one in outputs.items()}
        self._results = [(name, one["index"]) for name, one in outputs.items() if name not in updates]
        self._caches: weakref.WeakSet[KVCache] = weakref.WeakSet()  # at most one: the last that was bound
        self._is_allocated = False

    def __call__(self, arrays: Arrays, cache: KVCache | None = None, update: Update | None = None) -> Arrays:
        is_ready = self._is_allocated and (cache is None or cache.is_bound_to(self._inputs))
        for name, array in arrays.items():
            is_ready = is_ready and array.shape == self._shapes[name]
        if not is_ready:
            self.prepare(arrays, cache)
        for name, array in arrays.items():
            self._inputs[name]()[...] = array
        self._interpreter.invoke()
        if cache and update:
            cache.update(self._outputs, update)
        return {name: self._interpreter.get_tensor(index) for name, index in self._results}

    def evict_cache(self) -> None:
        for cache in self._caches:
            if cache.is_bound_to(self._inputs):
                cache.unbind()
        self._caches.clear()

    def prepare(self, arrays: Arrays, cache: KVCache | None = None) -> None:
        """Give the tensors the shapes of these inputs, and move the cache in."""
        self.evict_cache()
        for name, array in (arrays | (cache.arrays() if cache else {})).items():
            if array.shape != self._shapes[name]:
                self._is_allocated = False
                self._interpreter.resize_tensor_input(self._indices[name], array.shape)
                self._shapes[name] = array.shape
        if not self._is_allocated:
            self._interpreter.allocate_tensors()
            self._is_allocated = True
        if cache:
            self._caches.add(cache)
            cache.bind(self._inputs)
