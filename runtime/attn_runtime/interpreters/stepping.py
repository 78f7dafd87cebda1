"""A TFLite graph that holds a stream's state in its input tensors, so that a step copies only new rows."""

from __future__ import annotations

from typing import Any

from attn_runtime.arrays import Arrays
from attn_runtime.streams.memory import Memory


class Stepper:
    def __init__(self, interpreter: Any, graph: str) -> None:
        """The interpreter has this one graph."""
        self._interpreter = interpreter
        runner = interpreter.get_signature_runner(graph)
        given, made = runner.get_input_details(), runner.get_output_details()
        del runner  # an interpreter refuses to be called directly while one exists
        self._inputs = {name: one["index"] for name, one in given.items()}
        self._outputs = {name: one["index"] for name, one in made.items()}
        self._shapes = {name: tuple(one["shape"]) for name, one in given.items()}
        self._views = {name: interpreter.tensor(index) for name, index in self._inputs.items()}
        self._version: object = None  # of the memory that the tensors hold
        self._is_allocated = False

    def __call__(self, arrays: Arrays, memory: Memory | None) -> Arrays:
        interpreter, held, self._version = self._interpreter, self._version, None
        is_current = memory is not None and held is memory.earlier
        resized = self._resize(arrays)
        if memory and (resized or not is_current):
            arrays = memory.arrays | arrays
            self._resize(memory.arrays)
        if not self._is_allocated:
            interpreter.allocate_tensors()
            self._is_allocated = True
        if memory and is_current and not resized:
            for name, index, values in memory.changed:
                self._views[name]()[index] = values
        for name, array in arrays.items():
            self._views[name]()[...] = array
        interpreter.invoke()
        self._version = memory and memory.version
        return {name: interpreter.get_tensor(index) for name, index in self._outputs.items()}

    def _resize(self, arrays: Arrays) -> bool:
        changed = {name: array.shape for name, array in arrays.items() if array.shape != self._shapes[name]}
        for name, shape in changed.items():
            self._is_allocated = False
            self._interpreter.resize_tensor_input(self._inputs[name], shape)
            self._shapes[name] = shape
        return bool(changed)
