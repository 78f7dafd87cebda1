"""Run one model file of a bundle on arrays of any number of rows."""

from __future__ import annotations

import ctypes
import math
import os
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from attn_runtime import inputs
from attn_runtime.arrays import Arrays
from attn_runtime.bundle.folder import Bundle
from attn_runtime.bundle.manifest import Variant
from attn_runtime.bundle.signature import Lengths
from attn_runtime.bundle.task import Images
from attn_runtime.device import system
from attn_runtime.errors import AttnError
from attn_runtime.interpreters import ranges, runtimes, workers
from attn_runtime.interpreters.backends import Interpreter, open_interpreter
from attn_runtime.streams.steps import StepRunner, sequence_inputs
from attn_runtime.streams.stream import Stream

MAX_THREADS = 256


class Runner:
    """Any number of threads may call it. `preprocess` gets a caller's inputs before they are checked."""

    def __init__(
        self,
        bundle: Bundle,
        variant: Variant,
        runtime: str | None,
        threads: int,
        preprocess: Callable[[Any], Any] = lambda given: given,
    ) -> None:
        if not 1 <= threads <= MAX_THREADS:
            raise AttnError(f"got {threads} threads; expected 1 to {MAX_THREADS}.")
        self.bundle, self.variant, self.threads, self._preprocess = bundle, variant, threads, preprocess
        self.signature, self.task = bundle.manifest.signature, bundle.manifest.task
        allowed = (*variant.runtimes, runtimes.TFLITE_MICRO) if variant.suits_micro else variant.runtimes
        self.runtime = runtimes.choose(allowed, runtime)
        runtimes.require_release(self.runtime, variant.oldest.get(self.runtime))
        available = system.available_memory()
        if variant.memory_bytes > available:  # tflite-runtime would crash instead of saying so
            raise AttnError(
                f"the model needs about {variant.memory_bytes >> 20} MiB and {available >> 20} MiB are free. "
                "Export it with a smaller --seq-len or --batch, or with --no-attention-weights."
            )
        self._resizes = runtimes.resizes(self.runtime, self.signature)
        self._routes: dict[Lengths, tuple[str, int]] = {}  # a graph's name, and its threads
        self._direct: dict[Any, tuple[str, int]] = {}  # the same, by the layout of inputs that go in as is
        self._open()
        _RUNNERS.add(self)

    def _open(self) -> Interpreter:
        interpreter = open_interpreter(self.runtime, (self.bundle, self.variant.file), self.threads)
        first = self.signature.graphs[0]
        if not self.signature.only_streams:
            interpreter.prepare(self._graph_name(first), self._threads_for(first))
        self._interpreter: Interpreter | None = interpreter
        return interpreter

    def _opened(self) -> Interpreter:
        return self._interpreter or self._open()

    def _abandon(self) -> None:
        """A fork leaves the interpreter's threads behind. Using it, or freeing it, would wait for them."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._interpreter))
        self._interpreter = None

    def run(self, given: Any) -> Arrays:
        named = given if type(given) is dict else {self.signature.inputs[0].name: given}
        layout = inputs.layout_of(named)
        if route := self._direct.get(layout):  # saves a sixth of a small model's time
            for spec in self.signature.inputs:
                inputs.require_sound(spec, named[spec.name])
            return self._in_order(self._opened()(route[0], named, route[1]))
        arrays, rows, lengths = inputs.validate(self.signature, self._preprocess(given))
        outputs = self._run(arrays, rows, lengths, alone=True)
        if layout and layout == inputs.layout_of(arrays) and self._is_direct(rows, lengths):
            self._direct[layout] = self._routes[lengths]
        return outputs

    def _is_direct(self, rows: int, lengths: Lengths) -> bool:
        """Whether inputs of this size reach the interpreter unchanged, whatever their values."""
        signature, variant, settings = self.signature, self.variant, self.task.preprocessor
        if variant.levels or variant.quantization or self._resizes or signature.only_streams:
            return False
        if isinstance(settings, Images) and settings.low:
            return False
        return rows == signature.batch and lengths in signature.graphs

    def _in_order(self, outputs: Arrays) -> Arrays:
        return {spec.name: outputs[spec.name] for spec in self.signature.outputs}

    def step_runner(self) -> StepRunner:
        return StepRunner(self.bundle.manifest, self.variant, self.runtime, self.threads, self._opened)

    def stream(self, given: Any = None, window: int | None = None) -> Stream:
        return Stream(self.step_runner(), given, window)

    def stream_for(self, row: Arrays) -> tuple[Stream, Arrays]:
        """A stream that has the row's inputs that come whole, and the sequences to feed it."""
        sequences = {spec.name: row[spec.name] for spec in sequence_inputs(self.bundle.manifest)}
        others = {name: array for name, array in row.items() if name not in sequences}
        return self.stream(others or None), sequences

    def _run_as_stream(self, row: Arrays) -> Arrays:
        stream, sequences = self.stream_for(row)
        return self._in_order(stream.outputs | stream.feed(sequences))

    def run_all(self, samples: Sequence[Arrays], progress: workers.Progress | None = None) -> list[Arrays]:
        checked = [inputs.validate(self.signature, self._preprocess(sample)) for sample in samples]
        # Equal lengths one after another need no graph changed or resized.
        order = sorted(range(len(checked)), key=lambda index: checked[index][2])
        count = self._workers_for([lengths for _, _, lengths in checked])
        results: dict[int, Arrays] = {}

        def work(index: int) -> None:
            results[index] = self._run(*checked[index], alone=count == 1)

        workers.for_each(work, order, count, progress)
        return [results[index] for index in range(len(checked))]

    def _work(self, lengths: Lengths) -> float:
        """About how many multiply-adds one call takes."""
        return self.variant.multiply_adds * math.prod(lengths) / math.prod(self.signature.graphs[-1])

    def _threads_for(self, lengths: Lengths) -> int:
        return workers.threads_for(self._work(lengths), self.threads, len(self.signature.graphs) > 1)

    def _workers_for(self, calls: Sequence[Lengths]) -> int:
        return workers.workers_for(list(map(self._work, calls)), self.threads, self.variant.memory_bytes)

    def _graph_name(self, graph: Lengths) -> str:
        return self.signature.graph_name(self.signature.graphs[0] if self._resizes else graph)

    def _run(self, arrays: Arrays, rows: int, lengths: Lengths, alone: bool) -> Arrays:
        """A call that runs `alone` may use all threads."""
        signature = self.signature
        if outside := ranges.outside_levels(arrays, self.variant.levels):
            if self._portable is None:
                raise AttnError(f"{outside}. Export with such inputs in the data, or without --target.")
            if rows == 1:
                return self._portable.run(arrays)
            each = (self._run(inputs.take_rows(arrays, [row]), 1, lengths, alone) for row in range(rows))
            return inputs.concatenate(list(each))  # a row's neighbours must not choose its file
        graph = signature.graph_for(lengths)
        if signature.only_streams:
            each = (self._run_as_stream(inputs.take_rows(arrays, [row])) for row in range(rows))
            return inputs.concatenate(list(each))
        if self._resizes:
            graph = lengths
        elif graph != lengths:
            arrays = inputs.pad(signature, arrays, graph)
        if rows == signature.batch:
            outputs = self._invoke(graph, arrays, alone)
        else:
            outputs = self._in_batches(graph, arrays, rows, alone)
        return outputs if graph == lengths else inputs.trim(signature, signature.outputs, outputs, lengths)

    @cached_property
    def _portable(self) -> Runner | None:
        """A file without fp16 arithmetic, for inputs outside the range that this one is proved for."""
        others = (variant for variant in self.bundle.manifest.variants if not variant.levels)
        return next((Runner(self.bundle, one, self.runtime, self.threads) for one in others), None)

    def _in_batches(self, graph: Lengths, arrays: Arrays, rows: int, alone: bool) -> Arrays:
        batch = self.signature.batch
        starts = range(0, rows, batch)
        count = self._workers_for([graph] * len(starts)) if alone else 1
        outputs: Arrays = {}

        def work(start: int) -> None:
            chosen = np.minimum(np.arange(start, start + batch), rows - 1)  # the last row fills the batch
            parts = self._invoke(graph, inputs.take_rows(arrays, chosen), alone and count == 1)
            for name, part in parts.items():
                if name not in outputs:  # two workers may both get here, and must end with one array
                    outputs.setdefault(name, np.empty((rows, *part.shape[1:]), part.dtype))
                outputs[name][start : start + batch] = part[: rows - start]

        workers.for_each(work, starts, count)
        return outputs

    def _invoke(self, graph: Lengths, arrays: Arrays, alone: bool) -> Arrays:
        signature, grids, used = self.signature, self.variant.quantization, graph
        if grids:
            arrays = ranges.quantize(signature, self.variant, arrays)
        if self._resizes and signature.mask and not arrays[signature.mask][:, -1].any():
            # The caller's own padding is not computed either. Its results are zeros.
            used = (int(np.flatnonzero(arrays[signature.mask].any(0)).max(initial=0)) + 1,)
            trimmed = inputs.trim(signature, signature.inputs, arrays, used)
            arrays = {name: one.copy() for name, one in trimmed.items()}
        if used not in self._routes:
            self._routes[used] = self._graph_name(used), self._threads_for(used)
        name, threads = self._routes[used]
        outputs = self._opened()(name, arrays, threads if alone else 1)
        if grids:
            outputs = {name: ranges.dequantize(array, *grids[name]) for name, array in outputs.items()}
        if used != graph:
            outputs = inputs.pad(signature, outputs, graph, signature.outputs)
        return self._in_order(outputs)


_RUNNERS: weakref.WeakSet[Runner] = weakref.WeakSet()


def _after_fork() -> None:
    for runner in _RUNNERS:
        runner._abandon()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
