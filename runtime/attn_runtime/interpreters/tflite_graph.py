"""A loaded TFLite graph. It keeps a stream's state in its input tensors, so a step copies only new rows."""

from __future__ import annotations

import weakref
from collections.abc import Collection
from typing import Any

from attn_runtime.arrays import Arrays
from attn_runtime.interpreters.cache import KVCache, Update


class TFLiteGraph:
    """After an exception it must not be called again: it may be half resized, or a traceback may hold a view
    of a tensor. A stream that lent it state can still take that back, as nothing changes before it has.
    """

    def __init__(self, interpreter: Any, graph: str, updates: Collection[str] = ()) -> None:
        """The interpreter has this one signature. `updates` are the outputs that only a `KVCache` reads."""
        self._interpreter = interpreter
        runner = interpreter.get_signature_runner(graph)
        given, made = runner.get_input_details(), runner.get_output_details()
        del runner  # an interpreter refuses to be called directly while one exists
        self._indices = {name: one["index"] for name, one in given.items()}
        self._shapes = {name: tuple(one["shape"].tolist()) for name, one in given.items()}
        self._inputs, self._outputs = (
            {name: interpreter.tensor(one["index"]) for name, one in side.items()} for side in (given, made)
        )
        self._answers = [(name, one["index"]) for name, one in made.items() if name not in updates]
        self._lenders: weakref.WeakSet[KVCache] = weakref.WeakSet()  # at most one
        self._is_allocated = False

    def __call__(self, arrays: Arrays, memory: KVCache | None = None, update: Update | None = None) -> Arrays:
        is_ready = self._is_allocated and (memory is None or memory.lent is self._inputs)
        for name, array in arrays.items():
            is_ready = is_ready and array.shape == self._shapes[name]
        if not is_ready:
            self.prepare(arrays, memory)
        for name, array in arrays.items():
            self._inputs[name]()[...] = array
        self._interpreter.invoke()
        if memory and update:
            memory.write(self._outputs, update)
        return {name: self._interpreter.get_tensor(index) for name, index in self._answers}

    def release(self) -> None:
        for memory in self._lenders:
            if memory.lent is self._inputs:
                memory.take_back()
        self._lenders.clear()

    def prepare(self, arrays: Arrays, memory: KVCache | None = None) -> None:
        self.release()
        if memory:
            memory.take_back()  # from another graph
        for name, array in (arrays | (memory.arrays if memory else {})).items():
            if array.shape != self._shapes[name]:
                self._is_allocated = False
                self._interpreter.resize_tensor_input(self._indices[name], array.shape)
                self._shapes[name] = array.shape
        if not self._is_allocated:
            self._interpreter.allocate_tensors()
            self._is_allocated = True
        if memory:
            self._lenders.add(memory)
            memory.lend(self._inputs)
