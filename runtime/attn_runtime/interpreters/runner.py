"""Run one model file of a bundle on arrays of any number of rows."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from attn_runtime import inputs
from attn_runtime.arrays import Arrays
from attn_runtime.bundle.folder import Bundle
from attn_runtime.bundle.manifest import Variant
from attn_runtime.bundle.task import Task
from attn_runtime.device import system
from attn_runtime.errors import AttnError
from attn_runtime.interpreters import ranges, runtimes
from attn_runtime.interpreters.calling import Interpreter, open_interpreter

MAX_THREADS = 256
Kind = TypeVar("Kind", bound=Task)


class Runner:
    def __init__(self, bundle: Bundle, variant: Variant, runtime: str | None, threads: int) -> None:
        if not 1 <= threads <= MAX_THREADS:
            raise AttnError(f"got {threads} threads; expected 1 to {MAX_THREADS}.")
        self.bundle, self.variant, self.threads = bundle, variant, threads
        self.signature, self.task = bundle.manifest.signature, bundle.manifest.task
        self.runtime = runtimes.choose(variant.runtimes, runtime)
        available = system.available_memory()
        if variant.memory_bytes > available:  # tflite-runtime would crash instead of saying so
            raise AttnError(
                f"the model needs about {variant.memory_bytes >> 20} MiB and {available >> 20} MiB are free. "
                "Export it with a smaller --seq-len or --batch, or with --no-attention-weights."
            )
        self._open()
        _RUNNERS.add(self)

    def _open(self) -> Interpreter:
        self._interpreter: Interpreter | None = open_interpreter(
            self.runtime, self.bundle.read(self.variant.file), self.threads
        )
        return self._interpreter

    def _abandon(self) -> None:
        """A fork leaves the interpreter's threads behind. Using it, or freeing it, would wait for them."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._interpreter))
        self._interpreter = None

    def task_of(self, kind: type[Kind]) -> Kind:
        if not isinstance(self.task, kind):
            raise AttnError(
                f"this bundle's task is {self.task.kind}, not {kind.kind}. Use `run` for raw outputs."
            )
        return self.task

    def run(self, given: Any) -> Arrays:
        """Map inputs by name (or one bare array) with any number of rows to outputs by name."""
        signature = self.signature
        arrays, rows, lengths = inputs.validate(signature, given)
        if outside := ranges.outside_levels(arrays, self.variant.levels):
            if self._portable is None:
                raise AttnError(f"{outside}. Export with such inputs in the data, or without --target.")
            return self._portable.run(arrays)
        graph = signature.graph_for(lengths)
        if graph != lengths:
            arrays = inputs.pad(signature, arrays, graph)
        name = signature.graph_name(graph)
        outputs = (
            self._invoke(name, arrays) if rows == signature.batch else self._in_batches(name, arrays, rows)
        )
        return outputs if graph == lengths else inputs.trim(signature, signature.outputs, outputs, lengths)

    def run_all(
        self, samples: Sequence[Arrays], progress: Callable[[int], object] | None = None
    ) -> list[Arrays]:
        """`run` on each sample, in order. They may differ in length. `progress` is told of each few done."""
        results = []
        for sample in samples:
            results.append(self.run(sample))
            if progress:
                progress(1)
        return results

    @cached_property
    def _portable(self) -> Runner | None:
        others = (variant for variant in self.bundle.manifest.variants if not variant.levels)
        return next((Runner(self.bundle, one, self.runtime, self.threads) for one in others), None)

    def _in_batches(self, graph: str, arrays: Arrays, rows: int) -> Arrays:
        batch = self.signature.batch
        outputs: Arrays = {}
        for start in range(0, rows, batch):
            chosen = np.minimum(np.arange(start, start + batch), rows - 1)  # the last row fills the batch
            for name, part in self._invoke(graph, inputs.take_rows(arrays, chosen)).items():
                if name not in outputs:
                    outputs[name] = np.empty((rows, *part.shape[1:]), part.dtype)
                outputs[name][start : start + batch] = part[: rows - start]
        return outputs

    def _invoke(self, graph: str, arrays: Arrays) -> Arrays:
        grids = self.variant.quantization
        if grids:
            arrays = arrays | {"x": ranges.quantize(arrays, *grids["x"])}
        outputs = (self._interpreter or self._open())(graph, arrays)
        if grids:
            outputs = {name: ranges.dequantize(array, *grids[name]) for name, array in outputs.items()}
        return {spec.name: outputs[spec.name] for spec in self.signature.outputs}


_RUNNERS: weakref.WeakSet[Runner] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: [runner._abandon() for runner in _RUNNERS])
