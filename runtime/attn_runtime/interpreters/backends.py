"""One calling convention over the TFLite interpreters and onnxruntime."""

from __future__ import annotations

import importlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, Union

import numpy as np

from attn_runtime.arrays import Arrays
from attn_runtime.bundle.folder import Bundle
from attn_runtime.bundle.signature import Signature
from attn_runtime.device.locks import SafeLock
from attn_runtime.errors import AttnError, first_line
from attn_runtime.interpreters import runtimes
from attn_runtime.interpreters.cache import KVCache, Update
from attn_runtime.interpreters.tflite_file import TFLiteFile
from attn_runtime.interpreters.tflite_graph import TFLiteGraph
from attn_runtime.streams.names import ENTRY, STEP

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
        self._runtime, self._source, self._threads, self._lock = runtime, source, threads, SafeLock()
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
    def step(self, graph: Route, inputs: Arrays, memory: KVCache | None, update: Update | None) -> Arrays:
        """Run a graph of a stream, on these inputs and on `memory`, and update that."""


class _TFLite(Interpreter):
    """One loaded graph serves one call at a time, so concurrent calls get one each, over the same file.

    A call takes out the graphs that it may touch, and puts them back as its last act. So whatever an
    exception leaves half done is dropped, and the next call loads it anew.
    """

    def __init__(self, runtime: str, source: Source, threads: int) -> None:
        super().__init__(runtime, source, threads)
        content = source if isinstance(source, bytes) else source[0].read(source[1])
        self._file, self._most_steps = (
            TFLiteFile(content),
            max(MIN_STEP_GRAPHS, STEP_GRAPH_BYTES // len(content)),
        )
        self._idle: list[tuple[str, int, Any]] = []  # graph, threads and runner; the longest unused first
        self._narrow, self._wide = (
            SafeLock(threads),
            SafeLock(),
        )  # a call a core, or one on all
        self._steppers: dict[str, dict[str, TFLiteGraph]] = {}  # by entry and graph; the longest unused first
        self._stepping = SafeLock()  # streams take turns on one copy of the weights

    def _take_idle(self, graph: str, threads: int) -> Any:
        for index in range(len(self._idle) - 1, -1, -1):
            if self._idle[index][:2] == (graph, threads):
                return self._idle.pop(index)[2]
        del self._idle[: -(MAX_IDLE_GRAPHS + self._threads)]
        return None

    def _build(self, graph: str, threads: int, content: bytes) -> Any:
        interpreter = self._module.Interpreter(model_content=content, num_threads=threads)
        if len(interpreter.get_signature_list()) == 1:
            loaded = TFLiteGraph(interpreter, graph)
            loaded.prepare({})
            return loaded
        interpreter.allocate_tensors()  # with loops, only a signature runner reaches every graph
        runner = interpreter.get_signature_runner(graph)
        return lambda arrays: runner(**arrays)

    def _take(self, graph: str, threads: int) -> Any:
        if idle := self._lock.run(self._take_idle, graph, threads):
            return idle
        with self._loading():
            return self._file.load(graph, partial(self._build, graph, threads))

    def prepare(self, graph: str, threads: int) -> None:
        self._idle.append((graph, threads, self._take(graph, threads)))

    def __call__(self, graph: str, inputs: Arrays, threads: int | None = None) -> Arrays:
        threads = threads or self._threads
        return (self._narrow if threads == 1 else self._wide).run(self._call, graph, inputs, threads)

    def _call(self, graph: str, inputs: Arrays, threads: int) -> Arrays:
        loaded = self._take(graph, threads)
        outputs: Arrays = loaded(inputs)
        self._idle.append((graph, threads, loaded))
        return outputs

    def step(self, graph: Route, inputs: Arrays, memory: KVCache | None, update: Update | None) -> Arrays:
        return self._stepping.run(self._step, graph, inputs, memory, update)

    def _step(self, graph: Route, inputs: Arrays, memory: KVCache | None, update: Update | None) -> Arrays:
        loaded = self._steppers.pop(graph.entry.name, {})  # all, as the state may have to leave another
        stepper = loaded.pop(graph.graph, None)
        if stepper is None:
            for name in list(loaded)[: 1 - self._most_steps]:
                loaded.pop(name).release()
            with self._loading():
                stepper = self._file.load(graph.graph, partial(self._build_step, graph), is_alone=True)
        outputs = stepper(inputs, memory, update)
        loaded[graph.graph] = stepper
        self._steppers[graph.entry.name] = loaded
        return outputs

    def _build_step(self, graph: Route, content: bytes) -> TFLiteGraph:
        interpreter = self._module.Interpreter(model_content=content, num_threads=graph.threads)
        updates = [state.update for state in graph.entry.state if graph.entry.name == STEP]
        return TFLiteGraph(interpreter, graph.graph, updates)


class _Onnx(Interpreter):
    """A session serves concurrent calls from one copy of the weights, and picks its graph by shape."""

    def __init__(self, runtime: str, source: Source, threads: int) -> None:
        super().__init__(runtime, source, threads)
        self._sessions: dict[int, tuple[Any, list[str]]] = {}

    def prepare(self, graph: str, threads: int) -> None:
        self._lock.run(self._load, threads)

    def _load(self, threads: int) -> None:
        with self._loading():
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

    def step(self, graph: Route, inputs: Arrays, memory: KVCache | None, update: Update | None) -> Arrays:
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
                # The file was overwritten since it was loaded. The other session gives the same answers.
                self._sessions[threads] = next(iter(self._sessions.values()))
        return self._sessions[threads]


def open_interpreter(runtime: str, source: Source, threads: int) -> Interpreter:
    if runtime == runtimes.TFLITE_RUNTIME and not np.__version__.startswith("1."):
        raise AttnError(
            f"tflite-runtime needs numpy 1.x and found {np.__version__}. Run `pip install 'numpy<2'`."
        )
    kind = _Onnx if runtime == runtimes.ONNXRUNTIME else _TFLite
    return kind(runtime, source, threads)
