"""A TFLite graph that keeps a stream's state in its input tensors, so that a step copies only new rows."""

from __future__ import annotations

import weakref
from typing import Any

from attn_runtime.arrays import Arrays
from attn_runtime.bundle.signature import Signature
from attn_runtime.streams.memory import Memory, Update


class Stepper:
    def __init__(self, interpreter: Any, entry: Signature, graph: str) -> None:
        """The interpreter has this one graph."""
        self._interpreter = interpreter
        runner = interpreter.get_signature_runner(graph)
        given, made = runner.get_input_details(), runner.get_output_details()
        del runner  # an interpreter refuses to be called directly while one exists
        self._indices = {name: one["index"] for name, one in given.items()}
        self._shapes = {name: tuple(one["shape"]) for name, one in given.items()}
        self._inputs, self._outputs = (
            {name: interpreter.tensor(one["index"]) for name, one in side.items()} for side in (given, made)
        )
        updates = {state.update for state in entry.state if state.input in given}
        self._answers = [name for name in made if name not in updates]
        self._lenders: weakref.WeakSet[Memory] = weakref.WeakSet()  # at most one
        self._is_allocated = False

    def __call__(self, arrays: Arrays, memory: Memory | None, update: Update | None) -> Arrays:
        is_ready = self._is_allocated and all(self._shapes[name] == one.shape for name, one in arrays.items())
        if not is_ready or (memory and memory.lent is not self._inputs):
            self._prepare(arrays, memory)
        for name, array in arrays.items():
            self._inputs[name]()[...] = array
        self._interpreter.invoke()
        if memory and update:
            memory.write(lambda name: self._outputs[name](), update)
        return {name: self._outputs[name]().copy() for name in self._answers}

    def release(self) -> None:
        for memory in self._lenders:
            if memory.lent is self._inputs:
                memory.take_back()
        self._lenders.clear()

    def _prepare(self, arrays: Arrays, memory: Memory | None) -> None:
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
