"""One calling convention over the TFLite interpreters and onnxruntime."""

from __future__ import annotations

import importlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from queue import SimpleQueue
from typing import Any, NamedTuple, Union

import numpy as np

from attn_runtime.arrays import Arrays
from attn_runtime.bundle.folder import Bundle
from attn_runtime.bundle.signature import Signature
from attn_runtime.errors import AttnError, first_line
from attn_runtime.interpreters import runtimes
from attn_runtime.interpreters.tflite.graphs import TFLiteFile
from attn_runtime.interpreters.tflite.loaded import Loaded
from attn_runtime.streams.memory import Memory, Update
from attn_runtime.streams.names import ENTRY

MAX_IDLE_GRAPHS = 3  # kept when another is loaded, besides one for each thread
# Each loaded step packs the weights. Two, for chunks and for single positions, stay whatever their size.
MIN_STEP_GRAPHS, STEP_GRAPH_BYTES = 2, 64 << 20

Source = Union[bytes, tuple[Bundle, str]]  # a model file, or its place in a bundle


class Route(NamedTuple):
    entry: Signature
    number: int | None  # among the entry points that the file has graphs for; None if it has one
    graph: str
    threads: int


class Interpreter(ABC):
    """Loads what a call needs when it first needs it. Any number of threads may call it."""

    def __init__(self, runtime: str, source: Source, threads: int) -> None:
        self._runtime, self._source, self._threads, self._lock = runtime, source, threads, threading.Lock()
        with self._loading():
            self._module = importlib.import_module(runtimes.MODULES[runtime])

    @contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            yield
        except (AttnError, MemoryError):
            raise
        except Exception as error:  # onnxruntime's errors share no narrower base
            raise AttnError(
                f"{self._runtime} could not load the model: {first_line(error)}. Run the `doctor` command."
            ) from error

    @abstractmethod
    def prepare(self, graph: str, threads: int) -> None:
        """Load a graph now, so that a failure shows early."""

    @abstractmethod
    def __call__(self, graph: str, inputs: Arrays, threads: int | None = None) -> Arrays:
        """Run one graph on inputs of exactly its types."""

    @abstractmethod
    def step(self, graph: Route, inputs: Arrays, memory: Memory | None, update: Update | None) -> Arrays:
        """Run a graph of a stream, on these inputs and on `memory`, and update that."""


class _TFLite(Interpreter):
    """One loaded graph serves one call at a time, so concurrent calls get one each, over the same file."""

    def __init__(self, runtime: str, source: Source, threads: int) -> None:
        super().__init__(runtime, source, threads)
        content = source if isinstance(source, bytes) else source[0].read(source[1])
        self._file, self._most_steps = (
            TFLiteFile(content),
            max(MIN_STEP_GRAPHS, STEP_GRAPH_BYTES // len(content)),
        )
        self._idle: list[tuple[str, int, Any]] = []  # graph, threads and runner; the longest unused first
        # Tokens to wait for: a call for each core, or one call on all of them.
        self._turns: dict[bool, SimpleQueue[None]] = {True: SimpleQueue(), False: SimpleQueue()}
        for is_narrow in (False, *[True] * threads):
            self._turns[is_narrow].put(None)
        self._steppers: dict[str, dict[str, Loaded]] = {}  # by entry and graph; the longest unused first
        self._stepping = threading.Lock()  # streams take turns on one copy of the weights

    def _take(self, graph: str, threads: int) -> tuple[str, int, Any]:
        with self._lock:
            for index in range(len(self._idle) - 1, -1, -1):
                if self._idle[index][:2] == (graph, threads):
                    return self._idle.pop(index)
            del self._idle[: -(MAX_IDLE_GRAPHS + self._threads)]
        with self._loading(), self._file.showing(graph) as content:
            interpreter = self._module.Interpreter(model_content=content, num_threads=threads)
            if len(interpreter.get_signature_list()) == 1:
                loaded = Loaded(interpreter, graph)
                loaded.prepare({})
                return graph, threads, loaded
            interpreter.allocate_tensors()  # with loops, only a signature runner reaches every graph
            runner = interpreter.get_signature_runner(graph)
            return graph, threads, lambda arrays: runner(**arrays)

    def prepare(self, graph: str, threads: int) -> None:
        self._idle.append(self._take(graph, threads))

    def __call__(self, graph: str, inputs: Arrays, threads: int | None = None) -> Arrays:
        threads = threads or self._threads
        turns = self._turns[threads == 1]
        turns.get()
        try:
            loaded = self._take(graph, threads)
            outputs: Arrays = loaded[2](inputs)
            self._idle.append(loaded)
        finally:
            turns.put(None)
        return outputs

    def step(self, graph: Route, inputs: Arrays, memory: Memory | None, update: Update | None) -> Arrays:
        with self._stepping:
            loaded = self._steppers.setdefault(graph.entry.name, {})
            stepper = loaded.pop(graph.graph, None)
            if stepper is None:
                for name in list(loaded)[: 1 - self._most_steps]:
                    loaded.pop(name).release()
                updates = [state.update for state in graph.entry.state if memory]
                with self._loading(), self._file.showing(graph.graph, is_alone=True) as content:
                    interpreter = self._module.Interpreter(model_content=content, num_threads=graph.threads)
                    stepper = Loaded(interpreter, graph.graph, updates)
            loaded[graph.graph] = stepper
            return stepper(inputs, memory, update)


class _Onnx(Interpreter):
    """A session serves concurrent calls from one copy of the weights, and picks its graph by shape."""

    def __init__(self, runtime: str, source: Source, threads: int) -> None:
        super().__init__(runtime, source, threads)
        self._sessions: dict[int, tuple[Any, list[str]]] = {}

    def prepare(self, graph: str, threads: int) -> None:
        with self._lock, self._loading():
            if threads not in self._sessions:
                options = self._module.SessionOptions()
                options.intra_op_num_threads, options.log_severity_level = threads, 3
                # With it, releases 1.16 and 1.17 get some graphs wrong from the second call on.
                options.enable_mem_pattern = runtimes.release_numbers(self._module.__version__) >= (1, 19)
                source = self._source
                held: Any = nullcontext(source) if isinstance(source, bytes) else source[0].located(source[1])
                with held as model:
                    session = self._module.InferenceSession(model, options, ["CPUExecutionProvider"])
                self._sessions[threads] = session, [output.name for output in session.get_outputs()]

    def __call__(self, graph: str, inputs: Arrays, threads: int | None = None) -> Arrays:
        session, names = self._session(threads or self._threads)
        return dict(zip(names, session.run(names, inputs)))

    def step(self, graph: Route, inputs: Arrays, memory: Memory | None, update: Update | None) -> Arrays:
        names = [spec.name for spec in graph.entry.outputs]
        choice = {} if graph.number is None else {ENTRY: np.array([graph.number], np.int64)}
        feed = {**(memory.given | memory.arrays if memory else {}), **inputs, **choice}
        outputs = dict(zip(names, self._session(graph.threads)[0].run(names, feed)))
        if memory and update:
            memory.write({name: array.view for name, array in outputs.items()}, update)
        return outputs

    def _session(self, threads: int) -> tuple[Any, list[str]]:
        if threads not in self._sessions:
            try:
                self.prepare("", threads)
            except (AttnError, OSError):
                if not self._sessions:
                    raise
                # The file was replaced since it was loaded. The other session gives the same answers.
                self._sessions[threads] = next(iter(self._sessions.values()))
        return self._sessions[threads]


def open_interpreter(runtime: str, source: Source, threads: int) -> Interpreter:
    if runtime == runtimes.TFLITE_RUNTIME and not np.__version__.startswith("1."):
        raise AttnError(
            f"tflite-runtime needs numpy 1.x and found {np.__version__}. Run `pip install 'numpy<2'`."
        )
    kind = _Onnx if runtime == runtimes.ONNXRUNTIME else _TFLite
    return kind(runtime, source, threads)
